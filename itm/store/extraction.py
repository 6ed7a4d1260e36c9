"""Extracts a store's missing features one shard at a time, on one process or several."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from itm.distributed import ProcessGroup
from itm.errors import ItmError
from itm.extract.detector import Detector, Regions
from itm.extract.image_decoding import scale_boxes
from itm.extract.text import TextEncoder
from itm.prefetch import prefetch
from itm.progress import create_progress_bar
from itm.store.image_scan import NewImage
from itm.store.images import ImageRows, ImageWriter
from itm.store.index import Entry, Location
from itm.store.text import TextRows, TextWriter
from itm.store.writer import Writer

THUMBNAIL_SIZE = (16, 16)
MIN_IMAGES_FOR_PROCESSES = 512  # Fewer do not repay the half second that forking the workers takes.
WrittenShard = tuple[Entry, Sequence[int]] | None  # With the shape of one row's features.


def _split_into_shards[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _write_shards_in_rounds[T](
    shards: Sequence[Sequence[T]],
    write: Callable[[Sequence[T]], WrittenShard],
    open_writer: Callable[[], Writer],
    processes: ProcessGroup,
) -> int:
    """Let each process `write` one of `shards` per round, which the first commits. Return the row count."""
    rows = 0
    for round_start in range(0, len(shards), processes.world_size):
        shard_index = round_start + processes.rank
        if written := [
            shard
            for shard in processes.all_gather(write(shards[shard_index]) if shard_index < len(shards) else None)
            if shard
        ]:
            processes.run_on_main_process(lambda: open_writer().add([entry for entry, _ in written], written[0][1]))
            rows += sum(entry.rows for entry, _ in written)
    return rows


def extract_new_images(
    images: Sequence[NewImage],
    detector: Detector,
    store: Path,
    source: Location | None,
    processes: ProcessGroup,
    *,
    shard_size: int,
    batch_size: int,
    workers: int,
) -> int:
    """Add the readable `images` that are unchanged since they were hashed to `store`, and return their count."""
    shards, batch_size = _split_into_shards(images, shard_size), batch_size or detector.batch_size
    local_shards = shards[processes.rank :: processes.world_size]
    local_images = list(chain.from_iterable(local_shards))
    # Three stages overlap: workers decode, the detector's threads run the model, and this thread writes shards.
    decoded = _decode_images(detector, local_images, workers, batch_size)
    batches = (batch for shard in local_shards for batch in batched(islice(decoded, len(shard)), batch_size))
    detected = prefetch(partial(_detect_batch, detector), batches, detector.thread_count, 2 * detector.thread_count)
    rows = chain.from_iterable(detected)

    def write_shard(shard: Sequence[NewImage]) -> WrittenShard:
        rows_by_image = {}
        for image, row in zip(shard, rows, strict=False):
            bar.update()
            if row:
                rows_by_image[image] = row
        if not rows_by_image:
            return None
        columns = next(iter(rows_by_image.values()))
        arrays = {column: np.stack([row[column] for row in rows_by_image.values()]) for column in columns}
        names, digests = [image.name for image in rows_by_image], [image.digest for image in rows_by_image]
        entry = ImageWriter(store).write(ImageRows(names, digests, **arrays), source, processes.rank)
        return entry, arrays["features"].shape[1:]

    intra_op_thread_count = 1 if detector.thread_count else torch.get_num_threads()
    with (
        create_progress_bar("Images", len(local_images), "images") as bar,
        _limit_intra_op_threads(intra_op_thread_count),
    ):
        return _write_shards_in_rounds(shards, write_shard, partial(ImageWriter, store), processes)


@contextmanager
def _limit_intra_op_threads(thread_count: int) -> Iterator[None]:
    """Limit torch to `thread_count` threads per operator. Idle OpenMP threads spin, and so slow the decoding."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@dataclass(frozen=True)
class _DecodedImage:
    model_input: Any
    decoded_size: tuple[int, int]
    original_size: tuple[int, int]
    thumbnail: np.ndarray


def _decode_images(
    detector: Detector, images: Sequence[NewImage], worker_count: int, batch_size: int
) -> Iterator[_DecodedImage | None]:
    """Yield `_decode_image` of each of `images`, in order, decoding ahead on `worker_count` threads or processes.

    Threads cannot keep up with a GPU, because they compete with the model's threads for the interpreter lock.
    """
    decode = partial(_decode_image, detector)
    can_fork = sys.platform == "linux" and worker_count > 0
    if not (can_fork and detector.thread_count and len(images) >= MIN_IMAGES_FOR_PROCESSES):
        return prefetch(decode, images, worker_count, 2 * batch_size)
    loader: DataLoader = DataLoader(
        images,  # type: ignore[arg-type]
        batch_size=math.ceil(2 * batch_size / worker_count),
        collate_fn=lambda chunk: list(map(decode, chunk)),
        num_workers=min(worker_count, len(os.sched_getaffinity(0))),
        multiprocessing_context="fork",  # The workers inherit `detector`, and never use its device.
        generator=torch.Generator(),  # The loader would otherwise draw a seed from the caller's random state.
    )
    chunks = iter(loader)
    # Receiving a chunk copies its pixels, so a separate thread does that while this one writes shards.
    return chain.from_iterable(prefetch(lambda _: next(chunks), range(len(loader)), 1, worker_count))


def _decode_image(detector: Detector, image: NewImage) -> _DecodedImage | None:
    """Return `image` prepared for `detector`, or None if it is unreadable or has changed since it was hashed."""
    try:
        decoded = image.decode(detector.min_side)
    except ItmError:
        return None
    thumbnail = np.asarray(decoded.image.resize(THUMBNAIL_SIZE, Image.Resampling.BILINEAR, reducing_gap=8))
    return _DecodedImage(detector.prepare(decoded.image), decoded.image.size, decoded.size, thumbnail)


def _detect_batch(detector: Detector, batch: Sequence[_DecodedImage | None]) -> list[dict[str, np.ndarray] | None]:
    """Return the store's row for each image in `batch`, by column, and None for each None."""
    inputs = [image.model_input for image in batch if image]
    regions = iter(detector.detect(inputs) if inputs else ())
    return [_build_row(image, next(regions)) if image else None for image in batch]


def _build_row(image: _DecodedImage, regions: Regions) -> dict[str, np.ndarray]:
    return {column: array for column, array in vars(regions).items() if array is not None} | {
        # torch converts to the stored float16 several times as fast as NumPy does.
        "features": torch.tensor(np.ascontiguousarray(regions.features), dtype=torch.float16).numpy(),
        "boxes": scale_boxes(regions.boxes, image.decoded_size, image.original_size),
        "sizes": np.array(image.original_size),
        "thumbnails": image.thumbnail,
    }


def encode_captions(
    texts: Sequence[str], encoder: TextEncoder, store: Path, processes: ProcessGroup, shard_size: int
) -> list[str]:
    """Add the token states of `texts` to `store`, and return the texts that were truncated."""
    shards = _split_into_shards(texts, shard_size)
    truncated: list[str] = []

    def write(shard: Sequence[str]) -> WrittenShard:
        tokens = encoder.encode(shard, bar.update)
        truncated.extend(text for text, row in zip(shard, tokens, strict=True) if row.cut)
        pooled = [t.pooled for t in tokens if t.pooled is not None]
        states, offsets = [t.states for t in tokens], [t.offsets for t in tokens]
        rows = TextRows(list(shard), states, offsets, np.stack(pooled) if pooled else None)
        return TextWriter(store).write(rows, processes.rank), [encoder.width]

    with create_progress_bar(
        "Captions", sum(map(len, shards[processes.rank :: processes.world_size])), "captions"
    ) as bar:
        _write_shards_in_rounds(shards, write, partial(TextWriter, store), processes)
    return [text for texts in processes.all_gather(truncated) for text in texts]
