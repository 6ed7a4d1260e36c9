"""CSV output of `score` and `label`.

A CSV file cannot carry a marker, so the digest of each output is recorded in the user's cache directory. An existing
file is replaced only while its digest is recorded, which also protects an output that the user has edited.
"""

import csv
import hashlib
import io
import json
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from pandas import DataFrame

from itm.errors import ItmError
from itm.files.caches import get_cache_directory
from itm.files.outputs import check_output_file
from itm.files.reading import compute_sha256
from itm.files.writing import create_private_directory, open_atomically, write_bytes
from itm.manifests.formula_escaping import escape_formulas


class _OutputChangedError(Exception):
    """Another program wrote the output path while the command ran."""


def check_csv_path(path: Path, inputs: Iterable[object]) -> None:
    """Raise before any work if `path` cannot be written. Items of `inputs` that are not paths are ignored."""
    if path.suffix.lower() != ".csv":
        raise ItmError(f"Cannot write {path}: its name must end in .csv.")
    input_paths = [Path(source) for source in inputs if isinstance(source, str | os.PathLike)]
    if not _get_recorded_digest(path) or any(source.exists() and path.samefile(source) for source in input_paths):
        check_output_file(path, input_paths)


def write_csv(path: Path, table: DataFrame) -> None:
    """Write `table` to `path`, keeping the permissions of the file that it replaces.

    If `path` was created or edited since `check_csv_path`, it is left unchanged: the table is saved under another
    name, and an error gives that name.
    """
    data, target = _serialize_table(table), path.resolve()
    try:
        _replace_output(target, data, permission_source=target)
    except _OutputChangedError:
        fallback = target.with_stem(f"{target.stem[:50]}.{os.urandom(4).hex()}")
        _replace_output(fallback, data, permission_source=target)
        raise ItmError(
            f"{path} was created or edited while this command ran, so it is not overwritten. "
            f"The result is in {fallback}."
        ) from None


def _replace_output(path: Path, data: bytes, permission_source: Path) -> None:
    # Both digests are recorded before the rename, so that the output is recognized wherever the process is killed.
    digests = f"{hashlib.sha256(data).hexdigest()}\n{_get_recorded_digest(path)}"
    with suppress(ItmError):  # With a read-only cache, the next command does not replace the file.
        create_private_directory(_get_record_path(path).parent)
        write_bytes(_get_record_path(path), digests.encode())
    with open_atomically(path) as file:
        _copy_permissions(permission_source, file)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # Syncing is slow, so it precedes the final check.
        if path.exists() and not (path.is_file() and (not path.stat().st_size or _get_recorded_digest(path))):
            raise _OutputChangedError


def _copy_permissions(source: Path, file: BinaryIO) -> None:
    if source.is_file():
        status = source.stat()
        with suppress(OSError):  # Some file systems have no modes, and only a member can assign a group.
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
            os.fchown(file.fileno(), -1, status.st_gid)


def _serialize_table(table: DataFrame) -> bytes:
    if any(table.index.names):
        table = table.reset_index(allow_duplicates=True)
    buffer = io.StringIO()
    default_writer, quoting_writer = csv.writer(buffer), csv.writer(buffer, quoting=csv.QUOTE_STRINGS)
    rows = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
    for row in chain([table.columns], rows):
        cells = list(map(_format_cell, row))
        has_separator = any(isinstance(cell, str) and (";" in cell or "\t" in cell) for cell in cells)
        (quoting_writer if has_separator else default_writer).writerow(cells)
    return buffer.getvalue().encode(errors="backslashreplace")


def _format_cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | tuple | dict) else str(value)
    return escape_formulas(text)


def _get_recorded_digest(path: Path) -> str:
    """Return the digest of `path` if the file is an unedited output, else an empty string."""
    with suppress(OSError):
        recorded_digests = _get_record_path(path).read_bytes().split()
        if path.is_file() and (digest := compute_sha256(path)).encode() in recorded_digests:
            return digest
    return ""


def _get_record_path(path: Path) -> Path:
    return get_cache_directory("results") / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
