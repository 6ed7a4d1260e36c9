"""An evaluation, or a comparison, as one HTML file that embeds its charts and thumbnails."""

import base64
import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from itm.errors import ItmError
from itm.evaluation import tables
from itm.evaluation.benchmark import Evaluation
from itm.evaluation.error_analysis import Query, rank_queries
from itm.files.outputs import MARKER
from itm.files.writing import write_bytes
from itm.progress import log
from itm.runs.model import Model
from itm.search.image_files import ImageFiles, encode_thumbnail
from itm.views import charts, recall_tables
from itm.views.plot_style import TEMPLATES

WORST_QUERY_COUNT = 8  # Per direction.
NEGATIVE_COUNT = 4  # Per query.
THUMBNAIL_SIZE = 240
CURVE_LIMITS = {"Training loss": math.inf, "Validation rSum": 600}  # The upper limit of each training chart.
NETWORK_WEIGHT_KEYS = {"head_weight", "global_weight", "word_weight"}  # The weights of the head and the towers.


class Report:
    """Collects the ranks and worst queries of each evaluation, so that no score matrix has to stay in memory."""

    def __init__(self, image_directory: Path | None = None) -> None:
        """Take thumbnails from `image_directory`, or from where the store's images were extracted."""
        self.image_directory = image_directory
        self.models: list[Model] = []
        self.sections: list[dict[str, Any]] = []
        self.thumbnail_errors: list[str] = []

    def add_evaluation(self, evaluation: Evaluation) -> None:
        """Add a section with the rank distributions and the worst queries of `evaluation`."""
        split, get_image = evaluation.split, self._make_image_getter(evaluation)
        by_image, by_caption = rank_queries(evaluation.scores, evaluation.folds)

        def describe_caption_query(query: Query) -> dict[str, Any]:
            results = [{"image": get_image(row), "score": score} for row, score in query.results]
            return {"caption": split.captions[query.index], "rank": query.rank, "results": results}

        def describe_image_query(query: Query) -> dict[str, Any]:
            rows = [query.index, *(int(split.caption_image_indices[column]) for column, _ in query.results[1:])]
            results = [
                {"caption": split.captions[column], "image": get_image(row), "score": score}
                for row, (column, score) in zip(rows, query.results, strict=True)
            ]
            return {"rank": query.rank, "results": results}

        limits = WORST_QUERY_COUNT, NEGATIVE_COUNT
        protocol = evaluation.summary["protocol"]
        self.models += evaluation.models
        self.sections.append(
            {
                "name": ", ".join(str(model.path) for model in evaluation.models) or protocol["model"],
                "shortlist": protocol["shortlist"],
                "rank_charts": {
                    title: _to_data_url(charts.draw_rank_histogram(direction.ranks.numpy(), title))
                    for title, direction in zip(tables.DIRECTION_TITLES.values(), (by_image, by_caption), strict=True)
                },
                "caption_queries": list(map(describe_caption_query, by_caption.iter_worst_queries(*limits))),
                "image_queries": list(map(describe_image_query, by_image.iter_worst_queries(*limits))),
            }
        )

    def write(self, summary: dict[str, Any], path: Path) -> None:
        """Write the report to `path`. `summary` is what `evaluate --json` prints, with or without `--each`."""
        interval_charts = {}
        if "runs" in summary:
            title = f"Comparison on {summary['runs'][0]['protocol']['split']}"
            rows = tables.list_rows(summary)
            runs = {row.name: row.metrics for row in rows if "intervals" in row.metrics}
            interval_charts = {
                name: _to_data_url(charts.draw_recalls(runs, key, name))
                for key, name in tables.DIRECTION_TITLES.items()
            }
        else:
            metric = f"accuracy {summary['accuracy']:.1f} %" if "accuracy" in summary else f"rSum {summary['rsum']:.1f}"
            title = f"{summary['protocol']['model']} on {summary['protocol']['split']}: {metric}"
        training_heading = "Training"
        if len(self.models) == 1 < len(self.sections):  # The others are score files, and one curve has no legend.
            training_heading += f" of {self.models[0].path}"
        page = TEMPLATES.get_template("report.html").render(
            marker=MARKER,
            title=title,
            runs=[section["name"] for section in self.sections],
            directions=_build_recall_tables(summary),
            notes=recall_tables.list_notes(summary),
            tables={name: recall_tables.format_evaluation(summary, name.lower()) for name in ("Markdown", "LaTeX")},
            charts={
                "Recalls and their intervals": interval_charts,
                training_heading: _draw_training_charts(self.models),
            },
            sections=self.sections,
            thumbnail_errors=self.thumbnail_errors,
        )
        write_bytes(Path(path), page.encode(errors="backslashreplace"))
        if self.thumbnail_errors:
            log.warning(f"{path} is missing thumbnails. {self.thumbnail_errors[0]}")

    def _make_image_getter(self, evaluation: Evaluation) -> Callable[[int], object]:
        """Return a function from a row of `evaluation` to the image's name and its thumbnail, if the file exists."""

        @cache
        def get_image_files() -> ImageFiles:
            return ImageFiles(evaluation.dataset, self.image_directory)

        @cache
        def get_image(row: int) -> dict[str, str | None]:
            name = evaluation.split.images[row]
            try:
                return {
                    "name": name,
                    "data": _to_data_url(encode_thumbnail(get_image_files().get_path(name), THUMBNAIL_SIZE), "jpeg"),
                }
            except ItmError as error:
                self.thumbnail_errors.append(str(error))
                return {"name": name, "data": None}

        return get_image


def _build_recall_tables(summary: dict[str, Any]) -> dict[str, Any]:
    """Build a table for each benchmark and direction of `summary`, so that a narrow screen can stack them.

    A cell is a value and an optional second line, with its interval or its standard deviation over seeds.
    """
    tables_by_title = {}
    for table, direction in product(recall_tables.build_tables(tables.list_rows(summary)), tables.DIRECTION_TITLES):
        overall_metric = "accuracy" if direction == "i2t" else "rSum"
        columns = [
            column for column in table.columns if direction == column.direction or overall_metric == column.metric
        ]
        rows = []
        for row, cells in table.rows:
            bounds: dict[tables.Column, Any] = {}
            if "intervals" in row.metrics:
                bounds = tables.flatten_metrics(row.metrics["intervals"])
            row_cells = [
                (cell.value, "{:.1f}–{:.1f}".format(*bounds[column]) if column in bounds else cell.std)
                for column, cell in zip(table.columns, cells, strict=True)
                if column in columns
            ]
            is_result = row.is_method if "runs" in summary else bool(bounds)
            rows.append({"name": row.name, "cells": row_cells, "is_result": is_result and not row.is_full_split})
        title = ": ".join(filter(None, (table.benchmark, tables.DIRECTION_TITLES[direction])))
        tables_by_title[title] = {"columns": [column.metric for column in columns], "rows": rows}
    return tables_by_title


def _draw_training_charts(models: Sequence[Model]) -> dict[str, str]:
    """Draw the curves of each member of `models` whose score includes a network that was trained in epochs."""
    series: dict[str, dict[str, list[tuple[float, float]]]] = {title: {} for title in CURVE_LIMITS}
    for model in models:
        titles, weights = model.titles, model.weights
        names = [
            member.name
            for member in model.config.members
            if member.terms is None or weights[member.name].keys() & NETWORK_WEIGHT_KEYS
        ]
        has_unique_titles = len(set(titles.values())) == len(titles)
        for record in model.run.read_metrics() if model.run else ():
            if (name := record["model"]) not in names:
                continue
            title = titles[name] if has_unique_titles else f"{titles[name]} {names.index(name) + 1}"
            label = title if len(models) == 1 else f"{model.path} ({title})"
            values = record.get("loss"), record.get("val", {}).get("rsum")
            for curves, value in zip(series.values(), values, strict=True):
                if value is not None and math.isfinite(value):
                    curves.setdefault(label, []).append((record["epoch"], value))
    return {
        title: _to_data_url(charts.draw_curves(curves, title, CURVE_LIMITS[title]))
        for title, curves in series.items()
        if curves
    }


def _to_data_url(data: bytes, media_subtype: str = "svg+xml") -> str:
    return f"data:image/{media_subtype};base64,{base64.b64encode(data).decode()}"
