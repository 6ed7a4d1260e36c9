"""The extractors of a model's features, for the images and texts that its store does not contain."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from itm.device import DeviceConfig
from itm.errors import ItmError, format_count
from itm.extract.detector import Detector
from itm.extract.extractor_loading import load_extractor
from itm.extract.image_decoding import load_reduced_image
from itm.extract.layers import load_layer_weights
from itm.extract.registry import get_detector_class, get_encoder_class
from itm.extract.text import TextEncoder
from itm.files.writing import create_private_directory, write_bytes
from itm.match import CaptionBatch, ImageBatch
from itm.progress import create_progress_bar, log
from itm.runs.features import FeatureReader, as_caption_batch, compute_content_keys
from itm.runs.packing import locate_extractor
from itm.runs.run import select_by_prefix
from itm.store import Extractor
from itm.store.dataset import Dataset

MAX_CACHED_TEXTS = 4096  # In a store's keyword cache.
Features = tuple[np.ndarray, np.ndarray]  # A text's token states [T, H], and its pooled embedding [E] or [0].


class Encoders:
    """Loads each extractor when it is first needed. `model_path` is the run or store that names them.

    `finetuned_weights` replace the pretrained ones. Their keys are `MODALITY.LAYER_INDEX.NAME`.
    """

    def __init__(self, images: Extractor, text: Extractor | None, hardware: DeviceConfig, model_path: Path) -> None:
        self.images, self.text, self.hardware, self.model_path = images, text, hardware, model_path
        self.finetuned_weights: dict[str, Tensor] = {}
        self._store_extractors: list[Extractor | None] = []

    def register_store(self, dataset: Dataset) -> None:
        """Record the extractors of `dataset`, which locate the weights if a pack has only their hash."""
        self._store_extractors += [dataset.images.index.extractor, dataset.text.index.extractor]

    @cached_property
    def detector(self) -> Detector:
        if self.images.imported:
            raise ItmError(
                f"{self.model_path} was made for imported features, whose extractor is unknown, "
                "so it cannot read a new image. Name an image of its store as `itm search` prints it, "
                "or train on features from `itm extract-images`."
            )
        detector = load_extractor(
            get_detector_class,
            locate_extractor(self.images, self._store_extractors, self.model_path),
            self.hardware,
            self.model_path,
        )
        self._load_finetuned_layers(detector, "image")
        return detector

    @cached_property
    def text_encoder(self) -> TextEncoder:
        assert self.text is not None
        encoder = load_extractor(
            get_encoder_class,
            locate_extractor(self.text, self._store_extractors, self.model_path),
            self.hardware,
            self.model_path,
        )
        self._load_finetuned_layers(encoder, "text")
        return encoder

    def is_finetuned(self, modality: str) -> bool:
        """Return whether the features of `modality`, "image" or "text", differ from those in a store."""
        return any(key.startswith(f"{modality}.") for key in self.finetuned_weights)

    def get_layer_weights(self, modality: str) -> dict[str, Tensor]:
        return select_by_prefix(self.finetuned_weights, f"{modality}.")

    def _load_finetuned_layers(self, extractor: Any, modality: str) -> None:
        if self.is_finetuned(modality):
            load_layer_weights(extractor.model, self.get_layer_weights(modality), self.model_path)

    def encode_texts(self, texts: Sequence[str]) -> CaptionBatch:
        """Run a text encoder that has no pooled embedding on `texts`."""
        return as_caption_batch(texts, [tokens.states.astype(np.float16) for tokens in self.text_encoder.encode(texts)])

    def extract_image(self, source: Path | bytes, digest: str) -> ImageBatch:
        """Extract the features of the image `source`, in the precision of a store."""
        decoded = load_reduced_image(source, self.detector.min_side)
        [regions] = self.detector.detect([self.detector.prepare(decoded.image)])
        features, boxes = (
            torch.from_numpy(regions.features).half(),
            torch.from_numpy(decoded.to_original_pixels(regions.boxes)),
        )
        pooled = None if regions.pooled is None else torch.from_numpy(regions.pooled)[None]
        return ImageBatch(
            features[None], boxes[None], torch.tensor([decoded.size]), pooled, compute_content_keys([digest])
        )

    def encode_keywords(self, texts: Sequence[str], reader: FeatureReader) -> CaptionBatch:
        """Return the features of `texts`. Those that are not captions of the store are saved in its cache."""
        if self.text is None:
            return reader.read_captions(texts)
        if self.is_finetuned("text"):
            return self.encode_texts(texts)
        dataset, features_by_text = reader.dataset, dict[str, Features]()
        if dataset.text.index.extractor == self.text:
            rows = dataset.text.read([text for text in texts if text in dataset.text])
            for row, text in enumerate(rows.texts):
                features_by_text[text] = (
                    rows.states[row],
                    _to_array_or_empty(None if rows.pooled is None else rows.pooled[row]),
                )
        extractor_key = json.dumps([self.text.kind, self.text.fingerprint, self.text.settings])
        path = (
            dataset.path / "cache" / f"keywords-{hashlib.sha256(extractor_key.encode()).hexdigest()[:16]}.safetensors"
        )
        cached = _read_cache(path)
        if new := [text for text in dict.fromkeys(texts) if text not in features_by_text and text not in cached]:
            log.info(f"Encoding {format_count(len(new), 'keyword')}")
            with create_progress_bar("Keywords", len(new), "keywords") as bar:
                for text, tokens in zip(new, self.text_encoder.encode(new, bar.update), strict=True):
                    features_by_text[text] = cached[text] = (
                        tokens.states.astype(np.float16),
                        _to_array_or_empty(tokens.pooled),
                    )
            with suppress(ItmError):  # a store that is read-only costs only time
                _write_cache(path, dict(list(cached.items())[-MAX_CACHED_TEXTS:]))
        states, pooled = zip(*(features_by_text.get(text) or cached[text] for text in texts), strict=True)
        return as_caption_batch(texts, states, np.stack(pooled) if len(pooled[0]) else None)


def _to_array_or_empty(pooled: np.ndarray | None) -> np.ndarray:
    return np.empty(0, np.float32) if pooled is None else pooled


def _read_cache(path: Path) -> dict[str, Features]:
    try:
        arrays = safetensors.numpy.load_file(path)
        states = np.split(arrays["states"], arrays["lengths"].cumsum()[:-1])
        return dict(zip(json.loads(arrays["texts"].tobytes()), zip(states, arrays["pooled"], strict=True), strict=True))
    except (OSError, safetensors.SafetensorError, KeyError, ValueError):
        return {}


def _write_cache(path: Path, features: dict[str, Features]) -> None:
    states, pooled = zip(*features.values(), strict=True)
    arrays = {"states": np.concatenate(states), "lengths": np.array(list(map(len, states))), "pooled": np.stack(pooled)}
    create_private_directory(path.parent)
    write_bytes(
        path, safetensors.numpy.save(arrays | {"texts": np.frombuffer(json.dumps(list(features)).encode(), "B")})
    )
