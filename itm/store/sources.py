"""Identify sources and their images, and check that corrupt files can be rebuilt from them."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path

from itm.errors import ItmError
from itm.store.index import Location
from itm.store.shard import DIGEST_LENGTH
from itm.store.tables import ImageTable
from itm.store.writer import Writer


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return compute_digest(file)


def compute_digest(file: BufferedIOBase) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def resolve_image_names(tables: Mapping[Location | None, ImageTable]) -> dict[Location | None, list[str]]:
    """Return the names in the store of each source's images, which are normally their paths under the source.

    If sources give one name to different images, each gets the shortest prefix from its source's path that makes it
    unique. None keeps the bare name, since a caption that uses it would be ambiguous.
    """
    conflicts, renamed_tables = find_conflicting_names(tables.values()), dict(tables)
    path_parts = {source: Path(source.absolute).parts[1:] if source else () for source in tables}
    for depth in range(1, max(1, *map(len, path_parts.values())) + 1) if conflicts else ():
        for source, table in tables.items():
            prefix = "".join(f"{part}/" for part in path_parts[source][-depth:])
            names = [prefix + name if name in conflicts else name for name in table.names]
            renamed_tables[source] = replace(table, names=names)
        if not find_conflicting_names(renamed_tables.values()):
            break
    return {source: table.names for source, table in renamed_tables.items()}


def find_conflicting_names(tables: Collection[ImageTable]) -> set[str]:
    """Return the names that `tables` give to more than one digest."""
    if len(tables) < 2:
        return set()
    first_digests: dict[str, str] = {}
    rows = (row for table in tables for row in zip(table.names, table.digests, strict=True))
    return {name for name, digest in rows if first_digests.setdefault(name, digest) != digest}


def find_image_file(directory: Path, name: str) -> Path | None:
    """Return the file of the image `name` in any Unicode form, and never a path outside `directory`."""
    unescaped_name = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), name)
    relative_paths = map(Path, (name, unicodedata.normalize("NFD", name), unescaped_name))
    paths = (directory / path for path in relative_paths if not path.is_absolute() and ".." not in path.parts)
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 (a name may be too long)


def is_source_unavailable(source: Location | None, writer: Writer) -> bool:
    return source is None or not source.is_available(writer.store)


def check_repairable(
    writer: Writer, errors_by_file: Mapping[str, str], current_sources: Collection[Location | None], prune: bool
) -> None:
    """Raise an error if a corrupt file's source is unavailable, unless the user has deleted it and passed `prune`."""
    for entry in (*writer.index.shards, *writer.index.tables):
        error, source = errors_by_file.get(entry.file), entry.source
        if not error or not source or source in current_sources or (prune and error == "missing"):
            continue
        if is_source_unavailable(source, writer):
            raise ItmError(
                f"{writer.directory / entry.file} is {error}, and its source {source.absolute} is not there to repair "
                "it from. Restore the source and run its command again, or "
                "to discard the file, delete it and pass --prune."
            )
