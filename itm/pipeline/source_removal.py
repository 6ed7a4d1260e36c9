"""Remove a source from a store."""

from pathlib import Path
from typing import Any

from itm.files.locking import lock_directory
from itm.store import ImageWriter, TextWriter
from itm.store.dataset import Dataset
from itm.store.source_removal import find_source, remove_captions, remove_images
from itm.store.splits import update_splits


def forget(store: str | Path, source: str | Path, *, prune: bool = False) -> dict[str, Any]:
    """Make the images or captions of `source` inactive in `store`. `prune` also deletes all inactive features."""
    store = Dataset(store).path
    locations, image_count, caption_count = find_source(store, Path(source)), 0, 0
    update_splits(store)
    if (store / "images/index.json").exists():
        with lock_directory(store / "images"):
            image_count = remove_images(image_writer := ImageWriter(store), locations)
            if prune:
                image_writer.rewrite_stale_shards(prune)
    if (store / "text/index.json").exists():
        with lock_directory(store / "text"):
            caption_count = remove_captions(text_writer := TextWriter(store), locations)
            if prune:
                text_writer.prune_inactive()
    update_splits(store)
    return {"store": str(store), "source": str(source), "images": image_count, "captions": caption_count}
