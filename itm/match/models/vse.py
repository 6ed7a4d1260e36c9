"""VSE∞ (Chen, Hu, Wu, Jiang and Wang, CVPR 2021): one embedding per image and caption, from a learned pooling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.batches import CaptionBatch, Encoded, ImageBatch
from itm.match.encoders.augmentation import WordNoise, sample_region_mask
from itm.match.encoders.base import Probability, WordEncoderSettings, build_word_encoder
from itm.match.encoders.gru import BiGru
from itm.match.encoders.regions import ResidualRegionEncoder
from itm.match.functional import compute_l2_norm, compute_softmax, upcast
from itm.match.matcher import Explanation, InputSpec, Matcher

POSITION_DIM = 32
POOLING_TEMPERATURE = 0.1


@dataclass(frozen=True)
class VseSettings(WordEncoderSettings):
    dropout: Probability = 0.0  # Only the BiGRU has dropout.
    word_noise: Probability = 0.2  # The fraction of words that training masks, replaces or deletes.
    region_noise: Probability = 0.2  # The fraction of regions that training drops.

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        return super().find_unused_keys(inputs) | (set() if inputs.vocabulary else {"dropout"})


def encode_positions(positions: Tensor) -> Tensor:
    """Map `positions` [K] to [K, POSITION_DIM]: alternating sines and cosines of decreasing frequency."""
    exponents = torch.arange(0, POSITION_DIM, 2, dtype=positions.dtype, device=positions.device) / POSITION_DIM
    angles = positions[:, None] * (-math.log(10_000) * exponents).exp()
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class Gpo(nn.Module):
    """The generalized pooling operator: in each channel, Σ_k θ_k × the k-th largest value.

    θ depends only on the size of the set. It is a softmax over a BiGRU's output on that many position encodings.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gru = BiGru(POSITION_DIM, POSITION_DIM)
        self.weigh = nn.Linear(POSITION_DIM, 1, bias=False)

    def compute_coefficients(self, max_size: int) -> Tensor:
        """Compute θ [max_size, max_size]. Row k is for a set of size k + 1, and is padded with zeros."""
        weight = self.weigh.weight
        positions = torch.arange(max_size, dtype=weight.dtype, device=weight.device)
        mask = positions <= positions[:, None]
        states = self.gru.encode_padded(encode_positions(positions).expand(max_size, -1, -1), mask)
        return compute_softmax((states * weight).sum(-1) / POOLING_TEMPERATURE, mask)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Map `x` [n, L, D] to each vector's contribution [n, L, D]. Their sum is the pooled unit vector."""
        theta = self.compute_coefficients(x.shape[1]).index_select(0, mask.sum(1) - 1)[..., None].expand_as(x)
        order = x.detach().masked_fill(~mask[..., None], -torch.inf).argsort(dim=1, descending=True, stable=True)
        contributions = torch.zeros_like(x).scatter(1, order, theta) * x
        return contributions / compute_l2_norm(contributions.sum(1, keepdim=True))


class Vse(Matcher):
    Settings = VseSettings
    settings: VseSettings
    coarse_is_score = True

    def __init__(self, settings: VseSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.regions = ResidualRegionEncoder(inputs.region_width, settings.width)
        self.noise = WordNoise(settings.word_noise, inputs.vocabulary, keeps_markers=False)
        size_with_mask_word = inputs.vocabulary and inputs.vocabulary + 1
        self.words = build_word_encoder(settings, size_with_mask_word, inputs.token_width, settings.width)
        self.pool_regions, self.pool_words = Gpo(), Gpo()

    @classmethod
    def recipe(cls, name: str, training_images: int) -> dict[str, Any]:
        if name == "fast":  # That recipe has its own augmentation.
            return {"width": 256, "phrase_share": 0.375, "word_noise": 0.0, "region_noise": 0.0}
        return {"epochs": 25, "decay_every": 15, "learning_rate": 5e-4, "weight_decay": 0.01}

    def encode_images(self, images: ImageBatch) -> Encoded:
        regions = self.regions(images)
        mask = sample_region_mask(regions, self.settings.region_noise if self.training else 0)
        contributions = self.pool_regions(regions, mask)
        embedding = contributions.sum(1)
        return Encoded(contributions, embedding, coarse=embedding)

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        captions = self.noise(captions)
        contributions = self.pool_words(captions.pad(upcast(self.words(captions))), captions.mask())
        embedding = contributions.sum(1)
        return Encoded(contributions, embedding, embedding, captions.mask(), captions.lengths)

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        return (images.whole * captions.whole).sum(-1)

    def explain(self, image: Encoded, caption: Encoded) -> Explanation:
        """Show the terms of the score, which is a sum over all pairs of a word and a region."""
        terms = upcast(caption.parts[0] @ image.parts[0].T)  # [T, R]
        positive_terms = terms.relu() + 1e-12
        word_weights = {"term of the score": F.pad(terms.sum(1), (1, 0))}
        return Explanation(
            positive_terms / positive_terms.sum(1, keepdim=True), word_weights, label="share of the score"
        )
