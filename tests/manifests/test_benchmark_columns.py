"""Columns that change the meaning of a row are used, or reported as unused."""

import json

import pandas as pd
import pytest

from itm.errors import ItmError
from itm.evaluation.pair_metrics import compute_metrics, list_pairs
from itm.manifests import read_manifest, read_pairs

ROW = {"image": "a.jpg", "caption": "A dog"}
OPTIONS = ["A cat", "A dog", "A cow"]
SHAPES = {"1": "red circle", "2": "blue square", "3": "green triangle", "4": "yellow star"}


def measure_with_oracle(rows):
    """Score 1 for each caption that names its image's shape, and 0 for the others."""
    pairs = [pair for row in rows for pair in list_pairs(row)]
    scores = {(image, text): float(SHAPES[image.removesuffix(".png")[-1]] in text) for image, text in pairs}
    return compute_metrics(rows, scores, scores, cross_negatives=True)


@pytest.mark.parametrize(
    ("file", "columns", "expected"),
    [
        ("two-right-captions/pairs.json", None, (40, 5, 100 / 3)),
        ("voted-rows/pairs.json", None, (100, 4, 50)),
        ("caption-options/options.json", None, (100, 4, 25)),
        ("caption-options/options.json", {"caption": "caption_options"}, (100, 4, 25)),
        (
            "caption-options/options.json",
            {"caption": "caption_options[0]", "wrong": "caption_options[1:]"},
            (100, 4, 25),
        ),
        ("caption-options/rows.json", {"image": "1", "caption": "2", "wrong": "3"}, (100, 4, 50)),
    ],
)
def test_benchmark_layout_gives_the_benchmarks_accuracy(test_data_directory, file, columns, expected):
    metrics = measure_with_oracle(read_pairs(test_data_directory / "cases" / file, columns).rows)
    assert (metrics["accuracy"], metrics["judged"]["accuracy"], metrics["chance"]["accuracy"]) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("is_flattened", [False, True])
def test_rows_without_a_majority_of_votes_are_rejected(test_data_directory, is_flattened):
    source = test_data_directory / "cases/voted-rows/pairs.json"
    if is_flattened:
        source = pd.json_normalize(list(json.loads(source.read_text()).values()))
    parsed = read_pairs(source)
    assert [row.rejected for row in parsed.rows] == [False] * 4 + [True] * 2
    assert any("2 rows marked as rejected by 'mturk'" in note for note in parsed.notes)
    assert len(read_manifest(source).captions) == 4


def test_flagged_label_column_rejects_no_row():
    rows = read_pairs(pd.DataFrame([ROW | {"approved": 0}]), {"label": "approved"}).rows
    assert [(row.label, row.rejected) for row in rows] == [(False, False)]


@pytest.mark.parametrize(
    ("fields", "columns"),
    [
        ({"bbox_x": 10, "bbox_y": 20, "bbox_w": 30, "bbox_h": 40}, None),
        ({"Crop X1": 10, "Crop Y1": 20, "Crop X2": 40, "Crop Y2": "60,0"}, None),
        ({"box": {"left": 10, "top": 20, "width": 30, "height": 40}}, None),
        ({"bbox": [10, 20, 30, 40]}, {"box": "bbox"}),
        ({"bbox": "(10, 20, 30, 40)"}, {"box": "bbox"}),
        ({"x": 10, "y": 20, "w": 30, "h": 40}, {"box": "[x,y,w,h]"}),
    ],
)
def test_box_columns_give_corners(fields, columns):
    assert read_pairs(pd.DataFrame([ROW | fields]), columns).rows[0].box == (10, 20, 40, 60)


def test_box_case_gives_a_box_for_each_row(test_data_directory):
    rows = read_pairs(test_data_directory / "cases/box-per-row/pairs.json").rows
    assert [row.box for row in rows] == [(0, 0, 160, 160), (160, 0, 320, 160)] * 2


@pytest.mark.parametrize("value", ["wide", "", "inf", "1,200"])
def test_invalid_box_raises(value):
    with pytest.raises(ItmError, match="expected four numbers"):
        read_pairs(pd.DataFrame([ROW | {"bbox_x": 10, "bbox_y": 20, "bbox_w": value, "bbox_h": 40}]))


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [10, 20, 30, 40]},
        {"x": 10, "y": 20, "width": 30, "height": 40},
        {"box_x": 0.1, "box_y": 0.2, "box_w": 0.3, "box_h": 1.0},
        {"n_votes": 2},
    ],
)
def test_ambiguous_column_is_reported_as_unused(fields):
    frame = pd.DataFrame([ROW | fields])
    assert read_pairs(frame).rows[0].box is None
    for notes in (read_pairs(frame).notes, read_manifest(frame).notes):
        assert any(repr(next(iter(fields))) in note and "not used" in note for note in notes)


@pytest.mark.parametrize("answers", [[1, 0], [2, 3], ["B", "c"], ["A dog", "A cow"], ["1.0", "0.0"]])
@pytest.mark.parametrize("names", [("caption_options", "label"), ("choices", "answer")])
def test_answer_column_selects_the_positive_option(answers, names):
    frame = pd.DataFrame({"image": ["a.jpg", "b.jpg"], names[0]: [OPTIONS] * 2, names[1]: answers})
    row = read_pairs(frame).rows[0]
    assert (row.captions, row.wrong_captions, row.label) == (["A dog"], ["A cat", "A cow"], None)


def test_answer_outside_the_options_raises():
    frame = pd.DataFrame([{"image": "a.jpg", "caption_options": OPTIONS, "label": 7}])
    with pytest.raises(ItmError, match="'label' is '7', expected"):
        read_pairs(frame)
    assert read_pairs(frame, {"label": "none"}).rows[0].captions == ["A cat"]
    assert read_pairs(frame, {"wrong": "none"}).rows[0].captions == OPTIONS


def test_ids_in_the_caption_column_are_not_scored_by_default(test_data_directory):
    path = test_data_directory / "cases/caption-ids/grades.csv"
    with pytest.raises(ItmError, match="look like ids"):
        read_pairs(path, grade_column="agg_score")
    for notes in (read_pairs(path, {"caption": "caption"}).notes, read_manifest(path).notes):
        assert any("look like ids" in note for note in notes)
