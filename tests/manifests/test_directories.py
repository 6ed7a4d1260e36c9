import json
import shlex
import subprocess
import tarfile

import pytest

from itm.errors import ItmError
from itm.manifests import read_manifest


def test_text_sidecars_are_read(write_file, tmp_path):
    for name in ("a.JPG", "sub/a.png", "c.jpg", "._a.JPG", ".hidden/d.jpg"):
        write_file(b"", name)
    texts = {"a.txt": "A dog\r\n\r\nA pup", "sub/a.png.txt": "A cat", "notes.txt": "Hi", ".hidden/d.txt": "A cow"}
    for name, text in texts.items():
        write_file(text, name)
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    manifest = read_manifest(tmp_path, ["train"])
    assert manifest.images == ["a.JPG", "a.JPG", "sub/a.png"]
    assert manifest.captions == ["A dog", "A pup", "A cat"]
    assert [note.rpartition(": ")[2] for note in manifest.notes] == ["c.jpg.", "a.JPG.", "notes.txt."]


def test_directory_without_sidecars_error_names_the_caption_file(write_file, tmp_path):
    write_file(b"", "a.jpg")
    write_file("{}", "captions.jsonl")
    with pytest.raises(ItmError, match=r"Name the caption file itself: captions\.jsonl"):
        read_manifest(tmp_path)


def test_missing_path_raises(tmp_path):
    with pytest.raises(ItmError, match=r"gone\.csv: No such file"):
        read_manifest(tmp_path / "gone.csv")


@pytest.fixture
def make_imagefolder(write_file, tmp_path):
    def make_imagefolder(*directories):
        for directory in directories:
            write_file(b"", f"data/{directory}/1.jpg")
            write_file(
                json.dumps({"file_name": "1.jpg", "text": f"In {directory}"}), f"data/{directory}/metadata.jsonl"
            )
        return tmp_path / "data"

    return make_imagefolder


def test_metadata_files_are_read_with_directory_splits(make_imagefolder):
    assert read_manifest(make_imagefolder("train")).hashed
    manifest = read_manifest(make_imagefolder("validation", "test"))
    assert manifest.images == ["test/1.jpg", "train/1.jpg", "validation/1.jpg"]
    assert manifest.captions == ["In test", "In train", "In validation"]
    assert (manifest.splits, manifest.hashed) == (["test", "train", "val"], False)


@pytest.mark.parametrize("image_names", [None, ["train/1.jpg"], ["train/1.jpg", "test/1.jpg"]])
def test_metadata_names_are_relative_to_their_split_directory(make_imagefolder, image_names):
    manifest = read_manifest(make_imagefolder("train", "test") / "test/metadata.jsonl", photos=image_names)
    assert (manifest.images, manifest.splits) == (["test/1.jpg"], ["test"])


def test_train_directory_is_hashed_only_without_siblings(make_imagefolder):
    assert read_manifest(make_imagefolder("train") / "train/metadata.jsonl").hashed
    assert not read_manifest(make_imagefolder("test") / "train/metadata.jsonl").hashed


@pytest.mark.parametrize(
    ("image_names", "name"),
    [
        (["1.jpg"], "1.jpg"),
        (["a/cats/1.jpg"], "1.jpg"),
        (["small/1.jpg"], "1.jpg"),
        (["cats/1.jpg", "dogs/1.jpg"], "cats/1.jpg"),
        (["cats/1.jpg", "1.jpg"], "cats/1.jpg"),
        (["a/cats/1.jpg", "b/cats/1.jpg"], "a/cats/1.jpg"),
    ],
)
def test_names_get_the_shortest_unambiguous_prefix(make_imagefolder, image_names, name):
    assert read_manifest(make_imagefolder("a/cats") / "a/cats/metadata.jsonl", photos=image_names).images == [name]


def test_parallel_tree_hint_is_a_working_command(write_file, tmp_path):
    write_file(b"", "my birds/images/owl/a.jpg")
    write_file("An owl", "my birds/text/owl/a.txt")
    with pytest.raises(ItmError, match="parallel tree") as error_info:
        read_manifest(tmp_path / "my birds")
    command, _, directory = str(error_info.value).partition("(cp")[2].partition("), and give ")
    subprocess.run(["cp", *shlex.split(command)], check=True)
    assert read_manifest(directory.removesuffix(".")).captions == ["An owl"]


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_archive_error_says_to_unpack(write_file, tmp_path, dialect):
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/0.tar", "w", format=dialect) as archive:
        archive.add(write_file("A dog"), "a.txt")
    with pytest.raises(ItmError, match=r"this is an archive\. Unpack it"):
        read_manifest(tmp_path / "shards/0.tar")
    with pytest.raises(ItmError, match=r"unpack any that contains captions: 0\.tar"):
        read_manifest(tmp_path / "shards")
