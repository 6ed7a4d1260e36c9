"""The output of a standard writer round-trips, and any other input is parsed or raises ItmError."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from itm.errors import ItmError
from itm.manifests import read_manifest

captions = st.text("ab é狗,;|\"'#\\7", min_size=1, max_size=12).map(str.strip).filter(bool)
tables = st.lists(st.tuples(st.sampled_from(["a.jpg", "b c.png", "d/é.jpg", "007"]), captions), min_size=1, max_size=6)
fragments = st.sampled_from(
    [*',;|\t"\n\r []{}:#0\\\0', "image", "caption", "split", "a.jpg", "a.jpg#0", "A dog", "train", "['a']", "PAR1"]
)
keys = st.sampled_from(
    [
        "images",
        "annotations",
        "sentences",
        "raw",
        "filename",
        "id",
        "image_id",
        "image",
        "path",
        "caption",
        "split",
        "a.jpg",
        "rejected",
        "from",
        "label",
        "foil",
        "",
    ]
)
values = st.recursive(
    st.sampled_from([None, True, 1, "", "a.jpg", "A dog"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)
flags = st.dictionaries(
    st.sampled_from(["image", "caption", "wrong", "label", "split", "group"]),
    st.sampled_from(["0", "1", "2", "3", "image", "folder", "images[].raw", "abs(id)", "caption.raw", "@"]),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "captions"


def read_pairs(path, text, columns=None):
    path.write_bytes(text.encode())
    manifest = read_manifest(path, columns=columns)
    return list(zip(manifest.images, manifest.captions, strict=True))


def assert_parsed_or_rejected(path, text, columns=None):
    try:
        rows = read_pairs(path, text, columns)
    except ItmError as error:
        assert str(error).startswith(str(path))
    else:
        assert rows or read_manifest(path, columns=columns).wrong_captions
        assert all(image and caption and "\n" not in image + caption for image, caption in rows)


@given(tables, st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_csv_round_trips(path, rows, separator, quoting):
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows([("image", "caption"), *rows])
    assert read_pairs(path, text.getvalue()) == rows


@given(tables)
def test_json_lines_round_trips(path, rows):
    assert read_pairs(path, "\n".join(json.dumps({"image": image, "text": text}) for image, text in rows)) == rows


@given(
    st.sampled_from(["", "image,caption\n", "id\ttext\tsplit\n", "a.jpg#0\tA\n"]),
    st.lists(fragments),
    st.just({}) | flags,
)
def test_arbitrary_text_is_parsed_or_rejected(path, start, rest, columns):
    assert_parsed_or_rejected(path, start + "".join(rest), columns)


records = st.dictionaries(keys, values, max_size=4)


@given(records | st.lists(records, max_size=3), st.just({}) | flags)
def test_arbitrary_json_is_parsed_or_rejected(path, value, columns):
    assert_parsed_or_rejected(path, json.dumps(value), columns)


@given(*[st.lists(st.dictionaries(keys, values, max_size=4), max_size=2)] * 2)
def test_arbitrary_coco_is_parsed_or_rejected(path, images, annotations):
    assert_parsed_or_rejected(path, json.dumps({"images": images, "annotations": annotations}))
