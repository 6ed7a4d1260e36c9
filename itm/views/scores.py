"""The results of `score` and `label`, as JSON values and as terminal text."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from itm.errors import format_count
from itm.views.results import escape_control_characters

if TYPE_CHECKING:
    from pandas import DataFrame

_JSON_COLUMNS = ("score", "confidence", "wrong_score", "wrong_confidence")
_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "auc": "ROC AUC",
    "text": "Text score",
    "image": "Image score",
    "group": "Group score",
    "kendall_tau_c": "Kendall's tau-c",
}


def _get_values(table: "DataFrame", column: str) -> list[Any]:
    """Return the values of `column`, with None for each empty cell."""
    return table[column].astype(object).where(table[column].notna(), None).tolist()


def to_json_dict(table: "DataFrame") -> dict[str, Any]:
    new_columns = table.attrs["columns"]
    values = {f"{name}s": _get_values(table, new_columns[name]) for name in _JSON_COLUMNS if name in new_columns}
    return values | table.attrs


def format_scored_rows(table: "DataFrame") -> str:
    """Format `table` with the new columns first, because they are narrow enough to align."""
    new_names = list(table.attrs["columns"].values())
    columns = [[name, *map(_format_cell, _get_values(table, name))] for name in new_names]
    widths = [max(map(len, column)) for column in columns]
    columns = [[cell.rjust(width) for cell in column] for column, width in zip(columns, widths, strict=True)]
    columns += [[name, *map(_format_cell, _get_values(table, name))] for name in table.columns if name not in new_names]
    return "\n".join(escape_control_characters("  ".join(row)) for row in zip(*columns, strict=True))


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_cell, value))}]"
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def format_score_summary(result: dict[str, Any]) -> str:
    protocol = result["protocol"]
    settings = [protocol["precision"], *(f"{key}={value}" for key, value in protocol["departures"].items())]
    settings += [f"unfinished: {protocol['unfinished']}"] if protocol["unfinished"] else []
    heading = f"{format_count(result['rows'], 'row')} scored by {protocol['model']} ({', '.join(settings)})"
    heading += f", {result['unscored']:,} with an empty score" if result["unscored"] else ""
    heading += f", {result['rejected']:,} rejected and excluded from the metrics" if result["rejected"] else ""
    lines = [heading]
    for key, case_count in result["judged"].items():
        baselines = f"chance {result['chance'][key]:.1f}"
        if key == "accuracy":
            baselines += f", the shorter caption {result['shorter_caption']:.1f}"
            baselines += f"; positive from a confidence of {result['threshold']}" if "threshold" in result else ""
        lines.append(f"{_METRIC_TITLES[key]:16}{result[key]:5.1f} on {format_count(case_count, 'case')} ({baselines})")
    return "\n".join(lines)


def format_labels(rows: list[dict[str, Any]]) -> str:
    width = max(len("label"), *(len(row["label"]) for row in rows))
    lines = [f"{row['confidence']:10.2f}  {row['label']:{width}}  {row['image']}" for row in rows]
    return "\n".join(map(escape_control_characters, [f"confidence  {'label':{width}}  image", *lines]))


def format_label_counts(rows: list[dict[str, Any]]) -> str:
    counts = Counter(row["label"] for row in rows).most_common()
    return "\n".join(["  images  label", *(f"{count:8,}  {escape_control_characters(name)}" for name, count in counts)])
