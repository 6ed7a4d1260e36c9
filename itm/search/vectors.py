"""A gallery's vectors [N, K] in memory, and the search for the rows with the largest dot product with a query."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from itm.match.execution.threads import map_blocks
from itm.search.score_fusion import IDENTITY_FUSION, ScoreFusion

MAX_FLOAT32_ELEMENTS = 64_000_000  # A larger table is quantized to one byte for each element.
ROWS_PER_BLOCK = 256  # This many rows are converted to float32 at once, and fit in the CPU cache.
ROWS_PER_TASK = 16_384  # A thread processes this many rows at a time.
# A row within this many standard deviations of the quantization error from the top k is rescored.
TOLERANCE_STD_COUNT = 6

QueryVector = tuple[Tensor, bool]  # A query's vector, and whether to use the cosine instead of the dot product.


class VectorIndex:
    """A table of vectors. A large one is quantized to `center + step * code`.

    `read_exact_rows` then reads the few rows that can be among the top k in float32.
    """

    def __init__(
        self, row_count: int, first_vectors: Tensor, read_exact_rows: Callable[[Sequence[int]], Tensor]
    ) -> None:
        dim = first_vectors.shape[1]
        self.read_exact_rows, self.is_quantized = read_exact_rows, row_count * dim > MAX_FLOAT32_ELEMENTS
        self.table = torch.empty(row_count, dim, dtype=torch.int8 if self.is_quantized else torch.float32)
        self.center = first_vectors.mean(0)  # [K]: the component common to all rows would waste the range of int8.
        self.steps, self.norms = torch.empty(row_count), torch.empty(row_count)

    def set_rows(self, start: int, vectors: Tensor) -> None:
        rows = slice(start, start + len(vectors))
        self.norms[rows] = vectors.norm(dim=1).clamp_min(1e-12)
        if self.is_quantized:
            vectors = vectors - self.center
            self.steps[rows] = vectors.abs().amax(1).clamp_min(1e-12) / 127
            vectors = vectors.div_(self.steps[rows, None]).round_()
        self.table[rows] = vectors

    def find_top_k(self, query: Tensor, count: int, uses_cosine: bool = False) -> tuple[Tensor, Tensor]:
        """Return the `count` largest scores with `query` and their rows, best first. Ties keep the row order."""
        return self.find_fused_top_k([(query, uses_cosine)], IDENTITY_FUSION, count)

    def find_fused_top_k(
        self, query_vectors: Sequence[QueryVector], fusion: ScoreFusion, count: int, allowed_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the `count` largest results of `fusion` over the scores of `query_vectors`, and their rows.

        Only the rows of `allowed_mask` [N] are considered, of which there must be at least one.
        """
        rows = torch.arange(len(self.table)) if allowed_mask is None else allowed_mask.nonzero()[:, 0]
        count, row_selector = min(count, len(rows)), slice(None) if allowed_mask is None else rows
        factors = self._get_score_factors(query_vectors, row_selector)
        if self.is_quantized:
            products = [
                self._compute_code_products(query) * self.steps + self.center @ query for query, _ in query_vectors
            ]
            approximate_scores = fusion(torch.stack(products)[:, row_selector] * factors)
            # The error of each element is uniformly distributed.
            error_stds = torch.stack([query.norm() for query, _ in query_vectors]) / math.sqrt(12)
            tolerances = TOLERANCE_STD_COUNT * (fusion.sensitivities * error_stds) @ factors * self.steps[row_selector]
            rows = rows[approximate_scores + tolerances >= (approximate_scores - tolerances).topk(count).values[-1]]
            scores = fusion(self.compute_scores(query_vectors, rows))
        else:
            scores = fusion(torch.stack([self.table @ query for query, _ in query_vectors])[:, row_selector] * factors)
            is_top = ~(scores < scores.topk(count).values[-1])  # This keeps NaNs, so that the caller detects them.
            scores, rows = scores[is_top], rows[is_top]
        scores, order = scores.sort(descending=True, stable=True)
        return scores[:count], rows[order[:count]]

    def compute_scores(self, query_vectors: Sequence[QueryVector], rows: Tensor) -> Tensor:
        """Return the float32 scores [len(query_vectors), len(rows)] of `query_vectors` with `rows`."""
        queries = torch.stack([query for query, _ in query_vectors])
        chunks = (
            self.read_exact_rows(chunk_rows.tolist()) if self.is_quantized else self.table[chunk_rows]
            for chunk_rows in rows.split(32 * ROWS_PER_BLOCK)
        )
        return torch.cat([queries @ chunk.T for chunk in chunks], dim=1) * self._get_score_factors(query_vectors, rows)

    def _get_score_factors(self, query_vectors: Sequence[QueryVector], rows: Tensor | slice) -> Tensor:
        """Return the factors that convert the dot products of `query_vectors` with `rows` to scores."""
        norms = self.norms[rows]
        return torch.stack(
            [
                1 / (norms * query.norm().clamp_min(1e-12)) if uses_cosine else torch.ones_like(norms)
                for query, uses_cosine in query_vectors
            ]
        )

    def _compute_code_products(self, query: Tensor) -> Tensor:
        def compute_chunk_products(chunk: Tensor) -> Tensor:
            products, float_block = torch.empty(len(chunk)), torch.empty(ROWS_PER_BLOCK, len(query))
            for codes, block_products in zip(chunk.split(ROWS_PER_BLOCK), products.split(ROWS_PER_BLOCK), strict=True):
                torch.mv(float_block[: len(codes)].copy_(codes), query, out=block_products)
            return products

        tasks = [[chunk] for chunk in self.table.split(ROWS_PER_TASK)]
        return torch.cat(map_blocks(compute_chunk_products, tasks, torch.get_num_threads()))
