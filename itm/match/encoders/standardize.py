"""Standardization of frozen features with the statistics of the training set."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.matcher import SampleBatches


class Standardize(nn.Module):
    """Centers and scales each feature.

    Frozen features share a large mean. Without centering, all regions start as nearly the same unit vector, and the
    mean dominates every update of the next layer.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("variance", torch.ones(feature_dim))

    def update_statistics(self, rows: Tensor) -> None:
        """Add `rows` [n, feature_dim] to the statistics."""
        batch_mean = rows.mean(0)
        fraction, shift = len(rows) / self.count.add_(len(rows)), batch_mean - self.mean
        self.variance.lerp_((rows - batch_mean).square_().mean(0) + (1 - fraction) * shift.square(), fraction)
        self.mean.add_(fraction * shift)

    def forward(self, x: Tensor) -> Tensor:
        # The floor keeps a nearly constant feature from being amplified.
        return (x - self.mean) * (self.variance + 0.1 * self.variance.mean() + 1e-12).rsqrt()


class MeanFeatures(NamedTuple):
    images: Tensor  # [I, F]: each image's mean region, standardized.
    captions: Tensor  # [C, H]: each caption's mean token, standardized.
    image_indices: Tensor  # [C]


@torch.no_grad()
def fit_standardization(
    region_scale: Standardize, token_scale: Standardize | None, batches: SampleBatches
) -> MeanFeatures | None:
    """Fit both layers to `batches`. Return the mean features, or None without `token_scale`."""
    mean_regions: list[Tensor] = []
    mean_tokens, all_image_indices = [], []
    for images, captions, image_indices in batches:
        features, tokens = images.features.float(), captions.tokens.float()
        region_scale.update_statistics(features.flatten(0, 1))
        if token_scale is not None:
            token_scale.update_statistics(tokens)
            all_image_indices.append(image_indices + sum(map(len, mean_regions)))
            mean_regions.append(features.mean(1))
            starts = captions.get_start_indices()
            mean_tokens.append(F.embedding_bag(torch.arange(len(tokens)), tokens, starts, mode="mean"))
    if token_scale is None:
        return None
    return MeanFeatures(
        region_scale(torch.cat(mean_regions)), token_scale(torch.cat(mean_tokens)), torch.cat(all_image_indices)
    )
