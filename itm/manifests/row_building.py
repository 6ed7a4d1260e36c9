"""Conversion of a table to rows."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from itm.errors import format_count, format_list
from itm.manifests import cells, row_labels
from itm.manifests.boxes import parse_boxes
from itm.manifests.columns import infer_columns
from itm.manifests.headers import normalize_header
from itm.manifests.multiple_choice import split_options
from itm.manifests.rows import Row, format_quoted
from itm.manifests.source import NO_COLUMN, Source
from itm.manifests.table import ColumnMapping, Table

_GROUP_HEADER = re.compile("id$|person|identity|group|product|sku|item|class|label|category|species|landmark")
_METADATA_HEADER = re.compile("width|height|size|annotat|worker|user|author|licen[sc]e|date|time|project|status|score")


def build_rows(table: Table) -> tuple[list[Row], str]:
    """Infer the columns of `table`, and return its rows and a description of the column mapping."""
    if not table.header:
        return [], table.kind
    source = table.source
    rejections = row_labels.apply_rejections(table)
    row_labels.extract_nested_negatives(table)
    mapping = infer_columns(table)
    table.check_records(mapping)
    rows = _parse_rows(table, mapping, rejections)
    if rows and not any(any(row.images) for row in rows):
        raise source.build_error(
            "", "no row has an image name. If the images are inside the table, save them as files and list their names."
        )
    if "group" not in source.columns and not source.keep_all_rows:
        _suggest_group_columns(table, rows, set(range(len(table.header))).difference(*mapping.values()))
    if rejections:
        rows = _report_rejections(table, rows, rejections)
    for role, verb in (("wrong", "contains"), ("label", "marks")):
        if mapping[role] and role not in source.columns:
            names = format_list(repr(table.get_title(index)) for index in mapping[role])
            table.messages.append(f"{names} {verb} negative captions. If not, give --{role}-column {NO_COLUMN}.")
    if len(mapping["image"]) == 2 and source.columns.get("wrong") != NO_COLUMN:
        table.messages.append(
            f"Each caption is a negative for its row's other image. If not, give --wrong-column {NO_COLUMN}."
        )
    roles = (f"{role}: {' + '.join(map(table.get_title, indices))}" for role, indices in mapping.items() if indices)
    return _prefix_subpath(table, rows) if table.subpath else rows, f"{table.kind} ({', '.join(roles)})"


def _parse_rows(table: Table, mapping: ColumnMapping, rejections: Mapping[str, object]) -> list[Row]:
    source, locations = table.source, [location for location, _ in table.records]
    is_paired = len(mapping["image"]) > 1

    def parse_column(index: int, parse: Callable[[Source, str, object], Any]) -> list[Any]:
        return list(map(parse, repeat(source), locations, table.get_column(index)))

    def parse_texts(indices: Sequence[int]) -> list[str]:
        return parse_column(indices[0], cells.parse_text) if indices else [""] * len(locations)

    def parse_ids(field_name: str) -> list[str]:
        name = table.id_columns.get(field_name)
        column = table.get_column(table.header.index(name)) if name in table.header else [""] * len(locations)
        return [cell.removesuffix(".0") if isinstance(cell, str) else "" for cell in column]  # pandas writes 7 as 7.0.

    def parse_lists(role: str, parse: Callable[[Source, str, object], list[str]]) -> Sequence[Sequence[str]]:
        columns = [parse_column(index, parse) for index in mapping[role]]
        if len(columns) < 2:
            return columns[0] if columns else [()] * len(locations)
        if source.keep_all_rows or (is_paired and role != "wrong"):  # An empty cell keeps its index.
            columns = [[items or [""] for items in column] for column in columns]
        return [list(chain(*items)) for items in zip(*columns, strict=True)]

    images = parse_lists("image", cells.parse_images)
    if mapping["folder"]:
        images = [
            [f"{directory.rstrip('/')}/{name}" if directory and name else name for name in names]
            for directory, names in zip(parse_texts(mapping["folder"]), images, strict=True)
        ]
    positives, negatives = parse_lists("caption", cells.parse_captions), parse_lists("wrong", cells.parse_captions)
    if mapping["caption"] == mapping["wrong"] and table.has_header:
        positives, negatives = split_options(table, mapping, positives)
    fields: list[Any] = [  # In the order of the fields of Row.
        locations,
        images,
        positives,
        negatives,
        _parse_labels(table, mapping["label"][0]) if mapping["label"] else repeat(None),
        parse_column(mapping["grade"][0], _parse_grade) if mapping["grade"] else repeat(None),
        repeat(is_paired),
        [split or table.default_split for split in parse_texts(mapping["split"])],
        parse_texts(mapping["group"]),
        parse_ids("image_id"),
        parse_ids("caption_id"),
    ]
    if source.keep_all_rows:
        boxes = parse_boxes(table, mapping["box"]) if mapping["box"] else repeat(None)
        fields += [table.to_dicts(), boxes, [location in rejections for location in locations]]
    return list(map(Row, *fields))


def _prefix_subpath(table: Table, rows: list[Row]) -> list[Row]:
    """Make the locations and image names of `rows`, and the messages of `table`, relative to the directory source."""
    directory = posixpath.dirname(table.subpath)
    table.messages = [f"{table.subpath}: {message}" for message in table.messages]
    table.warnings = [f"{table.subpath}: {message}" for message in table.warnings]
    return [
        row._replace(
            location=f"{table.subpath} {row.location}",
            images=[name and posixpath.join(directory, name) for name in row.images],
            cells={"folder": directory, **row.cells} if directory and row.cells else row.cells,
        )
        for row in rows
    ]


def _parse_labels(table: Table, index: int) -> list[bool | None]:
    name, values = table.get_title(index), list(map(row_labels.normalize_label, table.get_column(index)))
    meanings = row_labels.get_label_meanings(name)
    for (location, _), value in zip(table.records, values, strict=True):
        if value and value not in meanings:
            raise table.source.build_error(
                location,
                f"{name!r} is {format_quoted(value)}, expected 1 for a positive caption or 0 for a negative. "
                f"If the column means something else, give --label-column {NO_COLUMN}.",
            )
    return list(map(meanings.get, values))


def _parse_grade(source: Source, location: str, cell: object) -> float | None:
    text = cells.parse_text(source, location, cell)
    if text.lower() in ("", "nan"):
        return None
    if math.isfinite(grade := cells.parse_number(text)):
        return grade
    raise source.build_error(
        location, f"the grade {format_quoted(text)} is not a number such as 2.5 or 1200. Correct or clear the cell."
    )


def _report_rejections(table: Table, rows: list[Row], rejections: Mapping[str, list[str]]) -> list[Row]:
    """Add a message about `rejections`. Return `rows` without those whose nested captions were all rejected."""
    counts = Counter(key for keys in rejections.values() for key in keys)
    keys = format_list(map(repr, counts))
    if not table.source.keep_all_rows:
        rows = [row for row in rows if row.captions or row.wrong_captions or row.location not in rejections]
    if not rows:
        raise table.build_error(f"every row is marked as rejected, by {keys}. To read them, rename or remove that key.")
    effect = "excluded from the metrics" if table.source.keep_all_rows else "skipped"
    table.messages.append(
        f"{format_count(counts.total(), 'row')} marked as rejected by {keys}, {effect}: {format_list(rejections)}."
    )
    return rows


def _suggest_group_columns(table: Table, rows: list[Row], unassigned: set[int]) -> None:
    """Report the `unassigned` columns that give each image one value, which a few other images share."""
    suggestions = []
    for index in sorted(unassigned):
        name = normalize_header(table.names[index])
        if _METADATA_HEADER.search(name) or not table.sample_texts(index):
            continue
        column = zip((tuple(row.images[:1]) for row in rows), table.get_column(index), strict=True)
        pairs = {(image, cell) for image, cell in column if isinstance(cell, str | int | float) and cell != ""}
        image_count, value_count = len({image for image, _ in pairs}), len({value for _, value in pairs})
        has_small_groups = value_count > 2 and 2 <= image_count / value_count <= 20
        is_function_of_image = image_count == len(pairs) and 1 < value_count < image_count
        if is_function_of_image and (_GROUP_HEADER.search(name) or has_small_groups):
            suggestions.append(f"{table.get_title(index)!r} ({value_count:,} values for {image_count:,} images)")
    if suggestions:
        table.messages.append(
            f"Images share values of {format_list(suggestions, 3)}. "
            "If images with the same value show the same person or "
            "object, give that column to --group-column."
        )
