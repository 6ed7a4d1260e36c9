"""Columns that restrict a row's captions to a box of its image."""

import math
import re
from collections.abc import Sequence

from itm.errors import format_list
from itm.manifests.cells import parse_number
from itm.manifests.headers import normalize_header
from itm.manifests.json_paths import flatten_lists
from itm.manifests.rows import Box, format_quoted
from itm.manifests.source import NO_COLUMN
from itm.manifests.table import Table

_PREFIXES = ("bbox", "box", "boundingbox", "crop", "roi", "region")
_SIZE_LAYOUTS = ("x y w h", "x y width height", "left top width height")
_CORNER_LAYOUTS = ("x1 y1 x2 y2", "x0 y0 x1 y1", "xmin ymin xmax ymax", "left top right bottom")
_LIST_HEADER = re.compile(r"(b|bounding|crop)?box(es)?|crop|roi")
_HINT = "give --box-column a column or a path with x, y, width and height in pixels, such as '[x,y,w,h]'"


def infer_box_columns(table: Table) -> list[int]:
    """Return the four columns of `table` that unambiguously give a box in pixels. Report any other box as unused."""
    if "box" in table.source.columns:
        return []
    indices_by_name = {normalize_header(name): index for index, name in enumerate(table.names)}
    candidates = [[index] for index, name in enumerate(table.header) if _LIST_HEADER.fullmatch(normalize_header(name))]
    for prefix in (*_PREFIXES, ""):
        for layout in (*_SIZE_LAYOUTS, *_CORNER_LAYOUTS):
            indices = [indices_by_name[name] for key in layout.split() if (name := prefix + key) in indices_by_name]
            if len(indices) < 4:
                continue
            values = [value for index in indices for value in table.sample_texts(index)]
            is_in_pixels = not all(re.fullmatch(r"0?[.,]\d+|[01]([.,]0*)?", value) for value in values)
            if prefix and is_in_pixels and table.source.keep_all_rows:
                table.messages.append(
                    f"Each image is cropped to {_format_names(table, indices)}. "
                    f"To score the full images, give --box-column {NO_COLUMN}."
                )
                return indices
            candidates.append(indices)
    if candidates:
        hint = f" To crop, {_HINT}." if table.source.keep_all_rows else ""
        table.messages.append(
            f"The box in {_format_names(table, candidates[0])} is not used: captions apply to the full image.{hint}"
        )
    return []


def _format_names(table: Table, indices: Sequence[int]) -> str:
    return format_list(repr(table.get_title(index)) for index in indices)


def parse_boxes(table: Table, indices: Sequence[int]) -> list[Box | None]:
    """Parse each record's box from `indices`: four columns, or one column of x, y, width and height."""
    has_size = len(indices) == 1 or normalize_header(table.names[indices[2]]).endswith(("w", "width"))
    boxes: list[Box | None] = []
    for (location, _), *box_cells in zip(table.records, *map(table.get_column, indices), strict=True):
        values = list(map(str, flatten_lists(box_cells)))
        values = re.findall(r"[^\s,;\[\]()]+", values[0]) if len(values) == 1 else values
        if not any(values):
            boxes.append(None)
            continue
        left, top, right, bottom = map(parse_number, values) if len(values) == 4 else [math.nan] * 4
        box = (left, top, left + right, top + bottom) if has_size else (left, top, right, bottom)
        if not all(map(math.isfinite, box)):
            raise table.source.build_error(
                location,
                f"expected four numbers in {_format_names(table, indices)}, got {format_quoted(values)}. "
                f"Write them without units or thousands separators, or give --box-column {NO_COLUMN}.",
            )
        boxes.append(box)
    return boxes
