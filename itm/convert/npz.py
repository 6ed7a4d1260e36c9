"""A directory with one `.npz` file for each image.

Boxes and sizes are in those files or, for a directory NAME_att, in the siblings NAME_box/ and NAME_size.npz.
"""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from itm.convert import limits
from itm.convert.feature_source import FeatureRow, FeatureSource
from itm.convert.named_arrays import build_regions, resolve_array_names
from itm.convert.npy import parse_array, parse_objects, read_limited
from itm.convert.regions import ImportedRegions, parse_image_size
from itm.convert.text import reject_lfs_pointer
from itm.errors import ItmError, format_list
from itm.files.walking import list_visible_files
from itm.progress import create_progress_bar

_FEATURE_DIRECTORY = re.compile(r"(.+_|)(?:att|feats?|features)")
_BOX_DIRECTORY_SUFFIXES = ("box", "boxes", "bbox")
_SIZE_FILE_SUFFIXES = ("size.npz", "sizes.npz")


def _iter_files(path: Path) -> Iterator[Path]:
    return (file for file in (list_visible_files(path) if path.is_dir() else [path]) if file.suffix.lower() == ".npz")


def recognises(path: Path) -> bool:
    return any(_iter_files(path))


def read(path: Path) -> FeatureSource:
    root = _find_feature_directory(path)
    box_directory, size_path = (_find_sibling(root, names) for names in (_BOX_DIRECTORY_SUFFIXES, _SIZE_FILE_SUFFIXES))
    sizes = _read_sizes(size_path) if size_path else {}
    siblings = [sibling.name for sibling in (box_directory, size_path) if sibling]
    source = FeatureSource(f".npz files with {' and '.join(siblings)}" if siblings else ".npz files")
    files = sorted(_iter_files(root))
    with create_progress_bar("Checking", len(files), "files") as bar:
        for file in files:
            name = file.relative_to(root if root.is_dir() else root.parent).with_suffix("").as_posix()
            box_path = box_directory and box_directory / f"{name}.npy"
            load = partial(_load_regions, file, box_path, sizes.get(name))
            source.add_image(name, FeatureRow.from_loader(str(file), load))
            bar.update()
    return source


def _find_sibling(directory: Path, suffixes: tuple[str, ...]) -> Path | None:
    """Return the sibling of the feature `directory` that has its prefix and one of `suffixes`."""
    directory = directory if directory.name not in ("", "..") else directory.resolve()
    if not directory.is_dir() or not (match := _FEATURE_DIRECTORY.fullmatch(directory.name)):
        return None
    return next(filter(Path.exists, (directory.with_name(match[1] + suffix) for suffix in suffixes)), None)


def _find_feature_directory(path: Path) -> Path:
    """Return the subdirectory of `path` that has sibling boxes or sizes, if there is one, and otherwise `path`."""
    children = sorted(path.glob("[!.]*/")) if path.is_dir() else []
    candidates = [child for child in children if _find_sibling(child, _BOX_DIRECTORY_SUFFIXES + _SIZE_FILE_SUFFIXES)]
    if not (candidates := list(filter(recognises, candidates))):
        return path
    directory, size_path = candidates[0], _find_sibling(candidates[0], _SIZE_FILE_SUFFIXES)
    if other := next((file for file in _iter_files(path) if file != size_path and directory not in file.parents), None):
        raise ItmError(
            f"{path} contains both {directory} and {other}. Give one feature directory: {format_list(candidates)}."
        )
    return directory


def _read_sizes(path: Path) -> dict[str, np.ndarray]:
    """Read an archive whose only array is a pickled dict from image id to a dict with `image_w` and `image_h`."""
    with _open_archive(path) as archive:
        members = archive.infolist()
        data = _read_member(archive, members[0], str(path), limits.MAX_PICKLE_BYTES) if len(members) == 1 else b""
    objects = parse_objects(data, str(path)) if data else []
    records: Any = objects[0] if len(objects) == 1 else None
    if not isinstance(records, dict) or not all(isinstance(record, dict) for record in records.values()):
        raise ItmError(f"{path} does not map image ids to dicts with image_w and image_h. Correct or remove it.")
    return {
        str(name): parse_image_size(record.get("image_w"), record.get("image_h"), f"{path}, image {name}")
        for name, record in records.items()
    }


def _load_regions(file: Path, box_path: Path | None, sizes: np.ndarray | None) -> ImportedRegions:
    """Load only the arrays that have a role. Others may be pickled, as MILVLG's `info` is."""
    arrays = {}
    with _open_archive(file) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        for role, name in resolve_array_names(members, file).items():
            location = f"{file}, array {name!r}"
            arrays[role] = parse_array(_read_member(archive, members[name], location, limits.MAX_ARRAY_BYTES), location)
    if "boxes" not in arrays and box_path and box_path.is_file():
        arrays["boxes"] = parse_array(read_limited(box_path, limits.MAX_ARRAY_BYTES), str(box_path))
    regions = build_regions(arrays, str(file))
    return replace(regions, sizes=sizes) if regions.sizes is None else regions


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as stream:
        reject_lfs_pointer(stream.read(64), path)
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except ItmError:
            raise
        except Exception as error:  # zipfile and its decompressors have no common exception type.
            raise ItmError(f"{path} is corrupt, truncated or not an .npz file. Copy or extract it again.") from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, location: str, max_bytes: int) -> bytes:
    if member.file_size > max_bytes:
        raise ItmError(
            f"{location} unpacks to {member.file_size:,} bytes, over the limit of {max_bytes:,}. "
            "Give each image its own file."
        )
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile cannot bound other codecs.
        raise ItmError(f"{location} uses a compression that NumPy does not. Save it with numpy.savez_compressed.")
    with archive.open(member) as stream:
        return stream.read(member.file_size)
