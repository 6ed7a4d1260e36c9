"""The retrieval embedding of a model that was published without one. Its dot product selects shortlists."""

import torch
from torch import Tensor, nn

from itm.match.batches import Encoded
from itm.match.functional import build_linear, compute_max, compute_mean, l2_normalize, upcast


class RetrievalProjection(nn.Module):
    """Reads detached vectors, and has its gradient clipped separately, so the model trains as published."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.project = build_linear(3 * embed_dim, embed_dim)

    def forward(self, encoded: Encoded) -> Tensor:
        parts = encoded.parts.detach()
        pooled = [l2_normalize(pool(parts, encoded.mask)) for pool in (compute_mean, compute_max)]
        return l2_normalize(upcast(self.project(torch.cat([encoded.whole.detach(), *pooled], dim=-1))))  # [n, D]
