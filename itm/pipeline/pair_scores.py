"""Scoring of listed pairs in bounded memory: one block of images stays encoded while its texts stream in chunks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from itm.errors import format_count, format_list
from itm.match import Encoded
from itm.pipeline.image_lookup import ImageLookup
from itm.progress import create_progress_bar, log
from itm.runs.features import ENCODE_BATCH_SIZE
from itm.runs.scorer import require_finite
from itm.search import Searcher
from itm.search.confidence import Calibration, compute_confidences
from itm.search.queries import to_caption_batch

IMAGE_BLOCK_SIZE = 2048
MAX_CACHED_TEXT_BYTES = 2**30  # Encoded texts that a later block needs are cached up to this size.


def score_pairs(
    searcher: Searcher, lookup: ImageLookup, digests: Sequence[str], texts: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score and confidence of each pair `(digests[i], texts[i])`, or NaN if the image is unreadable."""
    unique_digests, image_indices = _factorize_strings(digests)
    block_indices, indices_in_block = np.divmod(image_indices, IMAGE_BLOCK_SIZE)
    results, calibration = np.full((2, len(digests)), np.nan, np.float32), None
    chunks = _TextChunks(searcher, texts, block_indices)
    with create_progress_bar("Scoring", len(digests), "pairs") as bar:
        for block_index, block_pairs in _group_indices(np.arange(len(digests)), block_indices):
            start = block_index * IMAGE_BLOCK_SIZE
            images, image_rows = _encode_images(searcher, lookup, unique_digests[start : start + IMAGE_BLOCK_SIZE])
            if images is None:
                continue
            calibration = calibration or searcher.get_calibration(images)
            readable_pairs = block_pairs[image_rows[indices_in_block[block_pairs]] >= 0]
            for chunk_index, pairs in _group_indices(readable_pairs, chunks.chunk_indices):
                captions, scales = chunks.encode_chunk(chunk_index, block_index, calibration)
                rows = torch.from_numpy(image_rows[indices_in_block[pairs]])
                columns = torch.from_numpy(chunks.indices_in_chunk[pairs])
                scores = require_finite(searcher.scorer.score_listed_pairs(images, captions, rows, columns))
                results[:, pairs] = scores.numpy(), compute_confidences(scores, scales[:, columns]).numpy()
                bar.update(len(pairs))
    if truncated := [repr(text[:40]) for text in chunks.truncated_texts]:
        log.warning(
            f"{format_count(len(truncated), 'caption')} truncated to the model's length: {format_list(truncated, 3)}"
        )
    return results[0], results[1]


def _factorize_strings(items: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the unique `items` in order of appearance, and each item's index among them."""
    index_by_item: dict[str, int] = {}
    indices = np.array([index_by_item.setdefault(item, len(index_by_item)) for item in items], np.int64)
    return list(index_by_item), indices


def _group_indices(indices: np.ndarray, keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each value of `keys[indices]` in ascending order, with the `indices` that have it."""
    ordered = indices[keys[indices].argsort(kind="stable")]
    unique_keys, starts = np.unique(keys[ordered], return_index=True)
    return zip(unique_keys.tolist(), np.split(ordered, starts[1:]), strict=False)


def _encode_images(searcher: Searcher, lookup: ImageLookup, digests: list[str]) -> tuple[Encoded | None, np.ndarray]:
    """Return the encoded images, and the row of each of `digests` in them, or -1 if the image is unreadable."""
    batches, rows = [], dict[str, int]()
    with create_progress_bar("Encoding", len(digests), "images") as bar:
        for batch_digests, features in lookup.iter_features(digests):
            batches.append(searcher.scorer.encode(features))
            rows |= {digest: row for row, digest in enumerate(batch_digests, len(rows))}
            bar.update(len(batch_digests))
    return Encoded.concatenate(batches, len(rows)) if rows else None, np.array(
        [rows.get(digest, -1) for digest in digests]
    )


class _TextChunks:
    """The unique `texts`, chunked so that texts used by the same image blocks are adjacent.

    `texts`, `block_indices`, `chunk_indices` and `indices_in_chunk` have one item for each pair.
    """

    def __init__(self, searcher: Searcher, texts: Sequence[str], block_indices: np.ndarray) -> None:
        self.queries, self.scorer = searcher.queries, searcher.scorer
        unique_texts, text_indices = _factorize_strings(texts)
        first_blocks = np.full(len(unique_texts), len(block_indices))
        last_blocks = np.zeros(len(unique_texts), np.int64)
        np.minimum.at(first_blocks, text_indices, block_indices)
        np.maximum.at(last_blocks, text_indices, block_indices)
        order = np.lexsort((last_blocks, first_blocks))  # A stable sort keeps the table's order, often the store's too.
        self._texts, self._last_blocks = [unique_texts[index] for index in order.tolist()], last_blocks[order]
        self.chunk_indices, self.indices_in_chunk = np.divmod(order.argsort()[text_indices], ENCODE_BATCH_SIZE)
        self.truncated_texts: dict[str, None] = {}
        self._cache: dict[int, tuple[Encoded, Tensor]] = {}
        self._cached_bytes = 0

    def encode_chunk(self, chunk_index: int, block_index: int, calibration: Calibration) -> tuple[Encoded, Tensor]:
        """Return a chunk's encoding and scales, and cache them if a block after `block_index` uses it."""
        span = slice(chunk_index * ENCODE_BATCH_SIZE, (chunk_index + 1) * ENCODE_BATCH_SIZE)
        if chunk_index in self._cache:
            encoded, scales = self._cache.pop(chunk_index)
            self._cached_bytes -= _count_bytes(encoded)
        else:
            sentences = self.queries.read_texts(self._texts[span])
            self.truncated_texts |= dict.fromkeys(sentence.text for sentence in sentences if sentence.is_truncated)
            encoded = self.scorer.encode(features := to_caption_batch(sentences))
            scales = calibration.compute_scales(self.scorer, features, encoded)
        if self._last_blocks[span].max() > block_index and self._cached_bytes < MAX_CACHED_TEXT_BYTES:
            self._cache[chunk_index] = encoded, scales
            self._cached_bytes += _count_bytes(encoded)
        return encoded, scales


def _count_bytes(encoded: Encoded) -> int:
    return sum(tensor.nbytes for tensor in encoded.to_flat_dict().values())
