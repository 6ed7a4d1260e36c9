"""Stage 2: read a caption file into a store, with a frozen encoder's token states."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from itm.config import Overrides
from itm.errors import ItmError, format_count, format_list
from itm.manifests import Manifest, read_manifest
from itm.manifests.source import Captions
from itm.manifests.splits import MIN_GROUPS_PER_SPLIT, parse_holdout_flag
from itm.progress import log
from itm.store import CaptionTable, Index, Location, TextWriter, check_output_store, is_store
from itm.store.caption_sources import (
    find_retired_tables,
    log_unavailable_sources,
    read_group_column,
    restore_captions,
    set_hold_out,
    sync_captions,
)
from itm.store.dataset import Dataset
from itm.store.index import DATAFRAME
from itm.store.requests import hash_request, is_request_completed, record_request
from itm.store.splits import open_images
from itm.store.tables import Assignment

NO_GROUPS = "none"


def extract_text(
    manifest: Captions,
    out: str | Path,
    *,
    splits: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    names: str | Path | None = None,
    from_folders: bool = False,
    encoder: str | None = None,
    run: str | Path | None = None,
    prune: bool = False,
    device: str | None = None,
    precision: str = "auto",
    settings: Overrides | None = None,
) -> dict[str, Any]:
    """Add the captions of `manifest` to the store `out`, and encode those that it has no token states for.

    `manifest` may be `out` itself, whose captions are then encoded. With `from_folders` it is an image directory, and
    each image's directory is its class. With `encoder="none"` only the captions are stored, which is all that
    `text=bigru` needs. With `run`, that run's word vectors are cached too.
    """
    store, settings, columns = Path(out), settings or {}, columns or {}
    check_output_store(store, "text")
    path = Path(manifest) if isinstance(manifest, str | os.PathLike) else None
    is_store_source = path is not None and is_store(path)
    if path and is_store_source:
        _check_store_source(path, store, splits)
    holdout_flag = next(filter(None, map(parse_holdout_flag, splits)), "")

    request_hash = None
    if path and not run and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        list_files = (flag.partition("=")[2] for flag in splits if not parse_holdout_flag(flag))
        input_paths = [Path(file).expanduser() for file in (*list_files, names) if file]
        options = [str(path), splits, columns, names, from_folders, encoder, prune, device, precision, settings]
        request_hash = hash_request(store, input_paths if is_store_source else [path, *input_paths], options)
    if request_hash and is_request_completed(store, request_hash):
        log.info(f"{path} and the store have not changed since this command last ran.")
        log_unavailable_sources(store, Index.read(store / "text").tables)
        return _summarize_store(store) | {"encoded": 0, "cut": 0, "cached": 0}

    source = Location.from_path(path, store) if path else DATAFRAME
    retired_entries, table = find_retired_tables(store, path) if path else [], None
    if not is_store_source and not retired_entries:
        columns = columns if from_folders else _resolve_group_column(columns, store, source)
        table = _read_table(manifest, store, splits, columns, names, from_folders)

    def update_tables(writer: TextWriter) -> None:
        if retired_entries:
            restore_captions(writer, retired_entries)
        if table:
            sync_captions(writer, source, table, prune, holdout_flag)
        if holdout_flag:
            set_hold_out(writer, holdout_flag)
        if prune:
            writer.prune_inactive()

    from itm.pipeline.text_encoding import update_tables_and_encode

    counts = update_tables_and_encode(store, update_tables, encoder, run, device, precision, settings)
    if request_hash:
        record_request(store, request_hash)
    return _summarize_store(store) | counts


def _summarize_store(store: Path) -> dict[str, Any]:
    table = Dataset(store).table
    return {"store": str(store), "captions": len(table.captions), "wrong_captions": len(table.wrong_captions)}


def _resolve_group_column(columns: Mapping[str, str], store: Path, source: Location) -> dict[str, str]:
    """Return `columns`, by default with the previous group column of `source`, since groups change every metric."""
    group_column = columns.get("group")
    if not group_column and (group_column := read_group_column(store, source)):
        log.info(f"Groups come from {group_column!r}, as they did before. `--group-column {NO_GROUPS}` drops them.")
    other_columns = {role: name for role, name in columns.items() if role != "group"}
    return other_columns | {"group": str(group_column)} if group_column not in ("", NO_GROUPS) else other_columns


def _check_store_source(source: Path, store: Path, splits: Sequence[str]) -> None:
    """Raise an error unless the store `source` is the output `store`, and has captions."""
    if source.resolve() != store.resolve() or not all(map(parse_holdout_flag, splits)):
        raise ItmError(f"{source} is a store, which keeps its own captions and splits. Pass only --out {source}.")
    if not Index.read(store / "text").tables:
        raise ItmError(f"{store} contains no captions. Give a caption file: itm extract-text FILE --out {store}")


def _read_table(
    source: Captions,
    store: Path,
    splits: Sequence[str],
    columns: Mapping[str, str],
    names: str | Path | None,
    from_folders: bool,
) -> CaptionTable:
    label, images = str(source) if isinstance(source, str | os.PathLike) else "The DataFrame", open_images(store)
    manifest = read_manifest(
        source, splits, columns, names=names, photos=images.names if images else None, from_folders=from_folders
    )
    if manifest.conflicts:
        conflicts = (f"{image} ({' and '.join(splits)})" for image, splits in manifest.conflicts.items())
        raise ItmError(
            f"{label} puts images in two splits, which would leak: {format_list(conflicts)}. Keep each in one."
        )
    if manifest.hashed and not Index.read(store / "text").tables:
        _check_val_groups(manifest, label, from_folders)
    for message in manifest.notes:
        log.warning(message)
    if warnings := manifest.warnings:
        log.warning(
            f"{format_count(len(warnings), 'suspicious row')} kept, which `itm info` lists. "
            f"The first is on {warnings[0]}."
        )
    assignments = [
        Assignment(
            image,
            digest="",
            split=split,
            origin="hash" if split and image in manifest.auto_assigned_images else "explicit",
            file_split=manifest.overridden_splits.get(image, ""),
        )
        for image, split in dict(zip(manifest.images, manifest.splits, strict=True)).items()
    ]
    return CaptionTable(
        manifest.images,
        manifest.captions,
        manifest.splits,
        assignments,
        groups={image: group for image, group in zip(manifest.images, manifest.groups, strict=True) if group},
        group_column=columns.get("group", ""),
        shared=[row_index for row_index, is_shared in enumerate(manifest.shared) if is_shared],
        wrong_images=manifest.wrong_images,
        wrong_captions=manifest.wrong_captions,
        has_classes=from_folders,
        caption_ids=manifest.caption_ids if any(manifest.caption_ids) else [],
    )


def _check_val_groups(manifest: Manifest, label: str, has_classes: bool) -> None:
    """Raise an error if val has only one group or class, and so has no negatives."""
    if not has_classes and not any(manifest.groups):
        return
    rows = zip(manifest.captions if has_classes else manifest.groups, manifest.images, manifest.splits, strict=True)
    if len({group or image for group, image, split in rows if split == "val"}) < MIN_GROUPS_PER_SPLIT:
        cause = (
            "fewer than two of its classes have a second image. Add images"
            if has_classes
            else f"it has only {format_count(len(set(manifest.groups) - {''}), 'group')}, "
            "and train and val each need two. "
            "If they are classes in directories, use --from-folders. Otherwise omit --group-column"
        )
        raise ItmError(f"{label} gives no val with negatives: {cause}, or state splits with --split.")
