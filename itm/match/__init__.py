"""The models: encoders, pair scorers, weighted sums, losses and negative miners. They take and return tensors.

Shapes: I images, C captions, P pairs, R regions, T tokens per caption, S tokens per batch, N nodes. F and H are the
feature dimensions of a region and a token, D is the joint dimension and d the node dimension.
"""

from itm.match.batches import CaptionBatch, Encoded, ImageBatch
from itm.match.losses import Loss, LossContext
from itm.match.matcher import Explanation, InputSpec, Matcher, PairOutput, PairScorer
from itm.match.registry import get_loss_class, get_member_names, get_scorer_class

__all__ = [
    "CaptionBatch",
    "Encoded",
    "Explanation",
    "ImageBatch",
    "InputSpec",
    "Loss",
    "LossContext",
    "Matcher",
    "PairOutput",
    "PairScorer",
    "get_loss_class",
    "get_member_names",
    "get_scorer_class",
]
