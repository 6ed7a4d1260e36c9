"""`STORE/images/`: the regions of each image. A name maps to a digest, and a digest to a row of a shard."""

import hashlib
import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from itm.store.index import Entry, Index, Location, read_snapshot
from itm.store.migrations import derive_image_columns
from itm.store.shard import Columns, Shard, compute_checksum, merge_spans, read_spans, to_half
from itm.store.sources import resolve_image_names
from itm.store.tables import ImageTable, read_image_table
from itm.store.writer import Writer

_COLUMN_DTYPES = {
    "features": np.float16,
    "boxes": np.float32,
    "sizes": np.int32,
    "classes": np.int16,
    "confidences": np.float32,
    "pooled": np.float32,
    "thumbnails": np.uint8,
}
_MODEL_COLUMNS = _COLUMN_DTYPES.keys() - {"thumbnails"}


@dataclass(frozen=True)
class ImageRows:
    """N images with R regions each. Imported features may have no boxes and sizes."""

    names: list[str]
    digests: list[str]  # The hash of each image's file, or of its imported features.
    features: np.ndarray  # [N, R, F]
    boxes: np.ndarray | None = None  # [N, R, 4]: x1 y1 x2 y2 in pixels of the upright image.
    sizes: np.ndarray | None = None  # [N, 2]: width and height.
    classes: np.ndarray | None = None  # [N, R]
    confidences: np.ndarray | None = None  # [N, R]
    pooled: np.ndarray | None = None  # [N, E]: a dual encoder's embedding.
    thumbnails: np.ndarray | None = None  # [N, 16, 16, 3] uint8, for finding near-duplicates.


class ImageReader:
    """A snapshot of the active images of `store`. A row index counts through all the shards."""

    def __init__(self, store: Path, index: Index | None = None) -> None:
        self.store, self.directory = store, store / "images"
        index_directories = self.directory, store.parent / "images"
        read_snapshot(lambda: self._open_files(index or Index.read(self.directory)), *index_directories)

    def _open_files(self, index: Index) -> None:
        self.index, shard_directory, entries = index, self.directory, index.shards
        if index.is_view:
            shard_directory = self.store.parent / "images"
            shared_entries = Index.read(shard_directory).shards
            if not set(entries) <= set(shared_entries):  # Another search has merged or rewritten the shared shards.
                entries = shared_entries
        # Not every file can stay open, and the newest shards are the likeliest to be merged and deleted.
        self.shards = [Shard(shard_directory, entry) for entry in reversed(entries)][::-1]
        self._shard_starts = [0, *accumulate(shard.entry.rows for shard in self.shards)]
        self._digests = [digest for shard in self.shards for digest in shard.read_digests()]
        self._tables = {entry.source: read_image_table(self.directory, entry) for entry in index.tables}
        self._source_names = resolve_image_names(self._tables)
        # The row index of all stored features, whether active or not.
        self.digest_row_indices = _build_index_map(self._digests)
        if index.has_photo_tables:
            self._row_indices = {
                name: self.digest_row_indices[digest]
                for source, table in self._tables.items()
                for name, digest in zip(self._source_names[source], table.digests, strict=True)
                if digest in self.digest_row_indices
            }
        else:
            self._row_indices = _build_index_map([name for shard in self.shards for name in shard.get_strings("names")])
        self.names = list(self._row_indices)

    @cached_property
    def _column_names(self) -> list[str]:
        """The columns that every shard with an active image has."""
        row_indices = np.fromiter(self._row_indices.values(), np.int64, len(self._row_indices))
        shard_indices = np.unique(np.searchsorted(self._shard_starts, row_indices, "right")) - 1
        return [column for column in _COLUMN_DTYPES if all(column in self.shards[index] for index in shard_indices)]

    def _locate_row(self, row_index: int) -> tuple[Shard, int]:
        shard_index = bisect_right(self._shard_starts, row_index) - 1
        return self.shards[shard_index], row_index - self._shard_starts[shard_index]

    @property
    def has_boxes(self) -> bool:
        return "boxes" in self._column_names and "sizes" in self._column_names

    @property
    def pooled_width(self) -> int:
        """The dimension E of `ImageRows.pooled`, or 0 if the features are not a dual encoder's."""
        return self.shards[0].get_row_shape("pooled")[0] if self.names and "pooled" in self._column_names else 0

    @property
    def sources(self) -> list[Location]:
        return list(dict.fromkeys(entry.source for entry in self.index.image_entries if entry.source))

    def __contains__(self, name: str) -> bool:
        return name in self._row_indices

    def get_digest(self, name: str) -> str:
        return self._digests[self._row_indices[name]]

    def list_origins(self, name: str) -> list[tuple[Location, str, int]]:
        """Return each source that has the image `name`, with its name there and its file's stat signature."""
        if not self.index.has_photo_tables:
            return [(source, name, 0) for source in self.sources]
        return [
            (source, table.names[row_index], table.stamps[row_index])
            for source, table in self._tables.items()
            if source and (row_index := self._table_row_indices[source].get(name)) is not None
        ]

    @cached_property
    def _table_row_indices(self) -> dict[Location | None, dict[str, int]]:
        return {source: _build_index_map(names) for source, names in self._source_names.items()}

    def find_missing_digests(self, table: ImageTable) -> dict[str, str]:
        """Return the digests of the images in `table` that have no features, by name."""
        return table.find_missing_digests(self.digest_row_indices)

    def group_by_shard(self) -> list[tuple[str, list[str]]]:
        """Return the image names of each shard, with a key that changes when those names or their features do."""
        row_indices = np.fromiter(self._row_indices.values(), np.int64, len(self._row_indices))
        order = np.argsort(row_indices, kind="stable")
        groups, name_indices_by_shard = [], np.split(order, row_indices[order].searchsorted(self._shard_starts[1:]))
        for shard, start, name_indices in zip(self.shards, self._shard_starts, name_indices_by_shard, strict=False):
            if names := [self.names[index] for index in name_indices.tolist()]:
                content = json.dumps([shard.entry.sha256, names, (row_indices[name_indices] - start).tolist()])
                groups.append((hashlib.sha256(content.encode()).hexdigest(), names))
        return groups

    def read(self, names: Sequence[str], columns: Collection[str] = _MODEL_COLUMNS) -> ImageRows:
        """Read those of `columns` that the store has. Without "features" among them, each image has 0 regions."""
        row_indices = [self._row_indices[name] for name in names]
        rows = [self._locate_row(row_index) for row_index in row_indices]
        arrays = _read_columns(rows, [column for column in self._column_names if column in columns])
        arrays.setdefault("features", np.empty((len(rows), 0, self.index.shape[-1]), np.float16))
        return ImageRows(list(names), [self._digests[row_index] for row_index in row_indices], **arrays)

    def read_thumbnails(self, digests: Iterable[str]) -> tuple[list[str], np.ndarray]:
        """Return those of `digests` that have a thumbnail, and their thumbnails [N, 16, 16, 3]."""
        rows_by_shard: dict[Shard, dict[str, int]] = defaultdict(dict)
        for digest in digests:
            if digest in self.digest_row_indices:
                shard, row_index = self._locate_row(self.digest_row_indices[digest])
                if "thumbnails" in shard:
                    rows_by_shard[shard][digest] = row_index
        arrays = [
            shard.read_rows("thumbnails", 0, shard.entry.rows)[list(rows.values())]
            for shard, rows in rows_by_shard.items()
        ]
        return list(chain(*rows_by_shard.values())), np.concatenate(arrays) if arrays else np.empty(0, np.uint8)


def _build_index_map(keys: list[str]) -> dict[str, int]:
    return dict(zip(keys, range(len(keys)), strict=True))


def _read_columns(rows: Sequence[tuple[Shard, int]], columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Read `columns` of `rows`. A checksum covers a whole row, so the first read of a row reads all its columns."""
    spans = merge_spans((shard, row_index, row_index + 1) for shard, row_index in rows)
    arrays = {column: read_spans(column, spans) for column in columns if column != "sizes"}
    if "sizes" in columns:
        arrays["sizes"] = np.concatenate(
            [shard.read_cached_column("sizes")[start:stop] for shard, start, stop in spans]
        )
    for output_index, (shard, row_index) in enumerate(rows):
        if not shard.is_row_verified(row_index):
            values = (
                arrays[column][output_index] if column in arrays else shard.read_rows(column, row_index, row_index + 1)
                for column in _COLUMN_DTYPES
                if column in shard or column == "features"
            )
            shard.verify_row(row_index, *values)
    return arrays


def read_shard_rows(rows: Sequence[tuple[Shard, int]], names: list[str]) -> ImageRows:
    """Read every column of `rows`, whose shards have the same columns, and give the rows `names`."""
    arrays = _read_columns(rows, [column for column in _COLUMN_DTYPES if column in rows[0][0]])
    return ImageRows(names, [shard.get_strings("digests")[row_index] for shard, row_index in rows], **arrays)


class ImageWriter(Writer):
    def __init__(self, store: Path) -> None:
        super().__init__(store / "images")
        self._cached_reader: tuple[set[str], ImageReader] | None = None

    @property
    def reader(self) -> ImageReader:
        """A reader of the files that the index lists now."""
        if not self._cached_reader or self._cached_reader[0] != self.index.files:
            self._cached_reader = self.index.files, ImageReader(self.store, self.index)
        return self._cached_reader[1]

    def write(self, rows: ImageRows, source: Location | None, slot: int = 0) -> Entry:
        """Write `rows` as a shard for `add` to commit. Shards written before one `add` each need their own `slot`."""
        features = np.stack([to_half(row, name) for row, name in zip(rows.features, rows.names, strict=True)])
        fields = vars(replace(rows, features=features))
        arrays = {
            column: fields[column].astype(dtype, copy=False)
            for column, dtype in _COLUMN_DTYPES.items()
            if fields[column] is not None
        }
        checksums = np.array([compute_checksum(*row) for row in zip(*arrays.values(), strict=True)], np.uint32)
        columns: Columns = {"names": rows.names, "digests": rows.digests, "checksums": checksums, **arrays}
        return self._write_shard(columns, source, slot)

    def read_tables(self, corrupt_files: Collection[str] = ()) -> dict[Location | None, ImageTable]:
        """Return the table of each source, without reading `corrupt_files`."""
        entries = [entry for entry in self.index.image_entries if entry.file not in corrupt_files]
        if self.index.has_photo_tables:
            return {entry.source: read_image_table(self.directory, entry) for entry in entries}
        columns = derive_image_columns(Shard(self.directory, entry) for entry in entries)
        return {source: ImageTable(names, digests, [0] * len(names)) for source, (names, digests) in columns.items()}

    def write_tables(
        self, tables: dict[Location | None, ImageTable], unchanged_sources: Collection[Location | None] = ()
    ) -> None:
        """Replace the store's tables with `tables` in one commit. Those of `unchanged_sources` are not rewritten."""
        old_entries = {entry.source: entry for entry in self.index.tables}
        first_number = max((entry.number + 1 for entry in self.index.tables), default=0)
        self.index.tables = [
            replace(old_entries[source], source=source)
            if source in unchanged_sources and source in old_entries
            else self._write_table(f"photos-{number:05d}", table, len(table.names), source)
            for number, (source, table) in enumerate(tables.items(), first_number)
        ]
        self.index.has_photo_tables = True
        self.commit()

    def reassign_shards(self, old_sources: Collection[Location | None], new_source: Location | None) -> None:
        """Record that the shards of `old_sources` can be rebuilt from `new_source`."""
        self.index.shards = [
            replace(entry, source=new_source) if entry.source in old_sources else entry for entry in self.index.shards
        ]

    def rewrite_stale_shards(self, prune: bool, is_protected: Callable[[str], bool] = lambda name: False) -> None:
        """Give each row the current name of its image, for programs that read the shards directly.

        An inactive row is deleted when other features take its name, or by `prune` unless `is_protected(name)`.
        """
        reader = self.reader
        active_digests = {name: reader.get_digest(name) for name in reader.names}
        shard_rows = {
            shard: list(zip(shard.get_strings("names"), shard.get_strings("digests"), strict=True))
            for shard in reader.shards
        }
        named_digests = {digest for name, digest in chain(*shard_rows.values()) if active_digests.get(name) == digest}
        new_names = {digest: name for name, digest in reversed(active_digests.items()) if digest not in named_digests}
        for shard, rows in shard_rows.items():
            retained_names = {}
            for row_index, (name, digest) in enumerate(rows):
                if digest in new_names:
                    retained_names[row_index] = new_names.pop(digest)
                elif active_digests.get(name) == digest or (
                    name not in active_digests and (not prune or is_protected(name))
                ):
                    retained_names[row_index] = name
            if list(retained_names.values()) != shard.get_strings("names"):
                self._rewrite_shard(shard, retained_names)

    def _rewrite_shard(self, shard: Shard, names: Mapping[int, str]) -> None:
        """Replace `shard` with one that has only the row indices in `names`, under those names."""
        source = next(entry.source for entry in self.index.shards if entry.file == shard.entry.file)
        rows = [(shard, row_index) for row_index in names]
        added = [self.write(read_shard_rows(rows, list(names.values())), source)] if rows else []
        self.commit(added, removed=[shard.entry.file])
