"""Canonical correlation analysis of mean region and token features, as a closed-form initialization."""

import torch
from torch import Tensor

from itm.match.encoders.standardize import MeanFeatures

CORRELATION_EXPONENT = 1.3  # Each direction is weighted by its correlation to this power.


def _compute_whitening(x: Tensor, ridge: float) -> Tensor:
    """Compute W [K, K] with Wᵀ (covariance + ridge) W = 1 for `x` [n, K]. The ridge grows as n falls."""
    covariance = (x.T @ x).double() / len(x)
    strength = max(0.05, ridge * x.shape[1] / len(x)) * covariance.diagonal().mean() + 1e-9
    identity = torch.eye(x.shape[1], dtype=torch.float64)
    factor = torch.linalg.cholesky(covariance + strength * identity)
    return torch.linalg.solve_triangular(factor.T, identity, upper=True)


def compute_canonical_maps(means: MeanFeatures, max_rank: int) -> list[Tensor]:
    """Compute the maps [k, F] and [k, H], k ≤ `max_rank`, under which positive pairs correlate most.

    Their rows have a mean squared norm of 1, like those of a new linear layer.
    """
    images, captions = (x - x.mean(0) for x in (means.images, means.captions))
    caption_sums = captions.new_zeros(len(images), captions.shape[1]).index_add(0, means.image_indices, captions)
    cross_covariance = (images.T @ caption_sums / len(captions)).double()
    image_whitening, caption_whitening = _compute_whitening(images, 2), _compute_whitening(captions, 4)
    u, correlations, v = torch.linalg.svd(image_whitening.T @ cross_covariance @ caption_whitening, full_matrices=False)
    rank = min(max_rank, len(images) - 1)
    weights = (correlations**CORRELATION_EXPONENT * u.sum(0).sign())[:rank]  # The sign makes the SVD unique.
    maps = ((directions[:, :rank] * weights).T for directions in (image_whitening @ u, caption_whitening @ v.T))
    return [weight / (weight.square().sum(1).mean().sqrt() + 1e-12) for weight in maps]
