"""Synchronize `images/` with its sources. An image is identified by its digest, and is active while a source has it."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from itm.errors import ItmError, format_count, format_list
from itm.extract.image_listing import as_prefixes
from itm.progress import log
from itm.store.images import ImageWriter
from itm.store.index import Location
from itm.store.sources import check_repairable, find_conflicting_names, find_image_file, is_source_unavailable
from itm.store.tables import ImageTable

FileState = tuple[str, int]  # A file's digest and stat signature.


class ImageSource:
    """The store's record of the image directory or the imported features at `path`."""

    def __init__(
        self, writer: ImageWriter, path: Path, prune: bool, is_excluded: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.writer, self.path, self.prune, self.is_excluded = writer, path, prune, is_excluded
        self.location = Location.from_path(path, writer.store)
        self.is_imported = bool(writer.index.extractor and writer.index.extractor.imported)
        self.errors_by_file = writer.find_corrupt_files()
        self.tables = writer.read_tables(self.errors_by_file)

    def get_known_files(self) -> dict[str, FileState]:
        """Return the files under `path` that this source, a subdirectory or a parent has recorded.

        The files of a source that may have moved here have the signature 0, so that they are hashed again.
        """
        files: dict[str, FileState] = {}
        for source in sorted(self.tables, key=lambda source: source == self.location):  # This source takes precedence.
            table = self.tables[source]
            if source != self.location and (
                is_source_unavailable(source, self.writer) or self._has_moved_with_store(source)
            ):
                files |= {name: (digest, 0) for name, digest in zip(table.names, table.digests, strict=True)}
            elif source:
                files |= get_files_under(Path(self.location.absolute), table, Path(source.absolute))
        return files

    def sync_table(self, table: ImageTable, is_exclusive: bool = False) -> None:
        """Make `table` the content of this source. If `is_exclusive` is true, the store may have no other source."""
        writer, digests, location = self.writer, set(table.digests), self.location
        sources = dict.fromkeys(entry.source for entry in (*writer.index.tables, *writer.index.shards))
        replaced_sources = [source for source in sources if self._is_same_source(source, digests)]
        other_tables = {
            source: self._remove_moved_images(source, table) for source in self.tables if source not in replaced_sources
        }
        if is_exclusive and other_tables and not replaced_sources:
            other_paths = format_list(source.absolute for source in other_tables if source)
            raise ItmError(
                f"{writer.store} contains features from {other_paths}, and nothing shows that those of {self.path} "
                "come from the same extractor. If they do, import all into a new store with one --features-id NAME. "
                "If not, use a separate store for each."
            )
        check_repairable(writer, self.errors_by_file, replaced_sources, self.prune)
        self._check_name_conflicts(table, other_tables)
        self._log_removed_images([self.tables[source] for source in replaced_sources if source in self.tables], table)
        tables = {}
        for source in (*self.tables, location):  # This source keeps its position among the others.
            if source in other_tables:
                tables[source] = other_tables[source]
            else:
                tables[location] = table
        tables = {source: source_table for source, source_table in tables.items() if source_table.names}
        writer.reassign_shards(
            [*replaced_sources, *(source for source in other_tables if source not in tables)], location
        )
        if self.errors_by_file:
            writer.drop_files(self.errors_by_file)
        writer.write_tables(tables, [source for source in tables if tables[source] == self.tables.get(source)])
        if not self.is_imported:  # Users delete imported files to save space.
            self._log_unavailable_sources()

    def _has_moved_with_store(self, source: Location | None) -> bool:
        return source is not None and source.relative == self.location.relative

    def _is_same_source(self, source: Location | None, digests: Collection[str]) -> bool:
        """Return whether `source` is this source, which now has `digests`. Another path needs images in common."""
        old_table = self.tables.get(source)
        if source == self.location:
            return True
        if self._has_moved_with_store(source):
            return old_table is None or any(digest in digests for digest in old_table.digests)
        return (
            old_table is not None
            and is_source_unavailable(source, self.writer)
            and _contains_half(digests, old_table.digests)
        )

    def _remove_moved_images(self, source: Location | None, table: ImageTable) -> ImageTable:
        """Return the table of another `source`, without the images that this one takes over or excludes."""
        old_table, digests, names = self.tables[source], set(table.digests), set(table.names)
        if self.is_imported:
            return old_table
        files = old_table.to_files()
        if source and not is_source_unavailable(source, self.writer):
            relative_directory, directory = source.list_candidates(self.writer.store)
            directory = directory if directory.exists() or self._has_moved_with_store(source) else relative_directory
            get_local_name = build_name_mapper(directory, Path(self.location.absolute))
            for name, (digest, _) in list(files.items()):
                local_name = get_local_name(name)
                is_covered = local_name is not None and (local_name in names or self.is_excluded(local_name))
                if is_covered or ((local_name or digest in digests) and not find_image_file(directory, name)):
                    del files[name]
        elif _contains_half(set(old_table.digests), digests):  # Its images were distributed over new directories.
            files = {name: state for name, state in files.items() if state[0] not in digests}
        # Otherwise the few images in common are duplicates, and the source's disk may be mounted again.
        return ImageTable.from_files(files)

    def _check_name_conflicts(self, table: ImageTable, other_tables: Mapping[Location | None, ImageTable]) -> None:
        store, known_conflicts = self.writer.store, find_conflicting_names(self.tables.values())
        for source, other_table in other_tables.items():
            conflicts, source_path = sorted(find_conflicting_names([other_table, table])), source and source.absolute
            if conflicts and self.is_imported:
                raise ItmError(
                    f"{store} already contains different images named {format_list(conflicts)}, "
                    f"from {source_path}. Rename "
                    f"those in {self.path}, use another store, or first run: itm forget {store} {source_path}"
                )
            if not known_conflicts.issuperset(conflicts):
                log.warning(
                    f"{source_path} and {self.path} have different images named {format_list(conflicts, 3)}. "
                    "Each name now "
                    f"starts with its directory, as in {Path(self.location.absolute).name}/{conflicts[0]}, and "
                    "captions must use that name."
                )

    def _log_removed_images(self, old_tables: Iterable[ImageTable], new_table: ImageTable) -> None:
        names, digests = set(new_table.names), set(new_table.digests)
        rows = (row for table in old_tables for row in zip(table.names, table.digests, strict=True))
        if removed_names := [name for name, digest in rows if name not in names and digest not in digests]:
            hint = "" if self.prune else " Features are kept until --prune."
            count = format_count(len(removed_names), "image")
            log.warning(f"{count} deleted from {self.path}, or excluded: {format_list(removed_names, 3)}.{hint}")

    def _log_unavailable_sources(self) -> None:
        """Warn of each source that is missing. Only the user can tell whether it is deleted or unmounted."""
        for entry in self.writer.index.tables:
            if entry.source and is_source_unavailable(entry.source, self.writer):
                log.warning(
                    f"{entry.source.absolute} is missing, and the store still uses "
                    f"{format_count(entry.rows, 'image')} from "
                    f"it. If it was deleted, run: itm forget {self.writer.store} {entry.source.absolute}"
                )


def _contains_half(container: Collection[str], digests: Collection[str]) -> bool:
    return 2 * sum(digest in container for digest in digests) >= len(digests)


def build_name_mapper(old_directory: Path, new_directory: Path) -> Callable[[str], str | None]:
    """Return a function from a name under `old_directory` to its name under `new_directory`, or None if outside it."""
    old_prefix, new_prefix = (as_prefixes([str(path).rstrip("/")])[0] for path in (old_directory, new_directory))
    return lambda name: path[len(new_prefix) :] if (path := old_prefix + name).startswith(new_prefix) else None


def get_files_under(directory: Path, table: ImageTable, table_directory: Path) -> dict[str, FileState]:
    """Return the files of `table`, which lists `table_directory`, that are under `directory`, by their names there."""
    if directory == table_directory:
        return table.to_files()
    map_name = build_name_mapper(table_directory, directory)
    return {new_name: state for name, state in table.to_files().items() if (new_name := map_name(name))}


def drop_duplicate_digests(digests: Mapping[str, str]) -> dict[str, str]:
    """Return `digests`, which maps names to digests, with only the first name of each digest."""
    first_names: dict[str, str] = {}
    return {name: digest for name, digest in digests.items() if first_names.setdefault(digest, name) == name}
