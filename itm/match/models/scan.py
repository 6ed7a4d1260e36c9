"""SCAN (Lee, Chen, Hua, Hu and He, ECCV 2018). The queries are words in the paper's t-i, and regions in its i-t."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from itm.match.attention import CrossAttentionScorer, QueryModality, apply_attention, compute_attention, compute_cosines
from itm.match.batches import Encoded
from itm.match.composition import ScorerSettings
from itm.match.functional import compute_l2_norm, compute_mean, upcast
from itm.match.losses import PositiveFloat
from itm.match.matcher import MIN_COCO_IMAGE_COUNT, Explanation, InputSpec, PairOutput

PUBLISHED_SHARPNESS = {"words": (9.0, 6.0), "regions": (4.0, 5.0)}  # λ and μ


@dataclass(frozen=True)
class ScanSettings(ScorerSettings):
    queries: QueryModality = "words"
    pooling: Literal["mean", "logsumexp"] = "mean"
    sharpness: PositiveFloat | None = None  # λ of the attention. None selects the published value.
    pooling_sharpness: PositiveFloat | None = None  # μ of logsumexp. None selects the published value.

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        return {"reasoning_rate"} | ({"pooling_sharpness"} if self.pooling == "mean" else set())


class Scan(CrossAttentionScorer):
    """Stacked cross attention. The score pools each query's cosine with its attended vector."""

    Settings = ScanSettings
    settings: ScanSettings

    def __init__(self, settings: ScanSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.regions_are_queries = settings.queries == "regions"
        self.attention_scale = settings.sharpness or PUBLISHED_SHARPNESS[settings.queries][0]
        self.pooling_scale = settings.pooling_sharpness or PUBLISHED_SHARPNESS[settings.queries][1]

    @classmethod
    def paper_recipe(cls, training_images: int) -> dict[str, Any]:
        if training_images > MIN_COCO_IMAGE_COUNT:
            return {"epochs": 20, "decay_every": 10, "learning_rate": 5e-4}
        return {"epochs": 30, "decay_every": 15}

    def compute_relevance(self, queries: Encoded, context: Encoded) -> tuple[Tensor, Tensor]:
        """Return r_j = cos(q_j, a_j) [..., J], and the attention [..., J, L]."""
        cosines = compute_cosines(queries.parts, context.parts)
        attention = compute_attention(cosines, context.mask, self.attention_scale)
        dot_products = (upcast(attention) * cosines).sum(-1)  # q_j·a_j, where q_j is a unit vector.
        return dot_products / compute_l2_norm(apply_attention(attention, context.parts))[..., 0], attention

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        queries, context = self.assign_roles(images, captions)
        relevance, _ = self.compute_relevance(queries, context)
        if self.settings.pooling == "mean":
            return PairOutput(compute_mean(relevance[..., None], queries.mask)[..., 0])
        if queries.mask is not None:
            relevance = relevance.masked_fill(~queries.mask, -torch.inf)
        return PairOutput((self.pooling_scale * relevance).logsumexp(-1) / self.pooling_scale)

    def explain(self, image: Encoded, caption: Encoded) -> Explanation:
        relevance, attention = self.compute_relevance(*self.assign_roles(image, caption))
        return self.build_explanation(attention[0], weights=self.to_word_weights({"relevance": relevance[0]}))
