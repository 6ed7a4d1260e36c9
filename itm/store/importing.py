"""Write other projects' features as shards."""

from collections.abc import Iterator
from itertools import batched, groupby

import numpy as np

from itm.convert import FeatureSource
from itm.progress import create_progress_bar
from itm.store.images import ImageRows, ImageWriter
from itm.store.index import Location

MAX_SHARD_VALUE_COUNT = 2**26  # This bounds the memory for features of any dimension.


def import_images(
    names: list[str], features: FeatureSource, writer: ImageWriter, source: Location, shard_size: int
) -> None:
    """Add the images `names` of `features` to the store, in shards of at most `shard_size` rows."""
    with create_progress_bar("Importing", len(names), "images") as bar:
        for shard_names in _group_into_shards(names, features, shard_size):
            writer.add([writer.write(_load_rows(shard_names, features), source)], features.shape)
            bar.update(len(shard_names))


def _group_into_shards(names: list[str], features: FeatureSource, shard_size: int) -> Iterator[list[str]]:
    """Yield consecutive `names` that have the same columns, at most `shard_size` at a time."""
    shard_size = min(shard_size, max(1, MAX_SHARD_VALUE_COUNT // int(np.prod(features.shape))))
    for _, group in groupby(names, lambda name: features.items[name].columns):
        yield from map(list, batched(group, shard_size))


def _load_rows(names: list[str], features: FeatureSource) -> ImageRows:
    columns: dict[str, list[np.ndarray]] = {}
    for name in names:
        for column, array in features.load(name).arrays.items():
            columns.setdefault(column, []).append(array.astype(np.float16) if column == "features" else array)
    digests = [features.items[name].digest for name in names]
    return ImageRows(names, digests, **{column: np.stack(arrays) for column, arrays in columns.items()})
