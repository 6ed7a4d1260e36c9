"""The confidence that a hit is a match: sigmoid((score − midpoint) / spread).

The midpoint and the spread depend on the model and the query. They do not depend on the image, so the confidence never
changes the order of hits. `calibration.py` measures them.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.match import CaptionBatch, Encoded
from itm.runs.scorer import Scorer

MATCH_CONFIDENCE = 0.5  # A hit with at least this confidence is a match.
# Added to the log odds of a negative text, since missing it in an image is worse than demoting an image without it.
NEGATIVE_LOG_ODDS = 1.5


@dataclass(frozen=True)
class Scale:
    """Maps the scores of one query to confidences."""

    midpoint: float
    spread: float

    def __call__(self, score: float) -> float:
        return 0.5 + 0.5 * math.tanh(0.5 * (score - self.midpoint) / self.spread)

    def to_negative(self) -> "Scale":
        """Return the more sensitive scale that the query has as a negative text."""
        return Scale(self.midpoint - NEGATIVE_LOG_ODDS * self.spread, self.spread)


@dataclass(frozen=True)
class SimilarityScale(Scale):
    """Maps the cosine of two images linearly, with the slope that the sigmoid has at its midpoint."""

    @classmethod
    def from_mean_cosine(cls, mean_cosine: float) -> "SimilarityScale":
        """Return the scale that is 0 at `mean_cosine` and 1 for a duplicate."""
        return cls((1 + mean_cosine) / 2, max(1 - mean_cosine, 1e-6) / 4)

    def __call__(self, score: float) -> float:
        return min(1.0, max(0.0, 0.5 + (score + 1e-6 - self.midpoint) / self.spread / 4))


@dataclass(frozen=True)
class Calibration:
    """The scales of one model."""

    sentences: Tensor  # [2]: the midpoint and the spread, without the text's hubness penalty.
    mean_cosine: Tensor  # []: of the vectors of two different images.
    keywords: Tensor | None = None  # [2]: the same for keywords, if the model scores them separately.
    keyword_direction: Tensor | None = None  # [E]: its product with a text's unit vector adds to that midpoint.

    def compute_scales(self, scorer: Scorer, features: CaptionBatch, encoded: Encoded) -> Tensor:
        """Return the midpoints and spreads [2, texts] of the texts that have `features` and the encoding `encoded`."""
        scales = self.sentences[:, None].repeat(1, len(encoded))
        if self.keywords is not None and encoded.keyword_share is not None:
            keyword_scales = self.keywords[:, None].repeat(1, len(encoded))
            if self.keyword_direction is not None and features.pooled is not None:
                keyword_scales[0] += F.normalize(features.pooled.cpu().double()) @ self.keyword_direction
            scales = scales.lerp(keyword_scales, encoded.keyword_share.cpu().double())
        scales[0] -= scorer.model.get_hubness_penalties(encoded).cpu()
        return scales

    def compute_scale(self, scorer: Scorer, features: CaptionBatch, encoded: Encoded) -> Scale:
        """Return the scale of the single text that has `features` and the encoding `encoded`."""
        return Scale(*self.compute_scales(scorer, features, encoded)[:, 0].tolist())

    @property
    def similarity_scale(self) -> Scale:
        return SimilarityScale.from_mean_cosine(float(self.mean_cosine))


def compute_confidences(scores: Tensor, scales: Tensor) -> Tensor:
    """Return the confidences of `scores` [P], whose midpoints and spreads are `scales` [2, P]."""
    return ((scores - scales[0]) / scales[1]).sigmoid()


def fit_scale(positive_scores: Tensor, negative_scores: Tensor) -> Scale | None:
    """Fit a scale by Platt's method, with equal class weights. Return None unless `positive_scores` are higher."""
    positive_count, negative_count = len(positive_scores), len(negative_scores)
    if not positive_count or positive_scores.mean() <= negative_scores.mean() + 1e-6:
        return None
    scores = torch.cat([positive_scores, negative_scores]).double()
    mean, std = scores.mean(), scores.std()
    inputs = F.pad(((scores - mean) / std)[:, None], (0, 1), value=1.0)  # [n, 2]
    # The soft targets keep the slope finite when the classes are separable.
    targets, weights = inputs.new_tensor(
        [[(positive_count + 1) / (positive_count + 2), 1 / positive_count]] * positive_count
        + [[1 / (negative_count + 2), 1 / negative_count]] * negative_count
    ).T
    parameters = inputs.new_zeros(2)
    for _ in range(25):  # Newton's method.
        probabilities = (inputs @ parameters).sigmoid()
        hessian = inputs.T * (weights * probabilities * (1 - probabilities)) @ inputs
        parameters -= torch.linalg.solve(hessian, inputs.T @ (weights * (probabilities - targets)))
    slope, intercept = parameters
    return Scale(float(mean - intercept / slope * std), float(std / slope)) if slope > 0 else None
