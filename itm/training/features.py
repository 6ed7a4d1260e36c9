"""Where the features of a training batch come from: the store's shards, or a copy on the device."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from itm.match import CaptionBatch, ImageBatch
from itm.match.batches import copy_to_device
from itm.prefetch import prefetch
from itm.progress import log
from itm.runs.features import ENCODE_BATCH_SIZE, FeatureReader
from itm.store.dataset import Split

MAX_DEVICE_MEMORY_FRACTION = 0.5  # Of the free memory, for features that stay on the device.
LOADER_THREAD_COUNT = 4


@dataclass(frozen=True)
class StoredFeatures:
    """Reads features from the store. Caption indices count through the split's captions and then its wrong captions."""

    reader: FeatureReader
    split: Split

    def get_texts(self, indices: Iterable[int]) -> list[str]:
        captions, wrong_captions = self.split.captions, self.split.wrong_captions
        return [
            captions[index] if index < len(captions) else wrong_captions[index - len(captions)] for index in indices
        ]

    def get_token_counts(self, indices: np.ndarray) -> np.ndarray:
        return np.array(list(map(self.reader.get_token_count, self.get_texts(indices))))

    def read_images(self, indices: np.ndarray) -> ImageBatch:
        return self.reader.read_images([self.split.images[index] for index in indices])

    def read_captions(self, indices: np.ndarray) -> CaptionBatch:
        return self.reader.read_captions(self.get_texts(indices))


class DeviceFeatures:
    """Keeps the features of `source` on `device`, so that reading a batch uploads only indices."""

    def __init__(self, source: StoredFeatures, device: torch.device) -> None:
        self.device, split = device, source.split
        image_indices, caption_indices = np.arange(len(split.images)), _list_caption_indices(split)
        self.token_counts = source.get_token_counts(caption_indices)
        self.token_starts = self.token_counts.cumsum() - self.token_counts
        images = prefetch(
            source.read_images, _split_into_chunks(image_indices), LOADER_THREAD_COUNT, LOADER_THREAD_COUNT
        )
        self.images = ImageBatch(
            **self._concatenate_on_device((batch.get_tensors() for batch in images), len(image_indices))
        )
        captions = prefetch(source.read_captions, _split_into_chunks(caption_indices), 1, 2)
        tokens = ({"tokens": batch.tokens} for batch in captions)
        self.tokens = self._concatenate_on_device(tokens, int(self.token_counts.sum()))["tokens"]

    def _concatenate_on_device(self, batches: Iterable[dict[str, Tensor]], row_count: int) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        start = 0
        for batch in batches:
            for name, rows in batch.items():
                if name not in tensors:
                    tensors[name] = rows.new_empty(row_count, *rows.shape[1:], device=self.device)
                tensors[name][start : start + len(rows)] = rows
            start += len(rows)
        return tensors

    def get_token_counts(self, indices: np.ndarray) -> np.ndarray:
        return self.token_counts[indices]

    def read_images(self, indices: np.ndarray) -> ImageBatch:
        device_indices = copy_to_device(torch.from_numpy(indices), self.device)
        return self.images.map_tensors(lambda tensor: tensor.index_select(0, device_indices))

    def read_captions(self, indices: np.ndarray) -> CaptionBatch:
        counts = self.token_counts[indices]
        token_indices = np.repeat(self.token_starts[indices] - (counts.cumsum() - counts), counts) + np.arange(
            counts.sum()
        )
        tokens = self.tokens.index_select(0, copy_to_device(torch.from_numpy(token_indices), self.device))
        return CaptionBatch(tokens, torch.from_numpy(counts))


type FeatureSource = StoredFeatures | DeviceFeatures


def move_features_if_they_fit(source: StoredFeatures, device: torch.device) -> FeatureSource:
    """Return a copy of `source` on a CUDA `device` that has enough free memory, and otherwise `source`."""
    if device.type != "cuda":
        return source
    caption_indices, first_index = _list_caption_indices(source.split), np.arange(1)
    sample = caption_indices[:: max(1, len(caption_indices) // 1000)]
    caption_bytes = source.get_token_counts(sample).mean() * source.read_captions(first_index).tokens[0].nbytes
    image_bytes = sum(tensor.nbytes for tensor in source.read_images(first_index).get_tensors().values())
    byte_count = len(source.split.images) * image_bytes + len(caption_indices) * caption_bytes
    if byte_count > MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
        return source
    log.info(f"Loading {byte_count / 1e9:.1f} GB of features onto {device}")
    return DeviceFeatures(source, device)


def drop_regions(images: ImageBatch, retained_indices: np.ndarray) -> ImageBatch:
    """Keep only the regions at `retained_indices` [I, R']."""
    region_count = images.features.shape[1]
    flat_indices = retained_indices + region_count * np.arange(len(retained_indices))[:, None]
    indices = copy_to_device(torch.from_numpy(flat_indices.ravel()), images.features.device)

    def select_regions(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, indices).unflatten(0, retained_indices.shape)

    boxes = None if images.boxes is None else select_regions(images.boxes)
    region_indices = None if images.hidden_states is None else (indices % region_count).view(retained_indices.shape)
    return replace(images, features=select_regions(images.features), boxes=boxes, region_indices=region_indices)


def _list_caption_indices(split: Split) -> np.ndarray:
    return np.arange(len(split.captions) + len(split.wrong_captions))


def _split_into_chunks(indices: np.ndarray) -> list[np.ndarray]:
    return np.split(indices, range(ENCODE_BATCH_SIZE, len(indices), ENCODE_BATCH_SIZE))
