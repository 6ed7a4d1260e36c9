"""The features of searched image directories, in the user's cache.

A `SharedFeatureCache` is a store with one extractor's features of all these directories, each image once. Inside it,
each directory has a `DirectoryIndex`: a store with the table of that directory's images, whose `index.json` lists the
shared shards. A subdirectory, a parent or a renamed directory therefore reuses the features, and no search changes
which images another search returns.
"""

import hashlib
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from itm.errors import ItmError
from itm.files.caches import get_cache_directory
from itm.files.locking import DirectoryLockedError, lock_directory
from itm.files.reading import read_json, read_stat_signature
from itm.files.writing import create_private_directory, write_json
from itm.patterns import Pattern
from itm.progress import log
from itm.store.image_scan import hash_image_file
from itm.store.image_sources import FileState, build_name_mapper, get_files_under
from itm.store.images import ImageWriter, read_shard_rows
from itm.store.index import Entry, Extractor, Index, Location, has_index, read_snapshot
from itm.store.shard import Shard
from itm.store.sources import find_image_file
from itm.store.tables import ImageTable, read_image_table

RETENTION_SECONDS = 30 * 24 * 3600  # A missing image may be in the trash or on an unmounted disk.
FULL_CHECK_INTERVAL_SECONDS = 24 * 3600  # How often the directories that are not being searched are checked.
MIN_SHARD_ROW_COUNT = 128  # Shards with fewer rows are merged...
MAX_SMALL_SHARD_COUNT = 4  # ...once there are more of them than this.


def _get_cache_root() -> Path:
    """Return the directory of all caches. Names, features and thumbnails are as private as the images."""
    return create_private_directory(get_cache_directory("folders"))


def _hash_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _list_stores(directory: Path) -> Iterator[tuple[Path, Index]]:
    for store in sorted(directory.iterdir()):
        with suppress(ItmError, FileNotFoundError):
            if has_index(store / "images"):
                yield store, Index.read(store / "images")


def list_cached_extractors() -> dict[Path, Extractor]:
    """Return the extractor of each store in the cache."""
    return {store: index.extractor for store, index in _list_stores(_get_cache_root()) if index.extractor}


@contextmanager
def open_writer(store: Path) -> Iterator[ImageWriter]:
    """Lock the images of `store`, after waiting for any other search that is writing them."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(store / "images"))
        except DirectoryLockedError:
            log.info("Waiting for another itm command, which is indexing images.")
            stack.enter_context(lock_directory(store / "images", wait=True))
        yield ImageWriter(store)


def collect_garbage_if_due(current_index: "DirectoryIndex") -> None:
    """Check each cache for deleted images once a day, and delete the features whose retention has expired.

    `current_index` has just been synchronized, and is not checked again.
    """
    for store, extractor in list_cached_extractors().items():
        cache = SharedFeatureCache(extractor)
        if cache.store != store and not (store / "text").exists():  # No search reads this store.
            shutil.rmtree(store, ignore_errors=True)
        elif cache.store == store and cache.is_collection_due():
            for index in cache.list_indexes():
                if index.store != current_index.store:
                    index.remove_deleted_images(index.directory, {})
            cache.collect_garbage(is_after_full_check=True)


class SharedFeatureCache:
    """One extractor's features. A row is named by its digest, so that no image's name outlives the image."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor = extractor
        self.store = _get_cache_root() / _hash_key(extractor.kind, extractor.fingerprint, extractor.settings)
        # The time since which each digest has been unused, and since which each index's directory has been missing.
        self._unused_path = self.store / "unused.json"
        self._checked_path = self.store / "checked.json"  # The time of the last check of all directories.

    def initialize(self) -> None:
        """Create the cache if it does not exist, and record where the extractor's weights are now."""
        stored_extractor = list_cached_extractors().get(self.store)
        if stored_extractor is None or vars(stored_extractor) != vars(self.extractor):
            with open_writer(self.store) as writer:
                writer.claim(self.extractor)

    def read_digests(self, writer: ImageWriter | None = None) -> set[str]:
        return set(chain.from_iterable(self.read_shard_digests(writer).values()))

    def read_shard_digests(self, writer: ImageWriter | None = None) -> dict[Entry, list[str]]:
        """Return the digests in each shard. A corrupt shard is dropped, so that its images are extracted again.

        A caller that holds the cache's lock passes its `writer`.
        """
        directory = self.store / "images"
        entries = Index.read(directory).shards
        with suppress(OSError, ItmError):  # Another search may have merged the shards since the index was read.
            if all(entry.stamp == read_stat_signature(directory / entry.file) for entry in entries):
                return {entry: Shard(directory, entry).read_digests() for entry in entries}
        with ExitStack() as stack:
            writer = writer or stack.enter_context(open_writer(self.store))
            writer.drop_files(writer.find_corrupt_files())
            return {entry: Shard(directory, entry).read_digests() for entry in writer.index.shards}

    def list_indexes(self) -> list["DirectoryIndex"]:
        return [
            DirectoryIndex(self, Path(entry.source.absolute), store)
            for store, index in _list_stores(self.store)
            for entry in index.tables
            if index.is_view and entry.source
        ]

    def merge_small_shards(self, writer: ImageWriter) -> None:
        """Merge the shards that a live directory adds one image at a time, since a search opens every shard."""
        small_shards = defaultdict(list)
        for entry in writer.index.shards:
            if entry.rows < MIN_SHARD_ROW_COUNT:
                small_shards[entry.columns].append(entry)
        for entries in small_shards.values():
            while len(entries) > MAX_SMALL_SHARD_COUNT:
                batch = [entries.pop(0)]
                while entries and sum(entry.rows for entry in batch) < MIN_SHARD_ROW_COUNT:
                    batch.append(entries.pop(0))
                self._rewrite_shards(writer, batch, expired_digests=())

    def _rewrite_shards(self, writer: ImageWriter, entries: Sequence[Entry], expired_digests: Collection[str]) -> None:
        """Replace the shards of `entries` with one shard that has their rows, except those of `expired_digests`."""
        rows = {
            digest: (shard, row_index)
            for shard in (Shard(writer.directory, entry) for entry in entries)
            for row_index, digest in enumerate(shard.read_digests())
            if digest not in expired_digests
        }
        added = [writer.write(read_shard_rows(list(rows.values()), list(rows)), None)] if rows else []
        writer.commit(added, removed=[entry.file for entry in entries])

    def is_collection_due(self) -> bool:
        oldest_time = min(_read_times(self._unused_path).values(), default=time.time())
        check_time = _read_times(self._checked_path).get("time", 0)
        return time.time() > min(oldest_time + RETENTION_SECONDS, check_time + FULL_CHECK_INTERVAL_SECONDS)

    def collect_garbage(self, is_after_full_check: bool = False) -> None:
        """Delete the features that have been unused, and the indexes of directories missing, for the retention time."""
        with suppress(DirectoryLockedError), lock_directory(self.store / "images"):
            used_digests, unused_keys = set(), []
            indexes = self.list_indexes()
            for index in indexes:
                if not index.is_directory_available():
                    unused_keys.append(index.store.name)
                elif table := index.read_table():
                    used_digests.update(table.digests)
            writer = ImageWriter(self.store)
            shard_digests = self.read_shard_digests(writer)
            unused_keys += (digest for digest in chain(*shard_digests.values()) if digest not in used_digests)

            old_times, now = _read_times(self._unused_path), time.time()
            times = {key: old_times.get(key, now) for key in unused_keys}
            expired_keys = {key for key, start_time in times.items() if now - start_time > RETENTION_SECONDS}
            for index in indexes:
                if index.store.name in expired_keys:
                    shutil.rmtree(index.store, ignore_errors=True)
            for entry, digests in shard_digests.items():
                if not expired_keys.isdisjoint(digests):
                    self._rewrite_shards(writer, [entry], expired_keys)
            if (times := {key: value for key, value in times.items() if key not in expired_keys}) != old_times:
                write_json(self._unused_path, times)
            if is_after_full_check:
                write_json(self._checked_path, {"time": now})


def _read_times(path: Path) -> dict[str, float]:
    try:
        return dict(read_json(path))
    except (ItmError, OSError):
        return {}


class DirectoryIndex:
    """The images of `directory` that a search can return. A method that takes a `writer` needs the lock of `store`."""

    def __init__(self, cache: SharedFeatureCache, directory: Path, store: Path) -> None:
        self.cache, self.directory, self.store = cache, directory, store

    @classmethod
    def from_exclusions(
        cls, cache: SharedFeatureCache, directory: Path, exclude: Sequence[Pattern]
    ) -> "DirectoryIndex":
        globs = {glob for pattern in exclude for glob in pattern.get_globs([directory], matches_root=False)}
        return cls(cache, directory, cache.store / _hash_key(str(directory), sorted(globs)))

    def is_directory_available(self) -> bool:
        return Location.from_path(self.directory, self.store).is_available(self.store)

    def read_table(self) -> ImageTable | None:
        """Return the table of images, or None if it does not exist or is corrupt."""
        directory = self.store / "images"
        with suppress(ItmError):
            tables = read_snapshot(
                lambda: [read_image_table(directory, entry) for entry in Index.read(directory).tables], directory
            )
            return next(iter(tables), None)
        return None

    def list_overlapping_indexes(self) -> list["DirectoryIndex"]:
        """Return the other indexes of this directory, of its parents and of its subdirectories."""
        return [
            index
            for index in self.cache.list_indexes()
            if index.store != self.store
            and (index.directory.is_relative_to(self.directory) or self.directory.is_relative_to(index.directory))
        ]

    def read_known_files(self) -> dict[str, FileState]:
        """Return the files under this directory that other indexes have hashed."""
        known_files: dict[str, FileState] = {}
        for index in self.list_overlapping_indexes():
            if table := index.read_table():
                known_files |= get_files_under(self.directory, table, index.directory)
        return known_files

    def write_table(self, writer: ImageWriter, table: ImageTable) -> None:
        writer.index.is_view = True
        writer.write_tables({Location.from_path(self.directory, self.store): table})

    def write_shard_list(self, writer: ImageWriter, table: ImageTable) -> dict[str, str]:
        """List the shared shards that contain images of `table`. Return the digests that none contains, by name."""
        used_digests, shard_digests = set(table.digests), self.cache.read_shard_digests()
        entries = [entry for entry, digests in shard_digests.items() if not used_digests.isdisjoint(digests)]
        writer.index.extractor, writer.index.shape = self.cache.extractor, Index.read(self.cache.store / "images").shape
        writer.index.shards = [replace(entry, stamp=0) for entry in entries]
        writer.commit()
        return table.find_missing_digests(set(chain.from_iterable(shard_digests[entry] for entry in entries)))

    def remove_deleted_images(self, checked_directory: Path, known_digests: Mapping[str, str]) -> bool:
        """Remove the images under `checked_directory` whose files were deleted or replaced. Return whether any were.

        `known_digests` has the current digests of files that need no check, by their names under `checked_directory`.
        """
        table = self.read_table() if self.is_directory_available() else None
        if table is None:
            return False
        get_checked_name, rows = build_name_mapper(self.directory, checked_directory), {}
        for name, digest, signature in zip(table.names, table.digests, table.stamps, strict=True):
            checked_name = get_checked_name(name)
            if checked_name is None or known_digests.get(checked_name) == digest:
                rows[name] = digest, signature
            elif (file := _check_file(find_image_file(self.directory, name), digest, signature)) is not None:
                rows[name] = file
        current_table = ImageTable.from_files(rows)
        if current_table == table:
            return False
        with (
            suppress(DirectoryLockedError),
            lock_directory(self.store / "images"),
        ):  # A search that holds the lock is updating the table.
            if self.read_table() == table:
                self.write_table(ImageWriter(self.store), current_table)
        if has_removed := len(rows) < len(table.names):
            for path in self.store.glob("cache/**/*.safetensors"):  # Search derived these from the images' features.
                path.unlink(missing_ok=True)
        return has_removed


def _check_file(path: Path | None, digest: str, signature: int) -> FileState | None:
    """Return the digest and the current stat signature of the file at `path` if it still has `digest`."""
    with suppress(OSError):
        file = path and ((digest, signature) if read_stat_signature(path) == signature else hash_image_file(path, None))
        if isinstance(file, tuple) and file[0] == digest:
            return file
    return None
