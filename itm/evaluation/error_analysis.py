"""The queries with the worst ranks, each with its best positive and the negatives that outrank it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from itm.evaluation.ranks import Direction
from itm.evaluation.relevance import Fold


@dataclass(frozen=True)
class Query:
    index: int  # Its row or column in the score matrix.
    rank: float
    results: list[tuple[int, float]]  # The index and score of the best positive, then of negatives that reach it.


class RankedQueries:
    """The queries of one direction, each ranked within its fold."""

    def __init__(self, scores: Tensor, folds: Sequence[tuple[Tensor, Tensor, Direction]], ranks: Tensor) -> None:
        """Index `scores` [queries, gallery]. Each of `folds` has its query indices, gallery indices and positives."""
        self.scores, self.ranks = scores, ranks
        self._queries = [(query, *fold) for fold in folds for query in fold[2].queries.tolist()]

    def iter_worst_queries(self, query_count: int, negative_count: int) -> Iterator[Query]:
        """Yield up to `query_count` queries whose rank is above 1, each with up to `negative_count` negatives."""
        for index in self.ranks.argsort(descending=True, stable=True)[:query_count].tolist():
            if self.ranks[index] <= 1:
                return
            query, query_indices, gallery, direction = self._queries[index]
            scores, positive_mask = self.scores[query_indices[query], gallery], direction.build_positive_mask(query)
            order = scores.argsort(descending=True, stable=True)
            best_positive = order[positive_mask[order]][:1]
            negatives = order[~positive_mask[order] & (scores[order] >= scores[best_positive])]
            items = torch.cat([best_positive, negatives[:negative_count]])
            results = list(zip(gallery[items].tolist(), scores[items].tolist(), strict=True))
            yield Query(int(query_indices[query]), float(self.ranks[index]), results)


def rank_queries(scores: Tensor, folds: Sequence[Fold]) -> tuple[RankedQueries, RankedQueries]:
    """Rank the image queries and the caption queries of `scores` [I, C] within their `folds`."""
    by_direction = zip(*(fold.relevance.compute_ranks(fold.select_scores(scores)) for fold in folds), strict=True)
    i2t, t2i = (torch.cat([ranks.compute_expected_ranks() for ranks in fold_ranks]) for fold_ranks in by_direction)
    return (
        RankedQueries(scores, [(fold.rows, fold.columns, fold.relevance.i2t) for fold in folds], i2t),
        RankedQueries(scores.T, [(fold.columns, fold.rows, fold.relevance.t2i) for fold in folds], t2i),
    )
