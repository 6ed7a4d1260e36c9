"""The base class of detectors, and the import paths of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from itm.device import DeviceConfig

REGION_COUNT = 36
# Metadata of a settings field that is recorded only when it differs from its default, so that stores from before the
# field existed still match new ones.
OMIT_DEFAULT = "omit_default"

# Imported on demand, because one of them requires detectron2.
DETECTORS = {
    "bottom-up": "itm.extract.bottom_up:BottomUp",
    "siglip": "itm.extract.dual.vision:Siglip",
    "detr": "itm.extract.detr:Detr",
    "grid": "itm.extract.grid:Grid",
}


@dataclass(frozen=True)
class Regions:
    """The R regions of one image."""

    features: np.ndarray  # [R, F] float32
    boxes: np.ndarray  # [R, 4] float32: x1 y1 x2 y2 in pixels of the upright image
    classes: np.ndarray | None = None  # [R] integers
    confidences: np.ndarray | None = None  # [R] float32
    pooled: np.ndarray | None = None  # [E] float32: a dual encoder's global embedding, not normalized


class Detector(ABC):
    """Converts images to regions. An image's regions never depend on the other images in its batch."""

    Settings: ClassVar[type]  # A frozen dataclass of every setting that changes the features. Each field has a default.
    default_weights: ClassVar[str]
    dual: ClassVar[bool] = False  # Whether the weights include a text tower, in which case the regions have `pooled`.
    batch_size: int = 1
    # For CUDA: how many background threads may call `detect` at once. Above 0, `prepare` may run in forked processes,
    # and should return NumPy arrays. With 0, the main thread calls `detect`.
    thread_count: int = 0
    # The required side length in pixels. A much larger image may be decoded at a reduced size.
    min_side: int | None = None
    fingerprint: str  # A hash of the weights that is independent of their source.
    revision: str | None = None  # The commit, for weights from the Hub.

    @abstractmethod
    def __init__(self, weights: str, settings: Any, hardware: DeviceConfig, revision: str | None = None) -> None: ...

    @classmethod
    @abstractmethod
    def download(cls, weights: str) -> object:
        """Download `weights`, so that the detector can be constructed offline."""

    @abstractmethod
    def prepare(self, image: Image.Image) -> Any:
        """Resize and normalize the upright RGB `image`. This runs on reader threads, concurrently with `detect`."""

    @abstractmethod
    def detect(self, prepared: Sequence[Any]) -> list[Regions]: ...

    def describe_time_estimate(self, image_count: int) -> str | None:
        """Return the message to show before extracting `image_count` images, such as a time estimate."""
        return None
