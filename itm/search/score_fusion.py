"""One score from the P parts of a query: a text, an image to resemble, and negative texts. There are N images.

A text and an image are scored on different scales, so each is converted to a level: 0 at its mean score over the
gallery, and 1 at its best. The combined level is the sum of the n levels divided by √n, which varies as much as one
level does. The combined score is that level on the first part's scale.

A negative text limits the score, so that the confidence is at most 1 − the confidence for the negative text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from itm.match import Encoded
from itm.search.confidence import Scale

UNIT_SCALE = Scale(0, 1)
DUPLICATE_COSINE = 1 - 1e-4  # Above this, an image is the query image, which must not set the best score.


@dataclass(frozen=True)
class QueryPart:
    """One encoded component of a query, with the `scale` that converts its scores to confidences."""

    encoded: Encoded
    scale: Scale = UNIT_SCALE
    uses_cosine: bool = False  # The part is of the gallery's modality, so their vectors are compared.
    is_negative: bool = False


@dataclass(frozen=True)
class ScoreFusion:
    """score = min(constant + Σ weight · min(part's score, ceiling), each part's intercept − slope · part's score)."""

    weights: Tensor  # [P]
    ceilings: Tensor  # [P]
    slopes: Tensor  # [P]
    intercepts: Tensor  # [P]; infinite unless the part is negative.
    constant: float = 0.0

    def __call__(self, scores: Tensor) -> Tensor:
        """Combine `scores` [P, N] into [N]."""
        total = (self.weights[:, None] * scores.minimum(self.ceilings[:, None])).sum(0) + self.constant
        return total.minimum((self.intercepts[:, None] - self.slopes[:, None] * scores).amin(0))

    @property
    def sensitivities(self) -> Tensor:
        """[P]: the largest change of the combined score per unit of each part's score."""
        return self.weights + self.slopes

    @classmethod
    def from_scores(
        cls, parts: Sequence[QueryPart], scales: Tensor, typical_scores: Tensor, top_scores: Tensor
    ) -> "ScoreFusion":
        """Fit a fusion to the scores [P, n] of `parts` with evenly spaced images and with the top-ranked images.

        `scales` [2, P] are the midpoints and spreads of those scores.
        """
        is_negative, uses_cosine = torch.tensor([[part.is_negative, part.uses_cosine] for part in parts]).T
        mean, scores = typical_scores.mean(1), torch.cat([typical_scores, top_scores], dim=1)
        best = scores.masked_fill(uses_cosine[:, None] & (scores > DUPLICATE_COSINE), -math.inf).amax(1)
        ranges = best - mean
        # A part that gives every image the same score has no weight.
        ratios = torch.where(ranges > 1e-6, ranges[0].clamp_min(1e-6) / ranges, 0)
        ratios[0] = 1
        weights = ratios * ~is_negative * (~is_negative).sum().rsqrt()
        ceilings = best.maximum(mean).where(uses_cosine, math.inf)  # Otherwise a duplicate would outweigh the text.
        ceilings[0] = math.inf
        midpoints, spreads = scales
        slopes = is_negative * spreads[0] / spreads
        intercepts = (midpoints[0] + slopes * midpoints).where(is_negative, math.inf)
        return cls(weights, ceilings, slopes, intercepts, float(mean[0] - weights @ mean))


def convert_scales(scales: Tensor, scores: Tensor, coarse_scores: Tensor) -> Tensor:
    """Convert the `scales` [2, P] of `scores` [P, n] to those of `coarse_scores`, by their means and deviations."""
    ratios = (coarse_scores.std(1, correction=0) + 1e-6) / (scores.std(1, correction=0) + 1e-6)
    return torch.stack([coarse_scores.mean(1) + ratios * (scales[0] - scores.mean(1)), ratios * scales[1]])


IDENTITY_FUSION = ScoreFusion(torch.ones(1), torch.tensor([math.inf]), torch.zeros(1), torch.tensor([math.inf]))
