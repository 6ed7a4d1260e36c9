"""The interfaces of a model. A `PairScorer` scores encoded pairs, and a `Matcher` also encodes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from itm.match.batches import CaptionBatch, Encoded, ImageBatch

MIN_COCO_IMAGE_COUNT = 60_000  # Between the training sets of Flickr30K (29,000) and COCO (113,287).

# Training batches, each with the index [C] of every caption's image.
type SampleBatches = Iterable[tuple[ImageBatch, CaptionBatch, Tensor]]


@dataclass(frozen=True)
class InputSpec:
    """The shapes of the features that a model reads."""

    regions: int  # R
    region_width: int  # F
    boxes: bool
    token_width: int = 0  # H, if captions are token states.
    vocabulary: int = 0  # The vocabulary size, if captions are word ids.
    pooled_width: int = 0  # E, if the features include a dual encoder's embeddings.


class PairOutput(NamedTuple):
    logits: Tensor  # [...], in float32.
    auxiliary: Tensor | None = None  # [..., K]: intermediate values that training reads.


@dataclass(frozen=True)
class Explanation:
    """The intermediate values behind the score of one pair."""

    attention: Tensor  # [T, R]: each token's attention over the regions. Rows sum to 1.
    weights: dict[str, Tensor] = field(default_factory=dict)  # By label, [1 + T]: the global node, then each token.
    cells: tuple[str, ...] = ()  # The cells of a routed model.
    paths: list[Tensor] = field(default_factory=list)  # By layer, [source cell, target cell]. The last is [cell, 1].
    regions_ask: bool = False  # The regions are the queries, so the columns of `attention` sum to 1.
    label: str = "attention"  # The display name of `attention`.
    counts: bool = True  # `attention` contributes to the score.


@dataclass(frozen=True)
class NoSettings:
    pass


class PairScorer(nn.Module, ABC):
    """Scores encoded pairs. The leading dimensions broadcast: [P] with [P], or [I, 1] with [1, C]."""

    Settings: ClassVar[type] = NoSettings  # A frozen dataclass whose fields are keys for `--set`.

    applies_sigmoid = False  # The score is the sigmoid of the logit.
    regions_are_queries = False  # Each region attends over the words.
    couples_pairs = False  # In training, the score of a pair depends on all images of the batch.
    coarse_is_score = False  # The score equals the dot product of the retrieval embeddings.

    def __init__(self, settings: Any, inputs: InputSpec) -> None:
        super().__init__()
        self.settings, self.inputs = settings, inputs

    @classmethod
    def recipe(cls, name: str, training_images: int) -> dict[str, Any]:
        """Return the settings in which this model differs from the recipe `name`, which is "paper" or "fast"."""
        return {}

    @classmethod
    def wants_boxes(cls, settings: Any) -> bool:
        """Return whether the model reads boxes. `inputs.boxes` then says whether the store has them."""
        return False

    def prime(self, batches: SampleBatches) -> None:
        """Initialize weights from a sample of the training data. `batches` are on the CPU."""

    @abstractmethod
    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        """Compute the logits of the pairs. Under autocast, `parts` may already be in half precision."""

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        """Compute the scores of the pairs, in float32."""
        logits: Tensor = self(images, captions).logits
        return logits.sigmoid() if self.applies_sigmoid else logits

    def extra_loss(self, images: Encoded, captions: Encoded, image_indices: Tensor) -> Tensor | float:
        """Return a term to add to the loss. `image_indices` [C] is the index of each caption's image."""
        return 0.0

    def compute_auxiliary_loss(
        self, auxiliary: Tensor, images: Encoded, captions: Encoded, image_indices: Tensor
    ) -> Tensor | float:
        """Return a term to add to the loss, given the `auxiliary` outputs [C, K] of the positive pairs."""
        return 0.0

    def update_statistics(self, auxiliary: Tensor) -> None:
        """Update running statistics from the `auxiliary` outputs [P, K] of a step that trained on a list of pairs."""

    def explain(self, image: Encoded, caption: Encoded) -> Explanation | None:
        """Explain the score of one `image` and one `caption`. The default is a softmax of their cosines."""
        return explain_by_cosines(image, caption)


class Matcher(PairScorer):
    """An encoder and a pair scorer in one module. A subclass implements the three abstract methods."""

    trains_direct_scores = False  # The direct scores have a loss of their own, whichever miner is used.

    @abstractmethod
    def encode_images(self, images: ImageBatch) -> Encoded: ...

    @abstractmethod
    def encode_captions(self, captions: CaptionBatch) -> Encoded: ...

    @abstractmethod
    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor: ...

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        return PairOutput(self.score_pairs(images, captions))

    def compute_direct_scores(self, images: Encoded, captions: Encoded) -> list[Tensor]:
        """Compute the scores [I, C] that need no pair scorer, and so are cheap enough to train on all pairs."""
        return [] if images.coarse is None or captions.coarse is None else [images.coarse @ captions.coarse.T]


def explain_by_cosines(image: Encoded, caption: Encoded) -> Explanation:
    return Explanation((9 * caption.parts[0] @ image.parts[0].T).softmax(-1))
