"""The ranks of each query's positives in its gallery, for one direction. Scores are [queries, gallery]."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

CUTOFFS = (1, 5, 10)
CHUNK_SCORE_COUNT = 1 << 19  # The scores processed at once, so that the full matrix is never copied.


@dataclass(frozen=True)
class Ranks:
    """Each query's best positive follows some negatives, and is in a tie whose orders are equally likely."""

    preceding_counts: Tensor  # [Q]: the negatives that rank before the tie.
    tie_sizes: Tensor  # [Q]
    positive_counts: Tensor  # [Q]: the positives in the tie. Its other items are their duplicates.

    def compute_expected_ranks(self) -> Tensor:
        """Compute the expected rank [Q] of the best positive, counted from 1."""
        return self.preceding_counts + (self.tie_sizes + 1) / (self.positive_counts + 1)

    def compute_hit_probabilities(self) -> Tensor:
        """Compute the probability [Q, cutoffs] that a positive is among the first K items."""
        tie_indices = torch.arange(max(CUTOFFS)) - self.preceding_counts[:, None]  # [Q, K]
        remaining_counts = (self.tie_sizes[:, None] - tie_indices).clamp_min(1)
        miss_probabilities = (1 - self.positive_counts[:, None] / remaining_counts).clamp_min(0)
        return 1 - miss_probabilities.where(tie_indices >= 0, 1).cumprod(1)[:, [k - 1 for k in CUTOFFS]]


class Direction:
    """The positives of the queries of one direction. Of duplicate gallery items, only the first one's score is read."""

    def __init__(self, queries: Tensor, items: Tensor, first_duplicates: Tensor, gallery_mask: Tensor) -> None:
        """Index the positive pairs of `queries` [P] and gallery `items` [P].

        `first_duplicates` [G] has the index of each item's first duplicate. Only `gallery_mask` [G] is ranked.
        """
        gallery_size = len(first_duplicates)
        # [G]: the number of items that a first duplicate stands for. It is 0 for the later ones.
        self.duplicate_counts = torch.zeros(gallery_size).index_add(0, first_duplicates, gallery_mask.float())
        pair_ids, pair_counts = (queries * gallery_size + first_duplicates[items]).unique(return_counts=True)
        self.pair_queries, self.pair_items = pair_ids // gallery_size, pair_ids % gallery_size
        self.pair_counts = pair_counts.double()  # The number of positives that each pair stands for.
        self.queries, self._original_pairs = self.pair_queries.unique(), (queries, items)

    def build_positive_mask(self, query: int) -> Tensor:
        """Build the mask [G] of the positives of `query`."""
        queries, items = self._original_pairs
        return torch.zeros(len(self.duplicate_counts), dtype=torch.bool).index_fill(0, items[queries == query], True)

    def compute_ranks(self, scores: Tensor) -> Ranks:
        """Rank the gallery by `scores`. A tie with a negative that is no duplicate counts against the query."""
        best_scores = self._compute_best_positive_scores(scores)
        is_best = scores[self.pair_queries, self.pair_items] == best_scores[self.pair_queries]
        tie_sizes = self._sum_by_query(self.duplicate_counts[self.pair_items] * is_best)
        preceding_counts = self._count_at_least(scores, best_scores)[self.queries] - tie_sizes
        return Ranks(preceding_counts, tie_sizes, self._sum_by_query(self.pair_counts * is_best))

    def find_close_pairs(self, scores: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
        """Find the queries and items [P] at which an error of `tolerance` could change a recall or the median rank."""
        best_scores = self._compute_best_positive_scores(scores)
        min_counts, max_counts = (
            self._count_at_least(scores, best_scores + offset)[self.queries] for offset in (tolerance, -tolerance)
        )
        depth = max(*CUTOFFS, float(max_counts.quantile(0.5, interpolation="higher")))
        pair_chunks = [torch.empty(0, 2, dtype=torch.long)]
        for queries in self.queries[min_counts < depth].split(max(1, CHUNK_SCORE_COUNT // scores.shape[1])):
            is_close = (scores[queries] - best_scores[queries, None]).abs() <= tolerance
            indices = (is_close & (self.duplicate_counts > 0)).nonzero()
            pair_chunks.append(torch.stack([queries[indices[:, 0]], indices[:, 1]], dim=1))
        pairs = torch.cat(pair_chunks)
        return pairs[:, 0], pairs[:, 1]

    def compute_chance_ranks(self) -> Ranks:
        """Compute the ranks for a gallery in random order."""
        positive_counts = self._sum_by_query(self.pair_counts)
        tie_sizes = torch.full_like(positive_counts, float(self.duplicate_counts.sum()))
        return Ranks(torch.zeros_like(positive_counts), tie_sizes, positive_counts)

    def compute_average_precisions(self, scores: Tensor) -> Tensor:
        """Compute each query's average precision [Q] under `scores`, as its expectation over the orders of duplicates.

        A tie of n items with m positives follows a items with b positives. Its j-th item is positive with probability
        m / n, and the precision is then (b + 1 + (j - 1) t) / (a + j), with t = (m - 1) / (n - 1).
        """
        precision_sums = torch.empty_like(self.pair_counts)
        for rows in _iter_row_chunks(scores):
            pair_mask = (self.pair_queries >= rows.start) & (self.pair_queries < rows.stop)
            queries, items = self.pair_queries[pair_mask] - rows.start, self.pair_items[pair_mask]
            negated_scores = -scores[rows].contiguous()
            sorted_scores, order = negated_scores.sort()
            start, stop = (
                torch.searchsorted(sorted_scores, negated_scores, side=bound)[queries, items]
                for bound in ("left", "right")
            )
            positive_counts = torch.zeros(order.shape).index_put((queries, items), self.pair_counts[pair_mask].float())
            item_counts = self.duplicate_counts.expand_as(order)
            item_totals, positive_totals, duplicate_totals = (
                F.pad(counts.gather(1, order).double().cumsum(1), (1, 0))
                for counts in (item_counts, positive_counts, item_counts * (positive_counts > 0))
            )
            n, m = (totals[queries, stop] - totals[queries, start] for totals in (duplicate_totals, positive_totals))
            a, b, t = item_totals[queries, stop] - n, positive_totals[queries, start], (m - 1) / (n - 1).clamp_min(1)
            harmonic_sum = torch.digamma(a + n + 1) - torch.digamma(a + 1)  # The sum of 1 / (a + j) over j.
            precision_sums[pair_mask] = self.pair_counts[pair_mask] / n * (n * t + (b + 1 - (a + 1) * t) * harmonic_sum)
        return self._sum_by_query(precision_sums) / self._sum_by_query(self.pair_counts)

    def _compute_best_positive_scores(self, scores: Tensor) -> Tensor:
        pair_scores = scores[self.pair_queries, self.pair_items]
        return pair_scores.new_full((len(scores),), -torch.inf).scatter_reduce(
            0, self.pair_queries, pair_scores, "amax"
        )

    def _sum_by_query(self, pair_values: Tensor) -> Tensor:
        return self.pair_queries.bincount(pair_values.double())[self.queries]

    def _count_at_least(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        """Count the items in each row of `scores` that reach its value in `thresholds`, reading in memory order."""
        counts = self.duplicate_counts
        if scores.stride(0) >= scores.stride(1):
            chunks = _iter_row_chunks(scores)
            return torch.cat([_compare_as_float(scores[rows], thresholds[rows, None]) @ counts for rows in chunks])
        chunks = _iter_row_chunks(scores.T)
        return torch.stack([counts[rows] @ _compare_as_float(scores.T[rows], thresholds) for rows in chunks]).sum(0)


def _compare_as_float(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Return `scores >= thresholds` as float32, without an intermediate boolean tensor."""
    return torch.ge(scores, thresholds, out=torch.empty(scores.shape))


def _iter_row_chunks(scores: Tensor) -> Iterator[slice]:
    row_count = max(1, CHUNK_SCORE_COUNT // scores.shape[1])
    return (slice(start, start + row_count) for start in range(0, len(scores), row_count))
