"""Captions and names that are paired by line."""

import pytest

from itm.errors import ItmError
from itm.manifests import read_manifest


@pytest.fixture
def read_with_names(write_file):
    return lambda captions, names, **columns: read_manifest(
        write_file(captions), (), columns, names=write_file(names, "names")
    )


@pytest.mark.parametrize("names", ["a.jpg\na.jpg\nb.jpg\nb.jpg", "\ufeffa.jpg \r\nb.jpg\r\n\r\n"])
def test_names_file_has_a_line_per_caption_or_per_image(read_with_names, names):
    captions = ['"Rex", a dog', "A pup; wet", '["A cat"]', "A\u2028kit"]
    manifest = read_with_names("\n".join(captions) + "\n\n", names)
    assert manifest.images == ["a.jpg", "a.jpg", "b.jpg", "b.jpg"]
    assert manifest.captions == [*captions[:3], "A kit"]


@pytest.mark.parametrize(
    ("captions", "names", "message"),
    [
        ("A dog\nA pup\nA cat", "a.jpg\nb.jpg", "it has 3 lines, and .*names has 2"),
        ("A dog", "", "names has 0"),
        ("A dog\n\nA cat", "a.jpg\nb.jpg", "captions, line 2: the line is empty"),
        ("caption\nA dog", "image\na.jpg", "names, line 1: 'image' is not an image name"),
        ("a.jpg", "A dog", "this file contains image names"),
    ],
)
def test_mismatched_files_raise(read_with_names, captions, names, message):
    with pytest.raises(ItmError, match=message):
        read_with_names(captions, names)


def test_column_flag_with_names_file_raises(read_with_names):
    with pytest.raises(ItmError, match="--caption-column is for tables"):
        read_with_names("A dog", "a.jpg", caption="2")


@pytest.mark.parametrize("content", ["A dog\nA cat\n", "A dog\nA cat, asleep\n", "A dog, wet\nA cat\n"])
def test_caption_only_file_error_suggests_names_flag(read_error, content):
    assert "--names" in read_error(content)
