"""Obtain the recalls of float32 from half-precision scores.

A query's rank changes only if a negative swaps with its best positive. The positive pairs are therefore scored again
in float32, followed by the few pairs whose scores are within the rounding error of theirs.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from itm.distributed import ProcessGroup
from itm.evaluation.relevance import Fold, Relevance
from itm.runs.scorer import require_finite

SAFETY_FACTOR = 3  # The error of a score may exceed the largest error that was observed.
MAX_CLOSE_FRACTION = 0.05  # With more close pairs, the second pass may cost more than half precision saves.


def estimate_rounding_error(approximate_scores: Tensor, exact_scores: Tensor) -> float | None:
    """Return the largest error of `approximate_scores` [n, n], a sample with its positive pairs on the diagonal.

    Return None if that error is too large to separate the positives from the negatives in `exact_scores`.
    """
    error, positive_scores = float((approximate_scores - exact_scores).abs().max()), exact_scores.diagonal()
    margins = torch.stack([exact_scores - positive_scores, exact_scores - positive_scores[:, None]]).abs()
    negative_mask = ~torch.eye(len(exact_scores), dtype=torch.bool)
    separated_fraction = (margins > SAFETY_FACTOR * error)[:, negative_mask].float().mean()
    return error if separated_fraction >= 1 - MAX_CLOSE_FRACTION else None


def rescore_close_pairs(
    scores: Tensor,
    relevance: Relevance,
    folds: Sequence[Fold],
    score_exactly: Callable[[Tensor, Tensor], Tensor],
    error: float,
    process_group: ProcessGroup,
) -> float:
    """Update `scores` [I, C] with `score_exactly(rows, columns)` until rounding can change no recall or median rank.

    `error` is the largest rounding error observed so far. Return it, updated with the errors observed here.
    """
    require_finite(scores)
    column_count, exact_indices = scores.shape[1], torch.empty(0, dtype=torch.long)

    def to_flat_indices(fold: Fold, rows: Tensor, columns: Tensor) -> Tensor:
        first_rows = relevance.first_image_indices[fold.rows[rows]]
        return first_rows * column_count + relevance.first_caption_indices[fold.columns[columns]]

    def find_pending_indices() -> Tensor:
        chunks, tolerance = [], SAFETY_FACTOR * error
        for fold in folds:
            i2t, t2i = fold.relevance.i2t, fold.relevance.t2i
            if len(exact_indices):
                fold_scores = fold.select_scores(scores)
                chunks.append(to_flat_indices(fold, *i2t.find_close_pairs(fold_scores, tolerance)))
                chunks.append(to_flat_indices(fold, *reversed(t2i.find_close_pairs(fold_scores.T, tolerance))))
            else:
                chunks.append(to_flat_indices(fold, i2t.pair_queries, i2t.pair_items))
        required_indices = torch.cat(chunks).unique()
        return required_indices[~torch.isin(required_indices, exact_indices)]

    while len(indices := process_group.run_on_main_process(find_pending_indices)):
        exact_scores = score_exactly(indices // column_count, indices % column_count)
        error = max(error, float((exact_scores - scores.take(indices)).abs().max()))
        relevance.tie_duplicates(scores.put_(indices, exact_scores))
        exact_indices = torch.cat([exact_indices, indices])
    return error
