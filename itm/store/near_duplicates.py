"""Find images that were saved again, resized or lightly retouched. Thumbnails make this independent of the detector."""

from collections.abc import Iterator, Sequence

import numpy as np

MIN_CORRELATION = 0.97  # Of two standardized thumbnails.
MAX_PIXEL_DIFFERENCE = 1.0  # Between standardized pixels, so that one small differing object separates two images.
MAX_TINT_DIFFERENCE = 12  # Between mean colors without their brightness, out of 255.
MIN_CONTRAST = 2  # A thumbnail with a lower standard deviation has no pattern to compare.
MAX_EXHAUSTIVE_COUNT = 2048  # Up to this many images, all pairs are compared.
HASH_COUNT = 12  # Beyond that, the pairs that share one of this many locality-sensitive hashes are compared.
SCREENING_BATCH_SIZE = 256  # Images that are correlated with a bucket in one matrix product.


def find_near_duplicates(thumbnails: np.ndarray, query_mask: Sequence[bool]) -> set[tuple[int, int]]:
    """Return index pairs of near-duplicates among `thumbnails` [N, size, size, 3].

    The pairs are enough to connect each image in `query_mask` [N] to its whole component, so that the frames of one
    scene give a number of pairs that is linear in the number of frames.
    """
    is_query = np.array(query_mask, bool)
    pairs: set[tuple[int, int]] = set()
    for bucket in _iterate_buckets(thumbnails) if is_query.any() else ():
        if is_query[bucket].any():
            edges = _build_spanning_forest(thumbnails[bucket], is_query[bucket])
            pairs.update((int(bucket[first]), int(bucket[second])) for first, second in edges)
    return pairs


def _build_spanning_forest(thumbnails: np.ndarray, is_query: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the edges of a depth-first search from each image in `is_query`."""
    patterns, tints = _standardize_thumbnails(thumbnails)
    min_product = MIN_CORRELATION * patterns.shape[1]
    is_unvisited = np.linalg.norm(patterns, axis=1) ** 2 >= MIN_CORRELATION * min_product  # This omits flat images.
    patterns_by_pixel, mean_pattern = patterns.T.copy(), patterns.mean(0)

    def find_neighbors(index: int) -> np.ndarray:
        pattern = patterns[index]
        pixel_index = np.abs(pattern - mean_pattern).argmax()  # The most unusual pixel rules out most other images.
        pixel_differences = np.abs(patterns_by_pixel[pixel_index] - pattern[pixel_index])
        indices = np.flatnonzero(is_unvisited & (pixel_differences <= MAX_PIXEL_DIFFERENCE))
        if not len(indices):
            return indices
        candidates = patterns[indices]
        is_similar = (candidates @ pattern >= min_product) & (
            np.abs(candidates - pattern).max(1) <= MAX_PIXEL_DIFFERENCE
        )
        return indices[is_similar & (np.abs(tints[indices] - tints[index]).max(1) <= MAX_TINT_DIFFERENCE)]

    is_screening = True  # Screening finds the images that correlate with no other, and stops once most correlate.
    for batch in _split_indices(np.flatnonzero(is_query), SCREENING_BATCH_SIZE):
        roots = batch[is_unvisited[batch]]
        if is_screening:
            is_correlated = (patterns[roots] @ patterns_by_pixel >= min_product) & is_unvisited
            is_correlated[np.arange(len(roots)), roots] = False
            is_screening, roots = is_correlated.sum() <= SCREENING_BATCH_SIZE * len(roots), roots[is_correlated.any(1)]
        for root in roots:
            stack = [root] if is_unvisited[root] else []
            is_unvisited[root] = False
            while stack and is_unvisited.any():
                neighbors = find_neighbors(index := stack.pop())
                yield from ((index, neighbor) for neighbor in neighbors)
                is_unvisited[neighbors] = False
                stack += neighbors.tolist()


def _standardize_thumbnails(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels [N, D], with mean 0 in each channel and variance 1, and the tints [N, 3]."""
    pixels = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32)
    colors = pixels.mean(1)
    patterns = (pixels - colors[:, None]).reshape(len(pixels), -1)
    return patterns / patterns.std(1, keepdims=True).clip(MIN_CONTRAST), colors - colors.mean(1, keepdims=True)


def _split_indices(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def _iterate_buckets(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Yield sets of indices such that near-duplicates almost surely share one. A hash is the signs of projections."""
    indices = np.arange(len(thumbnails))
    if len(indices) <= MAX_EXHAUSTIVE_COUNT:
        yield indices
        return
    bit_count = int(np.log2(len(indices) / 128))
    planes = np.random.default_rng(0).standard_normal((thumbnails[0].size, HASH_COUNT * bit_count), np.float32)
    batches = _split_indices(indices, MAX_EXHAUSTIVE_COUNT)
    signs = np.concatenate([_standardize_thumbnails(thumbnails[batch])[0] @ planes > 0 for batch in batches])
    for hash_bits in np.split(signs, HASH_COUNT, axis=1):
        codes = hash_bits @ (1 << np.arange(bit_count))
        order = np.argsort(codes)
        yield from np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
