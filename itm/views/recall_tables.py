"""Recall tables as text, Markdown or LaTeX. A result is what `evaluate --json` prints, with or without `--each`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from itm.evaluation.tables import DIRECTION_TITLES, Column, Row, flatten_metrics, list_rows
from itm.views.results import escape_control_characters

Result = dict[str, Any]
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)


class Cell(NamedTuple):
    value: str = ""
    std: str = ""  # "± 0.4" for a mean over seeds.
    is_best: bool = False

    def format_text(self, bold_template: str = "{}") -> str:
        return f"{bold_template.format(self.value) if self.is_best else self.value} {self.std}".strip()


@dataclass(frozen=True)
class Table:
    benchmark: str  # The `Column.benchmark` of all its columns.
    columns: list[Column]
    rows: list[tuple[Row, list[Cell]]]


def format_evaluation(result: Result, style: str = "text") -> str:
    """Format `result` in `style`. In Markdown and LaTeX, a comparison has only one row for each method."""
    rows = [row for row in list_rows(result) if row.is_method or style == "text" or "runs" not in result]
    return _FORMATTERS[style](build_tables(rows), [escape_control_characters(note) for note in list_notes(result)])


def build_tables(rows: Sequence[Row]) -> list[Table]:
    """Format `rows` as one table for each benchmark, and mark the best method in each column."""
    row_values = [flatten_metrics(row.metrics) for row in rows]

    def format_cell(row: Row, values: dict[Column, float], column: Column) -> Cell:
        if column not in values:
            return Cell()
        competing_values = [
            other_values[column]
            for other_row, other_values in zip(rows, row_values, strict=True)
            if other_row.is_method and other_row.is_full_split == row.is_full_split and column in other_values
        ]
        select_best, text = min if column.metric == "median" else max, f"{values[column]:.1f}"
        is_best = row.is_method and len(competing_values) > 1 and text == f"{select_best(competing_values):.1f}"
        return Cell(text, f"± {flatten_metrics(row.std)[column]:.1f}" if row.std else "", is_best)

    tables, all_columns = [], dict.fromkeys(column for values in row_values for column in values)
    for benchmark, group in groupby(all_columns, lambda column: column.benchmark):
        columns = list(group)
        table_rows = [
            (row, [format_cell(row, values, column) for column in columns])
            for row, values in zip(rows, row_values, strict=True)
            if not values.keys().isdisjoint(columns)
        ]
        tables.append(Table(benchmark, columns, table_rows))
    return tables


def list_notes(result: Result) -> list[str]:
    """List the sentences that follow the table of `result`: intervals, keyword mAP, chance level and protocol."""
    runs = result.get("runs", [result])
    if "runs" in result:
        notes = _describe_differences(result)
    else:
        notes = [f"rSum {result['rsum']:.1f}, {_format_interval(result['intervals']['rsum'], '.1f')}."]
    notes += [_describe_keywords(run) for run in runs if run["keywords"]]
    chance = runs[0]["chance"]
    notes.append(
        f"By chance, rSum would be {chance['rsum']:.1f}, with an R@1 of {chance['i2t']['r1']:.1f} from image to text "
        f"and {chance['t2i']['r1']:.1f} from text to image."
    )
    if "eccv" in runs[0]:
        notes.append("ECCV Caption and CxC rank the full split, and count more positives. R-P is R-Precision.")
    paths_by_protocol: dict[str, list[str]] = {}
    for run in runs:
        paths_by_protocol.setdefault(_describe_protocol(run), []).append(run.get("run", ""))
    return notes + [
        f"Protocol{' of ' + ', '.join(paths) if len(paths_by_protocol) > 1 else ''}: {protocol}."
        for protocol, paths in paths_by_protocol.items()
    ]


def _describe_differences(result: Result) -> list[str]:
    conclusions = {
        True: " over seeds and test images: significant",
        False: " over seeds and test images: not significant",
        None: "",
    }
    notes = [
        f"{difference['method']} against {difference['against']}: rSum {difference['rsum']:+.1f}, "
        f"{_format_interval(difference['interval'], '+.1f')}{conclusions[difference['significant']]}."
        for difference in result["differences"]
    ]
    if notes and (names := [method["name"] for method in result["methods"] if not method["covers_seeds"]]):
        notes.append(
            f"ONE SEED: {', '.join(names)}. An interval with such a row omits its variation between training seeds, "
            "so it cannot show that one method is better."
        )
    if seed_counts := [f"{len(method['runs'])} seeds for {method['name']}" for method in result["seeds"]]:
        notes.append(f"A value after ± is the standard deviation over {'; '.join(seed_counts)}.")
    return notes


def _describe_keywords(result: Result) -> str:
    keywords, run_label = result["keywords"], f" of {result['run']}" if "run" in result else ""
    base = "" if keywords["base"] is None else f" ({result['base']['label']}: {keywords['base']:.1f})"
    queries = "1 short query" if keywords["queries"] == 1 else f"{keywords['queries']} short queries"
    return f"Keyword mAP{run_label} {keywords['map']:.1f}{base}, on {queries} made from the captions."


def _format_interval(bounds: Sequence[float], format_spec: str) -> str:
    low, high = (format(bound, format_spec) for bound in bounds)
    return f"95 % interval {low} to {high}" if low != high else "equal in every bootstrap sample"


def _describe_protocol(result: Result) -> str:
    """Describe in one sentence how the metrics of `result` were measured."""
    from itm.evaluation.protocol import format_leaks  # This imports torch.

    protocol = result["protocol"]
    clauses = [
        f"{protocol['split']} split of {protocol['store']}, "
        f"{result['images']:,} images and {result['captions']:,} captions",
        protocol["groups"] and f"{protocol['groups']:,} groups",
        protocol["missing"] and f"{protocol['missing']:,} missing images omitted",
        protocol["trained_on"] and f"NOT HELD OUT: the model was trained on {protocol['trained_on']:,} of these images",
        protocol["leaks"] and f"LEAKS: {format_leaks(protocol['leaks'], protocol['split'])}",
        protocol["folds"] > 1 and f"mean of {protocol['folds']} folds of {protocol['gallery']:,} images",
        *(_list_model_clauses(protocol) if protocol["recipe"] else ["scores computed outside itm evaluate"]),
    ]
    return "; ".join(filter(None, clauses))


def _list_model_clauses(protocol: dict[str, Any]) -> list[str]:
    departures = ", ".join(f"{key}={value}" for key, value in protocol["departures"].items())
    recipe = f"{protocol['recipe']} recipe" + (f", with {departures}" if departures else "")
    first_pass = f"{protocol['first_pass']}, with close pairs in " if protocol["first_pass"] else ""
    return [
        f"shortlist of {protocol['shortlist']}" if protocol["shortlist"] else "every pair scored",
        f"{protocol['model']}, {'ensemble' if protocol['ensemble'] else 'single model'}",
        departures if protocol["recipe"] == "zero-shot" else recipe,
        "OUTDATED: the store's train or val split changed after training" if protocol["data_changed"] else "",
        f"NOT FINISHED: {protocol['unfinished']}" if protocol["unfinished"] else "",
        f"text: {protocol['text']}",
        f"regions: {protocol['features']}",
        first_pass + protocol["precision"],
    ]


def _tabulate_rows(rows: list[list[str]], headers: list[str], table_format: str) -> str:
    from tabulate import tabulate

    alignments = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, table_format, disable_numparse=True, colalign=alignments)


def _format_as_text(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        headers = [table.benchmark and f"\n{table.benchmark}"]
        headers += [f"{column.direction}\n{column.metric}" for column in table.columns]
        rows = [
            [escape_control_characters(row.name), *(cell.format_text() for cell in cells)] for row, cells in table.rows
        ]
        blocks.append(_tabulate_rows(rows, headers, "plain"))
    return "\n\n".join([*blocks, "\n".join(notes)])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", escape_control_characters(text))


def _format_as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        rows = [
            [_escape_markdown(row.name), *(cell.format_text("**{}**") for cell in cells)] for row, cells in table.rows
        ]
        blocks.append(_tabulate_rows(rows, ["Model", *(column.title for column in table.columns)], "pipe"))
    return "\n\n".join([*blocks, *map(_escape_markdown, notes)])


def _format_as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Format `tables` as `tabular` environments that need no package, after `notes` as comments."""
    blocks = []
    for table in tables:
        spans = [""]
        for direction, columns in groupby(table.columns, lambda column: column.direction):
            title = ": ".join(filter(None, (table.benchmark, DIRECTION_TITLES.get(direction))))
            spans.append(title and rf"\multicolumn{{{len(list(columns))}}}{{c}}{{{title}}}")
        rows = [spans, ["Model", *(column.metric for column in table.columns)]]
        for row, cells in table.rows:
            texts = (cell.format_text(r"\textbf{{{}}}").replace("±", r"$\pm$") for cell in cells)
            rows.append([escape_control_characters(row.name).translate(_LATEX_ESCAPES), *texts])
        lines = [" & ".join(texts) + r" \\" for texts in rows]
        lines = [rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}", *lines[:2], r"\hline", *lines[2:]]
        blocks.append("\n".join([*lines, r"\end{tabular}"]))
    return "\n".join([*(f"% {note}" for note in notes), "\n\n".join(blocks)])


_FORMATTERS: dict[str, Callable[[Sequence[Table], Sequence[str]], str]] = {
    "text": _format_as_text,
    "markdown": _format_as_markdown,
    "latex": _format_as_latex,
}
