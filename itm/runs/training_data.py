"""The data that a run trains and validates on, and the fingerprint that shows whether it has changed."""

import hashlib
import json
from collections.abc import Iterator, Set

import numpy as np

from itm.store.dataset import Dataset, Split

MAX_VALIDATION_IMAGES = 1000


def subsample_uniformly(split: Split, max_images: int) -> Split:
    image_count = len(split.images)
    return split if image_count <= max_images else split.take(np.arange(max_images) * image_count // max_images)


def exclude_seen_images(dataset: Dataset, split: Split, seen_digests: Set[str]) -> Split:
    """Remove the images of `split` that are in `seen_digests`, and their groups unless those are classes."""
    is_seen = np.array([dataset.images.get_digest(name) in seen_digests for name in split.images], dtype=bool)
    if not is_seen.any():
        return split
    return split.take(np.flatnonzero(~(is_seen if split.has_classes else np.isin(split.groups, split.groups[is_seen]))))


def compute_data_fingerprint(dataset: Dataset, *splits: Split | None) -> str:
    digest = hashlib.sha256()
    for split in filter(None, splits):
        images = [dataset.images.get_digest(name) for name in split.images]
        groups = [split.groups.tolist()] if split.has_groups else []
        negatives = [split.wrong_captions, split.wrong_caption_image_indices.tolist()] if split.wrong_captions else []
        digest.update(
            json.dumps([images, split.captions, split.caption_image_indices.tolist(), *groups, *negatives]).encode()
        )
    return digest.hexdigest()[:32]


def find_validation_samples(
    dataset: Dataset, train: Split, val: Split | None, seen_digests: Set[str], fingerprint: str
) -> list[Split | None]:
    """Return a list of the sample of `val` that has `fingerprint` with `train`, or an empty list if none does."""

    def list_samples() -> Iterator[Split | None]:
        if val is not None:
            yield subsample_uniformly(val, MAX_VALIDATION_IMAGES)
            yield subsample_uniformly(exclude_seen_images(dataset, val, seen_digests), MAX_VALIDATION_IMAGES)
            yield val.take_range(0, MAX_VALIDATION_IMAGES)  # The sample of formats 1 and 2.
        yield None

    return next(([x] for x in list_samples() if compute_data_fingerprint(dataset, train, x) == fingerprint), [])
