"""The interface of a term, and the terms on the towers: their global cosine, their alignment, and a head."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from itm.match.alignment import compute_alignment
from itm.match.attention import compute_cosines
from itm.match.batches import CaptionBatch, Encoded, FeatureBatch, ImageBatch
from itm.match.composition import prime_encoder
from itm.match.encoders.towers import Towers
from itm.match.functional import l2_normalize
from itm.match.matcher import Explanation, Matcher, PairOutput, PairScorer, SampleBatches


class Term(nn.Module):
    """One summand of a score. Its value is the dot product of two vectors, or `score_pairs`, or the sum of both."""

    label: str  # Its display name.
    for_keywords: ClassVar[bool] = False  # It scores keywords instead of sentences.
    is_correction: ClassVar[bool] = False  # It only adjusts other terms for the same kind of text.
    reads_towers: ClassVar[bool] = False
    space: ClassVar[str | None] = None  # The space of its vectors. Terms of one space give an image the same vector.
    is_pairwise = False  # It implements `score_pairs`.
    regions_are_queries = False

    def __init__(self, weight: float = 0.0) -> None:
        super().__init__()
        self.weight = weight

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.weight, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.weight = float(state)

    def compute_vector(self, batch: FeatureBatch, towers: Encoded | None) -> Tensor:
        """Compute the vectors [n, K] of `batch`, whose encoding by the towers is `towers`."""
        raise NotImplementedError

    def encode(self, batch: FeatureBatch, towers: Encoded | None) -> Encoded | None:
        """Return the input of `score_pairs`, or None if that is `towers`."""
        return None

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        raise NotImplementedError

    def needs_pair_scores(self, captions: Encoded) -> Tensor | bool:
        """Return whether this term adds to the coarse score, for all `captions` or for each ([C], on the host)."""
        return self.is_pairwise

    def compute_region_cosines(self, images: Encoded, caption: Encoded) -> Tensor | None:
        """Compute each region's cosine [I, R] with `caption`, if this term scores by the largest of them."""
        return None

    def strip_for_cache(self, encoded: Encoded) -> Encoded | None:
        """Return what a search cache must store of this term's `encoded` rows."""
        return encoded

    def restore_from_cache(self, cached: Encoded | None, read_features: Callable[[], FeatureBatch]) -> Encoded | None:
        """Invert `strip_for_cache`. `read_features` returns the features of the same rows."""
        return cached


class ResizableModule(nn.Module):
    """A module whose buffers get their shapes from the training data. The loader resizes them to the saved ones."""


class GlobalCosine(Term):
    label, space, reads_towers = "global cosine", "towers", True

    def compute_vector(self, batch: FeatureBatch, towers: Encoded | None) -> Tensor:
        assert towers is not None
        return towers.whole


class Alignment(Term):
    label, is_pairwise, reads_towers = "alignment", True, True

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        assert captions.weights is not None
        return compute_alignment(compute_cosines(captions.parts, images.parts), captions.weights)


class Head(Term):
    """The logit of a pair scorer on the towers' local space. A `Matcher` encodes those vectors as its features."""

    label, is_pairwise, reads_towers = "head", True, True

    def __init__(self, scorer: PairScorer, weight: float) -> None:
        super().__init__(weight)
        self.scorer, self.regions_are_queries = scorer, scorer.regions_are_queries

    def encode(self, batch: FeatureBatch, towers: Encoded | None) -> Encoded | None:
        assert towers is not None
        if not isinstance(self.scorer, Matcher):
            return None
        encode = self.scorer.encode_images if isinstance(batch, ImageBatch) else self.scorer.encode_captions
        return encode(_to_features(batch, towers))

    def select_inputs(self, *encodings: Encoded) -> list[Encoded]:
        """Return the scorer's inputs. Those of a plain scorer have the local space pooled as their `whole`."""
        return list(encodings if isinstance(self.scorer, Matcher) else map(_pool_local_space, encodings))

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        output: PairOutput = self.scorer(*self.select_inputs(images, captions))
        return output.logits

    def explain(self, image: Encoded, caption: Encoded) -> Explanation | None:
        return self.scorer.explain(*self.select_inputs(image, caption))


class HeadMatcher(Matcher):
    """The towers and the head of a weighted sum, as the matcher that gradient descent trains."""

    trains_direct_scores = True

    def __init__(self, towers: Towers, head: Head) -> None:
        super().__init__(None, towers.inputs)
        self.towers, self.head, self.regions_are_queries = towers, head, head.regions_are_queries

    def prime(self, batches: SampleBatches) -> None:
        first_batches = prime_encoder(self.towers, batches)
        convert = torch.no_grad()(lambda batch: _to_features(batch, self.towers(batch)))
        self.head.scorer.prime((convert(images), convert(texts), indices) for images, texts, indices in first_batches)

    def _encode(self, batch: FeatureBatch) -> Encoded:
        towers = self.towers(batch)
        encoded = self.head.encode(batch, towers)
        return towers if encoded is None else replace(towers, terms={"head": encoded})

    def _select_inputs(self, *encodings: Encoded) -> list[Encoded]:
        return self.head.select_inputs(*(encoded.terms.get("head", encoded) for encoded in encodings))

    def encode_images(self, images: ImageBatch) -> Encoded:
        return self._encode(images)

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        return self._encode(captions)

    def compute_direct_scores(self, images: Encoded, captions: Encoded) -> list[Tensor]:
        return self.towers.compute_direct_scores(images, captions)

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        output: PairOutput = self.head.scorer(*self._select_inputs(images, captions))
        return output

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        return self.forward(images, captions).logits

    def extra_loss(self, images: Encoded, captions: Encoded, image_indices: Tensor) -> Tensor | float:
        images, captions = self._select_inputs(images, captions)
        return self.head.scorer.extra_loss(images, captions, image_indices)

    def compute_auxiliary_loss(
        self, auxiliary: Tensor, images: Encoded, captions: Encoded, image_indices: Tensor
    ) -> Tensor | float:
        images, captions = self._select_inputs(images, captions)
        return self.head.scorer.compute_auxiliary_loss(auxiliary, images, captions, image_indices)

    def update_statistics(self, auxiliary: Tensor) -> None:
        self.head.scorer.update_statistics(auxiliary)


def _pool_local_space(towers: Encoded) -> Encoded:
    parts, weights = towers.parts, towers.weights
    pooled = parts.mean(-2, dtype=towers.whole.dtype) if weights is None else (weights[..., None] * parts).sum(-2)
    return Encoded(parts, l2_normalize(pooled), mask=towers.mask, lengths=towers.lengths)


def _to_features(batch: FeatureBatch, towers: Encoded) -> Any:
    """Return `batch` with the towers' local vectors as its features."""
    if isinstance(batch, ImageBatch):
        return ImageBatch(towers.parts, batch.boxes, batch.sizes)
    return CaptionBatch(batch.unpad(towers.parts), batch.lengths, valid_mask=batch.valid_mask)
