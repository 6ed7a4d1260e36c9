"""Ranking losses. Each takes the scores [Q, K] of Q queries with K candidates each."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from itm.match.matcher import NoSettings

MASK_VALUE = -1e4  # Unlike -inf, this keeps gradients finite when every candidate is masked.

PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class LossContext:
    """Identifies the pairs behind a loss's scores. An id is an index into the `train` split, or -1 outside it."""

    image_ids: Tensor  # [Q, K]
    caption_ids: Tensor  # [Q, K]
    images_are_queries: bool
    epoch: Tensor  # A scalar, counted from 0.


class Loss(nn.Module):
    """A loss is called with images as the queries, and again with captions. Its parameters are trained and saved.

    `forward(scores, positive_weights, negative_mask)` returns the sum over the queries. All three are [Q, K].
    `positive_weights` is 0 except at the positives. A query may have no positive or no negative.
    """

    Settings: ClassVar[type] = NoSettings  # A frozen dataclass whose fields are keys for `--set`.

    on_logits: ClassVar[bool] = False  # It takes the scores before a model's sigmoid.
    needs_context: ClassVar[bool] = False  # `forward` takes a `LossContext` as its fourth argument.
    default_miner: ClassVar[str | None] = None  # None selects "coarse" for a loss on logits, and otherwise "all".
    plateau: float | None = None  # The loss per caption when all scores are equal, if training can stall there.

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def allocate_state(self, image_count: int, caption_count: int) -> None:
        """Register any parameters or buffers whose size depends on the `train` split."""


@dataclass(frozen=True)
class HingeSettings:
    margin: PositiveFloat = 0.2


class Hinge(Loss):
    """Computes [margin − S(positive) + S(hardest negative)]₊, as in the papers."""

    Settings, default_miner = HingeSettings, "hardest"

    def __init__(self, settings: HingeSettings) -> None:
        super().__init__(settings)
        self.plateau = 2 * settings.margin

    def forward(self, scores: Tensor, positive_weights: Tensor, negative_mask: Tensor) -> Tensor:
        hardest_negative = scores.masked_fill(~negative_mask, MASK_VALUE).amax(1, keepdim=True)
        return (positive_weights * (self.settings.margin - scores + hardest_negative).relu()).sum()


@dataclass(frozen=True)
class InfoNceSettings:
    temperature: PositiveFloat = 0.05


class InfoNce(Loss):
    """Computes the negative log-probability of each positive, in a softmax over it and the negatives."""

    Settings, on_logits = InfoNceSettings, True

    def forward(self, scores: Tensor, positive_weights: Tensor, negative_mask: Tensor) -> Tensor:
        logits = scores / self.settings.temperature
        negatives = logits.masked_fill(~negative_mask, MASK_VALUE).logsumexp(1, keepdim=True)
        return (positive_weights * F.softplus(negatives - logits)).sum()
