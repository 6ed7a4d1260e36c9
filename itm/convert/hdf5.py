"""HDF5 files with a group of arrays for each image, or with arrays in which all images are stacked."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from itm.convert import limits
from itm.convert.feature_source import FeatureRow, FeatureSource
from itm.convert.named_arrays import ARRAY_NAMES, build_regions, resolve_array_names
from itm.convert.npy import read_limited
from itm.convert.regions import ImportedRegions
from itm.convert.text import read_json, reject_lfs_pointer
from itm.errors import ItmError, format_count
from itm.progress import create_progress_bar
from itm.unpickle import load_pickle

_SUFFIXES = (".h5", ".hdf5")
_ID_DATASETS = ("image_ids", "image_id", "img_ids", "img_id", "ids")
_ID_FILE_SUFFIXES = ("_imgid2idx.pkl", "_imgid2idx.json")
_OFFSETS_DATASET = "pos_boxes"  # Each image's start and stop in arrays that concatenate the regions of all images.

_Selections = Mapping[str, tuple[str, Any]]  # For each role, a dataset's name and an index into that dataset.


def _list_files(path: Path) -> list[Path]:
    return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES) if path.is_dir() else [path]


def recognises(path: Path) -> bool:
    return bool(_list_files(path)) if path.is_dir() else path.suffix.lower() in _SUFFIXES or h5py.is_hdf5(path)


def read(path: Path) -> FeatureSource:
    source = FeatureSource("HDF5")
    for file_path in _list_files(path):
        with _open_file(file_path) as file:
            has_groups = len(file) > 0 and not any(name in file for name in ARRAY_NAMES["features"])
            has_groups = has_groups and isinstance(_get_child(file, next(iter(file)), file_path), h5py.Group)
            entries = _list_groups(file, file_path) if has_groups else _list_rows(file, file_path, source.messages)
            with create_progress_bar("Checking", len(entries), "images") as bar:
                for name, group_name, selections in entries:
                    location = f"{file_path}, image {name}"
                    regions = _read_regions(file[group_name], selections, location)
                    load = partial(_load_regions, file_path, group_name, selections, location)
                    source.add_image(name, FeatureRow.from_loader(location, load, regions))
                    bar.update()
    if not source.items:
        raise ItmError(f"{path} has no images. Check the path, or download the file again.")
    return source


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    with path.open("rb") as stream:
        reject_lfs_pointer(stream.read(64), path)
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ItmError(f"{path} is corrupt, truncated or not HDF5 features ({error}). Download it again.") from error


def _get_child(group: Any, name: str, location: object) -> Any:
    """Return `group[name]`, unless its data is in another file, which links and virtual datasets could expose."""
    if isinstance(group.get(name, getlink=True), h5py.HardLink):
        child = group[name]
        if not isinstance(child, h5py.Dataset) or not (child.is_virtual or child.external):
            return child
    raise ItmError(f"{location}: {name!r} is a link or refers to another file. Copy its data into the file.")


def _read_dataset(group: Any, name: str, index: Any, location: object, kinds: str = "fiu") -> np.ndarray:
    """Read `group[name][index]` after checking its size, and that its dtype is one of `kinds`."""
    dataset = _get_child(group, name, location)
    if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in kinds:
        raise ItmError(f"{location}: {name!r} is not an array of numbers. Save it as one.")
    byte_count = np.broadcast_to(np.empty((), np.uint8), dataset.shape)[index].size * dataset.dtype.itemsize
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    for size, limit in ((byte_count, limits.MAX_ARRAY_BYTES), (chunk_bytes, limits.MAX_HDF5_CHUNK_BYTES)):
        if size > limit:
            raise ItmError(
                f"{location}: one read of {name!r} takes {size:,} bytes, over the limit of {limit:,}. "
                "Save it with fewer regions or smaller chunks."
            )
    return np.asarray(dataset[index])


def _read_regions(group: Any, selections: _Selections, location: str) -> ImportedRegions:
    arrays = {role: _read_dataset(group, name, index, location) for role, (name, index) in selections.items()}
    return build_regions(arrays, location)


def _load_regions(path: Path, group_name: str, selections: _Selections, location: str) -> ImportedRegions:
    with _open_file(path) as file:
        return _read_regions(file[group_name], selections, location)


def _list_groups(file: Any, path: Path) -> list[tuple[str, str, _Selections]]:
    """Return an image name, a group name and the selections for each group of `file`."""
    entries: list[tuple[str, str, _Selections]] = []
    for name in file:
        if isinstance(group := _get_child(file, name, path), h5py.Group):
            array_names = resolve_array_names(list(group), f"{path}, image {name}")
            entries.append((name, name, {role: (array_name, ()) for role, array_name in array_names.items()}))
    return entries


def _list_rows(file: Any, path: Path, messages: list[str]) -> list[tuple[str, str, _Selections]]:
    """Return an image name, the root group's name and the selections for each image in the stacked arrays of `file`."""
    array_names = resolve_array_names(list(file), path)
    features, offsets = _get_child(file, array_names["features"], path), None
    if _OFFSETS_DATASET in file:
        offsets = _read_dataset(file, _OFFSETS_DATASET, (), path, "iu").reshape(-1, 2).tolist()
        if not all(0 <= start < stop <= len(features) for start, stop in offsets):
            raise ItmError(f"{path}: {_OFFSETS_DATASET!r} has a range outside [0, {len(features):,}] or an empty one.")
    row_count = len(features if offsets is None else offsets)
    entries: list[tuple[str, str, _Selections]] = []
    for name, row in (rows := _read_row_ids(file, path, row_count)):
        region_index = row if offsets is None else slice(*offsets[row])
        indices = {role: row if role in ("width", "height") else region_index for role in array_names}
        entries.append((name, "/", {role: (array_names[role], index) for role, index in indices.items()}))
    if unnamed_count := row_count - len({row for _, row in rows}):
        messages.append(f"{path} has {format_count(unnamed_count, 'row')} without an image id, skipped.")
    return entries


def _read_row_ids(file: Any, path: Path, row_count: int) -> list[tuple[str, int]]:
    """Return each image id with its row, from a dataset of `file` or from a file next to `path`."""
    if name := next((name for name in _ID_DATASETS if name in file), None):
        ids = _read_dataset(file, name, (), path, "iuSO")
        if ids.shape != (row_count,):
            raise ItmError(
                f"{path}: {name!r} has shape {list(ids.shape)}, expected one id for each of {row_count:,} rows."
            )
        return [(item.decode() if isinstance(item, bytes) else str(item), row) for row, item in enumerate(ids.tolist())]
    id_paths = [path.with_name(path.stem + suffix) for suffix in _ID_FILE_SUFFIXES]
    if not (id_path := next(filter(Path.is_file, id_paths), None)):
        raise ItmError(
            f"{path} has no image ids. Add a dataset {_ID_DATASETS[0]!r}, or a dict from image id to row in "
            f"{' or '.join(id_path.name for id_path in id_paths)}."
        )
    if id_path.suffix == ".json":
        rows = read_json(id_path)
    else:
        rows = load_pickle(io.BytesIO(read_limited(id_path, limits.MAX_PICKLE_BYTES)), str(id_path))
    if not isinstance(rows, dict) or not all(
        isinstance(row, Integral) and 0 <= int(row) < row_count for row in rows.values()
    ):
        raise ItmError(
            f"{id_path} does not map image ids to rows in [0, {row_count:,}). Use the file that belongs to {path.name}."
        )
    return sorted(((str(image_id), int(row)) for image_id, row in rows.items()), key=lambda item: item[1])
