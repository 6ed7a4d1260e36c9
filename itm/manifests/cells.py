"""Parsing of a single table cell or JSON field."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress

from itm.manifests.json_paths import flatten_lists
from itm.manifests.name_matching import is_image_cell, strip_caption_number
from itm.manifests.rows import format_quoted
from itm.manifests.source import Source

_STRING_LITERAL = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
# JSON and Python separate items with commas. NumPy uses only spaces, which Python would parse as concatenation.
_STRING_LIST = re.compile(rf"\[\s*(?:(?:{_STRING_LITERAL.pattern})(?:\s*,\s*|\s+|(?=\])))*+\]", re.DOTALL)
_NUMBER_LIST = re.compile(r"\[[\d\s,.]*\]")
# Thai, Chinese and Japanese have no spaces between words.
_TWO_WORDS = re.compile(r"[^\W\d_][,.]?\s+[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{2}")
_THOUSANDS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_CAPTION_KEYS = ("raw", "caption", "text")
CSV_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


def parse_text(source: Source, location: str, cell: object) -> str:
    """Parse a `cell` that must be a scalar."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, list | dict | bytes):
        raise source.build_error(location, f"expected text, got {format_quoted(cell)}. Write plain text there.")
    return _format_scalar(cell)


def _format_scalar(cell: object) -> str:
    if cell is None or cell != cell:  # pandas represents an empty cell as NaN.
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def parse_number(text: str) -> float:
    """Parse `text` with a decimal point or comma. Return NaN if it is invalid, or ambiguous like "1,200"."""
    with suppress(ValueError):
        if not _THOUSANDS_COMMA.fullmatch(text):
            return float(text.replace(",", "."))
    return math.nan


def collect_texts(column: Iterable[object]) -> list[str]:
    """Return the non-empty scalars in the cells of `column` and in their lists, as text."""
    items = (item for cell in column for item in flatten_lists(_parse_list(cell)))
    return list(filter(None, (_format_scalar(item) for item in items if not isinstance(item, dict | bytes))))


def is_sentence(value: str) -> bool:
    return _TWO_WORDS.search(value) is not None and not is_image_cell(value)


def parse_images(source: Source, location: str, cell: object) -> list[str]:
    """Parse a `cell` with one image name or a list of them. Hugging Face's Image feature has the name in `path`."""
    if isinstance(items := _parse_list(cell), list):
        return [name for item in items for name in parse_images(source, location, item)]
    name = cell.get("path", cell) if isinstance(cell, dict) else cell
    return [strip_caption_number(parse_text(source, location, name))]


def parse_captions(source: Source, location: str, cell: object) -> list[str]:
    """Parse a `cell` with one caption, a list of captions, or such a list serialized as text."""
    if isinstance(cell, str) and _STRING_LIST.fullmatch(cell.strip()):
        if (items := _parse_list(cell)) is cell:
            raise source.build_error(location, f"the list {format_quoted(cell)} cannot be parsed. Write it as JSON.")
        cell = items
    if isinstance(cell, list):
        return [parse_text(source, location, unwrap_caption(item)) for item in cell]
    return [caption] if (caption := parse_text(source, location, unwrap_caption(cell))) else []


def unwrap_caption(item: object) -> object:
    """Return the caption of an `item` such as {"raw": "A dog"}, and any other item unchanged."""
    return next((item[key] for key in _CAPTION_KEYS if key in item), item) if isinstance(item, dict) else item


def _parse_list(cell: object) -> object:
    """Return the list that `cell` serializes as text, and any other cell unchanged."""
    if isinstance(cell, str) and "[" in cell:
        if _NUMBER_LIST.fullmatch(cell.strip()):
            return re.findall(r"[\d.]+", cell)
        if _STRING_LIST.fullmatch(cell.strip()):
            with suppress(SyntaxError, ValueError):
                return [_parse_string_literal(item) for item in _STRING_LITERAL.findall(cell)]
    return cell


def _parse_string_literal(literal: str) -> str:
    try:
        return json.loads(literal, strict=False)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escapes, and keeps them.
            return ast.literal_eval(literal)
