"""Excel workbooks (.xlsx). Every visible sheet that contains a caption table is read."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from itm.errors import ItmError, format_list
from itm.manifests import limits
from itm.manifests.cells import parse_text
from itm.manifests.header_detection import Line, build_text_table, find_table_start
from itm.manifests.headers import find_candidates
from itm.manifests.name_matching import is_image_cell, is_image_name_or_id
from itm.manifests.source import Source
from itm.manifests.splits import is_standard_split
from itm.manifests.table import HEAD_ROW_COUNT, ParsedFile, Table, check_column_count


def recognises(source: Source) -> bool:
    return source.head.startswith(b"PK\x03\x04")


def read(source: Source) -> ParsedFile:
    try:
        _check_archive(source)
        sheets, hidden_names = _read_sheets(source)
    except ItmError:
        raise
    except Exception as error:  # openpyxl raises almost any exception for corrupt XML.
        raise source.build_error("", f"the workbook is corrupt ({error}). Save it again, as .xlsx or CSV.") from error
    names = [name for name, lines in sheets.items() if find_table_start(source, lines[:HEAD_ROW_COUNT])]
    tables = {name: build_text_table(source, f"sheet {name!r}", sheets[name]) for name in names or list(sheets)[:1]}
    # A legend with the header "name, description" resembles a caption table, but has no image names.
    tables = {name: table for name, table in tables.items() if _has_image_names(table)} or tables
    for name, table in tables.items():
        table.default_split = name if len(tables) > 1 and is_standard_split(name) else ""
    parsed = ParsedFile("Excel workbook", tables=list(tables.values()))
    if skipped := [name for name in sheets if name not in tables] + hidden_names:
        parsed.messages.append(
            f"Sheets that are hidden or have no image captions are not read: {format_list(skipped)}."
        )
    return parsed


def _has_image_names(table: Table) -> bool:
    indices = find_candidates(table.source, table.header, "image")
    return any(
        any(map(is_image_cell, record)) or any(is_image_name_or_id(str(record[index])) for index in indices)
        for _, record in table.records
    )


def _check_archive(source: Source) -> None:
    with zipfile.ZipFile(source.path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise source.build_error(
                "", "this is a zip archive, but not an Excel workbook. Unpack it, or save it as .xlsx or CSV."
            )
        size = sum(member.file_size for member in archive.infolist() if not member.filename.startswith("xl/media/"))
    if size > limits.MAX_FILE_BYTES:
        raise source.build_error(
            "", f"the workbook unpacks to {size:,} bytes, over the limit of {limits.MAX_FILE_BYTES:,}. Split the file."
        )


def _read_sheets(source: Source) -> tuple[dict[str, list[Line]], list[str]]:
    """Return the lines of each visible, non-empty sheet, and the names of the hidden sheets."""
    import openpyxl

    with (
        source.path.open("rb") as file,  # With a path, openpyxl would check the extension.
        warnings.catch_warnings(action="ignore"),  # Its warnings concern styles and other unused parts.
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        hidden = [sheet.title for sheet in book.worksheets if sheet.sheet_state != "visible"]
        sheets = {
            sheet.title: list(_iter_lines(source, sheet)) for sheet in book.worksheets if sheet.title not in hidden
        }
    for lines in sheets.values():  # A sheet does not store the empty cells at the end of a row.
        column_count = max((len(row) for _, row in lines), default=0)
        for _, row in lines:
            row.extend([""] * (column_count - len(row)))
    return {name: lines for name, lines in sheets.items() if lines}, hidden


def _iter_lines(source: Source, sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # The declared size may be too small, and rows beyond it would be lost.
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        location = f"sheet {sheet.title!r} row {row_number}"
        if row_number > limits.MAX_SHEET_ROWS:
            raise source.build_error(
                location, f"the sheet is over the limit of {limits.MAX_SHEET_ROWS:,} rows. Save it as CSV."
            )
        cell_count = max((index + 1 for index, cell in enumerate(row) if cell.value is not None), default=0)
        check_column_count(source, location, cell_count)
        if any(texts := [_format_cell(source, location, cell) for cell in row[:cell_count]]):
            yield location, texts


def _format_cell(source: Source, location: str, cell: Any) -> str:
    text = parse_text(source, location, cell.value)
    if isinstance(cell.value, str):
        return re.sub("_x000[AD]_", "\n", text).strip()  # openpyxl does not decode Excel's escape for a line break.
    if text.isdigit() and re.fullmatch("0+", cell.number_format):
        return text.zfill(len(cell.number_format))  # The id 7 may be displayed as 007.
    return text
