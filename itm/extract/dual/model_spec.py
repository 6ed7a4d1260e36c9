"""The configuration that the native backend needs, besides a model's weights."""

from dataclasses import dataclass

from itm.extract.model_loading import Normalization


@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of one tower."""

    is_clip: bool  # Otherwise it is SigLIP.
    head_count: int
    depth: int
    activation: str
    eps: float


@dataclass(frozen=True)
class ResizeConfig:
    """An image is resized, and then center-cropped to a square of `image_size` pixels."""

    resized_size: int  # Of the shorter side with `keeps_aspect_ratio`, and otherwise of both sides.
    keeps_aspect_ratio: bool
    image_size: int
    resample: int  # A value of `PIL.Image.Resampling`.


@dataclass(frozen=True)
class VisionSpec:
    architecture: Architecture
    resize_config: ResizeConfig
    normalization: Normalization


@dataclass(frozen=True)
class TextSpec:
    architecture: Architecture
    tokenizer: str  # The name of its file in the cache.
    pad_id: int | None  # None for CLIP, whose input is not padded.


@dataclass(frozen=True)
class ModelSpec:
    """The result of verifying a model. A tower without a spec runs through transformers."""

    fingerprint: str
    vision: VisionSpec | None = None
    text: TextSpec | None = None
    format: int = 2
