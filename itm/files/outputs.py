"""Check that an output path would overwrite none of the user's files."""

import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from itm.errors import ItmError, format_list
from itm.files.walking import list_visible_files
from itm.files.writing import report_write_errors

MARKER = "written-by-itm"  # An output contains this near its start or end, so that a later command may replace it.


def check_output_file(path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Raise an error if `path` is one of `inputs`, is a file without `MARKER`, or cannot be written."""
    if path.is_dir():
        raise ItmError(f"{path} is a directory. Give the name of a file to write.")
    if path.exists():
        if any(Path(source).exists() and path.samefile(source) for source in inputs if source):
            raise ItmError(f"{path} is an input of this command, and would be overwritten. Choose another name.")
        if not path.is_file() or (path.stat().st_size and not has_marker(path, MARKER)):
            raise ItmError(
                f"{path} exists and is not an earlier result of itm, so it is not overwritten. "
                "Choose another name, or delete it first."
            )
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def has_marker(path: Path, marker: str) -> bool:
    """Return whether the file at `path` contains `marker` in its first or last 64 kB."""
    with path.open("rb") as file:
        head = file.read(2**16)
        file.seek(max(0, path.stat().st_size - 2**16))
        return marker.encode() in head or marker.encode() in file.read()


def check_output_directory(directory: Path, kind: str, *markers: str) -> None:
    """Raise an error if `directory` contains files, but none of `markers`, the files that identify a `kind`."""
    if directory.exists() and not directory.is_dir():
        raise ItmError(f"{directory} is a file. Give a new or empty directory for the {kind}.")
    existing_files = list(islice(list_visible_files(directory), 3)) if directory.is_dir() else []
    if existing_files and not any((directory / marker).is_file() for marker in markers):
        raise ItmError(
            f"{directory} is not empty and is no {kind} of itm's: it contains files such as "
            f"{format_list(path.relative_to(directory) for path in existing_files)}. Choose a new or empty directory."
        )
