"""The towers, the encoder of the `fast` and `tuned` recipes. They map each region and token into two spaces.

The global space is pooled into one embedding, whose cosine is the coarse score. The local space keeps the regions and
words, for the alignment and the pair scorer. Separate spaces let the two scores make different errors.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.batches import CaptionBatch, Encoded, ImageBatch
from itm.match.encoders.base import Encoder, EncoderSettings, build_word_encoder
from itm.match.encoders.cca import compute_canonical_maps
from itm.match.encoders.phrases import PhraseEncoder
from itm.match.encoders.regions import BoxGate
from itm.match.encoders.standardize import Standardize, fit_standardization
from itm.match.functional import build_linear, build_mlp, compute_softmax, compute_weighted_sum, l2_normalize, upcast
from itm.match.matcher import InputSpec, SampleBatches

CENTERING_FRACTION = 0.5  # The fraction of an image's mean that is subtracted from its local regions.
RANDOM_WEIGHT_SCALE = 0.25  # Scales the weights that the CCA initialization leaves random.


@dataclass(frozen=True)
class TowerSettings(EncoderSettings):
    cca_start: bool = True  # Initialize the global space with CCA.

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        return super().find_unused_keys(inputs) | ({"cca_start"} if inputs.vocabulary else set())


class Salience(nn.Module):
    """Maps unit vectors [..., D] to the logits [..., 1] of their pooling weights."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.mlp = build_mlp(embed_dim, 64, 1)

    def forward(self, x: Tensor) -> Tensor:
        return 8 * upcast(self.mlp(x))  # The entries of a unit vector are small, which would make the weights uniform.


def _split_spaces(x: Tensor) -> tuple[Tensor, ...]:
    """Split `x` [..., 2D] into the global and the local unit vectors, [..., D] each."""
    return l2_normalize(upcast(x).unflatten(-1, (2, -1))).unbind(-2)


class ImageTower(nn.Module):
    def __init__(self, settings: TowerSettings, inputs: InputSpec) -> None:
        super().__init__()
        embed_dim = settings.width
        self.standardize, self.dropout = Standardize(inputs.region_width), nn.Dropout(settings.dropout)
        self.project = build_linear(inputs.region_width, 2 * embed_dim)
        self.refine = build_mlp(2 * embed_dim, embed_dim, 2 * embed_dim)
        self.position = BoxGate(2 * embed_dim, settings.box_spread) if inputs.boxes else None
        self.salience = Salience(embed_dim)

    def forward(self, images: ImageBatch) -> Encoded:
        r = self.standardize(images.features)  # [I, R, F]
        if self.training:  # One dropout mask per image, since pooling would average out a mask per region.
            r = r * self.dropout(torch.ones_like(r[:, :1]))
        v = self.project(r)  # [I, R, 2D]
        local_mean = v.mean(1, keepdim=True).chunk(2, dim=-1)[1]
        v = v - CENTERING_FRACTION * F.pad(local_mean, (local_mean.shape[-1], 0))
        v = v + self.refine(v)
        global_regions, local_regions = _split_spaces(self.position.apply_gate(v, images) if self.position else v)
        pooled = compute_weighted_sum(self.salience(global_regions)[..., 0].softmax(-1), global_regions)
        return Encoded(local_regions, l2_normalize(upcast(pooled)))


class CaptionTower(nn.Module):
    def __init__(self, settings: TowerSettings, inputs: InputSpec) -> None:
        super().__init__()
        self.standardize = None if inputs.vocabulary else Standardize(inputs.token_width)
        self.dropout = nn.Dropout(settings.dropout)
        self.words = build_word_encoder(settings, inputs.vocabulary, inputs.token_width, 2 * settings.width)
        self.salience, self.local_salience = Salience(settings.width), Salience(settings.width)

    def forward(self, captions: CaptionBatch) -> Encoded:
        mask = captions.mask()
        if self.standardize:
            x = self.standardize(captions.tokens)
            if self.training:  # One dropout mask per caption, and one for the filler rows.
                x = x * self.dropout(x.new_ones(len(mask) + 1, x.shape[1])).index_select(
                    0, captions.get_caption_indices()
                )
            captions = replace(captions, tokens=x)
        global_words, local_words = _split_spaces(self.words(captions))  # [S, D]
        global_weights = compute_softmax(captions.pad(self.salience(global_words))[..., 0], mask)  # [C, T]
        local_weights = compute_softmax(captions.pad(self.local_salience(local_words))[..., 0], mask)
        pooled = l2_normalize(upcast(compute_weighted_sum(global_weights, captions.pad(global_words))))
        return Encoded(captions.pad(local_words), pooled, mask=mask, lengths=captions.lengths, weights=local_weights)


class Towers(Encoder):
    """An encoding's `whole` and `coarse` are in the global space, and its `parts` are in the local space."""

    Settings = TowerSettings

    def __init__(self, settings: TowerSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.images, self.captions = ImageTower(settings, inputs), CaptionTower(settings, inputs)

    @torch.no_grad()
    def prime(self, batches: SampleBatches) -> None:
        means = fit_standardization(self.images.standardize, self.captions.standardize, batches)
        if self.settings.cca_start and means and isinstance(words := self.captions.words, PhraseEncoder):
            for parameter in self.parameters():
                parameter.mul_(RANDOM_WEIGHT_SCALE)
            canonical_maps = compute_canonical_maps(means, self.settings.width)
            for layer, weight in zip((self.images.project, words.skip), canonical_maps, strict=True):
                layer.weight[: len(weight)] = weight

    def encode_images(self, images: ImageBatch) -> Encoded:
        return self._add_retrieval_embedding(self.images(images))

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        return self._add_retrieval_embedding(self.captions(captions))

    def _add_retrieval_embedding(self, encoded: Encoded) -> Encoded:
        return replace(encoded, coarse=encoded.whole) if self.settings.shortlists else encoded
