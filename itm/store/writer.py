"""The base class of the writers of `images/` and `text/`. The caller holds the directory's lock."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from itm.errors import ItmError
from itm.files.leases import check_leases
from itm.files.outputs import check_output_directory, has_marker
from itm.files.reading import compute_sha256, read_stat_signature
from itm.files.writing import write_bytes
from itm.progress import log
from itm.store.index import FORMAT, Entry, Extractor, Index, Location, has_index, is_store, read_store_id
from itm.store.shard import Columns, write_shard
from itm.store.tables import CaptionTable, ImageTable


def check_output_store(store: Path, *modalities: str) -> None:
    """Raise an error if `store`, or its directory of one of `modalities`, contains files that are not a store's."""
    if not is_store(store):
        check_output_directory(store, "store")
    for modality in modalities:
        if Index.read(store / modality).is_view:
            raise ItmError(f"{store} is the index of a searched directory, and only search writes it. Use a new store.")
        if not has_index(store / modality):
            check_output_directory(store / modality, "store")


def verify_files(directory: Path, entries: Sequence[Entry]) -> dict[str, str]:
    """Hash the file of each of `entries`, and return "missing", "truncated" or "altered" for each corrupt one."""
    errors_by_file = {}
    for entry in entries:
        path = directory / entry.file
        if not path.is_file():
            errors_by_file[entry.file] = "missing"
        elif path.stat().st_size < entry.bytes:
            errors_by_file[entry.file] = "truncated"
        elif compute_sha256(path) != entry.sha256:
            errors_by_file[entry.file] = "altered"
    return errors_by_file


class Writer:
    """Any process may write new files. One process then adds them to the index with `commit`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.store = directory, directory.parent
        self.index = Index.read(directory)
        self._committed_json = self.index.as_json() if self.index.id else None
        self._committed_files = self.index.files
        self.index.id = self.index.id or read_store_id(self.store) or uuid4().hex

    def is_current(self) -> bool:
        """Return whether the index on disk equals this writer's."""
        return Index.read(self.directory) == self.index

    def claim(self, extractor: Extractor) -> None:
        """Record `extractor` in the index, or raise an error if the existing shards come from another one."""
        if self.index.shards and self.index.extractor != extractor:
            raise ItmError(
                f"{self.directory} was extracted with {self.index.extractor}, and this command would add {extractor}. "
                "Features do not mix: use the same extractor and settings, or write to a new store."
            )
        self.index.extractor = extractor
        self.commit()

    def find_corrupt_files(self) -> dict[str, str]:
        """Apply `verify_files` to the active files whose stat signatures have changed since their last check."""
        paths = {file: self.directory / file for file in self.index.files}
        signatures = {file: read_stat_signature(path) for file, path in paths.items() if path.is_file()}
        active_entries = (*self.index.shards, *self.index.tables)
        errors_by_file = verify_files(
            self.directory, [entry for entry in active_entries if entry.stamp != signatures.get(entry.file)]
        )
        for entries in (self.index.shards, self.index.tables):
            entries[:] = [
                entry if entry.file in errors_by_file else replace(entry, stamp=signatures[entry.file])
                for entry in entries
            ]
        return errors_by_file

    def drop_files(self, errors_by_file: Mapping[str, str]) -> None:
        """Remove corrupt files from the store, so that their items are extracted again."""
        for file, error in errors_by_file.items():
            log.warning(f"{self.directory / file} is {error}, and is dropped from the store.")
        self.commit(removed=errors_by_file)

    def add(self, entries: Sequence[Entry], shape: Sequence[int] | int) -> None:
        """Commit the shards of `entries`, in which each item has features of `shape`."""
        shape = [shape] if isinstance(shape, int) else list(shape)
        if self.index.shards and shape != self.index.shape:
            raise ItmError(
                f"{self.directory} contains features of shape {self.index.shape}, and these have {shape}. "
                "Write them to a new store."
            )
        self.index.shape = shape
        self.commit(entries)

    def commit(self, added: Sequence[Entry] = (), removed: Collection[str] = ()) -> None:
        """Replace the index atomically, then delete the store's files that it does not list."""
        index = self.index
        index.format = FORMAT
        index.shards = [entry for entry in (*index.shards, *added) if entry.file not in removed]
        index.tables = [entry for entry in index.tables if entry.file not in removed]
        index.written = max([index.written, *(entry.number + 1 for entry in added)])
        if (index_json := index.as_json()) != self._committed_json:
            index.write(self.directory)
        dropped_files = self._committed_files - index.files
        self._committed_json, self._committed_files = index_json, index.files
        check_leases(self.directory)
        for path in self.directory.iterdir():
            if path.name not in self._committed_files and (path.name in dropped_files or self._is_store_file(path)):
                path.unlink()

    def _get_marker(self, path: Path) -> str:
        """Return the marker of the file at `path`, which fits neither a renamed copy nor another store's file."""
        return f"itm:{self.index.id}/{path.name}"

    def _is_store_file(self, path: Path) -> bool:
        return path.suffix in (".h5", ".json") and path.is_file() and has_marker(path, self._get_marker(path))

    def _find_free_path(self, stem: str, suffix: str) -> Path:
        while (path := self.directory / f"{stem}{suffix}").exists() and not self._is_store_file(path):
            stem += "_"
        return path

    def _write_shard(self, columns: Columns, source: Location | None, slot: int) -> Entry:
        assert self.index.extractor is not None
        path = self._find_free_path(f"{self.index.written + slot:05d}", ".h5")
        return write_shard(path, columns, self.index.extractor, source, self._get_marker(path))

    def _write_table(
        self, stem: str, table: ImageTable | CaptionTable, row_count: int, source: Location | None
    ) -> Entry:
        if self._committed_json is None:  # The index, with the store's id, must exist before any file that it lists.
            self.commit()
        path = self._find_free_path(stem, ".json")
        data = json.dumps({"format": FORMAT, "marker": self._get_marker(path), **vars(table)}).encode()
        write_bytes(path, data)
        return Entry(
            path.name, row_count, len(data), hashlib.sha256(data).hexdigest(), source, stamp=read_stat_signature(path)
        )
