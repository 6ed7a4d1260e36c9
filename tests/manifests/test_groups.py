import json
import random

import pytest

from itm.manifests import get_hashed_split

VIEWS = [f"{person}_{view}.jpg,View {view},{person}\n" for person in range(300) for view in range(3)]
HEADER = "image,caption,id\n"


def test_hashed_split_keeps_a_group_together(read_content):
    manifest = read_content(HEADER + "".join(VIEWS), group="id")
    group_splits = set(zip(manifest.groups, manifest.splits, strict=True))
    assert len(group_splits) == 300 and set(manifest.splits) == {"train", "val", "test"}
    subset = read_content(HEADER + "".join(reversed(VIEWS[1::4])), group="id")
    assert set(zip(subset.groups, subset.splits, strict=True)) < group_splits


@pytest.mark.parametrize(("groups", "sizes"), [(4, [2, 2, 0]), (6, [2, 2, 2]), (21, [13, 4, 4]), (60, [40, 10, 10])])
def test_few_groups_get_minimum_val_and_test_sizes(read_content, groups, sizes):
    manifest = read_content(HEADER + "".join(VIEWS[: 3 * groups]), group="id")
    assert [manifest.splits.count(name) / 3 for name in ("train", "val", "test")] == sizes


def test_likely_group_column_is_reported_and_not_used(read_content):
    manifest = read_content(HEADER + "".join(VIEWS))
    assert set(manifest.groups) == {""} and manifest.splits == list(map(get_hashed_split, manifest.images))
    assert "'id' (300 values for 900 images)" in manifest.notes[0] and "--group-column" in manifest.notes[0]


def test_size_and_index_columns_are_not_suggested_as_groups(read_content):
    rows = (f"{n // 2}.jpg,Photo {n},{n % 2},{n},{n // 8},1\n" for n in range(40))
    assert read_content("image,caption,caption_no,id,width,batch_id\n" + "".join(rows), ["test"]).notes == []


def test_images_that_share_a_caption_share_a_hashed_split(read_content):
    lists = [random.Random(seed).sample(range(2_000), 2) for seed in range(500)]
    manifest = read_content(json.dumps([{"text": f"Text {n}", "image_ids": ids} for n, ids in enumerate(lists)]))
    assert len(set(zip(manifest.captions, manifest.splits, strict=True))) == 500
    assert not manifest.conflicts and set(manifest.splits) == {"train", "val", "test"}


def test_empty_group_cell_inherits_the_images_group(read_content):
    assert read_content(HEADER + "a.jpg,A dog,\na.jpg,A pup,7\nb.jpg,A cat,\n", group="id").groups == ["7", "7", ""]


def test_float_and_integer_group_ids_are_equal(read_content):
    assert read_content(HEADER + "a.jpg,A dog,7.0\nb.jpg,A pup,7\nc.jpg,A cat,07\n", group="id").groups == [
        "7",
        "7",
        "07",
    ]


def test_group_in_several_explicit_splits_is_reported(read_content):
    manifest = read_content("image,caption,id,split\na.jpg,A dog,7,train\nb.jpg,A pup,7,test\n", group="id")
    assert manifest.splits == ["train", "test"] and "1 group in several splits" in manifest.notes[0]


def test_group_by_directory_uses_the_parent_directory(read_content):
    for content in ("image,caption\nowl/a.jpg,An owl\njay/a.jpg,A jay", "owl/a.jpg#0\tAn owl\njay/a.jpg#0\tA jay"):
        assert read_content(content, group="folder").groups == ["owl", "jay"]
    assert read_content("image,caption,folder\nowl/a.jpg,An owl,7", group="folder").groups == ["7"]


def test_group_flag_accepts_a_number_without_a_header(read_content):
    assert read_content("a.jpg,A dog,Rex\n", group="3").groups == ["Rex"]


def test_invalid_groups_raise(read_error):
    duplicated = HEADER + "a.jpg,A dog,7\na.jpg,A pup,8\n"
    assert "line 3: 'a.jpg' is in the group '8' here, and in '7' on line 2" in read_error(duplicated, group="id")
    assert "there is no column 'pet'" in read_error(duplicated, group="pet")
    assert "no image has a value for 'id'" in read_error(HEADER + "a.jpg,A dog,\n", group="id")
