"""Hugging Face's `imagefolder`: image directories, each with a metadata file whose names are relative to it."""

import posixpath
from dataclasses import replace

from itm.manifests import delimited, json_records, parquet, sidecars
from itm.manifests.relative_paths import find_sibling_splits
from itm.manifests.source import Source
from itm.manifests.splits import get_directory_splits
from itm.manifests.table import ParsedFile

_READERS = {"metadata.jsonl": json_records.read, "metadata.csv": delimited.read, "metadata.parquet": parquet.read}


def _list_metadata_files(source: Source) -> list[str]:
    return [name for name in source.files if posixpath.basename(name) in _READERS]


def recognises(source: Source) -> bool:
    has_metadata = source.path.is_dir() and bool(_list_metadata_files(source))
    return has_metadata and not any(sidecars.find_text_files(source).values())


def read(source: Source) -> ParsedFile:
    parsed = ParsedFile("directory with metadata files", postprocess=_apply_directory_splits)
    for name in _list_metadata_files(source):
        file = _READERS[posixpath.basename(name)](replace(source, path=source.path / name, available_images=()))
        [table] = file.tables
        table.subpath, table.kind = name, f"{name}, {table.kind}"
        table.messages += file.messages
        table.warnings += file.warnings
        parsed.tables.append(table)
    return parsed


def _apply_directory_splits(parsed: ParsedFile) -> None:
    splits = get_directory_splits([next(iter(row.images), "") for row in parsed.rows])
    parsed.rows = [row._replace(split=row.split or split) for row, split in zip(parsed.rows, splits, strict=True)]


def get_implied_split(source: Source) -> str:
    """Return the directory name of a single metadata file, if that directory is one of several splits."""
    return source.directory.name if source.path.name in _READERS and find_sibling_splits(source.directory) else ""
