"""A dual encoder's vision tower as a detector, which returns a pooled embedding and 36 regions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from itm.device import DeviceConfig
from itm.extract.detector import Detector, Regions
from itm.extract.dual.backend import VisionBackend
from itm.extract.dual.native_backend import NativeVision
from itm.extract.dual.spec_cache import download_model, load_model_spec
from itm.extract.dual.transformers_backend import TransformersVision, load_transformers_model
from itm.extract.hub import fetch_model


@dataclass(frozen=True)
class SiglipSettings:
    pass


class Siglip(Detector):
    """A region's first E features are in the space of the pooled text embeddings."""

    Settings = SiglipSettings
    default_weights = "google/siglip2-base-patch16-224"
    dual = True

    def __init__(
        self, weights: str, settings: SiglipSettings, hardware: DeviceConfig, revision: str | None = None
    ) -> None:
        snapshot = fetch_model(weights, revision)
        spec, _ = load_model_spec(snapshot, weights)
        self.vision: VisionBackend
        if spec.vision:
            self.vision = NativeVision(snapshot, spec.vision, hardware)
            self.thread_count = int(hardware.device.type == "cuda")
        else:
            self.vision = TransformersVision(load_transformers_model(snapshot, hardware), snapshot, hardware)
        self.min_side = self.vision.image_size
        self.batch_size = 8 if hardware.device.type == "cpu" else 128
        self.fingerprint, self.revision = spec.fingerprint, snapshot.revision

    @classmethod
    def download(cls, weights: str) -> None:
        download_model(weights)

    def prepare(self, image: Image.Image) -> tuple[Any, np.ndarray]:
        return self.vision.prepare(image)

    def detect(self, prepared: Sequence[tuple[Any, np.ndarray]]) -> list[Regions]:
        features, pooled = self.vision.encode_batch([inputs for inputs, _ in prepared])
        rows = zip(features.cpu().numpy(), prepared, pooled.cpu().numpy(), strict=True)
        return [Regions(row, boxes, pooled=vector) for row, (_, boxes), vector in rows]
