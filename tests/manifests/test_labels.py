import json

import pytest

from itm import ItmError
from itm.manifests import read_labels

CLEAN = ["tennis_court", "crane, the bird"]


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("tennis_court\ncrane, the bird", 0),
        ("\ufeff tennis_court \r\n\r\ncrane, the bird\r\n", 0),
        ('tennis_court,,\n"crane, the bird",,\n,,\n', 0),
        ("Class name\ntennis_court\ncrane, the bird\n", 1),
        ("tennis_court\ncrane, the bird\nTennis court\n", 1),
    ],
)
def test_read_labels_accepts_spreadsheet_variants(tmp_path, text, notes):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    result, messages = read_labels(tmp_path / "labels.txt")
    assert (result, len(messages)) == (CLEAN, notes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"cat, dog, bird", "found 1 label.*one per line"),
        (b"", "found 0 labels"),
        (b"0\tcat\n1\tdog", "line 1.*several columns"),
        ("cat\ndog".encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_labels_raises_for_invalid_files(tmp_path, data, message):
    (tmp_path / "labels.txt").write_bytes(data)
    with pytest.raises(ItmError, match=message):
        read_labels(tmp_path / "labels.txt")


def test_read_labels_accepts_an_iterable():
    assert read_labels(iter(["label", "bottle"])) == (["label", "bottle"], [])
    with pytest.raises(ItmError, match="item 1: 'nan' is not a class"):
        read_labels(["cat", float("nan")])


@pytest.mark.parametrize(
    "content",
    [
        ["red circle", "star"],
        {"0": "red circle", "1": "star"},
        {"red circle": 0, "star": 1},
        {"0": ["n01", "red_circle"], "1": ["n02", "star"]},
        {"model_type": "vit", "id2label": {"0": "red circle", "1": "star"}},
        {"categories": [{"id": 1, "name": "red circle"}, {"id": 2, "name": "star"}]},
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_read_labels_parses_json(tmp_path, content, indent):
    (tmp_path / "labels").write_text(json.dumps(content, indent=indent))
    assert read_labels(tmp_path / "labels") == (["red circle", "star"], [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{0: 'cat',\n 1: 'dog'}", "not valid JSON"),
        ('{\n"cat": "pet",\n"cow": "livestock"\n}', "does not map ids"),
        ('[{"a": 1}, {"a": 2}]', "JSON item 1: .* is not a class name"),
        ("id,name\n0,cat\n1,dog", "line 2: '0,cat' has several columns"),
        ("n01440764 tench\nn01443537 goldfish", "several columns"),
    ],
)
def test_read_labels_never_returns_syntax_as_classes(tmp_path, text, message):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(ItmError, match=message):
        read_labels(tmp_path / "labels")


@pytest.mark.parametrize("name", ["classes.json", "class_index.json"])
def test_read_labels_matches_the_json_case(test_data_directory, name):
    directory = test_data_directory / "cases/labels-as-json"
    expected = json.loads((directory / "expected.json").read_text())["right"]["labels"]
    assert read_labels(directory / name)[0] == list(expected.values())
