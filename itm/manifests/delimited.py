"""Text tables whose cells are separated by tabs, '|', ';' or ','."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from itm.errors import ItmError, format_count, format_list
from itm.manifests import limits
from itm.manifests.formula_escaping import unescape_formulas
from itm.manifests.header_detection import Line, build_text_table, find_table_start
from itm.manifests.name_matching import is_image_cell
from itm.manifests.rows import format_quoted
from itm.manifests.source import Source
from itm.manifests.table import HEAD_ROW_COUNT, ParsedFile

_SEPARATOR_NAMES = {"\t": "tabs", "|": "'|'", ";": "';'", ",": "','"}
_RARELY_QUOTED_SEPARATORS = "\t|"  # Scripts write these with a plain join, so a quote is often part of the caption.
_QUOTING_HINT = 'Put the full caption in double quotes, and write each quote inside it twice ("").'


def recognises(source: Source) -> bool:
    return True


def read(source: Source) -> ParsedFile:
    with _raise_field_size_limit():
        separator = _detect_separator(source)
        try:
            lines, messages, warnings = _parse_quoted_lines(source, separator)
        except ItmError:
            if separator not in _RARELY_QUOTED_SEPARATORS:
                raise
            rows = ((f"line {number}", line.split(separator)) for number, line in enumerate(source.lines, 1))
            lines = [(location, cells) for location, row in rows if any(cells := [cell.strip() for cell in row])]
            messages, warnings = ["The file's double quotes do not enclose cells, so they are kept."], []
    table = build_text_table(source, f"table separated by {_SEPARATOR_NAMES[separator]}", lines, separator)
    return ParsedFile(tables=[table], messages=messages, warnings=warnings)


@contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(limits.MAX_ROW_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _detect_separator(source: Source) -> str:
    """Select the separator that yields the earliest header or image name, or else that occurs in the most lines."""
    head = list(islice(filter(str.strip, source.lines), HEAD_ROW_COUNT))

    def score_separator(separator: str) -> tuple[bool, int, int]:
        rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in head)
        lines = [("", [cell.strip() for cell in row[: limits.MAX_COLUMNS]]) for row in rows]
        start = find_table_start(source, lines)
        return start is not None, -start[0] if start else 0, sum(len(row) > 1 for _, row in lines)

    separator = max(_SEPARATOR_NAMES, key=score_separator)
    if head and not score_separator(separator)[2]:
        raise source.build_error(
            "",
            f"found only one column, starting with {format_quoted(head[0])}. Give an image name and a caption on each "
            "row, separated by a comma, a tab, ';' or '|'. If each line is one caption, give the file of their image "
            "names with --names. Give a list of only names to --split NAME=FILE.",
        )
    return separator


def _strip_quote_padding(text: str, separator: str) -> str:
    """Remove the spaces after each closing quote in `text`, which a strict CSV reader rejects.

    Every quoted cell is matched, padded or not, so that no match starts inside one.
    """
    return re.sub(rf'(?m)((?:^|[{separator}]) *+"(?:[^"]|"")*+")(?: +(?=[{separator}]|$))?', r"\1", text)


def _parse_quoted_lines(source: Source, separator: str) -> tuple[list[Line], list[str], list[str]]:
    """Parse by CSV's rules, raising if an unbalanced quote merges rows. Also return messages and row warnings."""
    raw_lines = _strip_quote_padding(source.text, separator).split("\n")
    reader = csv.reader((line + "\n" for line in raw_lines), delimiter=separator, skipinitialspace=True, strict=True)
    lines, multiline_locations, warnings, messages = [], [], [], []
    line_number = 1
    try:
        for row in reader:
            location = f"line {line_number}"
            if reader.line_num > line_number:
                end = f"line {reader.line_num}"
                continuations = (line.split(separator) for cell in row for line in cell.split("\n")[1:])
                if inner_cells := [cell for cells in continuations if len(cells) > 1 for cell in cells]:
                    if separator in _RARELY_QUOTED_SEPARATORS or any(map(is_image_cell, inner_cells)):
                        raise source.build_error(location, f"a quote merges the rows up to {end}. {_QUOTING_HINT}")
                    warnings.append(f"{location}: a quoted cell extends to {end}, and may contain other rows")
                multiline_locations.append(location)
            if any(cells := [unescape_formulas(cell).strip() for cell in row]):
                lines.append((location, cells))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise source.build_error(
            f"line {line_number}", f"a double quote is not closed at its cell's end ({error}). {_QUOTING_HINT}"
        ) from None
    if multiline_locations:
        count = format_count(len(multiline_locations), "row")
        messages.append(f"{count} with a line break inside quotes: {format_list(multiline_locations)}.")
    if separator in _RARELY_QUOTED_SEPARATORS and re.search(f'(?m)(^|[{separator}]) *"', source.text):
        messages.append("The double quotes around cells are read as CSV quoting, and removed.")
    return lines, messages, warnings
