"""Locate a weights file, read it without running code, and identify its variant."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itm.errors import ItmError, format_count, format_list
from itm.extract.bottom_up.download import Download, fetch_first_available, get_published_urls, redact_url
from itm.extract.bottom_up.variants import CheckpointVariant
from itm.extract.hub import fetch_file
from itm.progress import log
from itm.unpickle import is_torch_file, load_pickle, load_torch

PUBLISHED_WEIGHTS = "bottom-up:36"  # An alias for the first of the authors' URLs that responds.
HUB_FILE_NAME = "pytorch_model.bin"
ANCHORS_KEY = "proposal_generator.anchor_generator.cell_anchors.0"

_OBJECTNESS_KEY = "proposal_generator.rpn_head.objectness_logits.weight"
_BUA_D2_ROWS = 15
_ATTRIBUTE_LAYERS = {"cls_embedding", "fc_attr", "attr_score", "cls_embed", "attr_linear1", "attr_linear2"}


@dataclass(frozen=True)
class DetectorWeights:
    path: Path
    variant: CheckpointVariant
    tensors: dict[str, Tensor]  # float32, without the attribute layers, which affect neither boxes nor features

    def compute_fingerprint(self) -> str:
        """Return a hash of the tensors that is independent of the file format."""
        digest = hashlib.sha256()
        for key in sorted(self.tensors):
            digest.update(key.encode())
            digest.update(self.tensors[key].numpy().data)
        return digest.hexdigest()

    def check_tensors(self, expected: Mapping[str, Tensor]) -> None:
        """Raise an `ItmError` unless the tensors are finite and have exactly the keys and shapes of `expected`."""
        common_tensors = {key: tensor for key, tensor in self.tensors.items() if key in expected}
        keys_by_error = {
            "missing": [key for key in expected if key not in common_tensors],
            "unknown": [key for key in self.tensors if key not in common_tensors],
            "with a shape mismatch": [
                f"{key} is {list(tensor.shape)}, expected {list(expected[key].shape)}"
                for key, tensor in common_tensors.items()
                if tensor.shape != expected[key].shape
            ],
            "not finite": [key for key, tensor in common_tensors.items() if not np.isfinite(tensor.numpy()).all()],
        }
        messages = [
            f"{format_count(len(keys), 'tensor')} {error} ({format_list(keys, 2)})"
            for error, keys in keys_by_error.items()
            if keys
        ]
        if messages:
            raise ItmError(f"{self.path} does not match the bottom-up detector: {'; '.join(messages)}.")


def locate_weights(weights: str, revision: str | None = None, retry: bool = False) -> tuple[Path, str | None]:
    """Resolve `weights`, a path, URL or model name, to a file and its revision (a URL, a Hub commit or None).

    If `retry` is True, a published URL that failed earlier is requested again.
    """
    if weights == PUBLISHED_WEIGHTS:
        urls = get_published_urls()
        urls = [url for url in urls if revision in (url, redact_url(url))] or urls
        download = fetch_first_available(urls, read_weights, retry)
        if download.url != urls[0]:
            log.warning(_format_fallback_warning(download, urls))
        return download.path, redact_url(download.url)
    if weights.lower().startswith(("http://", "https://")):
        if "@" in weights.split("/")[2]:
            raise ItmError(
                "The --weights URL contains credentials, which the store would record. "
                "Download the file, and pass its path."
            )
        return fetch_first_available([weights], read_weights).path, None
    path = Path(weights).expanduser()
    if path.is_dir():
        path /= HUB_FILE_NAME
    if path.is_file() and revision is None:
        return path, None
    if weights.count("/") != 1 or weights.startswith(("/", ".", "~")) or path.suffix in (".bin", ".pkl", ".pt", ".pth"):
        raise ItmError(f"There is no weights file {path}.")
    snapshot = fetch_file(weights, HUB_FILE_NAME, revision)
    return snapshot.path, snapshot.revision


def _format_fallback_warning(download: Download, urls: list[str]) -> str:
    """Describe which of `urls` failed, and the consequence of using `download` instead."""
    failures = download.read_record().get("failures") or map(redact_url, urls[: urls.index(download.url)])
    if read_weights(download.path).variant is CheckpointVariant.CAFFE:
        consequence = "It is the Caffe variant, like the papers' weights."
    else:
        consequence = (
            "It is the airsplay variant, which selects other boxes and computes other features than the papers' Caffe "
            "weights. A store extracted with it is pinned to it, and is incompatible with runs trained on Caffe's."
        )
    failure_lines = "".join(f"\n  {failure}" for failure in failures)
    return (
        f"The bottom-up weights come from {redact_url(download.url)}, because these URLs failed:{failure_lines}\n"
        f"{consequence} To retry those URLs for new stores, run `itm download --detector bottom-up`."
    )


def read_weights(path: Path) -> DetectorWeights:
    state = _load_checkpoint(path)
    if isinstance(state, dict):
        state = state.get("model", state)
    if not isinstance(state, dict) or _OBJECTNESS_KEY not in state:
        raise ItmError(f"{path} does not contain a bottom-up detector: it has no {_OBJECTNESS_KEY}.")
    tensors = {str(key): _to_float_tensor(path, key, value) for key, value in state.items() if _is_used(str(key))}
    variant = _infer_variant(path, tensors[_OBJECTNESS_KEY])
    if ANCHORS_KEY not in tensors:  # detectron2 omits them when saving, since 0.4.1.
        log.warning(f"{path} has no anchors, so the default {variant.value} ones are assumed.")
        tensors[ANCHORS_KEY] = variant.build_default_anchors()
    return DetectorWeights(path, variant, tensors)


def _load_checkpoint(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if is_torch_file(file.read(32)):
                return load_torch(path)
            file.seek(0)
            return load_pickle(file, str(path))
    except OSError as error:
        raise ItmError(f"Cannot read {path}: {error.strerror or error}. Check its permissions.") from error


def _is_used(key: str) -> bool:
    return not key.endswith("num_batches_tracked") and _ATTRIBUTE_LAYERS.isdisjoint(key.split("."))


def _to_float_tensor(path: Path, key: object, value: object) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        return torch.from_numpy(np.require(value, np.float32, ["C", "W"]))
    if isinstance(value, Tensor):
        return value.detach().float().contiguous()
    raise ItmError(f"{path} does not contain a bottom-up detector: {key} is not an array of numbers.")


def _infer_variant(path: Path, objectness: Tensor) -> CheckpointVariant:
    rows = objectness.shape[:1]
    if rows == (_BUA_D2_ROWS,):
        raise ItmError(
            f"{path} has 15 anchors, like MILVLG's bua-d2 or a standard detectron2 model. Those are other detectors, "
            f"whose features cannot replace bottom-up attention's."
        )
    for variant in CheckpointVariant:
        if rows == (variant.objectness_row_count,):
            return variant
    raise ItmError(
        f"{path} contains another detector: {_OBJECTNESS_KEY} is {list(objectness.shape)}, "
        f"where bottom-up attention has 12 or 24 rows."
    )
