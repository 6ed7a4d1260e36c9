"""Builds a dual encoder's `ModelSpec`, and verifies the native backend against transformers."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from itm.device import DeviceConfig, is_out_of_memory
from itm.errors import ItmError
from itm.extract.dual.legacy_fingerprints import compute_dual_fingerprint
from itm.extract.dual.model_spec import Architecture, ModelSpec, ResizeConfig, TextSpec, VisionSpec
from itm.extract.dual.native_backend import NativeText, NativeVision
from itm.extract.dual.transformers_backend import TransformersText, TransformersVision, load_transformers_model
from itm.extract.hub import NATIVE_DUAL_TYPES, Snapshot, compute_files_fingerprint, list_weight_files
from itm.extract.legacy_fingerprints import extend_fingerprint
from itm.extract.model_loading import Normalization
from itm.files.writing import write_bytes
from itm.progress import log

_CPU = DeviceConfig(torch.device("cpu"))
_MAX_EMBEDDING_ERROR = 1e-3  # Relative to the embedding's norm.
_MAX_PIXEL_ERROR = 1.0  # The mean, on a scale of 255. The two libraries round a resized image differently.
_BATCH_TOKENS = 1536
_PROBE_TEXTS = ["A red star", "Two dogs'  ball, isn't it?\t1024 café 강아지 犬 🐕", "a blue circle and a star " * 100]


def inspect_model(snapshot: Snapshot, cache_directory: Path) -> tuple[ModelSpec, bool]:
    """Return the spec of `snapshot`, and whether both towers loaded. Either is usable without the other."""
    with torch.random.fork_rng(devices=[]), _CPU.autocast():  # Independent of the caller's state.
        model, vision, text = load_transformers_model(snapshot, _CPU), None, None
        with suppress(ItmError):  # It is raised again when that tower is needed.
            vision = TransformersVision(model, snapshot, _CPU)
        with suppress(ItmError):
            text = TransformersText(model, snapshot, _CPU)
        _check_reference(snapshot, vision, text)
        spec = (
            _build_native_spec(snapshot, vision, text, cache_directory)
            if model.config.model_type in NATIVE_DUAL_TYPES
            else None
        )
    if spec is None:
        log.info("It runs through transformers: searches start more slowly, and each region is the whole image.")
        spec = ModelSpec(extend_fingerprint(compute_files_fingerprint(list_weight_files(snapshot.path)), "stock"))
    return spec, bool(vision and text)


def _build_probe_images() -> list[Image.Image]:
    """Return a landscape and a portrait image of smooth noise."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8))
    return [noise.resize(size) for size in ((900, 600), (500, 700))]


def _check_reference(snapshot: Snapshot, vision: TransformersVision | None, text: TransformersText | None) -> None:
    """Raise unless `vision` and `text` each return one embedding, which no configuration states."""
    try:
        shapes = set()
        if vision:
            shapes.add(tuple(vision.encode_batch([vision.prepare(_build_probe_images()[0])[0]])[1].shape[1:]))
        if text:
            shapes.add(np.shape(text.encode(_PROBE_TEXTS[:1], _BATCH_TOKENS)[0].pooled))  # type: ignore[arg-type]
        if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
            raise ValueError("its towers do not return one embedding each, of equal dimension")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ItmError(
            f"The model in {snapshot.path} does not run as a dual encoder ({error}). "
            "For its vision transformer alone, pass --detector grid."
        ) from error


def _build_native_spec(
    snapshot: Snapshot, vision: TransformersVision | None, text: TransformersText | None, cache_directory: Path
) -> ModelSpec | None:
    """Return None unless the native backend reproduces the embeddings of `vision` and `text`."""
    vision_spec = _build_vision_spec(vision) if vision else None
    text_spec = _build_text_spec(text, cache_directory) if text else None
    try:
        if vision and not (vision_spec and _is_vision_equivalent(NativeVision(snapshot, vision_spec, _CPU), vision)):
            return None
        if text and text_spec and not _is_text_equivalent(NativeText(snapshot, text_spec, cache_directory, _CPU), text):
            return None
    except ItmError:  # The native backend lacks an activation, or expects other tensor names.
        return None
    return ModelSpec(compute_dual_fingerprint(snapshot, vision_spec, text, _PROBE_TEXTS), vision_spec, text_spec)


def _get_architecture(model: Any, config: Any) -> Architecture:
    sizes = config.num_attention_heads, config.num_hidden_layers
    return Architecture(model.config.model_type == "clip", *sizes, config.hidden_act, config.layer_norm_eps)


def _build_vision_spec(reference: TransformersVision) -> VisionSpec | None:
    config, settings = reference.model.config.vision_config, reference.processor.to_dict()
    size = dict(settings.get("size") or {})
    resized_size = size.get("shortest_edge") or size.get("height") or 0
    if resized_size < config.image_size:  # The image would be padded.
        return None
    resize_config = ResizeConfig(
        resized_size, bool(size.get("shortest_edge")), config.image_size, int(settings["resample"])
    )
    return VisionSpec(
        _get_architecture(reference.model, config), resize_config, Normalization().with_settings(settings)
    )


def _build_text_spec(reference: TransformersText, cache_directory: Path) -> TextSpec:
    """Save the tokenizer of `reference` in `cache_directory` under its hash, and return the text tower's spec."""
    serialized = reference.tokenizer.backend_tokenizer.to_str().encode()
    file = cache_directory / f"tokenizer-{hashlib.sha256(serialized).hexdigest()[:32]}.json"
    write_bytes(file, serialized)
    return TextSpec(_get_architecture(reference.model, reference.model.config.text_config), file.name, reference.pad_id)


def _is_close(actual: Any, expected: Any) -> bool:
    return bool(
        np.linalg.norm(np.asarray(actual - expected)) <= _MAX_EMBEDDING_ERROR * np.linalg.norm(np.asarray(expected))
    )


def _is_vision_equivalent(native: NativeVision, reference: TransformersVision) -> bool:
    """Compare the preprocessed pixels up to rounding, and then the embeddings of identical pixels."""
    for image in _build_probe_images():
        pixels, expected = native.prepare(image)[0], reference.prepare(image)[0]["pixel_values"][0].permute(1, 2, 0)
        actual = native.normalize_pixels(torch.from_numpy(pixels))
        if (
            actual.shape != expected.shape
            or ((actual - expected) * native.deviation * 255).abs().mean() > _MAX_PIXEL_ERROR
        ):
            return False
    return _is_close(
        native.encode_batch([pixels])[1], reference.encode_batch([{"pixel_values": actual.permute(2, 0, 1)[None]}])[1]
    )


def _is_text_equivalent(native: NativeText, reference: TransformersText) -> bool:
    pairs = zip(native.encode(_PROBE_TEXTS, _BATCH_TOKENS), reference.encode(_PROBE_TEXTS, _BATCH_TOKENS), strict=True)
    return all(np.array_equal(a.offsets, b.offsets) and _is_close(a.pooled, b.pooled) for a, b in pairs)
