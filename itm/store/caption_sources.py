"""Synchronize `text/` with its caption files. A source replaces its own captions, and never those of another."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from itm.errors import ItmError, format_count, format_list
from itm.manifests import match_names
from itm.progress import log
from itm.store.images import ImageReader
from itm.store.index import DATAFRAME, Entry, Index, Location
from itm.store.sources import check_repairable, is_source_unavailable
from itm.store.splits import (
    find_digests,
    get_images_version,
    index_assignments,
    log_splits,
    merge_assignments,
    open_images,
    resolve_splits,
)
from itm.store.tables import Assignment, CaptionTable, read_caption_table
from itm.store.text import TextWriter


def sync_captions(writer: TextWriter, source: Location, table: CaptionTable, prune: bool, hold_out: str = "") -> None:
    """Make `table` the content of `source`. With an empty `hold_out`, the source keeps its holdout setting."""
    errors_by_file, images, entries = writer.find_corrupt_files(), open_images(writer.store), writer.index.tables
    errors_by_file = {entry.file: errors_by_file[entry.file] for entry in entries if entry.file in errors_by_file}
    stored_tables = {entry: writer.read_table(entry) for entry in entries if entry.file not in errors_by_file}
    table = _respell_images(table, stored_tables.values())
    replaced_entries = [entry for entry in entries if entry.source == source != DATAFRAME] or [
        entry for entry in entries if _is_renamed_source(writer, entry, stored_tables.get(entry), source, table, images)
    ]
    _check_corrupt_tables(writer, errors_by_file, replaced_entries, source, table, prune)
    writer.drop_files(
        {
            entry.file: errors_by_file[entry.file]
            for entry in entries
            if entry.file in errors_by_file
            and entry not in replaced_entries
            and is_source_unavailable(entry.source, writer)
        }
    )

    resolved_tables = stored_tables
    if writer.index.settled_for != get_images_version(images):  # Record the digests while the old names find them.
        resolved_tables = dict(zip(stored_tables, resolve_splits(list(stored_tables.values()), images), strict=True))
    replaced_tables = {entry: resolved_tables[entry] for entry in replaced_entries if entry in resolved_tables}
    other_tables = {entry: other for entry, other in resolved_tables.items() if entry not in replaced_entries}
    table = merge_assignments(table, replaced_tables.values(), other_tables.values())
    table = replace(table, hold_out=hold_out or next(iter(replaced_tables.values()), table).hold_out)
    _check_split_changes(table, source, other_tables, resolved_tables.values())
    for entry, old_table in replaced_tables.items():
        has_lost_captions = _log_changes(old_table, source, table)
        if entry.source and (entry.source != source or source == DATAFRAME):
            _retire_replaced_table(writer, entry, source, has_lost_captions)
    writer.index.retired = [entry for entry in writer.index.retired if entry.source != source or source == DATAFRAME]

    *new_other_tables, table = resolve_splits([*other_tables.values(), table], images)
    for entry, other_table in zip(other_tables, new_other_tables, strict=True):
        if other_table != stored_tables[entry]:
            writer.stage_table(other_table, entry.source, [entry])
    if [table] == [stored_tables.get(entry) for entry in replaced_entries]:
        writer.index.tables = [
            replace(entry, source=source) if entry in replaced_entries else entry for entry in writer.index.tables
        ]
    else:
        writer.stage_table(table, source, replaced_entries)
    writer.index.settled_for = get_images_version(images)
    writer.commit()
    log_splits(list(stored_tables.values()), [*new_other_tables, table])
    log_unavailable_sources(writer.store, other_tables)
    for entry, other_table in other_tables.items():
        if entry.source == source == DATAFRAME and not set(other_table.images).isdisjoint(table.images):
            log.warning(
                f"The store still uses {format_count(entry.rows, 'caption')} from an earlier DataFrame, "
                "which describes "
                f"some of the same images. To remove every DataFrame, run: itm forget {writer.store} DataFrame"
            )


def find_retired_tables(store: Path, path: Path) -> list[Entry]:
    """Return the inactive tables of the source at `path`, if that no longer exists."""
    spellings = (Location.from_path(path, store).absolute, str(path))
    entries = [] if path.exists() else Index.read(store / "text").retired
    return [entry for entry in entries if entry.source and entry.source.absolute in spellings]


def restore_captions(writer: TextWriter, retired_entries: Collection[Entry]) -> None:
    """Make the tables of `retired_entries` active again, beside all the others."""
    active_tables = {entry: writer.read_table(entry) for entry in writer.index.tables}
    for entry in retired_entries:
        assert entry.source
        _check_split_changes(writer.read_table(entry), entry.source, active_tables, active_tables.values())
        log.info(f"Restored {format_count(entry.rows, 'caption')} of {entry.source.absolute} from the store.")
    writer.index.retired = [entry for entry in writer.index.retired if entry not in retired_entries]
    writer.index.tables += retired_entries
    writer.index.settled_for = ""
    writer.commit()


def set_hold_out(writer: TextWriter, hold_out: str) -> None:
    """Set `CaptionTable.hold_out` of every source."""
    for entry in list(writer.index.tables):
        if (table := writer.read_table(entry)).hold_out != hold_out:
            writer.stage_table(replace(table, hold_out=hold_out), entry.source, [entry])
            writer.index.settled_for = ""
    writer.commit()


def read_group_column(store: Path, source: Location) -> str:
    """Return the `--group-column` that `source` was last read with, or ""."""
    for entry in Index.read(store / "text").tables if source != DATAFRAME else ():
        if entry.source and (entry.source == source or entry.source.relative == source.relative):
            with suppress(ItmError):  # A corrupt table is about to be rebuilt.
                return read_caption_table(store / "text", entry).group_column
    return ""


def log_unavailable_sources(store: Path, entries: Collection[Entry]) -> None:
    """Warn of each caption file that is missing. Only the user can tell whether it is deleted or unmounted."""
    for entry in entries:
        if entry.source and not entry.source.is_available(store) and not _is_imported_source(store, entry.source):
            log.warning(
                f"{entry.source.absolute} is missing, and the store still uses "
                f"{format_count(entry.rows, 'caption')} from "
                f"it. If it was deleted, run: itm forget {store} {entry.source.absolute}"
            )


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _respell_images(table: CaptionTable, stored_tables: Collection[CaptionTable]) -> CaptionTable:
    """Return `table` with the stored spelling of each image name that differs from it only in its Unicode form."""
    spellings = {
        _normalize_unicode(image): image for stored in stored_tables for image in stored.images if not image.isascii()
    }
    return table.rename_images(lambda image: spellings.get(_normalize_unicode(image), image)) if spellings else table


def _is_imported_source(store: Path, source: Location | None) -> bool:
    """Return whether `source` was imported. Users delete such files to save space, so their absence means nothing."""
    with suppress(ItmError):
        index = Index.read(store / "images")
        is_imported = index.extractor is not None and index.extractor.imported
        return is_imported and any(entry.source == source for entry in index.image_entries)
    return False


def _is_renamed_source(
    writer: TextWriter,
    entry: Entry,
    old_table: CaptionTable | None,
    source: Location,
    new_table: CaptionTable,
    images: ImageReader | None,
) -> bool:
    """Return whether `source`, which is new to the store, is the source of `entry` under another name."""
    has_moved_with_store = entry.source is not None and entry.source.relative == source.relative and source != DATAFRAME
    if old_table is None:
        return has_moved_with_store
    is_missing = entry.source == DATAFRAME if source == DATAFRAME else is_source_unavailable(entry.source, writer)
    if not has_moved_with_store and (not is_missing or _is_imported_source(writer.store, entry.source)):
        return False
    # An image is identified by its name or, if that has changed too, by its digest.
    old_names = match_names(
        set(new_table.images + new_table.wrong_images), set(old_table.images + old_table.wrong_images)
    )
    old_digests = {assignment.digest for assignment in old_table.assignments}
    renamed_images = {
        image for image, digest in find_digests(new_table.images, images).items() if digest in old_digests
    } - old_names.keys()
    old_rows = Counter((image, _normalize_unicode(caption)) for image, caption in old_table.all_rows)
    common_rows = old_rows & Counter((old_names.get(image, ""), caption) for image, caption in new_table.all_rows)
    renamed_captions = Counter(caption for image, caption in new_table.all_rows if image in renamed_images)
    remaining_captions = Counter(caption for _, caption in (old_rows - common_rows).elements())
    common_count = common_rows.total() + (renamed_captions & remaining_captions).total()
    return common_count > 0 if has_moved_with_store else 2 * common_count > old_rows.total()


def _check_corrupt_tables(
    writer: TextWriter,
    errors_by_file: Mapping[str, str],
    replaced_entries: Collection[Entry],
    source: Location,
    table: CaptionTable,
    prune: bool,
) -> None:
    """Raise an error if adding `table` would lose explicit splits, or could conflict with unreadable ones."""
    check_repairable(writer, errors_by_file, [entry.source for entry in replaced_entries], prune)
    is_repairing = any(entry.file in errors_by_file for entry in replaced_entries)
    for entry in (entry for entry in writer.index.tables if entry.file in errors_by_file):
        error, path = errors_by_file[entry.file], writer.directory / entry.file
        loses_splits = entry in replaced_entries and not entry.hashed and not table.has_explicit_splits
        if loses_splits and not (prune and error == "missing"):
            raise ItmError(
                f"{path} is {error}, and it contained splits that {source.absolute} does not state. "
                "Repeat the --split options that it was made with. To split by hash, delete it and pass --prune."
            )
        if not is_repairing and not is_source_unavailable(entry.source, writer):
            raise ItmError(
                f"{path} is {error}, so {source.absolute} cannot be checked against its splits. "
                f"To repair it, first run the command for {entry.source and entry.source.absolute} again."
            )


def _check_split_changes(
    table: CaptionTable,
    source: Location,
    other_tables: Mapping[Entry, CaptionTable],
    stored_tables: Collection[CaptionTable],
) -> None:
    """Raise an error if `table` contradicts an explicit split of `other_tables`, and warn if it moves any image."""
    splits = {row.image: row.base_split for row in table.assignments if row.origin == "explicit" and row.split}

    def describe_changes(old_rows: Iterable[Assignment]) -> str:
        changes = {
            row.image: row.base_split for row in old_rows if splits.get(row.image, row.base_split) != row.base_split
        }
        for image, old_split in changes.items():
            return (
                f"{source.absolute} puts {format_list(changes, 3)} in another split ({splits[image]}, not {old_split})"
            )
        return ""

    for entry, other_table in other_tables.items():
        if changes := describe_changes(
            row for row in other_table.assignments if row.origin == "explicit" and row.split
        ):
            raise ItmError(
                f"{changes} than {entry.source and entry.source.absolute} does. State the same split, or remove that "
                "file with `itm forget`."
            )
    if changes := describe_changes(index_assignments(stored_tables).values()):
        log.warning(f"{changes} than before. Earlier runs may have trained on them.")


def _log_changes(old_table: CaptionTable, source: Location, new_table: CaptionTable) -> bool:
    """Warn of the groups and captions of `old_table` missing from `new_table`. Return whether any caption is."""
    if old_table.groups and not new_table.groups:
        log.warning(f"The captions of {source.absolute} had groups, and now have none. --group-column sets them.")
    if removed_rows := Counter(old_table.all_rows) - Counter(new_table.all_rows):
        examples = format_list((f"{image} {caption!r}" for image, caption in removed_rows), 3)
        log.warning(
            f"{format_count(removed_rows.total(), 'caption')} changed in or removed from {source.absolute}: {examples}"
        )
    return bool(removed_rows)


def _retire_replaced_table(writer: TextWriter, entry: Entry, source: Location, has_lost_captions: bool) -> None:
    """Keep the table of `entry`, which another `source` replaces, if some of its captions may exist nowhere else."""
    assert entry.source
    if entry.source != source:
        log.info(f"{source.absolute} replaces {entry.source.absolute}.")
    if has_lost_captions:
        log.info(f"Until --prune, `itm extract-text {entry.source.absolute} --out {writer.store}` restores them.")
        writer.index.retired.append(entry)
