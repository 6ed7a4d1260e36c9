"""Load a model directory with transformers, without running any code that it contains or references."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from itm.errors import ItmError, format_list
from itm.extract.hub import IMAGE_PROCESSOR_FILES, Snapshot, list_weight_files
from itm.unpickle import load_torch


@contextmanager
def _wrap_load_errors(component: str, snapshot: Snapshot) -> Iterator[None]:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # A corrupt file and an unknown architecture raise different exception types.
        raise ItmError(f"Cannot load the {component} in {snapshot.path}: {error}") from error


def load_model(cls: Any, snapshot: Snapshot, **options: Any) -> Any:
    """Load `snapshot` as a frozen float32 `cls`. A missing weight is an error, because it would stay random."""
    from transformers import MODEL_MAPPING, AutoConfig, AutoModel

    # If read from config.json, the last two options could name a kernel on the Hub, which is code.
    options |= {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}
    with _wrap_load_errors("model", snapshot):
        if "config" not in options:  # These options override only a configuration that is already loaded.
            config_class = getattr(cls, "config_class", AutoConfig)
            options["config"] = config_class.from_pretrained(snapshot.path, trust_remote_code=False)
        source: Path | None = snapshot.path
        # transformers cannot read a file from before torch 1.6 without running its code.
        if (paths := list_weight_files(snapshot.path))[0].suffix != ".safetensors":
            source, options["state_dict"] = None, read_tensors(paths)
            cls = MODEL_MAPPING[type(options["config"])] if cls is AutoModel else cls  # AutoModel requires a path
        model, loading_info = cls.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
    missing_keys = sorted(loading_info["missing_keys"])
    if not hasattr(model, "get_text_features"):  # Only a dual encoder's embeddings pass through a pooler.
        missing_keys = [key for key in missing_keys if "pooler." not in key]
    if missing_keys:
        raise ItmError(
            f"The weights in {snapshot.path} are missing {format_list(missing_keys, 3)}. Download the model again."
        )
    return model.eval().requires_grad_(False)


def read_tensors(paths: Sequence[Path]) -> dict[str, torch.Tensor]:
    """Return the tensors in the weight files `paths`, memory-mapped unless a file is from before torch 1.6."""
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        try:
            tensors |= (
                safetensors.torch.load_file(path) if path.suffix == ".safetensors" else load_torch(path, mmap=True)
            )
        except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise ItmError(f"Cannot load {path}: {error}. Download the model again.") from error
    return tensors


def load_tokenizer(cls: Any, snapshot: Snapshot) -> Any:
    with _wrap_load_errors("tokenizer", snapshot):
        tokenizer = cls.from_pretrained(snapshot.path, trust_remote_code=False)
    # Without tokenizer files, transformers builds an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ItmError(f"{snapshot.path} has no tokenizer files. Copy the complete model directory.")
    if not tokenizer.is_fast:
        raise ItmError(
            f"{snapshot.path} has no fast tokenizer, which itm needs for each token's character offsets. "
            "Choose another --encoder, such as google-bert/bert-base-multilingual-cased."
        )
    return tokenizer


def load_image_processor(snapshot: Snapshot) -> Any:
    # In some versions of transformers, the top-level import requires torchvision, although the class does not.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if not read_image_settings(snapshot):
        raise ItmError(f"{snapshot.path} has no preprocessor_config.json. Copy the complete model directory.")
    with _wrap_load_errors("image processor", snapshot):
        return AutoImageProcessor.from_pretrained(snapshot.path, trust_remote_code=False)


def read_image_settings(snapshot: Snapshot) -> dict[str, Any]:
    """Return the image processor settings of `snapshot` as transformers reads them, or {} if there are none."""
    from transformers import ImageProcessingMixin

    if not any((snapshot.path / name).is_file() for name in IMAGE_PROCESSOR_FILES):
        return {}
    with _wrap_load_errors("image processor", snapshot):
        return dict(ImageProcessingMixin.get_image_processor_dict(snapshot.path)[0])


@dataclass(frozen=True)
class Normalization:
    """The per-channel input normalization `(pixels / 255 - mean) / deviation`, in RGB order."""

    mean: Sequence[float] = (0.5, 0.5, 0.5)
    deviation: Sequence[float] = (0.5, 0.5, 0.5)

    def with_settings(self, settings: Mapping[str, Any]) -> "Normalization":
        """Return a copy with the values that the image processor's `settings` specify."""
        settings = {key: value for key, value in settings.items() if value is not None}
        mean, deviation = settings.get("image_mean", self.mean), settings.get("image_std", self.deviation)
        if not settings.get("do_normalize", True):
            mean, deviation = 0, 1
        scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
        return Normalization(*((np.broadcast_to(x, 3) / scale).tolist() for x in (mean, deviation)))

    def is_close(self, other: "Normalization") -> bool:
        return np.allclose([self.mean, self.deviation], [other.mean, other.deviation], rtol=1e-4)

    def __call__(self, pixels: Any) -> np.ndarray:
        """Normalize `pixels`, an image or a uint8 array [H, W, 3], to float32 [H, W, 3]."""
        mean, deviation = np.array([self.mean, self.deviation], np.float32)
        return (np.asarray(pixels, np.float32) / 255 - mean) / deviation


def check_layers(layers: tuple[int, ...], layer_count: int, name: str) -> None:
    if not all(-layer_count - 1 <= layer <= layer_count for layer in layers):
        raise ItmError(
            f"{name} has {layer_count} layers, so each of layers={list(layers)} must be in "
            f"[{-layer_count - 1}, {layer_count}]. Pass --set layers=[...]."
        )
