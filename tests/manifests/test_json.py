import json
from types import SimpleNamespace

import pytest

from itm.manifests import formats, limits, records


@pytest.mark.parametrize(
    "content",
    [
        '{"file_name": "a.jpg", "text": "A dog"}\n\n{"text": "A pup", "file_name": "a.jpg", "extra": {}}\n',
        '{"image": "a.jpg", "captions": ["A dog", "A pup"]}',
        '{"image": {"path": "a.jpg"}, "sentences": [{"raw": "A dog"}, {"raw": "A pup"}]}',
        '[{"image_id": 1, "image": "a.jpg", "caption": "A dog"}, {"image": "a.jpg", "caption": "A pup"}]',
        '{"name": "pets", "data": [{"image": "a.jpg", "caption": ["A dog", "A pup"]}]}',
        '{"0": {"image": "a.jpg", "caption": "A dog"}, "1": {"image": "a.jpg", "caption": "A pup"}}',
        '{"a.jpg": ["A dog", "A pup"]}',
        '{"a.jpg": {"caption": ["A dog", "A pup"]}}',
        '{"a.jpg": {"width": 9, "sentences": ["A dog", "A pup"]}}',
        '{"image": ["a.jpg", "a.jpg"], "caption": ["A dog", "A pup"]}',
        '{"image": {"0": "a.jpg", "1": "a.jpg"}, "caption": {"1": "A pup", "0": "A dog"}}',
    ],
)
def test_record_layouts_give_the_same_pairs(read_caption_pairs, content):
    assert read_caption_pairs(content) == [("a.jpg", "A dog"), ("a.jpg", "A pup")]


def test_lists_named_by_class_give_a_label_column(read_content):
    def build_class_lists(*names):
        records = [[{"filename": name, "raw": "A view", "raw_1": "A place"}] for name in names]
        return json.dumps(dict(zip(("port", "beach"), records, strict=True)))

    manifest = read_content(build_class_lists("a.jpg", "b.jpg"), group="label")
    assert (manifest.images, manifest.groups) == (["a.jpg"] * 2 + ["b.jpg"] * 2, ["port"] * 2 + ["beach"] * 2)
    assert read_content(build_class_lists("1.jpg", "1.jpg")).images[::2] == ["port/1.jpg", "beach/1.jpg"]


def test_object_keyed_by_ids_is_read(read_caption_pairs):
    content = '{"391895": ["A dog", "A pup"], "007": "A cat", "10_69b": ["A cow"]}'
    assert read_caption_pairs(content) == [
        ("391895", "A dog"),
        ("391895", "A pup"),
        ("007", "A cat"),
        ("10_69b", "A cow"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        '{"0": ["a.jpg", "A dog"]}',
        '{"0": "a.jpg"}',
        '{"bild": ["7"], "satz": ["Ein Hund"]}',
        '{"caption_1": "A dog", "caption_2": "A pup"}',
    ],
)
def test_row_numbers_and_column_names_are_not_image_ids(read_error, content):
    assert " column among " in read_error(content)


def test_flags_select_keys_that_resemble_ids(read_caption_pairs):
    assert read_caption_pairs('{"c1": ["7"], "c2": ["A dog"]}', image="c1", caption="c2") == [("7", "A dog")]


def test_numbers_keep_their_spelling(read_caption_pairs):
    assert read_caption_pairs('{"id": 12345678901234567890, "caption": 1.50}') == [("12345678901234567890", "1.50")]


def test_coco_captions_follow_the_order_of_images(read_content):
    images = [{"id": 9, "file_name": "b.jpg"}, {"id": 2, "file_name": "a.jpg"}, {"id": 3, "file_name": "c.jpg"}]
    annotations = [
        {"image_id": key, "caption": caption}
        for key, caption in [(5, "A cow"), (2, " A dog\n"), ("9", "A\ncat"), (2, "A pup")]
    ]
    manifest = read_content(json.dumps({"images": images, "annotations": annotations}), ["val"])
    assert manifest.images == ["b.jpg", "a.jpg", "a.jpg", "5"]
    assert manifest.captions == ["A cat", "A dog", "A pup", "A cow"]
    assert [note.rpartition(": ")[2] for note in manifest.notes] == ["5.", "c.jpg."]


def test_karpathy_filepath_and_restval_are_applied(read_content):
    image = {"filepath": "val2014", "filename": "x.jpg", "split": "restval", "sentences": [{"raw": "A dog."}]}
    manifest = read_content(json.dumps({"images": [image], "dataset": "coco"}))
    assert (manifest.images, manifest.captions, manifest.splits) == (["val2014/x.jpg"], ["A dog."], ["train"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"image": "a.jpg", "text": "A dog"}\n{"image": "b.jpg", "te', "line 2: this is not valid JSON"),
        ('{"image": "a.jpg", "text": "A dog"}\n\n{"image": "b.jpg", "text": NaN}', "line 3: 'b.jpg' has an empty"),
        ('{"image": "a.jpg", "text": {"words": 2}}', "expected text"),
        ('{"image": "a.jpg", "text": "A \\ud83d"}', "not text"),
        ('{"a.jpg": "A dog", "a.jpg": "A pup"}', "the key 'a.jpg' twice"),
        ('["A dog"]', "record 1: expected an object, got 'A dog'"),
        ('{"dogs": [{"image": "a"}], "cats": [{"image": "b"}]}', "several lists"),
        ('{"images": [], "annotations": [{"image_id": 1, "bbox": []}]}', "annotation 1: it has no 'caption'"),
        ('{"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}], "annotations": []}', "both a and b"),
        ('// my captions\n{"a.jpg": "A dog"}', "line 1: this is not valid JSON"),
        ('{"7": ["A dog"], "8": []}', "entry 2: '8' has an empty caption"),
        ("[]", "contains no captions"),
    ],
)
def test_invalid_json_error_names_the_cause(read_error, content, message):
    assert message in read_error(content)


def test_unknown_column_flag_raises(read_error):
    assert "there is no column 'text'" in read_error('{"a.jpg": "A dog"}', caption="text")


def test_nesting_beyond_the_limit_raises(read_caption_pairs, read_error):
    def build_nested_json(depth):
        return '{"image": "a.jpg", "text": "A dog", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read_caption_pairs(build_nested_json(limits.MAX_JSON_DEPTH)) == [("a.jpg", "A dog")]
    assert "nests deeper" in read_error(build_nested_json(limits.MAX_JSON_DEPTH + 1))
    assert "nests deeper" in read_error(build_nested_json(200_000))


def test_coco_explicit_splits_are_kept(read_content):
    images = [{"id": 1, "file_name": "a.jpg", "split": "test"}, {"id": 2, "file_name": "b.jpg"}]
    annotations = [{"image_id": 1, "caption": "A dog"}, {"image_id": 2, "caption": "A cat", "split": "dev"}]
    manifest = read_content(json.dumps({"images": images, "annotations": annotations}))
    assert (manifest.splits, manifest.hashed) == (["test", "val"], False)


def test_coco_and_karpathy_ids_are_exposed(read_content):
    coco = {"images": [{"id": 9, "file_name": "a.jpg"}], "annotations": [{"id": 70, "image_id": 9, "caption": "A dog"}]}
    karpathy = {"images": [{"filename": "a.jpg", "cocoid": 9, "imgid": 0, "sentences": [{"raw": "A", "sentid": 70}]}]}
    for content in (coco, karpathy):
        manifest = read_content(json.dumps(content))
        assert (manifest.image_ids, manifest.caption_ids) == (["9"], ["70"])
    assert read_content('{"id": 70, "image": "a.jpg", "text": "A dog"}').caption_ids == [""]


def test_ids_written_as_floats_are_integers(read_content):
    karpathy = {"images": [{"filename": "a.jpg", "cocoid": 9.0, "sentences": [{"raw": "A", "sentid": 70.0}]}]}
    manifest = read_content(json.dumps(karpathy))
    assert (manifest.image_ids, manifest.caption_ids) == (["9"], ["70"])


@pytest.mark.parametrize(
    "content",
    [
        '[["a.jpg", "A dog"], ["a.jpg", "A pup"]]',
        '["a.jpg", "A dog"]\n["a.jpg", "A pup"]',
        '[["caption", "image"], [["A dog", "A pup"], "a.jpg"]]',
    ],
)
def test_json_arrays_are_read_as_table_rows(read_caption_pairs, content):
    assert read_caption_pairs(content) == [("a.jpg", "A dog"), ("a.jpg", "A pup")]


def test_plugin_format_supports_column_flags(read_caption_pairs, monkeypatch):
    def read_plugin_file(source):
        entries = [line.split("->") for line in source.lines[1:]]
        return records.from_objects(source, "arrows", [("entry", {"a": name, "b": text}) for name, text in entries])

    plugin = SimpleNamespace(recognises=lambda source: source.head.startswith(b"ARROWS"), read=read_plugin_file)
    monkeypatch.setattr(formats, "FORMATS", [plugin, *formats.FORMATS])
    assert read_caption_pairs("ARROWS\nx.jpg->A dog", caption="b") == [("x.jpg", "A dog")]
