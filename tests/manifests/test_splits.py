from collections import Counter

import pytest

from itm.manifests import get_hashed_split, normalize_split_name

THREE_IMAGES_CSV = "image,caption\na.jpg,A dog\nb.jpg,A cat\nc.jpg,A cow\na.jpg,A pup\n"


def test_split_aliases_are_normalized():
    names = ["Dev", "validation", "valid", "restval", " ＴEST ", "Extra"]
    assert [normalize_split_name(name) for name in names] == ["val", "val", "val", "train", "test", "extra"]


def test_hashed_split_is_stable_and_gives_80_10_10():
    sizes = Counter(get_hashed_split(f"{number}.jpg") for number in range(10_000))
    assert sizes == {"val": 943, "train": 8058, "test": 999}


def test_hashed_split_ignores_path_spelling():
    assert all(get_hashed_split(f".\\cafe\u0301\\{n}.jpg") == get_hashed_split(f"caf\u00e9/{n}.jpg") for n in range(50))


def test_added_images_move_no_existing_image(read_content):
    rows = [f"{number}.jpg,Photo {number}\n" for number in range(200)]
    small, large = (
        read_content("image,caption\n" + "".join(rows[::3])),
        read_content("image,caption\n" + "".join(reversed(rows))),
    )
    assert set(zip(small.images, small.splits, strict=True)) < set(zip(large.images, large.splits, strict=True))
    assert "hash" in small.notes[0]


def test_split_lists_apply_and_unlisted_images_are_reported(read_content, write_file):
    train, dev = write_file("\ufeffa.jpg\r\n\r\nz.jpg\r\n", "train.txt"), write_file("b\n", "dev.txt")
    manifest = read_content(THREE_IMAGES_CSV, [f"train={train}", f"dev={dev}"])
    assert manifest.splits == ["train", "val", "", "train"]
    assert manifest.notes == [f"{train} lists 1 name without captions: z.jpg.", "1 image in no split: c.jpg."]


def test_bare_split_flag_applies_to_unlisted_images(read_content, write_file):
    assert read_content(THREE_IMAGES_CSV, ["dev"]).splits == ["val"] * 4
    assert read_content(THREE_IMAGES_CSV, ["train", f"test={write_file('b.jpg', 'list')}"]).splits == [
        "train",
        "test",
        "train",
        "train",
    ]


def test_bare_split_flag_overrides_the_file_with_a_message(read_content):
    manifest = read_content("image,caption,split\na.jpg,A dog,train\n", ["test"])
    assert (manifest.splits, manifest.notes) == (
        ["test"],
        ["--split moves 1 image from the split that the file specifies."],
    )


def test_split_list_moves_only_listed_images(read_content, write_file):
    table = "image,caption,split\na.jpg,A dog,train\nb.jpg,A cat,train\nc.jpg,A cow,test\n"
    assert read_content(table, [f"val={write_file('b.jpg', 'list')}"]).splits == ["train", "val", "test"]


@pytest.mark.parametrize("name", ["train", "val", "test"])
def test_unlisted_images_are_hashed_into_the_other_splits(read_content, write_file, name):
    table = "image,caption\n" + "".join(f"{number}.jpg,A dog\n" for number in range(99))
    manifest = read_content(table, [f"{name}={write_file('0.jpg', 'list')}"])
    others = ["train" if split == name else split for split in map(get_hashed_split, manifest.images[1:])]
    assert manifest.splits == [name, *others]


def test_image_in_two_splits_is_a_conflict(read_content, write_file):
    both = write_file("a.jpg", "list")
    assert read_content(THREE_IMAGES_CSV, [f"train={both}", f"test={both}"]).conflicts == {"a.jpg": ["train", "test"]}
    table = "image,caption,split\na.jpg,A dog,train\n./a.jpg,A pup,Dev\nb.jpg,A cat,restval\nb.jpg,A kit,train\n"
    assert read_content(table).conflicts == {"a.jpg": ["train", "val"]}


def test_empty_split_cell_inherits_the_images_split(read_content):
    manifest = read_content("image,caption,split\na.jpg,A dog,test\na.jpg,A pup,\nb.jpg,A cat,\nc.jpg,A cow,tset\n")
    assert manifest.splits == ["test", "test", "", "tset"]
    assert "'tset' (from line 5)" in manifest.notes[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["train", "val"], "both apply to the full file"),
        (["all"], "every split together"),
        (["lists/val.txt"], "--split NAME=FILE"),
        (["val=no-such-list.txt"], "cannot read no-such-list.txt"),
    ],
)
def test_invalid_split_flags_raise(read_error, flags, message):
    assert message in read_error(THREE_IMAGES_CSV, flags)


@pytest.mark.parametrize(("content", "message"), [("\n", "is empty"), ("x.jpg\n", "no name in this split list")])
def test_invalid_split_lists_raise(read_error, write_file, content, message):
    assert message in read_error(THREE_IMAGES_CSV, [f"val={write_file(content, 'list')}"])
