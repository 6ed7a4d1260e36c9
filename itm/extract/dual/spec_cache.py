"""The cache of each model's `ModelSpec`, so that only its first use imports transformers."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from itm.config import to_json_dict
from itm.errors import ItmError
from itm.extract.dual.model_spec import ModelSpec
from itm.extract.hub import Snapshot, fetch_model, get_blob_name, is_dual_encoder
from itm.files.caches import get_assets_directory, get_cache_directory
from itm.files.reading import compute_sha256, read_record, read_stat_signature
from itm.files.writing import write_json
from itm.progress import log

_MODEL_FILE_SUFFIXES = (".json", ".txt", ".model", ".safetensors", ".bin")


def download_model(weights: str) -> None:
    """Fetch a transformers model. A dual encoder's spec is cached too, since later users may lack write access."""
    if is_dual_encoder(snapshot := fetch_model(weights)):
        load_model_spec(snapshot, weights, verify_tokenizer=True)


def load_model_spec(snapshot: Snapshot, name: str, verify_tokenizer: bool = False) -> tuple[ModelSpec, Path]:
    """Return the spec of `snapshot`, and the directory of its tokenizer. Error messages call the model `name`.

    A missing or corrupt cache entry is rebuilt. With `verify_tokenizer`, that includes the tokenizer's file.
    """
    file = f"{_compute_cache_key(snapshot)}.json"
    for directory in _list_cache_directories():
        with suppress(ItmError, OSError):
            spec = read_record(directory / file, ModelSpec, ModelSpec.format)
            if not (verify_tokenizer and spec.text) or _has_valid_hash(directory / spec.text.tokenizer):
                return spec, directory
    if not is_dual_encoder(snapshot):
        raise ItmError(
            f"{name} is not a dual encoder, which `siglip` needs. Try google/siglip2-base-patch16-224, "
            "or --detector grid for a vision transformer."
        )
    from itm.extract.dual.verification import inspect_model

    log.info(f"Checking {name} against transformers, as on every model's first use")
    directory = next(filter(_is_writable, _list_cache_directories()), None) or Path(_get_temporary_directory().name)
    spec, is_complete = inspect_model(snapshot, directory)
    if is_complete:  # Otherwise a tower failed to load, which installing a package may fix.
        write_json(directory / file, to_json_dict(spec))
    return spec, directory


def _has_valid_hash(tokenizer_path: Path) -> bool:
    return compute_sha256(tokenizer_path).startswith(tokenizer_path.stem.removeprefix("tokenizer-"))


def _compute_cache_key(snapshot: Snapshot) -> str:
    """Hash the versions of the files of `snapshot`. For a Hub model, a copy of the cache gives the same key."""
    files = sorted(file for file in snapshot.path.iterdir() if file.suffix in _MODEL_FILE_SUFFIXES and file.is_file())
    versions = [(file.name, get_blob_name(file) or (str(file.resolve()), read_stat_signature(file))) for file in files]
    return hashlib.sha256(ascii([ModelSpec.format, versions]).encode()).hexdigest()[:32]


def _list_cache_directories() -> list[Path]:
    """Return the directory that is copied with the Hub's cache, and a fallback for when that is read-only."""
    return [get_assets_directory("dual-encoders"), get_cache_directory("dual-encoders")]


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


@cache
def _get_temporary_directory() -> "tempfile.TemporaryDirectory[str]":
    """Return a directory that exists until the process ends."""
    return tempfile.TemporaryDirectory(prefix="itm-")
