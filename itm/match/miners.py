"""Negative miners, which select the pairs of a batch that the pair scorer is trained on."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from itm.match.losses import PositiveFloat

WARMUP_MARGIN_FRACTION = 0.75  # The warm-up keeps the mean hinge loss under this fraction of the margin.


class Negatives(NamedTuple):
    """Where a query has too few negatives, the remaining indices are positives, which the caller masks."""

    caption_indices: Tensor  # [I, k]: the negative captions of each image.
    image_indices: Tensor  # [C, k]: the negative images of each caption.


@dataclass(frozen=True)
class Miner:
    """Trains on all pairs. A subclass selects a few negatives, so that no other pair needs a gradient."""

    selects_negatives: ClassVar[bool] = False
    uses_direct_scores: ClassVar[bool] = False  # It selects by the direct scores, and the loss trains those too.

    @property
    def trains_scorer(self) -> bool:
        return True

    def select_negatives(
        self, scores: Tensor, positive_mask: Tensor, image_indices: Tensor, warm_up: bool
    ) -> Negatives:
        """Select by `scores` [I, C]. `image_indices` [C] is the index of each caption's image."""
        raise NotImplementedError

    def is_warming_up(self, epoch: float) -> bool:
        return False


@dataclass(frozen=True)
class HardestMiner(Miner):
    """Selects each query's hardest negative by the model's score, as in the papers, after a warm-up on easier ones."""

    selects_negatives = True

    warmup_epochs: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 10  # The longest that the warm-up may last.
    margin: PositiveFloat = 0.2

    def select_negatives(
        self, scores: Tensor, positive_mask: Tensor, image_indices: Tensor, warm_up: bool
    ) -> Negatives:
        if warm_up:
            return sample_hard_negatives(scores, positive_mask, image_indices, self.margin)
        return select_hardest_negatives(scores, positive_mask)

    def is_warming_up(self, epoch: float) -> bool:
        return epoch < self.warmup_epochs


@dataclass(frozen=True)
class CoarseMiner(Miner):
    """Selects the hardest few negatives by the direct scores, so the pair scorer never runs on all pairs."""

    selects_negatives, uses_direct_scores = True, True

    negatives: Annotated[int, Field(ge=0)] = 2  # Per caption. With 0, only the direct scores are trained.

    @property
    def trains_scorer(self) -> bool:
        return self.negatives > 0

    def select_negatives(
        self, scores: Tensor, positive_mask: Tensor, image_indices: Tensor, warm_up: bool
    ) -> Negatives:
        # The negative captions of an image serve all of its positive captions, so it gets more of them.
        caption_count = self.negatives * max(1, scores.shape[1] // scores.shape[0] // 2)
        return select_hardest_negatives(scores, positive_mask, caption_count, self.negatives)


MINERS: dict[str, type[Miner]] = {"hardest": HardestMiner, "coarse": CoarseMiner, "all": Miner}


def select_hardest_negatives(
    scores: Tensor, positive_mask: Tensor, caption_count: int = 1, image_count: int = 1
) -> Negatives:
    """Select the `caption_count` best negatives of each image, and the `image_count` best of each caption."""
    negative_scores = scores.masked_fill(positive_mask, -torch.inf)
    return Negatives(
        negative_scores.topk(min(caption_count, scores.shape[1]), dim=1).indices,
        negative_scores.topk(min(image_count, scores.shape[0]), dim=0).indices.T,
    )


def sample_hard_negatives(scores: Tensor, positive_mask: Tensor, image_indices: Tensor, margin: float) -> Negatives:
    """Sample one of each query's m hardest negatives, for the smallest m that keeps the mean hinge off its plateau.

    While the hardest negatives outscore the positives, the easiest way to lower the loss is to make all scores equal.
    So a new model samples from all negatives, and m falls to 1 as it learns.
    """
    positive_scores = scores.gather(0, image_indices[None]).T  # [C, 1]

    def sample_indices(negative_scores: Tensor, query_indices: Tensor) -> Tensor:
        ranked_scores, indices = negative_scores.sort(dim=1, descending=True, stable=True)
        loss_by_rank = (margin - positive_scores + ranked_scores.index_select(0, query_indices)).relu().mean(0)
        expected_loss = loss_by_rank.cumsum(0) / torch.arange(1, len(loss_by_rank) + 1, device=scores.device)
        m = 1 + (expected_loss > WARMUP_MARGIN_FRACTION * margin).sum()
        m = m.minimum(ranked_scores.isfinite().sum(1, keepdim=True))
        return indices.gather(1, (torch.rand(m.shape, device=m.device) * m).long())

    negative_scores = scores.masked_fill(positive_mask, -torch.inf)
    caption_indices = torch.arange(len(image_indices), device=scores.device)
    return Negatives(sample_indices(negative_scores, image_indices), sample_indices(negative_scores.T, caption_indices))
