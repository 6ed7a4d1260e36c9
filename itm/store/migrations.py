"""Convert what stores of formats 1 to 3 contain to the current format, in memory.

Reading never changes a store. The next command that writes a file writes it in the current format.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itm.errors import format_count
from itm.progress import log

if TYPE_CHECKING:
    from itm.store.index import Index, Location
    from itm.store.shard import Shard


def derive_store_id(image_index: "Index", text_index: "Index") -> str:
    """Return the id of a store of format 1, which recorded none, from its first file. An empty store gets ""."""
    for entry in image_index.shards or text_index.tables:
        return hashlib.sha256(f"{entry.sha256}{entry.source and entry.source.absolute}".encode()).hexdigest()[:32]
    return ""


def derive_image_columns(shards: Iterable["Shard"]) -> dict["Location | None", tuple[list[str], list[str]]]:
    """Return the names and digests of each source's images in format 1, which had no image tables."""
    columns: dict[Location | None, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for shard in shards:
        names, digests = columns[shard.entry.source]
        names += shard.get_strings("names")
        digests += shard.get_strings("digests")
    return columns


def migrate_caption_table(columns: dict[str, Any], version: int, path: Path, is_hashed: bool) -> dict[str, Any]:
    """Return the `columns` of the caption table at `path`, which has format `version`, in the current format.

    `is_hashed` is the flag of the table's entry in the index.
    """
    if version >= 4:
        return columns
    columns = dict(columns)
    if deleted_count := columns.pop("gone", 0):
        _warn_of_deleted_captions(path.parent.parent, deleted_count)
    # `hashed` had the images whose split itm chose. Each had its digest, "" until the store had the image, or "?" if
    # the digest was unknown and the split final. Format 1 had only the flag.
    hashed_digests = columns.pop("hashed", {})
    if version == 1 and is_hashed:
        hashed_digests = dict.fromkeys(columns["images"], "?")
    held_out_images, file_splits = set(columns.pop("held_out", ())), columns.pop("moved", {})
    columns["splits"] = [
        "val" if image in held_out_images else split
        for image, split in zip(columns["images"], columns["splits"], strict=True)
    ]
    assignments = []
    for image, split in dict(zip(columns["images"], columns["splits"], strict=True)).items():
        digest = hashed_digests.get(image, "")
        origin = "explicit" if image not in hashed_digests else "existing" if digest else "hash"
        assignments.append(
            [image, digest.strip("?"), split, origin, image in held_out_images, file_splits.get(image, "")]
        )
    assignments += (["", digest, split, "existing"] for digest, split in columns.pop("photo_splits", {}).items())
    # Formats 1 and 2 held nothing out. Starting to do so would change the train split of a paused run.
    return columns | {"assignments": assignments, "hold_out": columns.get("hold_out") or "none"}


@cache
def _warn_of_deleted_captions(store: Path, caption_count: int) -> None:
    log.warning(
        f"{store} still uses {format_count(caption_count, 'caption')} that format 1 kept after deletion from "
        "the caption "
        "file. Run extract-text on that file to update the store."
    )
