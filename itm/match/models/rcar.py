"""RCAR (Diao, Zhang, Liu, Ruan and Lu, IEEE TIP 2023): SCAN's attention and pooling, each with a recurrent regulator.

The queries are words in the paper's T2I, and regions in its I2T.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from itm.match.attention import CrossAttentionScorer, QueryModality, apply_attention, compute_attention, compute_cosines
from itm.match.batches import CaptionBatch, Encoded
from itm.match.composition import ScorerSettings
from itm.match.encoders.augmentation import WordNoise
from itm.match.encoders.base import Dimension, Probability, build_word_encoder
from itm.match.encoders.paper import PaperEncoder, PaperEncoderSettings
from itm.match.encoders.regions import ResidualRegionEncoder
from itm.match.functional import (
    build_linear,
    compute_mean,
    compute_softmax,
    compute_squared_difference,
    compute_weighted_sum,
    l2_normalize,
    project_to_scalar,
    upcast,
)
from itm.match.losses import PositiveFloat
from itm.match.matcher import MIN_COCO_IMAGE_COUNT, Explanation, InputSpec, PairOutput

PUBLISHED_SHARPNESS = {"words": 10.0, "regions": 3.0}  # λ


@dataclass(frozen=True)
class RcarEncoderSettings(PaperEncoderSettings):
    word_noise: Probability = 0.2  # The fraction of words that training masks, replaces or deletes.


class RcarEncoder(PaperEncoder):
    """SCAN's encoder, with a residual MLP on the regions and noise on the words."""

    Settings = RcarEncoderSettings

    def __init__(self, settings: RcarEncoderSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.noise = WordNoise(settings.word_noise, inputs.vocabulary, keeps_markers=True)

    def build_region_encoder(self) -> nn.Module:
        return ResidualRegionEncoder(self.inputs.region_width, self.settings.width)

    def build_word_encoder(self) -> nn.Module:
        size_with_mask_word = self.inputs.vocabulary and self.inputs.vocabulary + 1
        return build_word_encoder(self.settings, size_with_mask_word, self.inputs.token_width, self.settings.width)

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        return super().encode_captions(self.noise(captions))


@dataclass(frozen=True)
class RcarSettings(ScorerSettings):
    node_width: Dimension = 256  # d
    dropout: Probability = 0.4
    queries: QueryModality = "words"
    steps: Annotated[int, Field(ge=1, le=16)] = 2
    sharpness: PositiveFloat | None = None  # The initial λ. None selects the published value.


class CorrespondenceRegulator(nn.Module):
    """RCR: given a query's alignment a, computes e ← clip(e + tanh(MLP(a)), −1, 1) and λ ← ReLU(λ + MLP(a))."""

    def __init__(self, embed_dim: int, d: int) -> None:
        super().__init__()
        self.channels = nn.Sequential(build_linear(d, 2 * d), nn.Tanh(), build_linear(2 * d, embed_dim))
        self.sharpness = nn.Sequential(build_linear(d, d // 2), nn.Tanh(), build_linear(d // 2, 1))

    def forward(self, alignments: Tensor, e: Tensor | float, sharpness: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return each query's channel weights e [..., J, D] and inverse temperature λ [..., J, 1]."""
        e = (e + self.channels(alignments).tanh()).clamp(-1, 1)
        return e, (sharpness + upcast(self.sharpness(alignments))).relu()


class AggregationRegulator(nn.Module):
    """RAR: computes z ← unit(Σ β_j a_j), where β = softmax_j(w·(tanh(K a_j) ⊙ tanh(Q z)))."""

    def __init__(self, d: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.weigh = build_linear(d, d), build_linear(d, d), build_linear(d, 1)
        self.dropout = nn.Dropout(dropout)

    def forward(self, alignments: Tensor, z: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the new z [..., d], and β [..., J]."""
        keys, query = self.dropout(self.key(alignments).tanh()), self.dropout(self.query(z).tanh())
        beta = compute_softmax(self.weigh(keys * query[..., None, :])[..., 0], mask)
        return l2_normalize(upcast(compute_weighted_sum(beta, alignments))), beta


class Rcar(CrossAttentionScorer):
    Settings = RcarSettings
    settings: RcarSettings
    paper_encoder = RcarEncoder
    applies_sigmoid = True

    def __init__(self, settings: RcarSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.regions_are_queries = settings.queries == "regions"
        embed_dim, d, step_count = settings.width, settings.node_width, settings.steps
        self.align = nn.ModuleList(build_linear(embed_dim, d) for _ in range(step_count))
        self.regulate = nn.ModuleList(CorrespondenceRegulator(embed_dim, d) for _ in range(step_count - 1))
        self.aggregate = nn.ModuleList(AggregationRegulator(d, settings.dropout) for _ in range(step_count))
        self.out = build_linear(d, 1)

    @classmethod
    def paper_recipe(cls, training_images: int) -> dict[str, Any]:
        epochs = 25 if training_images > MIN_COCO_IMAGE_COUNT else 40
        return {"epochs": epochs, "decay_every": epochs - 10, "learning_rate": 5e-4, "weight_decay": 0.01}

    def run_steps(self, queries: Encoded, context: Encoded) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the final z [..., d], the last step's attention [..., J, L], and each step's β [..., J]."""
        e: Tensor | float = 1.0
        sharpness: Tensor | float = self.settings.sharpness or PUBLISHED_SHARPNESS[self.settings.queries]
        betas = []
        for step, (align, aggregate) in enumerate(zip(self.align, self.aggregate, strict=True)):
            attention = compute_attention(compute_cosines(e * queries.parts, context.parts), context.mask, sharpness)
            attended = apply_attention(attention, context.parts)
            alignments = l2_normalize(align(compute_squared_difference(queries.parts, attended)))  # [..., J, d]
            if step == 0:
                z = compute_mean(alignments, queries.mask)
            if step < len(self.regulate):
                e, sharpness = self.regulate[step](alignments, e, sharpness)
            z, beta = aggregate(alignments, z, queries.mask)
            betas.append(beta)
        return z, attention, betas

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        return PairOutput(project_to_scalar(self.out, self.run_steps(*self.assign_roles(images, captions))[0]))

    def explain(self, image: Encoded, caption: Encoded) -> Explanation:
        _, attention, betas = self.run_steps(*self.assign_roles(image, caption))
        rows = {f"aggregation weight, step {index}": beta[0] for index, beta in enumerate(betas, 1)}
        return self.build_explanation(attention[0], weights=self.to_word_weights(rows))
