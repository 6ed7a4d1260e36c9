"""Detectors and text encoders by name: the built-in ones, and those of the entry points of installed packages."""

import re
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.detector import DETECTORS, Detector
from itm.extract.detectron2_import import can_import_detectron2
from itm.extract.hub import fetch_model, find_model_directory, is_dual_encoder
from itm.extract.text import TEXT_ENCODER_GROUP, TEXT_ENCODERS, TextEncoder
from itm.files.reading import read_json

DETECTOR_GROUP = "itm.detectors"
_BOTTOM_UP_REPOSITORY = "unc-nlp/frcnn-vg-finetuned"
_CHECKPOINT_SUFFIXES = (".bin", ".pkl", ".pt", ".pth")


def get_detector_class(name: str) -> type[Detector]:
    return _load_class(name, "detector", DETECTORS, DETECTOR_GROUP)


def get_encoder_class(name: str) -> type[TextEncoder]:
    return _load_class(name, "text encoder", TEXT_ENCODERS, TEXT_ENCODER_GROUP)


def is_dual_detector(name: str) -> bool:
    """Return True if `name` is an installed detector whose weights also have a text tower."""
    return (name in DETECTORS or name in entry_points(group=DETECTOR_GROUP).names) and get_detector_class(name).dual


def choose_default_detector(hardware: DeviceConfig) -> tuple[str, str]:
    """Return the name of the detector for a new store on `hardware`, and the reason."""
    if hardware.device.type != "cuda":
        return "siglip", "the default without a CUDA GPU"
    if not can_import_detectron2():
        return "siglip", "the default without detectron2"
    return "bottom-up", "the default on CUDA with detectron2"


def infer_detector_name(weights: str) -> str:
    """Return the built-in detector that reads `weights`. Only bottom-up's are not a transformers model."""
    path = Path(weights).expanduser()
    is_repository_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights) and path.suffix not in _CHECKPOINT_SUFFIXES
    is_model = (find_model_directory(path) / "config.json").is_file() if path.exists() else is_repository_name
    if weights == _BOTTOM_UP_REPOSITORY or not is_model:
        return "bottom-up"
    snapshot = fetch_model(weights)
    if is_dual_encoder(snapshot):
        return "siglip"
    config = read_json(snapshot.path / "config.json")
    return "detr" if isinstance(config, dict) and config.get("model_type") == "detr" else "grid"


def _load_class(name: str, noun: str, built_in: Mapping[str, str], group: str) -> Any:
    if name in built_in:
        return resolve_name(built_in[name])
    plugins = entry_points(group=group)
    if name not in plugins.names:
        names = ", ".join([*built_in, *sorted(plugins.names)])
        raise ItmError(f"Unknown {noun} {name!r}. Choose from {names}, or install the package that adds it.")
    return plugins[name].load()
