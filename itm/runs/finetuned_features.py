"""The features of a store's rows for a run with fine-tuned layers. They are computed again, and never stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from itm.extract.detector import Detector
from itm.match import CaptionBatch, ImageBatch
from itm.prefetch import prefetch
from itm.runs.encoders import Encoders
from itm.runs.features import FeatureReader, as_image_batch
from itm.store import ImageReader
from itm.store.image_files import load_stored_image
from itm.store.shard import to_half

DECODE_THREAD_COUNT = 8

type FileFinder = Callable[[str], Path | None]  # Maps an image's name to a file outside the store's sources.


def iterate_prepared_batches(
    detector: Detector, images: ImageReader, names: Sequence[str], find_file: FileFinder | None = None
) -> Iterator[Sequence[Any]]:
    """Yield the inputs of `detector.detect` for the images `names`, in order."""

    def prepare_image(name: str) -> Any:
        decoded = load_stored_image(images, name, detector.min_side, find_file(name) if find_file else None)
        return detector.prepare(decoded.image)

    return batched(prefetch(prepare_image, names, DECODE_THREAD_COUNT, 2 * detector.batch_size), detector.batch_size)


@dataclass(frozen=True, kw_only=True)
class FinetunedReader(FeatureReader):
    """Runs each of `encoders` that is fine-tuned, and reads the other modality from the store."""

    encoders: Encoders
    find_file: FileFinder | None = None

    def read_images(self, names: Sequence[str]) -> ImageBatch:
        if not self.encoders.is_finetuned("image"):
            return super().read_images(names)
        detector, images = self.encoders.detector, self.dataset.images
        batches = iterate_prepared_batches(detector, images, names, self.find_file)
        detections = (regions for batch in batches for regions in detector.detect(batch))
        features = [to_half(regions.features, name) for regions, name in zip(detections, names, strict=True)]
        return as_image_batch(replace(images.read(names, ("boxes", "sizes")), features=np.stack(features)))

    def read_captions(self, texts: Sequence[str]) -> CaptionBatch:
        return self.encoders.encode_texts(texts) if self.encoders.is_finetuned("text") else super().read_captions(texts)
