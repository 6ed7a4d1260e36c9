"""Layers that pool a set of regions or words [n, L, D] into a global embedding [n, D]."""

import torch
from torch import Tensor, nn

from itm.match.functional import (
    BatchNorm,
    build_linear,
    compute_mean,
    compute_softmax,
    compute_weighted_sum,
    l2_normalize,
    upcast,
)


class MeanPool(nn.Module):
    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return l2_normalize(compute_mean(x, mask))


class RegionNorm(BatchNorm):
    """A batch norm with one channel for each of the R region indices."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x` [I, R', D]. If a step has dropped regions, each remaining one serves several channels."""
        channel_count, region_count = self.num_features, x.shape[1]
        if region_count == channel_count:
            return self.normalize_batch(x)
        assignment = torch.eye(region_count, dtype=x.dtype, device=x.device).repeat(channel_count, 1)[:channel_count]
        return (assignment / assignment.sum(0)).T @ self.normalize_batch(assignment @ x)


class AttentionPool(nn.Module):
    """Computes unit(Σ softmax_i(w·(tanh(A x_i) ⊙ tanh(B m))) x_i), where m is the mean of the x_i.

    If `region_count` is given, a batch norm precedes each tanh: by region index for A, and by feature for B.
    """

    def __init__(self, embed_dim: int, dropout: float, region_count: int | None = None) -> None:
        super().__init__()
        self.part, self.context = build_linear(embed_dim, embed_dim), build_linear(embed_dim, embed_dim)
        self.weigh = build_linear(embed_dim, 1)
        self.part_norm = RegionNorm(region_count) if region_count else nn.Identity()
        self.context_norm = BatchNorm(embed_dim) if region_count else nn.Identity()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        parts = self.dropout(self.part_norm(self.part(x)).tanh())  # [n, L, D]
        context = self.dropout(self.context_norm(self.context(compute_mean(x, mask))).tanh())  # [n, D]
        logits = (parts @ (self.weigh.weight * context)[..., None]).squeeze(-1) + self.weigh.bias
        return l2_normalize(upcast(compute_weighted_sum(compute_softmax(logits, mask), x)))
