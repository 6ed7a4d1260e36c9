"""JSON Lines, JSON lists of records or arrays, JSON objects of columns, and JSON objects keyed by image name."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from itm.errors import format_list
from itm.manifests.header_detection import build_text_table
from itm.manifests.headers import find_candidates
from itm.manifests.name_matching import is_image_cell, is_image_name_or_id
from itm.manifests.records import from_annotations, from_objects
from itm.manifests.rows import format_quoted
from itm.manifests.source import Source
from itm.manifests.splits import is_standard_split
from itm.manifests.table import ParsedFile


def recognises(source: Source) -> bool:
    return bool(source.documents)


def read(source: Source) -> ParsedFile:
    root, items = source.json_object, source.documents
    if any(map(is_image_cell, root)) or _is_keyed_by_id(source, root):
        return _read_keyed_by_image(source, root)
    kind = "JSON Lines"
    if len(items) == 1 and isinstance(items[0][1], list):
        kind, items = "JSON list of records", [(f"record {number}", item) for number, item in enumerate(items[0][1], 1)]
    if all(isinstance(item, list) for _, item in items):
        lines = [(location, cells) for location, item in items if any(cells := list(map(_format_cell, item)))]
        return ParsedFile(tables=[build_text_table(source, "JSON arrays", lines)])
    if records := _transpose_columns(source, root):
        return from_objects(source, "JSON object of columns", enumerate_objects(source, "row", records))
    if root and all(is_image_name_or_id(key) and isinstance(value, dict) for key, value in root.items()):
        objects = ((f"entry {key!r}", {"key": key, **value}) for key, value in root.items())
        return from_objects(source, "JSON object of records", objects)
    lists = {key: value for key, value in root.items() if value and isinstance(value, list)}
    lists = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    has_image_key = find_candidates(source, [key for key in root if key not in lists], "image")
    has_caption_key = find_candidates(source, list(root), "caption")
    if lists and not (any(map(is_image_cell, root.values())) or (has_image_key and has_caption_key)):
        if len(lists) > 1:
            return _read_named_lists(source, lists)
        [(key, values)] = lists.items()
        objects_in_list = enumerate_objects(source, "record", values)
        return from_objects(source, f"JSON records under {format_quoted(key)}", objects_in_list)
    return from_objects(source, kind, (_require_object(source, location, item) for location, item in items))


def _format_cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_named_lists(source: Source, lists: dict[str, list[Any]]) -> ParsedFile:
    """Read `lists` of records that are named by split or by label. The name becomes a column."""
    column = "split" if all(map(is_standard_split, lists)) else "label"
    if column == "label" and not all(find_candidates(source, list(values[0]), "caption") for values in lists.values()):
        raise source.build_error(
            "", f"it has several lists of records ({format_list(lists)}). Save each to its own file."
        )
    items = [
        (key, *item) for key, values in lists.items() for item in enumerate_objects(source, f"{key} record", values)
    ]
    keys_by_location = {location: key for key, location, _ in items}

    def qualify_image_names(parsed: ParsedFile) -> None:
        rows = [(keys_by_location[row.location], row) for row in parsed.rows]
        pairs = {(image, key) for key, row in rows for image in row.images}
        has_classes = column == "label" and all(row.label is None for row in parsed.rows)
        if has_classes and len(pairs) > len({image for image, _ in pairs}):
            parsed.messages.append("Several lists use one image name, so each list's key is used as a directory.")
            parsed.rows = [row._replace(images=[name and f"{key}/{name}" for name in row.images]) for key, row in rows]

    objects = ((location, {column: key, **fields}) for key, location, fields in items if fields)
    parsed = from_objects(source, f"JSON lists of records, by {column}", objects)
    parsed.postprocess = qualify_image_names
    return parsed


def enumerate_objects(source: Source, noun: str, values: Iterable[object]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each of `values`, which must be JSON objects, with a location made of `noun` and its number."""
    return (_require_object(source, f"{noun} {number}", value) for number, value in enumerate(values, 1))


def _require_object(source: Source, location: str, value: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, dict):
        raise source.build_error(
            location, f'expected an object, got {format_quoted(value)}. Write it as {{"key": value, ...}}.'
        )
    return location, value


def _transpose_columns(source: Source, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the records of a `root` such as {"image": [...], ...} or pandas' {"image": {"0": ...}, ...}, or none."""
    columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in root.values()]
    if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return []
    images = [cell for index in find_candidates(source, list(root), "image") for cell in columns[index].values()]
    if not any(isinstance(cell, str) for cell in images):
        return []
    return [{name: column[row_key] for name, column in zip(root, columns, strict=True)} for row_key in columns[0]]


def _is_keyed_by_id(source: Source, root: dict[str, Any]) -> bool:
    """Match a `root` such as {"391895": ["a caption"]}. With records or image names as values, keys are row ids."""
    if not root or find_candidates(source, list(root), "caption") or not all(map(is_image_name_or_id, root)):
        return False
    items = (item for value in root.values() for item in (value if isinstance(value, list) else [value]))
    return not any(isinstance(item, dict | list) or is_image_cell(item) for item in items)


def _read_keyed_by_image(source: Source, root: dict[str, Any]) -> ParsedFile:
    annotations = [
        (f"entry {number}", {"image": name}, value if isinstance(value, dict) else {"caption": value})
        for number, (name, value) in enumerate(root.items(), 1)
    ]
    return from_annotations(source, "JSON object from image names to captions", annotations, {"image": "image"})
