"""Cross attention as SCAN defined it. One modality gives the J queries, and the other the L parts of the context."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.match.batches import Encoded
from itm.match.composition import ComposableScorer
from itm.match.functional import compute_softmax, l2_normalize, to_key_mask
from itm.match.matcher import Explanation

QueryModality = Literal["words", "regions"]


def compute_cosines(queries: Tensor, context: Tensor) -> Tensor:
    """Compute the cosines [..., J, L] of the unit vectors `queries` [..., J, D] and `context` [..., L, D]."""
    return torch.einsum("...ld,...jd->...jl", context, queries)


def compute_attention(cosines: Tensor, context_mask: Tensor | None, inverse_temperature: float | Tensor) -> Tensor:
    """Compute each query's weights [..., J, L] over the context. `cosines` are first normalized over the queries."""
    logits = inverse_temperature * l2_normalize(F.leaky_relu(cosines, 0.1), dim=-2)
    return compute_softmax(logits, to_key_mask(context_mask))


def apply_attention(attention: Tensor, context: Tensor) -> Tensor:
    """Sum `context` [..., L, D] with `attention` [..., J, L], which gives [..., J, D]."""
    return torch.einsum("...jl,...ld->...jd", attention, context)


class CrossAttentionScorer(ComposableScorer):
    def assign_roles(self, images: Encoded, captions: Encoded) -> tuple[Encoded, Encoded]:
        """Return the queries and the context."""
        return (images, captions) if self.regions_are_queries else (captions, images)

    def build_explanation(self, attention: Tensor, **fields: Any) -> Explanation:
        """Build an explanation from one pair's `attention` [J, L]."""
        by_token = attention.T if self.regions_are_queries else attention
        return Explanation(by_token, regions_ask=self.regions_are_queries, **fields)

    def to_word_weights(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert `values` [J] of the queries to an explanation's `weights`, which exist only for words."""
        return {} if self.regions_are_queries else {label: F.pad(row, (1, 0)) for label, row in values.items()}
