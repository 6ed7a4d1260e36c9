"""The encoders that SCAN, SGRAF and DMRSN were published with."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from itm.match.batches import CaptionBatch, Encoded, ImageBatch
from itm.match.encoders.base import Encoder, EncoderSettings, build_word_encoder
from itm.match.encoders.pooling import AttentionPool, MeanPool
from itm.match.encoders.regions import RegionEncoder
from itm.match.encoders.retrieval_projection import RetrievalProjection
from itm.match.encoders.standardize import Standardize, fit_standardization
from itm.match.functional import l2_normalize, upcast
from itm.match.matcher import InputSpec, SampleBatches


@dataclass(frozen=True)
class PaperEncoderSettings(EncoderSettings):
    standardise: bool = True  # Standardize the frozen features, a fixed affine map before the first layer.
    encoder_loss: bool = False  # Also train the global cosine and the alignment.

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        return super().find_unused_keys(inputs) | (set() if self.encoder_loss else {"global_scale", "alignment_scale"})


@dataclass(frozen=True)
class ScanEncoderSettings(PaperEncoderSettings):
    dropout: float = 0.0  # Only the BiGRU has dropout.

    def find_unused_keys(self, inputs: InputSpec) -> set[str]:
        return super().find_unused_keys(inputs) | (set() if inputs.vocabulary else {"dropout"})


class PaperEncoder(Encoder):
    """SCAN's encoder: a linear map of the regions, a word encoder, and mean pooling. Subclasses replace its layers."""

    Settings: ClassVar[type] = ScanEncoderSettings

    def __init__(self, settings: PaperEncoderSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.regions, self.words = self.build_region_encoder(), self.build_word_encoder()
        self.image_pool, self.caption_pool = self.build_pools()
        has_projections = settings.shortlists and not settings.encoder_loss
        self.image_retrieval = RetrievalProjection(settings.width) if has_projections else None
        self.caption_retrieval = RetrievalProjection(settings.width) if has_projections else None
        standardizes_tokens = settings.standardise and not inputs.vocabulary
        self.region_scale = Standardize(inputs.region_width) if settings.standardise else None
        self.token_scale = Standardize(inputs.token_width) if standardizes_tokens else None

    def build_region_encoder(self) -> nn.Module:
        return RegionEncoder(self.inputs.region_width, self.settings.width, self.inputs.boxes, self.settings.box_spread)

    def build_word_encoder(self) -> nn.Module:
        return build_word_encoder(self.settings, self.inputs.vocabulary, self.inputs.token_width, self.settings.width)

    def build_pools(self) -> tuple[nn.Module, nn.Module]:
        return MeanPool(), MeanPool()

    def prime(self, batches: SampleBatches) -> None:
        if self.region_scale:
            fit_standardization(self.region_scale, self.token_scale, batches)

    def encode_images(self, images: ImageBatch) -> Encoded:
        if self.region_scale:
            images = replace(images, features=self.region_scale(images.features))
        regions = l2_normalize(upcast(self.regions(images)))
        return self._add_retrieval_embedding(Encoded(regions, self.image_pool(regions, None)), self.image_retrieval)

    def encode_captions(self, captions: CaptionBatch) -> Encoded:
        if self.token_scale:
            captions = replace(captions, tokens=self.token_scale(captions.tokens))
        words, mask = captions.pad(l2_normalize(upcast(self.words(captions)))), captions.mask()
        encoded = Encoded(words, self.caption_pool(words, mask), mask=mask, lengths=captions.lengths)
        return self._add_retrieval_embedding(encoded, self.caption_retrieval)

    def _add_retrieval_embedding(self, encoded: Encoded, projection: RetrievalProjection | None) -> Encoded:
        if not self.settings.shortlists:
            return encoded
        return replace(encoded, coarse=projection(encoded) if projection else encoded.whole)

    def compute_direct_scores(self, images: Encoded, captions: Encoded) -> list[Tensor]:
        if self.settings.encoder_loss:
            return super().compute_direct_scores(images, captions)
        return [] if images.coarse is None or captions.coarse is None else [images.coarse @ captions.coarse.T]


class SgrafEncoder(PaperEncoder):
    """The encoder of SGRAF and DMRSN, which pools with self-attention."""

    Settings = PaperEncoderSettings

    def build_pools(self) -> tuple[nn.Module, nn.Module]:
        embed_dim, dropout = self.settings.width, self.settings.dropout
        return AttentionPool(embed_dim, dropout, self.inputs.regions), AttentionPool(embed_dim, dropout)
