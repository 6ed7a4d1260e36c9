"""Columns are inferred from their values, and every skipped column or row is reported."""

import json

import pytest

from itm.manifests import read_manifest

IMAGE_NAMES = ["1.jpg", "2.jpg", "3.jpg"]


def build_csv(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


@pytest.fixture
def read_with_columns(write_file):
    def read_with_columns(header, *columns, image_names=None):
        captions = [f"Photo number {number}" for number in range(len(columns[0]))]
        return read_manifest(
            write_file(build_csv(f"{header},caption", *columns, captions)), ["test"], photos=image_names
        )

    return read_with_columns


@pytest.mark.parametrize("image_names", [None, IMAGE_NAMES])
@pytest.mark.parametrize("header", ["id", "image_id", "name"])
def test_image_column_prefers_file_names_to_row_numbers(read_with_columns, header, image_names):
    manifest = read_with_columns(f"{header},Datei", [1, 2, 3], ["3.jpg", "1.jpg", "2.jpg"], image_names=image_names)
    assert manifest.images == ["3.jpg", "1.jpg", "2.jpg"]
    assert f"not from '{header}'" in manifest.notes[0]


def test_image_column_ignores_row_numbers_when_images_are_missing(read_with_columns):
    assert (
        read_with_columns("id,Datei", [1, 2, 3], ["3.jpg", "8.jpg", "9.jpg"], image_names=IMAGE_NAMES).images[0]
        == "3.jpg"
    )


def test_image_column_uses_urls_only_if_they_match(read_with_columns):
    links = [f"https://example.com/{name}.jpg" for name in "abc"]
    unknown = read_with_columns("link,id", links, [1, 2, 3])
    assert unknown.images == ["1", "2", "3"] and "not from 'link'" in unknown.notes[0]
    assert read_with_columns("link,id", links, [1, 2, 3], image_names=IMAGE_NAMES).images == ["1", "2", "3"]
    assert read_with_columns("url,id", links, [1, 2, 3], image_names=IMAGE_NAMES).images == ["1", "2", "3"]
    assert read_with_columns("link,id", links, [1, 2, 3], image_names=["a.jpg", "b.jpg", "c.jpg"]).images == links


def test_image_column_prefers_matching_values_under_any_header(read_with_columns):
    manifest = read_with_columns(
        "file_name,Artikel", ["x.jpg", "y.jpg"], ["A7", "B9"], image_names=["A7.png", "B9.png"]
    )
    assert manifest.images == ["A7", "B9"] and "matches the images" in manifest.notes[0]
    assert read_with_columns("nr", [1, 2, 3], image_names=IMAGE_NAMES).images == ["1", "2", "3"]


def test_image_column_ignores_coincidental_numeric_matches(read_with_columns):
    names = ["x.jpg", "y.jpg", "z.jpg"]
    manifest = read_with_columns(
        "file_name,id,width", names, [1, 2, 3], [500] * 3, image_names=[*IMAGE_NAMES, "500.jpg"]
    )
    assert manifest.images == names and "--image-column id" in manifest.notes[0]


def test_image_column_prefers_an_image_id_to_a_mask(read_with_columns):
    assert read_with_columns("image_id,mask", ["A7", "B9"], ["m1.png", "m2.png"]).images == ["A7", "B9"]


def test_image_flag_overrides_inference(write_file):
    path = write_file("id,file,caption\n7,1.jpg,A dog\n")
    assert read_manifest(path, columns={"image": "id"}, photos=IMAGE_NAMES).images == ["7"]


def test_image_list_gives_the_caption_to_each_image(read_content):
    for content in ('{"text": "A ball", "image_ids": [7, 9]}', 'image_ids,text\n"[7, 9]",A ball'):
        manifest = read_content(content)
        assert (manifest.images, manifest.captions, manifest.groups) == (["7", "9"], ["A ball"] * 2, ["", ""])


def test_shared_is_true_only_for_image_lists(read_content):
    rows = [{"text": "A ball", "image_ids": ids} for ids in ([7, 9], [8], 6)]
    assert read_content(json.dumps(rows)).shared == [True, True, False, False]


def test_possibly_parallel_lists_raise(read_error, read_caption_pairs):
    rows = '{"images": ["a.jpg", "b.jpg"], "text": ["A dog", "A cat"]}\n{"images": ["c.jpg"], "text": "A cow"}'
    assert "line 1: each list of images has as many captions" in read_error(rows)
    assert len(read_caption_pairs(rows.replace('"A cat"', '"A pup", "A hound"'))) == 7
    wide = json.dumps([{"images": [f"{n}.jpg" for n in range(101)], "text": ["A dog"] * 100}])
    assert "over the limit of 10,000 pairs" in read_error(wide)


def test_split_column_is_inferred_from_its_values(read_content):
    parts = ["train"] * 500 + ["Dev", "test", "query"]
    numbers = range(len(parts))
    manifest = read_content(
        build_csv("image,caption,set,Teil", numbers, ["A dog"] * len(parts), ["B"] * len(parts), parts)
    )
    assert manifest.splits[-4:] == ["train", "val", "test", "query"] and not manifest.hashed
    assert "Splits come from 'Teil', not from 'set'" in manifest.notes[0]


def test_split_column_is_not_inferred_from_a_train_class(read_content):
    assert read_content(build_csv("image,caption,label", "123", ["A ride"] * 3, ["train", "train", "bus"])).hashed


def test_sparse_split_names_are_reported(read_content):
    manifest = read_content(build_csv("image,caption,note", "123", ["A dog"] * 3, ["", "test", ""]))
    assert manifest.hashed and "Some values in 'note'" in manifest.notes[0]


def test_json_lists_named_by_split_set_the_split(read_content):
    manifest = read_content('{"train": [{"image": "a", "text": "A dog"}], "dev": [{"image": "b", "text": "A cat"}]}')
    assert (manifest.images, manifest.splits) == (["a", "b"], ["train", "val"])


@pytest.mark.parametrize(
    ("key", "accepted", "rejected"),
    [
        ("is_rejected", "False", "TRUE"),
        ("Rejected", "", "x"),
        ("is_precanned", "0", "1"),
        ("approved", "yes", "no"),
        ("AssignmentStatus", "Approved", "Rejected"),
    ],
)
def test_rejected_rows_are_skipped_and_reported(read_content, read_error, key, accepted, rejected):
    manifest = read_content(f"image,caption,{key}\na.jpg,A dog,{accepted}\nb.jpg,,{rejected}\n")
    assert manifest.captions == ["A dog"]
    assert manifest.notes[0] == f"1 row marked as rejected by '{key}', skipped: line 3."
    assert "every row is marked" in read_error(f"image,caption,{key}\nb.jpg,A cat,{rejected}\n")


def test_rejected_nested_objects_are_skipped(read_content):
    def build_task(name, *cancelled):
        return {
            "image": name,
            "answers": [{"text": f"Answer no. {n}", "was_cancelled": c} for n, c in enumerate(cancelled)],
        }

    manifest = read_content(json.dumps([build_task("a.jpg", True, False), build_task("b.jpg", True)]))
    assert (manifest.images, manifest.captions) == (["a.jpg"], ["Answer no. 1"])
    assert "2 rows marked as rejected" in manifest.notes[1]


@pytest.mark.parametrize(
    "content",
    [
        "image,caption,note\na.jpg,A dog,\nb.jpg,A cat, asleep\n",
        "image,caption,split\na.jpg,A dog,train\nb.jpg,A cat, asleep\n",
        "image;caption_1;caption_2\na.jpg;A dog;A pup\nb.jpg;A cat; asleep\n",
        "caption,note,image\nA dog,,a.jpg\nA cat, asleep,b.jpg\n",
    ],
)
def test_caption_split_by_an_unquoted_separator_raises(read_error, content):
    assert "line 3: the caption 'A cat' seems to be truncated before 'asleep'" in read_error(content)


@pytest.mark.parametrize(
    "content",
    [
        "image, caption, note\na.jpg, A cat, asleep\n",
        "image,caption,note\na.jpg, A cat, asleep\n",
        'image,caption,note\na.jpg,"A cat", asleep\n',
        "caption, note, image\nA cat, asleep, a.jpg\n",
        "image,caption,split\na.jpg,A cat, train\n",
    ],
)
def test_spaces_after_separators_are_accepted(read_caption_pairs, content):
    assert read_caption_pairs(content) == [("a.jpg", "A cat")]


def test_possibly_split_caption_only_warns_in_a_quoting_file(read_content):
    manifest = read_content('image,caption,note\na.jpg,"A dog, wet",\nb.jpg,A cat, scraped\n')
    assert manifest.captions == ["A dog, wet", "A cat"] and "line 3: the caption 'A cat' seems" in manifest.notes[0]


NESTED = {
    "photo": {"file": "a.jpg"},
    "en": {"caption": "A dog"},
    "zh-CN": {"caption": "一只狗"},
    "chat": [{"from": "human", "value": "What is it?"}, {"from": "gpt", "value": "A pup"}],
    "answers": [{"texts": ["A hound", "A mutt"]}, {"texts": ["A cur"]}],
}


@pytest.mark.parametrize(
    ("path", "captions"),
    [
        ("en.caption", ["A dog"]),
        ("en", ["A dog"]),
        ('"zh-CN".caption', ["一只狗"]),
        ("chat", ["A pup"]),
        ("chat[-1].value", ["A pup"]),
        ("chat[?from!='gpt'].value", ["What is it?"]),
        ("answers[].texts", ["A hound", "A mutt", "A cur"]),
    ],
)
def test_caption_flag_accepts_a_nested_path(read_caption_pairs, path, captions):
    assert read_caption_pairs(json.dumps([NESTED]), caption=path) == [("a.jpg", caption) for caption in captions]


@pytest.mark.parametrize("flags", [{}, {"caption": "en.captoin"}, {"caption": "en.caption["}, {"caption": "abs(en)"}])
def test_missing_column_error_lists_text_paths(read_error, flags):
    message = read_error(json.dumps([NESTED]), **flags)
    assert "en.caption ('A dog'), \"zh-CN\".caption ('一只狗')" in message and "--caption-column" in message


def test_column_flags_apply_to_coco_and_karpathy(read_content):
    image = {"id": 1, "file_name": "a.jpg", "pet": "Rex"}
    coco = {"images": [image], "annotations": [{"image_id": 1, "de": "Ein Hund"}]}
    karpathy = {"images": [{"filename": "a.jpg", "pet": "Rex", "sentences": [{"raw": "A dog", "de": "Ein Hund"}]}]}
    for content in (coco, karpathy):
        manifest = read_content(json.dumps(content), caption="de", group="pet")
        assert (manifest.images, manifest.captions, manifest.groups) == (["a.jpg"], ["Ein Hund"], ["Rex"])
