"""Format detection by content. A format is a module in FORMATS with the functions `recognises` and `read`."""

import re
from collections.abc import Callable
from typing import Protocol

from itm.errors import ItmError
from itm.manifests import (
    coco,
    dataframe,
    delimited,
    imagefolder,
    json_records,
    karpathy,
    lines,
    parquet,
    sidecars,
    token_file,
    workbook,
)
from itm.manifests.row_building import build_rows
from itm.manifests.source import Source
from itm.manifests.table import ParsedFile
from itm.manifests.validation import normalize_rows


class Format(Protocol):
    def recognises(self, source: Source) -> bool: ...
    def read(self, source: Source) -> ParsedFile: ...


FORMATS: list[Format] = [  # The first format that recognizes a source reads it.
    dataframe,
    lines,
    imagefolder,
    sidecars,
    workbook,
    parquet,
    coco,
    karpathy,
    json_records,
    token_file,
    delimited,
]

_ERRORS_BY_SIGNATURE = {
    rb"version https://git-lfs|# xet version": (
        "this is a large-file pointer that a clone created instead of the data. "
        "Fetch the file itself (git lfs pull), or download it from the site."
    ),
    rb"(?i)\s*<(!doctype html|html)": "this is a web page, as from a failed download. Download the raw file.",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "this file is compressed. Unpack it first.",
    rb"(?s).{257}ustar( {2})?\0|7z\xbc\xaf|Rar!\x1a": (
        "this is an archive. Unpack it (a tar file with `tar xf`), and give the caption file inside. For a WebDataset "
        "shard, which has x.txt beside each x.jpg, give the unpacked directory."
    ),
    rb"ARROW1\0|\xff{4}.{1,2}\0\0|\x80[\x02-\x05]|\x93NUMPY|\x89HDF|SQLite format 3": (
        "this is a binary data file (Arrow, pickle, NumPy, HDF5 or SQLite). Load it with the program that wrote it, "
        "and save the captions as Parquet, CSV or JSON Lines."
    ),
    rb"\xd0\xcf\x11\xe0": "this is an old (.xls) or password-protected Office file. Save it as plain .xlsx or CSV.",
    rb"\xff\xd8\xff|\x89PNG": "this is an image. Give the file that contains the captions.",
    rb"\{\\rtf": "this is rich text (RTF). Save it as plain text.",
}


def read_source(source: Source, reader: Callable[[Source], ParsedFile] | None = None) -> ParsedFile:
    """Parse `source` with `reader` or else by its format, and convert its tables to normalized rows."""
    try:
        if source.frame is None:
            _check_file_type(source)
        parsed = (reader or next(candidate for candidate in FORMATS if candidate.recognises(source)).read)(source)
    except OSError as error:
        raise ItmError(f"Cannot read {error.filename or source.path}: {error.strerror}. Check the path.") from error
    if source.flagged_roles and parsed.rows:
        flag = f"--{min(source.flagged_roles)}-column"
        raise source.build_error("", f"{flag} is for tables, and this is not one. Omit the flag.")
    descriptions, table_messages = [], []
    for table in parsed.tables:
        rows, description = build_rows(table)
        parsed.rows += rows
        parsed.warnings += table.warnings
        table_messages += table.messages
        descriptions.append(description)
        table.records = []  # This frees the cells before the rows are copied.
    parsed.messages[:0] = table_messages
    summary = "; ".join(descriptions[:3]) + ("; ..." if descriptions[3:] else "")
    parsed.kind = ": ".join(filter(None, (parsed.kind, summary)))
    if parsed.postprocess:
        parsed.postprocess(parsed)
    parsed.rows = normalize_rows(source, parsed.rows)
    return parsed


def _check_file_type(source: Source) -> None:
    if source.path.is_file():
        for signature, message in _ERRORS_BY_SIGNATURE.items():
            if re.match(signature, source.head):
                raise source.build_error("", message)
    elif source.path.exists() and not source.path.is_dir():
        raise source.build_error("", "this is a pipe or a device. Save the captions to a file.")
