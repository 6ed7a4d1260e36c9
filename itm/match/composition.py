"""A matcher that is composed of an encoder and a pair scorer."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from itm.match.batches import CaptionBatch, Encoded, ImageBatch
from itm.match.encoders.base import Dimension, Encoder
from itm.match.encoders.paper import PaperEncoder
from itm.match.matcher import Explanation, Matcher, PairOutput, PairScorer, SampleBatches

SCORER_PRIMING_BATCH_COUNT = 8


@dataclass(frozen=True)
class ScorerSettings:
    width: Dimension = 1024  # D, which equals the encoder's.
    reasoning_rate: Annotated[float, Field(ge=0, le=100)] = 1.0  # Multiplies the learning rate of the scorer.


class ComposableScorer(PairScorer):
    """A pair scorer that accepts the output of any encoder."""

    Settings: ClassVar[type] = ScorerSettings
    paper_encoder: ClassVar[type[Encoder]] = PaperEncoder  # The encoder that it was published with.

    @classmethod
    def recipe(cls, name: str, training_images: int) -> dict[str, Any]:
        return cls.paper_recipe(training_images) if name == "paper" else {}

    @classmethod
    def paper_recipe(cls, training_images: int) -> dict[str, Any]:
        """Return the published training settings for a training set of `training_images` images."""
        return {}


def prime_encoder(encoder: Encoder, batches: SampleBatches) -> SampleBatches:
    """Prime `encoder` on `batches`, which can be read only once, and return the first few for priming a scorer."""
    remaining_batches = iter(batches)
    first_batches = list(islice(remaining_batches, SCORER_PRIMING_BATCH_COUNT))
    encoder.prime(chain(first_batches, remaining_batches))
    return first_batches


class ComposedMatcher(Matcher):
    trains_direct_scores = True

    def __init__(self, encoder: Encoder, scorer: PairScorer) -> None:
        super().__init__(None, encoder.inputs)
        self.encoder, self.scorer = encoder, scorer
        self.applies_sigmoid, self.couples_pairs = scorer.applies_sigmoid, scorer.couples_pairs
        self.regions_are_queries = scorer.regions_are_queries

    def prime(self, batches: SampleBatches) -> None:
        self.scorer.prime(prime_encoder(self.encoder, batches))

    def encode_images(self, images: ImageBatch) -> Encoded:
        return self.encoder.encode_images(images)

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        return self.encoder.encode_captions(captions)

    def compute_direct_scores(self, images: Encoded, captions: Encoded) -> list[Tensor]:
        return self.encoder.compute_direct_scores(images, captions)

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        output: PairOutput = self.scorer(images, captions)
        return output

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        return self.scorer.score_pairs(images, captions)

    def extra_loss(self, images: Encoded, captions: Encoded, image_indices: Tensor) -> Tensor | float:
        return self.scorer.extra_loss(images, captions, image_indices)

    def compute_auxiliary_loss(
        self, auxiliary: Tensor, images: Encoded, captions: Encoded, image_indices: Tensor
    ) -> Tensor | float:
        return self.scorer.compute_auxiliary_loss(auxiliary, images, captions, image_indices)

    def update_statistics(self, auxiliary: Tensor) -> None:
        self.scorer.update_statistics(auxiliary)

    def explain(self, image: Encoded, caption: Encoded) -> Explanation | None:
        return self.scorer.explain(image, caption)
