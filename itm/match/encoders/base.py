"""The interface of an encoder, and what the encoders share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from itm.match.alignment import compute_all_alignments
from itm.match.batches import CaptionBatch, Encoded, FeatureBatch, ImageBatch
from itm.match.encoders.gru import GruEncoder
from itm.match.encoders.phrases import PhraseEncoder
from itm.match.matcher import InputSpec, SampleBatches

MAX_DIMENSION = 8192

Dimension = Annotated[int, Field(ge=2, le=MAX_DIMENSION)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Scale = Annotated[float, Field(ge=0, le=100)]


@dataclass(frozen=True)
class WordEncoderSettings:
    width: Dimension = 1024  # D
    word_width: Dimension = 300  # The dimension of the BiGRU's embeddings.
    phrase_share: float = 1.0  # The channels of each convolution over the token states, as a fraction of D.
    dropout: Probability = 0.4

    def __post_init__(self) -> None:
        if not 1 <= (channel_count := self.phrase_share * self.width) <= MAX_DIMENSION:
            raise ValueError(f"phrase_share x width must be in [1, {MAX_DIMENSION}], got {channel_count:g}")

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        """Return the fields that have no effect on a model with these settings and `inputs`."""
        return {"phrase_share"} if inputs.vocabulary else {"word_width"}


@dataclass(frozen=True)
class EncoderSettings(WordEncoderSettings):
    shortlists: bool = True  # Produce the retrieval embeddings that select shortlists.
    box_spread: Scale = 0.0  # The standard deviation of the box gate's initial weights. 0 keeps Xavier's.
    global_scale: Scale = 1.0  # Multiplies the global cosine in its loss.
    alignment_scale: Scale = 1.0  # Multiplies the alignment in its loss.

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        return super().find_unused_keys(inputs) | (set() if inputs.boxes else {"box_spread"})


class Encoder(nn.Module, ABC):
    """Maps features to unit vectors in the joint space. It reads the boxes if `inputs.boxes` is True."""

    Settings: ClassVar[type] = EncoderSettings

    def __init__(self, settings: Any, inputs: InputSpec) -> None:
        super().__init__()
        self.settings, self.inputs = settings, inputs

    @abstractmethod
    def prime(self, batches: SampleBatches) -> None:
        """Initialize weights and statistics from a sample of the training data."""

    @abstractmethod
    def encode_images(self, images: ImageBatch) -> Encoded: ...

    @abstractmethod
    def encode_captions(self, captions: CaptionBatch) -> Encoded: ...

    def forward(self, batch: FeatureBatch) -> Encoded:
        return self.encode_images(batch) if isinstance(batch, ImageBatch) else self.encode_captions(batch)

    def compute_direct_scores(self, images: Encoded, captions: Encoded) -> list[Tensor]:
        """Compute the global cosine and the alignment of all pairs, [I, C] each, scaled for their losses."""
        mask = captions.get_mask()
        word_weights = mask / mask.sum(1, keepdim=True) if captions.weights is None else captions.weights
        return [
            self.settings.global_scale * (images.whole @ captions.whole.T),
            self.settings.alignment_scale * compute_all_alignments(images.parts, captions.parts, word_weights),
        ]


def build_word_encoder(
    settings: WordEncoderSettings, vocabulary_size: int, token_dim: int, output_dim: int
) -> GruEncoder | PhraseEncoder:
    """Build a BiGRU for word ids, or convolutions for token states. Both map captions to [S, output_dim]."""
    if vocabulary_size:
        return GruEncoder(vocabulary_size, settings.word_width, output_dim, settings.dropout)
    return PhraseEncoder(token_dim, round(settings.phrase_share * settings.width), output_dim)
