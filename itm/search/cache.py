"""`MODEL/cache` contains the model's encodings of a store's images and captions, a few hundred in each file.

A file's name is a hash of the weights and of its items, so a file can become unused but never stale. `index.json`
records which store uses which files. A listed file is deleted when no store uses it any more.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from pydantic import StringConstraints, TypeAdapter, ValidationError
from torch import Tensor

from itm.config import to_json_dict
from itm.errors import ItmError
from itm.files.caches import get_assets_directory
from itm.files.locking import lock_directory
from itm.files.writing import create_private_directory, write_bytes, write_json
from itm.match import Encoded
from itm.runs import hub
from itm.runs.model import Model
from itm.runs.plugins import inspect_plugins
from itm.store import Location

FORMAT = 4
MIN_FREE_DISK_BYTES = 500_000_000  # The cache leaves this much of its disk free.


class CacheMissError(Exception):
    """A cache file is missing or corrupt. Its content can always be recomputed."""


@dataclass
class _StoreEntry:
    """The names of the cache files that `store` uses, by purpose."""

    store: Location
    files: dict[str, list[Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}\.safetensors$")]]]


@dataclass
class _CacheIndex:
    """The content of `index.json`. The field names are its keys."""

    weights: str
    claims: list[_StoreEntry] = field(default_factory=list)

    def list_files(self) -> set[str]:
        return {file for entry in self.claims for file_names in entry.files.values() for file in file_names}


def _get_cache_directory(model_path: Path) -> Path:
    """Return the cache directory of `model_path`. A pack is shared, so its cache is stored outside it."""
    if not (model_path / hub.INDEX).exists():
        return model_path / "cache"
    return get_assets_directory("search") / hashlib.sha256(os.fsencode(model_path.resolve())).hexdigest()[:16]


class EncodingCache:
    def __init__(self, model: Model) -> None:
        self.model, self.directory = model, _get_cache_directory(model.path)
        self.write_error: str | None = None  # Why the last `open_writer` could not save a file.
        # A plug-in that changed after training may compute other encodings from the same weights.
        self._plugin_keys = list(map(to_json_dict, inspect_plugins(model.config))) if model.changed_plugins else []

    def get_path(self, *content: object) -> Path:
        """Return the path of the file that `content` identifies."""
        key = hashlib.sha256(
            json.dumps([FORMAT, self.model.weights_hash, self.model.settings, *self._plugin_keys, *content]).encode()
        ).hexdigest()
        return self.directory / f"{key[:32]}.safetensors"

    @contextmanager
    def open_writer(
        self, store: Path, purpose: str, paths: Sequence[Path]
    ) -> Iterator[Callable[[Path, Mapping[str, Tensor]], None]]:
        """Register `paths` for `store` under `purpose`, and yield a function that writes one of them.

        A failure raises nothing, and sets `write_error`.
        """

        def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
            if self.write_error:
                return
            data = safetensors.torch.save({name: tensor.cpu().clone().contiguous() for name, tensor in tensors.items()})
            try:
                if shutil.disk_usage(self.directory).free < len(data) + MIN_FREE_DISK_BYTES:
                    raise ItmError(f"The disk of {self.directory} is nearly full. Free some space.")
                write_bytes(path, data)
            except ItmError as error:
                self.write_error = str(error)

        if self.model.settings:  # A separate key keeps a trial setting from evicting the files of the default settings.
            purpose += f" {json.dumps(self.model.settings)}"
        self.write_error = None
        with ExitStack() as stack:
            try:
                create_private_directory(self.directory)
                stack.enter_context(lock_directory(self.directory))
                self._register_files(store, purpose, [path.name for path in paths])
            except (ItmError, OSError) as error:
                self.write_error = str(error)
            yield save_tensors

    def _register_files(self, store: Path, purpose: str, files: list[str]) -> None:
        """Record that `store` uses `files` for `purpose`, and delete the files that no store uses any more."""
        model_path, old_index = self.model.path, self._read_index()
        store_entry, other_entries = _StoreEntry(Location.from_path(store, model_path), {}), []
        for entry in old_index.claims if old_index.weights == self.model.weights_hash else ():
            store_path = entry.store.find(model_path)
            has_moved = store_path is None and not set(files).isdisjoint(entry.files.get(purpose, ()))
            if store_path == store.resolve() or has_moved:
                store_entry.files |= entry.files
            elif store_path:
                other_entries.append(entry)
        store_entry.files[purpose] = files
        new_index = _CacheIndex(self.model.weights_hash, [*other_entries, store_entry])
        for file in old_index.list_files() - new_index.list_files():
            (self.directory / file).unlink(missing_ok=True)
        if to_json_dict(new_index) != to_json_dict(old_index):
            write_json(self.directory / "index.json", to_json_dict(new_index))

    def _read_index(self) -> _CacheIndex:
        path = self.directory / "index.json"
        try:
            return (
                TypeAdapter(_CacheIndex).validate_json(path.read_bytes())
                if path.exists()
                else _CacheIndex(self.model.weights_hash)
            )
        except ValidationError:
            raise ItmError(f"{path} is corrupt, or was not written by itm. Move or delete {self.directory}.") from None


def read_encoded(path: Path, rows: Sequence[int]) -> Encoded:
    with _open_file(path) as file:
        return Encoded.from_flat_dict({name: _read_rows(file, name, rows) for name in file.keys()})  # noqa: SIM118


def read_vectors(path: Path, rows: Sequence[int] | None = None) -> Tensor:
    """Return the result of `get_retrieval_vectors` for the given `rows` of the file at `path`, by default all."""
    with _open_file(path) as file:
        name = "coarse" if "coarse" in file.keys() else "whole"  # noqa: SIM118
        return torch.from_numpy(file.get_tensor(name)) if rows is None else _read_rows(file, name, rows)


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _open_file(path) as file:
        return {name: torch.from_numpy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118


def _read_rows(file: Any, name: str, rows: Sequence[int]) -> Tensor:
    tensor = file.get_slice(name)
    if 0 in (shape := tensor.get_shape()):  # An empty tensor cannot be sliced.
        return torch.empty(len(rows), *shape[1:])
    return torch.from_numpy(np.concatenate([tensor[row : row + 1] for row in rows]))


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    """Open `path` for NumPy, which copies the rows. Pages that torch left mapped would count as resident memory."""
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file
    except (OSError, safetensors.SafetensorError, IndexError) as error:
        raise CacheMissError from error
