"""The `import features` command."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from itm.config import Overrides, build_settings, check_keys
from itm.convert import select_reader
from itm.errors import ItmError
from itm.files.locking import lock_directory
from itm.manifests import normalize_split_name
from itm.progress import log
from itm.store import CaptionTable, Extractor, ImageWriter, TextWriter, check_output_store, is_store
from itm.store.caption_sources import sync_captions
from itm.store.image_sources import ImageSource, drop_duplicate_digests
from itm.store.importing import import_images
from itm.store.splits import update_splits
from itm.store.tables import ImageTable


@dataclass(frozen=True)
class ImportJob:
    """Settings that do not affect the imported features."""

    shard_size: int = 256  # A killed job repeats at most this many images.

    def __post_init__(self) -> None:
        if not 1 <= self.shard_size <= 8192:
            raise ValueError(f"shard_size must be in [1, 8192], got {self.shard_size}")


def import_features(
    source: str | Path,
    out: str | Path,
    *,
    features_id: str | None = None,
    prune: bool = False,
    settings: Overrides | None = None,
) -> dict[str, Any]:
    """Import the captions of `source`, and those of its images that are missing or outdated in the store `out`.

    A first pass validates all of `source`, so an error in it leaves the store unchanged.
    """
    source, store = Path(source), Path(out)
    check_keys(settings or {}, ImportJob)
    job = build_settings(ImportJob, settings or {})
    if is_store(source):
        raise ItmError(f"{source} is a store already, and needs no import. Give it to `itm train`.")
    read_source = select_reader(source)
    check_output_store(store, "images", "text")
    with lock_directory(store / "images"):
        writer = ImageWriter(store)
        writer.claim(Extractor("imported", features_id or None))
        feature_source = read_source(source)
        if writer.index.shards and feature_source.shape != writer.index.shape:
            raise ItmError(
                f"{store} contains features of shape {writer.index.shape}, and those of {source} have "
                f"{feature_source.shape}. Write them to a new store."
            )
        messages = feature_source.list_warnings()
        for message in messages:
            log.warning(message)
        names = list(feature_source.items)
        image_table = ImageTable(names, [item.digest for item in feature_source.items.values()], [0] * len(names))
        update_splits(store)
        image_source = ImageSource(writer, source, prune)
        image_source.sync_table(image_table, is_exclusive=not features_id)
        pending_names = list(drop_duplicate_digests(writer.reader.find_missing_digests(image_table)))
        import_images(pending_names, feature_source, writer, image_source.location, job.shard_size)
        writer.rewrite_stale_shards(prune)
        if feature_source.captions:
            images, captions, splits = map(list, zip(*feature_source.captions, strict=True))
            with lock_directory(store / "text"):
                captions = [unicodedata.normalize("NFC", caption) for caption in captions]
                table = CaptionTable(images, captions, [normalize_split_name(split) for split in splits])
                sync_captions(TextWriter(store), image_source.location, table, prune)
        update_splits(store)
    return {
        "store": str(store),
        "kind": feature_source.kind,
        "images": len(writer.reader.names),
        "imported": len(pending_names),
        "folded": feature_source.duplicate_count,
        "captions": len(feature_source.captions),
        "shape": feature_source.shape,
        "boxes": feature_source.has_boxes,
        "notes": messages,
    }
