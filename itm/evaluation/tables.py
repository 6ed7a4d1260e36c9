"""The rows and columns of a result's table. A result is what `evaluate --json` prints, with or without `--each`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pandas import DataFrame

DIRECTION_TITLES = {"i2t": "Image to text", "t2i": "Text to image"}
METRIC_TITLES = {"map_at_r": "mAP@R", "r_precision": "R-P", "r1": "R@1", "r5": "R@5", "r10": "R@10"}
METRIC_TITLES |= {"median_rank": "median", "map": "mAP"}
BENCHMARK_TITLES = {"eccv": "ECCV", "cxc": "CxC"}


class Column(NamedTuple):
    benchmark: str  # A value of `BENCHMARK_TITLES`, or "" for the split's own labels.
    direction: str  # "i2t", "t2i", or "" for a metric of both.
    metric: str

    @property
    def title(self) -> str:
        return " ".join(filter(None, self))


class Row(NamedTuple):
    name: str
    metrics: dict[str, Any]
    std: dict[str, Any] | None = None  # The standard deviation over seeds, if `metrics` is their mean.
    is_method: bool = False  # The row represents a method of a comparison, and not one of its runs or bases.
    is_full_split: bool = False  # The row has the metrics of the full split, and the main rows those of the folds.


def table(result: dict[str, Any]) -> "DataFrame":
    """Return a row for each score of `result`, and a column for each metric, as in `table(result)["i2t R@1"]`."""
    from pandas import DataFrame, Index  # This import is slow, and --json does not need it.

    rows = list_rows(result)
    values = [{column.title: value for column, value in flatten_metrics(row.metrics).items()} for row in rows]
    return DataFrame(values, index=Index([row.name for row in rows], name="Model"))


def list_rows(result: dict[str, Any]) -> list[Row]:
    """List each score of `result` after its bases, members or seeds. With folds, repeat them for the full split."""
    rows = list(_iter_comparison_rows(result) if "runs" in result else _iter_evaluation_rows(result))
    image_count = result.get("runs", [result])[0]["images"]
    return rows + [
        Row(
            f"{row.name}, all {image_count:,} images",
            row.metrics["whole"],
            row.std and row.std["whole"],
            row.is_method,
            True,
        )
        for row in rows
        if "whole" in row.metrics
    ]


def flatten_metrics(metrics: dict[str, Any]) -> dict[Column, float]:
    """Return the values of `metrics` that a table shows, in the order of its columns."""

    def flatten_directions(benchmark: str, values: dict[str, Any]) -> dict[Column, float]:
        return {
            Column(benchmark, direction, title): values[direction][key]
            for direction in DIRECTION_TITLES
            for key, title in METRIC_TITLES.items()
            if key in values.get(direction, ())
        }

    cells = {Column("", "", "accuracy"): metrics["accuracy"]} if "accuracy" in metrics else {}
    cells |= flatten_directions("", metrics) | {Column("", "", "rSum"): metrics["rsum"]}
    for key, title in BENCHMARK_TITLES.items():
        cells |= flatten_directions(title, metrics.get(key, {}))
    return cells


def _iter_evaluation_rows(result: dict[str, Any]) -> Iterator[Row]:
    name, members = result["protocol"]["model"], result.get("members", [])
    has_several_runs = len({member["run"] for member in members}) > 1
    yield from (Row(base["label"], base) for base in result["bases"] if base["label"] != name)
    for member in members:
        yield Row(f"{member['run']} ({member['model']})" if has_several_runs else member["model"], member)
    yield Row("ensemble" if has_several_runs else name, result)


def _iter_comparison_rows(result: dict[str, Any]) -> Iterator[Row]:
    runs = {run["run"]: run for run in result["runs"]}
    for method in result["methods"]:
        for path in method["runs"]:
            name = path if method["std"] else method["name"]
            yield from (Row(f"{name}, {base['label']}", base) for base in runs[path]["bases"])
            yield Row(name, runs[path], is_method=not method["std"])
        if method["std"]:
            yield Row(method["name"], method["mean"], method["std"], is_method=True)
