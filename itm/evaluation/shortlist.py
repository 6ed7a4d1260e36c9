"""Shortlists: each query's best pairs by the coarse score, in both directions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from itm.evaluation.relevance import Fold, Relevance

QUERY_CHUNK_SIZE = 256  # The queries processed at once, so that the full matrix is never copied.


def select_shortlisted_pairs(
    coarse_scores: Tensor, relevance: Relevance, folds: Sequence[Fold], length: int
) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of the `length` best `coarse_scores` of each query. Duplicates count as one item."""
    column_count, chunks = coarse_scores.shape[1], []
    for fold in folds:
        # The index of a pair in the flattened matrix is the sum of these two.
        row_offsets = column_count * relevance.first_image_indices[fold.rows].unique()
        columns = relevance.first_caption_indices[fold.columns].unique()
        for queries, gallery in ((row_offsets, columns), (columns, row_offsets)):
            for query_chunk in queries.split(QUERY_CHUNK_SIZE):
                flat_indices = query_chunk[:, None] + gallery
                top_indices = coarse_scores.take(flat_indices).topk(min(length, len(gallery))).indices
                chunks.append(flat_indices.gather(1, top_indices).flatten())
    flat_indices = torch.cat(chunks).unique()
    return flat_indices // column_count, flat_indices % column_count
