"""Reads a store's rows as the batches that a matcher takes."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from itm.extract.vocabulary import Vocabulary
from itm.match import CaptionBatch, ImageBatch
from itm.match.score.query_length import count_words
from itm.store import ImageRows
from itm.store.dataset import Dataset

ENCODE_BATCH_SIZE = 256  # The images or captions in one batch of encoding.
IMAGE_COLUMNS = ("features", "boxes", "sizes", "pooled")  # A matcher reads these.


def compute_content_keys(items: Iterable[str]) -> Tensor:
    """Hash each of `items`, which are captions or image digests, to a positive integer."""
    hashes = (hashlib.blake2b(item.encode(errors="surrogatepass"), digest_size=7).digest() for item in items)
    return torch.tensor([1 + int.from_bytes(digest) for digest in hashes])


def _to_tensor(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(array)


def as_image_batch(rows: ImageRows) -> ImageBatch:
    boxes, sizes = (None, None) if rows.boxes is None or rows.sizes is None else (rows.boxes, rows.sizes)
    features = torch.from_numpy(rows.features)
    return ImageBatch(
        features, _to_tensor(boxes), _to_tensor(sizes), _to_tensor(rows.pooled), compute_content_keys(rows.digests)
    )


def as_caption_batch(
    texts: Sequence[str], tokens: Sequence[np.ndarray], pooled: np.ndarray | None = None
) -> CaptionBatch:
    lengths = torch.tensor([len(caption) for caption in tokens])
    words = torch.tensor(list(map(count_words, texts)))
    return CaptionBatch(
        torch.from_numpy(np.concatenate(tokens)), lengths, _to_tensor(pooled), compute_content_keys(texts), words
    )


@dataclass(frozen=True)
class FeatureReader:
    is_constant: ClassVar[bool] = True  # Reading a row again gives the same features.

    dataset: Dataset
    vocabulary: Vocabulary | None = None  # With it, captions are word ids instead of token states.

    def read_images(self, names: Sequence[str]) -> ImageBatch:
        return as_image_batch(self.dataset.images.read(names, IMAGE_COLUMNS))

    def read_captions(self, texts: Sequence[str]) -> CaptionBatch:
        if self.vocabulary:
            return as_caption_batch(texts, [np.array(self.vocabulary.encode(text)) for text in texts])
        rows = self.dataset.text.read(texts)
        return as_caption_batch(texts, rows.states, rows.pooled)

    def iterate_image_batches(self, names: Sequence[str], device: torch.device) -> Iterator[ImageBatch]:
        return (
            self.read_images(names[n : n + ENCODE_BATCH_SIZE]).to(device)
            for n in range(0, len(names), ENCODE_BATCH_SIZE)
        )

    def iterate_caption_batches(self, texts: Sequence[str], device: torch.device) -> Iterator[CaptionBatch]:
        return (
            self.read_captions(texts[n : n + ENCODE_BATCH_SIZE]).to(device)
            for n in range(0, len(texts), ENCODE_BATCH_SIZE)
        )

    def get_caption_key(self, text: str) -> Hashable:
        """Return a key that is equal for texts with identical features, such as two casings of one caption."""
        if self.vocabulary:
            return tuple(self.vocabulary.encode(text))
        return text.lower(), self.dataset.text.get_checksum(text)

    def get_token_count(self, text: str) -> int:
        return len(self.vocabulary.encode(text)) if self.vocabulary else self.dataset.text.get_token_count(text)


@dataclass(frozen=True)
class DeviceCacheReader(FeatureReader):
    """Keeps each batch that it has read on `device`. It is for a small split that is read many times."""

    device: torch.device = field(default=torch.device("cpu"))
    _images: dict[tuple[str, ...], ImageBatch] = field(default_factory=dict)
    _captions: dict[tuple[str, ...], CaptionBatch] = field(default_factory=dict)

    def read_images(self, names: Sequence[str]) -> ImageBatch:
        if (key := tuple(names)) not in self._images:
            self._images[key] = super().read_images(names).to(self.device)
        return self._images[key]

    def read_captions(self, texts: Sequence[str]) -> CaptionBatch:
        if (key := tuple(texts)) not in self._captions:
            self._captions[key] = super().read_captions(texts).to(self.device)
        return self._captions[key]
