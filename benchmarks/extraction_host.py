"""Time the host's part of `extract-images`, with the network replaced by constant outputs."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.common import Row
from benchmarks.image_commands import write_images
from itm import pipeline
from itm.device import DeviceConfig
from itm.extract.detector import DETECTORS, REGION_COUNT, Detector, Regions
from itm.extract.dual.vision import SiglipSettings
from itm.extract.grid_pooling import compute_cell_boxes

IMAGE_COUNT = 1024


class ConstantDetector(Detector):
    """Has the input size, the output shapes and the threading of `siglip` on a GPU."""

    Settings = SiglipSettings
    default_weights = fingerprint = "constant"
    batch_size, thread_count, min_side = 128, 1, 224

    def __init__(self, weights: str, settings: Any, hardware: DeviceConfig, revision: str | None = None) -> None:
        self.features = np.random.default_rng(0).random((REGION_COUNT, 1536), np.float32)

    @classmethod
    def download(cls, weights: str) -> None:
        pass

    def prepare(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        return np.array(image.resize((224, 224), Image.Resampling.BILINEAR)), compute_cell_boxes(0, 0, *image.size)

    def detect(self, prepared: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Regions]:
        return [Regions(self.features, boxes, pooled=self.features[0, :768]) for _, boxes in prepared]


def measure_host_time(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    """Report CPU time per image, workers included. The main thread bounds the rate on any number of cores."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(DETECTORS, constant=f"{__name__}:ConstantDetector"):
        images = write_images(Path(directory, "images"), IMAGE_COUNT)
        for store_name in ("warm-up", "store"):
            start = np.array([sum(os.times()[:4]), time.thread_time()])
            pipeline.extract_images(images, Path(directory, store_name), detector="constant", device="cpu")
        total, main_thread = 1000 * ([sum(os.times()[:4]), time.thread_time()] - start) / IMAGE_COUNT
    yield "`extract-images` with no network", f"{total:.1f} ms of CPU an image, {main_thread:.2f} on the main thread"
