"""A store's images or captions as search candidates. Only one vector of each stays in memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import torch
from torch import Tensor

from itm.errors import format_count
from itm.match import CaptionBatch, Encoded, ImageBatch
from itm.progress import create_progress_bar, log
from itm.runs.scorer import require_finite
from itm.search.cache import CacheMissError, EncodingCache, read_encoded, read_vectors
from itm.search.score_fusion import IDENTITY_FUSION, QueryPart, ScoreFusion, convert_scales
from itm.search.vectors import QueryVector, VectorIndex

CACHE_CHUNK_SIZE = 256  # The number of items that are encoded together and stored in one file.
SCORE_BATCH_SIZE = 64
SHORTLIST_SIZE = 100  # For a pairwise matcher.
REGION_SHORTLIST_SIZE = 300  # For the best-region term, which is much cheaper.
MAX_EXHAUSTIVE_SIZE = 1000  # A gallery up to this size is scored without a shortlist.
UNIFORM_SAMPLE_SIZE = 128  # Images that estimate the mean score of a query part.
TOP_SAMPLE_SIZE = 16  # Images that estimate its maximum score.
CACHE_PURPOSES = {"image": "photos", "caption": "captions"}  # The keys in the cache's `index.json`.

Ranking = list[tuple[int, float]]  # Rows and their scores, in descending order of score.


def get_retrieval_vectors(encoded: Encoded) -> Tensor:
    """Return the coarse vectors [N, K] of `encoded`, or else its global vectors, which can only compare images."""
    return (encoded.whole if encoded.coarse is None else encoded.coarse).float().cpu()


def _to_query_vectors(parts: Sequence[QueryPart]) -> list[QueryVector]:
    return [(get_retrieval_vectors(part.encoded)[0], part.uses_cosine) for part in parts]


@dataclass(frozen=True, eq=False)
class _Chunk:
    path: Path
    start: int  # The gallery row of its first item.
    names: Sequence[str]


class Gallery:
    """The items of one `modality`, "image" or "caption".

    `groups` contains the key and the item names of each shard. `read_features` returns the features of a list of names.
    """

    vectors: VectorIndex

    def __init__(
        self,
        cache: EncodingCache,
        store: Path,
        modality: str,
        groups: Iterable[tuple[str, Sequence[str]]],
        read_features: Callable[[Sequence[str]], ImageBatch | CaptionBatch],
    ) -> None:
        self.cache, self.modality, self.read_features = cache, modality, read_features
        self.scorer, self.matcher = cache.model.scorer, cache.model.scorer.model
        self.names: list[str] = []
        self.chunks: list[_Chunk] = []
        for shard_key, names in groups:
            for start in range(0, len(names), CACHE_CHUNK_SIZE):
                chunk_names = names[start : start + CACHE_CHUNK_SIZE]
                self.chunks.append(_Chunk(cache.get_path(shard_key, chunk_names), len(self.names), chunk_names))
                self.names += chunk_names
        self.cache_error: str | None = None  # Why some encodings could not be saved in the cache.
        self._load_or_encode_chunks(store)

    def rank_rows(
        self,
        parts: Sequence[QueryPart],
        top: int,
        shortlist: int | None,
        allowed_mask: Tensor | None = None,
        offset: int = 0,
    ) -> Ranking:
        """Return the `top` rows for the query `parts` among those of `allowed_mask`, skipping the first `offset`."""
        rows = torch.arange(len(self.names)) if allowed_mask is None else allowed_mask.nonzero()[:, 0]
        if not len(rows):
            return []
        coarse_fusion, fusion = self._fit_fusions(parts)
        find_coarse_top_k = partial(self.vectors.find_fused_top_k, _to_query_vectors(parts), coarse_fusion)
        if all(map(self._is_coarse_score_exact, parts)):
            scores, rows = find_coarse_top_k(offset + top, allowed_mask)
            return list(zip(rows.tolist(), require_finite(scores).tolist(), strict=True))[offset:]
        get_shortlist_size = partial(self._get_shortlist_size, parts, shortlist, len(rows))
        if get_shortlist_size(1) < len(rows):
            rows = find_coarse_top_k(get_shortlist_size(offset + top), allowed_mask)[1]
        rows, coarse_ranks = rows.sort()
        scores = require_finite(fusion(self._compute_part_scores(parts, rows.tolist())))
        scores, order = scores.sort(descending=True, stable=True)
        # Earlier pages had shorter shortlists. Removing exactly their hits ensures that no hit is repeated or skipped.
        is_remaining, coarse_ranks = torch.ones(len(rows), dtype=torch.bool), coarse_ranks[order]
        for start in range(0, offset, top):
            stop = min(start + top, offset)
            is_candidate = is_remaining & (coarse_ranks < get_shortlist_size(stop))
            is_remaining[is_candidate.nonzero()[: stop - start, 0]] = False
        return list(zip(rows[order][is_remaining][:top].tolist(), scores[is_remaining][:top].tolist(), strict=True))

    def _is_coarse_score_exact(self, part: QueryPart) -> bool:
        """Return whether the retrieval vectors alone determine the full score of `part`."""
        return part.uses_cosine or (self.modality == "image" and not self.matcher.needs_pair_scores(part.encoded).any())

    def _get_shortlist_size(
        self, parts: Sequence[QueryPart], requested_size: int | None, row_count: int, hit_count: int
    ) -> int:
        if requested_size is None and row_count > MAX_EXHAUSTIVE_SIZE:
            min_size = REGION_SHORTLIST_SIZE if self.matcher.coarse_is_score else SHORTLIST_SIZE
            requested_size = max(min_size, 4 * hit_count)
        return max(requested_size, hit_count) if requested_size and parts[0].encoded.coarse is not None else row_count

    def _fit_fusions(self, parts: Sequence[QueryPart]) -> tuple[ScoreFusion, ScoreFusion]:
        """Fit the fusions of the coarse and the full scores of `parts`, independently of shortlist and mask."""
        if len(parts) == 1:
            return IDENTITY_FUSION, IDENTITY_FUSION
        uniform_rows = torch.linspace(0, len(self.names) - 1, min(UNIFORM_SAMPLE_SIZE, len(self.names))).long()
        vector_parts = [part for part in parts if part.uses_cosine or part.encoded.coarse is not None]
        top_rows = [
            self.vectors.find_top_k(query, TOP_SAMPLE_SIZE, uses_cosine)[1]
            for query, uses_cosine in _to_query_vectors(vector_parts)
        ]
        rows = torch.cat([uniform_rows, *top_rows])

        def fit_fusion(scales: Tensor, scores: Tensor) -> ScoreFusion:
            return ScoreFusion.from_scores(
                parts, scales, scores[:, : len(uniform_rows)], scores[:, len(uniform_rows) :]
            )

        scales = torch.tensor([[part.scale.midpoint, part.scale.spread] for part in parts]).T
        if len(vector_parts) < len(parts):  # There is no shortlist.
            return IDENTITY_FUSION, fit_fusion(scales, self._compute_part_scores(parts, rows.tolist()))
        coarse_scores = self.vectors.compute_scores(_to_query_vectors(parts), rows)
        is_exact = all(map(self._is_coarse_score_exact, parts))
        scores = coarse_scores if is_exact else self._compute_part_scores(parts, rows.tolist())
        return fit_fusion(convert_scales(scales, scores, coarse_scores), coarse_scores), fit_fusion(scales, scores)

    def compute_scores(self, query: Encoded, rows: Sequence[int]) -> Tensor:
        """Return the scores [len(rows)] of the single encoded `query` with the items at `rows`."""
        return self._compute_part_scores([QueryPart(query)], rows)[0]

    def _compute_part_scores(self, parts: Sequence[QueryPart], rows: Sequence[int]) -> Tensor:
        """Return the scores [len(parts), len(rows)] of each of `parts` with the items at `rows`."""

        def score_part(part: QueryPart, candidates: Encoded, batch_rows: Sequence[int]) -> Tensor:
            if part.uses_cosine:
                return self.vectors.compute_scores(_to_query_vectors([part]), torch.tensor(batch_rows))[0]
            pair = (candidates, part.encoded) if self.modality == "image" else (part.encoded, candidates)
            return self.scorer.score_all_pairs(*pair).flatten()

        scores = []
        with create_progress_bar("Scoring", len(rows), "pairs") as bar:
            for start in range(0, len(rows), SCORE_BATCH_SIZE):
                candidates = self.read_encodings(batch_rows := rows[start : start + SCORE_BATCH_SIZE])
                scores.append(torch.stack([score_part(part, candidates, batch_rows) for part in parts]))
                bar.update(len(candidates))
        return torch.cat(scores, dim=1)

    @torch.inference_mode()
    def read_encodings(self, rows: Sequence[int]) -> Encoded:
        """Return the encodings of `rows` from the cache, or recompute them from the features."""
        batches = self._iter_chunk_results(rows, read_encoded, lambda encoded: encoded)
        encodings = Encoded.concatenate(batches, len(rows)).to(self.scorer.hardware.device)
        return self.matcher.restore_from_cache(encodings, partial(self._read_row_features, rows))

    def read_exact_vectors(self, rows: Sequence[int]) -> Tensor:
        return torch.cat(list(self._iter_chunk_results(rows, read_vectors, get_retrieval_vectors)))

    def _iter_chunk_results[T](
        self, rows: Sequence[int], read_cached: Callable[[Path, list[int]], T], convert_encoded: Callable[[Encoded], T]
    ) -> Iterator[T]:
        """Yield the result of `read_cached` for each run of `rows` that is in one chunk.

        On a cache miss, yield the result of `convert_encoded` for the recomputed encodings.
        """
        for chunk_number, group in groupby(rows, lambda row: bisect_right(self.chunks, row, key=attrgetter("start"))):
            chunk, chunk_rows = self.chunks[chunk_number - 1], list(group)
            try:
                yield read_cached(chunk.path, [row - chunk.start for row in chunk_rows])
            except CacheMissError:
                yield convert_encoded(self._encode_for_cache(self._read_row_features(chunk_rows)))

    def _read_row_features(self, rows: Sequence[int]) -> ImageBatch | CaptionBatch:
        return self.read_features([self.names[row] for row in rows])

    def _encode_for_cache(self, features: ImageBatch | CaptionBatch) -> Encoded:
        return self.matcher.strip_for_cache(self.scorer.encode(features)).to(torch.device("cpu"))

    def _load_or_encode_chunks(self, store: Path) -> None:
        paths = [chunk.path for chunk in self.chunks]
        with self.cache.open_writer(store, CACHE_PURPOSES[self.modality], paths) as save_tensors:
            missing_chunks = [chunk for chunk in self.chunks if not self._load_chunk(chunk)]
            if not missing_chunks:
                return
            missing_count = sum(len(chunk.names) for chunk in missing_chunks)
            log.info(f"Encoding {format_count(missing_count, self.modality)} for search")
            with create_progress_bar(f"{self.modality.capitalize()}s", missing_count, f"{self.modality}s") as bar:
                for chunk in missing_chunks:
                    encoded = self._encode_for_cache(self.read_features(chunk.names))
                    self._store_vectors(chunk, require_finite(get_retrieval_vectors(encoded)))
                    save_tensors(chunk.path, encoded.to_flat_dict())
                    bar.update(len(chunk.names))
            self.cache_error = self.cache.write_error

    def _load_chunk(self, chunk: _Chunk) -> bool:
        try:
            self._store_vectors(chunk, read_vectors(chunk.path))
        except CacheMissError:
            return False
        return True

    def _store_vectors(self, chunk: _Chunk, vectors: Tensor) -> None:
        if not hasattr(self, "vectors"):  # Their dimension is unknown until the first chunk.
            self.vectors = VectorIndex(len(self.names), vectors, self.read_exact_vectors)
        self.vectors.set_rows(chunk.start, vectors)
