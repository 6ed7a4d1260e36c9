"""The `download` command, which caches pretrained models for offline use."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from itm.device import select_device
from itm.errors import ItmError
from itm.extract.detectron2_import import can_import_detectron2
from itm.extract.dual.spec_cache import download_model
from itm.extract.extractor_loading import load_extractor
from itm.extract.registry import get_detector_class, get_encoder_class
from itm.extract.text import DEFAULT_ENCODER
from itm.progress import log
from itm.runs.packing import UNLOCATED
from itm.runs.paths import resolve_model_path
from itm.runs.run import Run
from itm.store import Extractor, Index, is_store


def download(
    detectors: Sequence[str] = (),
    weights: str | None = None,
    encoder: str | None = None,
    *,
    models: Sequence[str | Path] = (),
) -> dict[str, Any]:
    """Download the models of the runs and stores in `models`, of `detectors`, or else of the default commands.

    This needs no GPU. If a default model fails to download, the others are still downloaded.
    """
    if weights and len(detectors) != 1:
        raise ItmError(f"--weights requires exactly one --detector, got {len(detectors)}.")
    ready, failed = [name for model in models for name in _fetch_pinned_extractors(resolve_model_path(model))], []
    detector_classes = [get_detector_class(name) for name in detectors or (() if models else _list_default_detectors())]
    download_functions: dict[str, Callable[[str], object]] = {
        weights or cls.default_weights: cls.download for cls in detector_classes
    }
    if encoder or not all(cls.dual for cls in detector_classes):
        download_functions[encoder or DEFAULT_ENCODER] = download_model
    for name, fetch in download_functions.items():
        try:
            fetch(name)
            ready.append(name)
        except ItmError as error:
            if detectors or name == encoder:
                raise
            log.warning(str(error))
            failed.append(name)
    return {"ready": list(dict.fromkeys(ready)), "failed": failed}


def _list_default_detectors() -> list[str]:
    """Return the detectors that commands use by default.

    A login node has no GPU, so the build of torch determines whether its jobs will use bottom-up.
    """
    return ["siglip", "bottom-up"] if torch.version.cuda and can_import_detectron2() else ["siglip"]


def _fetch_pinned_extractors(path: Path) -> list[str]:
    """Load the extractors of the run or store at `path` at their pinned revisions, and return their weights' names."""
    extractors: list[Extractor | None]
    if is_store(path):
        extractors = [Index.read(path / modality).extractor for modality in ("images", "text")]
    else:
        config = Run(path).read_config()
        extractors = [config.images, config.text]
    names = []
    lookups: list[Callable[[str], Any]] = [get_detector_class, get_encoder_class]
    for extractor, get_class in zip(extractors, lookups, strict=True):
        if extractor and extractor.weights == UNLOCATED:
            log.warning(f"{path} does not record the location of its {extractor.kind} weights. Ask its author.")
        elif extractor and not extractor.imported:
            load_extractor(get_class, extractor, select_device("cpu"), path)
            names.append(str(extractor.weights))
    return names
