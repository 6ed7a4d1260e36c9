"""Tables of untyped text, such as CSV files and sheets, in which the header has to be located."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

from itm.errors import format_count, format_list
from itm.manifests.cells import is_sentence
from itm.manifests.headers import find_candidates, has_numeric_flag, is_standard_header
from itm.manifests.name_matching import is_id, is_image_cell
from itm.manifests.rows import format_quoted
from itm.manifests.source import Source
from itm.manifests.splits import is_standard_split
from itm.manifests.table import HEAD_ROW_COUNT, ColumnMapping, Record, Table

Line = tuple[str, list[str]]  # A location and its stripped cells.

_NUMBER_THEN_CAPTION = re.compile(r"\d+\s{2,}(\S.*)")


def find_table_start(source: Source, lines: Sequence[Line]) -> tuple[int, bool] | None:
    """Return the index in `lines` at which the table starts, below any title, and whether that line is a header."""
    has_numeric_flags = has_numeric_flag(source, "image") and has_numeric_flag(source, "caption")
    for index, (_, row) in enumerate(lines):
        if sum(map(bool, row)) < 2:
            continue
        if any(map(is_image_cell, row)):
            # A filled line directly above the first image name is a header, even if its names are not standard.
            previous = lines[index - 1][1] if index else []
            covers_images = all(name for name, cell in zip(previous, row, strict=False) if is_image_cell(cell))
            return (index - 1, True) if covers_images and sum(map(bool, previous)) > 1 else (index, False)
        if find_candidates(source, row, "image") and find_candidates(source, row, "caption"):
            precedes_images = any(is_image_cell(cell) for _, cells in lines[index + 1 : index + 2] for cell in cells)
            return index, not has_numeric_flags or any(map(is_standard_header, row)) or precedes_images
    return None


def _find_id_table_start(source: Source, lines: Sequence[Line]) -> tuple[int, bool] | None:
    """Find the start of a table of ids and captions that has no header: its first row resembles all the others."""
    rows = list(dropwhile(lambda row: sum(map(bool, row)) < 2, (row for _, row in lines)))
    has_named_flag = not all(has_numeric_flag(source, role) for role in source.flagged_roles)
    if not rows or any(map(is_standard_header, rows[0])) or has_named_flag:
        return None
    has_ids = any(all(map(is_id, column)) for column in zip(*rows, strict=False))
    return (len(lines) - len(rows), False) if has_ids and any(map(is_sentence, rows[0])) else None


def build_text_table(source: Source, kind: str, lines: Sequence[Line], separator: str = "") -> Table:
    """Build a table from the non-empty `lines` of a file or sheet, which may start with a title and a header."""
    if not lines:
        return Table(source, kind, [], [])
    head = lines[:HEAD_ROW_COUNT]
    start, has_header = find_table_start(source, head) or _find_id_table_start(source, head) or (0, True)
    (first_location, first_row), body = lines[start], lines[start + has_header :]
    messages = [] if has_header else [f"The table has no header: {first_location} is its first caption."]
    if has_header and has_numeric_flag(source, "image") and has_numeric_flag(source, "caption"):
        messages.append(f"{first_location} is read as the header: {format_list(map(format_quoted, first_row))}.")
    for location, row in lines[:start]:
        title = " ".join(row).strip()
        if not has_header and any(map(is_image_cell, re.split(r"[\s,;|]", title))):
            raise source.build_error(
                location, f"{format_quoted(title)} has no caption cell. Separate it as in the other rows."
            )
        messages.append(f"{location} is above the table and is not read: {format_quoted(title)}.")
    if repeats := [location for location, row in body if has_header and row == first_row]:
        messages.append(f"The header is repeated, and skipped, on {format_list(repeats)}.")
        body = [line for line in body if line[1] != first_row]
    header = list(first_row) if has_header else [""] * len(first_row)
    table = _TextTable(source, kind, header, [], first_location, has_header, messages)
    table.first_line, table.body, table.separator = lines[start], body, separator
    table.records = [(location, [*row, *[""] * (len(header) - len(row))]) for location, row in body]
    return table


@dataclass
class _TextTable(Table):
    """A table that keeps its unpadded lines, in order to detect missing and unquoted separators."""

    first_line: Line = ("", [])
    body: Sequence[Line] = ()
    separator: str = ""

    def check_records(self, mapping: ColumnMapping) -> None:
        self._check_cell_counts(mapping)
        if self.separator in (",", ";"):
            self._check_split_captions(mapping["caption"])
        for record in self.records:
            self._repair_missing_separator(mapping, record)

    def _check_cell_counts(self, mapping: ColumnMapping) -> None:
        """Raise for rows with extra cells, where a separator may have split a caption. Report rows with too few."""
        first_row, last_caption = self.first_line[1], max(mapping["caption"])
        used_count = min(len(first_row), 1 + max(index for indices in mapping.values() for index in indices))
        column_count = max(used_count, *(index + 1 for index, cell in enumerate(first_row) if cell))
        typical_count = max(len(first_row), min((len(row) for _, row in self.body), default=0))
        if long_lines := [
            (location, row)
            for location, row in self.body
            if any(row[column_count:]) or (len(row) > typical_count and column_count != last_caption + 1)
        ]:
            location, row = long_lines[0]
            raise self.source.build_error(
                location,
                f"the row has {len(row)} cells and the table {format_count(column_count, 'column')}: "
                f"{format_list(map(format_quoted, row))}. Put a caption that contains the separator in double "
                "quotes, or "
                f"give the column a header.{_format_further_locations(long_lines)}",
            )
        self.warnings += [
            f"{location}: the row has {len(row)} of {column_count} cells, so its caption may be another column's"
            for location, row in self.body
            if last_caption < len(row) < column_count
        ]

    def _check_split_captions(self, caption_indices: list[int]) -> None:
        """Detect captions that an unquoted separator has split, with the remainder filling the next column.

        The evidence is a space after the separator, in a line whose preceding separator has none.
        """
        spaced, lines, problems = f"{self.separator} ", [self.first_line, *self.body], []
        for location, row in lines:
            raw_line = self.source.lines[int(location.removeprefix("line ")) - 1]
            for index in caption_indices if spaced in raw_line else ():
                caption, remainder = [*row[index : index + 2], "", ""][:2]
                before, match, _ = raw_line.partition(f"{caption}{spaced}{remainder}")
                is_valid_cell = is_image_cell(remainder) or is_standard_split(remainder)
                if match and caption and remainder and not before.endswith(spaced) and not is_valid_cell:
                    problem = f"{format_quoted(caption)} seems to be truncated before {format_quoted(remainder)}"
                    problems.append((location, problem))
        if not problems or problems[0][0] == self.first_line[0]:  # The first line shows the file's spacing style.
            return
        location, problem = problems[0]
        message = (
            f"the caption {problem}. Put the full caption in double quotes or, if that is another cell, delete the "
            f"space before it.{_format_further_locations(problems)}"
        )
        captions = (row[index] for _, row in lines for index in caption_indices if index < len(row))
        if not any(self.separator in caption for caption in captions):  # Otherwise the file's writer does quote.
            raise self.source.build_error(location, message)
        self.messages.append(f"{location}: {message}")

    def _repair_missing_separator(self, mapping: ColumnMapping, record: Record) -> None:
        """Repair a `record` with no separator after its caption number, as in Kaggle's Flickr30K table."""
        (location, row), index = record, mapping["caption"][0]
        is_caption_missing = mapping["image"][-1] < index - 1 < len(row) - 1 and not any(row[index:])
        if is_caption_missing and (match := _NUMBER_THEN_CAPTION.fullmatch(str(row[index - 1]))):
            row[index] = match[1]
            self.messages.append(
                f"{location} has no separator before its caption, which is read as {format_quoted(match[1])}."
            )


def _format_further_locations(items: Sequence[tuple[str, object]]) -> str:
    return f" The same applies to {format_list(location for location, _ in items[1:])}." if items[1:] else ""
