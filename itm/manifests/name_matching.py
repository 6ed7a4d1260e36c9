"""Matching of the image names in a caption file to available image names. No file is opened."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from itm.files.walking import IMAGE_SUFFIXES

_EXTENSION = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\Z", re.IGNORECASE)
_CAPTION_NUMBER = re.compile(r"(#[A-Za-z_-]{2,8})?#\d{1,9}\Z")
_LABEL_STUDIO_UPLOAD = re.compile(r"(?:.*/)?upload/\d+/[0-9a-f]{8}-([^/]+)")
_COCO_ID = re.compile(r"(?:coco_[a-z]+\d{4}_)?(\d{12})|([1-9]\d*|0)(?:\.0)?")  # pandas may write 7 as 7.0.


def is_image_name(name: str) -> bool:
    return _EXTENSION.search(name) is not None


def is_image_cell(cell: object) -> bool:
    """Return whether `cell` is an image file name, optionally followed by a caption number."""
    return isinstance(cell, str) and is_image_name(strip_caption_number(cell.strip()))


def is_image_name_or_id(name: str) -> bool:
    return is_image_name(name) or any(map(str.isdigit, name))


def is_id(cell: str) -> bool:
    """Return whether `cell` is a single word that contains a digit."""
    return any(map(str.isdecimal, cell)) and cell.split() == [cell]


def strip_caption_number(name: str) -> str:
    """Convert 'x.jpg#3' or 'x.jpg#en#3', as token files write a `name`, to 'x.jpg'."""
    if "#" not in name:
        return name
    stripped = _CAPTION_NUMBER.sub("", name)
    return stripped if is_image_name(stripped.removesuffix(".1")) else name  # Flickr8k has one 'x.jpg.1'.


def normalize_path(name: str) -> str:
    """Normalize the separators, dots and Unicode form of `name`."""
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def has_same_directories(name: str, path: str) -> bool:
    """Return whether the directories in `name` are the last directories of `path`, in any letter case.

    The directories of a URL or of a Label Studio upload do not locate a local file, and are ignored.
    """
    if "://" in name or _LABEL_STUDIO_UPLOAD.fullmatch(name):
        return True
    expected, actual = (normalize_path(value).casefold().split("/")[:-1] for value in (name, path))
    expected = [directory for directory in expected if directory != ".."]
    return not expected or actual[-len(expected) :] == expected


def _get_stem(file_name: str) -> str:
    """Remove only an image extension from `file_name`: 'x.jpg.1' and 'x.v2' are not aliases of 'x.jpg'."""
    return _EXTENSION.sub("", file_name)


def _get_casefolded_stem(file_name: str) -> str:
    return _get_stem(file_name).casefold()


def _get_coco_id(file_name: str) -> str:
    match = _COCO_ID.fullmatch(_get_casefolded_stem(file_name))
    return (match[1] or match[2]).zfill(12) if match else ""


_KeyFunction = Callable[[str], str]
_KEY_FUNCTIONS: list[_KeyFunction] = [str, str.casefold, _get_stem, _get_casefolded_stem, _get_coco_id]  # Strict first.


def _list_suffixes(path: str, key: str) -> list[str]:
    """Return 'a/b/KEY', 'b/KEY' and 'KEY' for the `path` 'a/b/x.jpg'."""
    suffixes = [key]
    for directory in reversed(path.split("/")[:-1]):
        suffixes.append(f"{directory}/{suffixes[-1]}")
    return suffixes[::-1]


def _find_candidates(requested: Iterable[str], available: Iterable[str], get_key: _KeyFunction) -> dict[str, list[str]]:
    """For each `requested` path, list the `available` paths with its key that share the most directories with it."""
    requested_keys, available_keys = (
        {path: get_key(path.rpartition("/")[2]) for path in paths} for paths in (requested, available)
    )
    common_keys = (set(requested_keys.values()) & set(available_keys.values())) - {""}
    fold_case: _KeyFunction = str if get_key is str else str.casefold
    by_full_path: dict[str, list[str]] = defaultdict(list)
    by_suffix: dict[str, list[str]] = defaultdict(list)
    for path, key in available_keys.items():
        if key in common_keys:
            for depth, suffix in enumerate(_list_suffixes(fold_case(path), key)):
                (by_suffix if depth else by_full_path)[suffix].append(path)
    directories = {fold_case(path.rpartition("/")[0]) for path in available_keys} - {""}
    candidates = {}
    for path, key in requested_keys.items():
        if key in common_keys:
            full_path, *suffixes = _list_suffixes(fold_case(path), key)
            best = by_full_path.get(full_path) or by_suffix.get(full_path)
            for longer_suffix, suffix in pairwise([full_path, *suffixes]):
                # A name that points into an available directory never matches a namesake outside that directory.
                if best or longer_suffix.rpartition("/")[0] in directories:
                    break
                best = by_full_path.get(suffix)
            if best:
                candidates[path] = best
    return candidates


def match_names(requested: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map each `requested` name to the `available` name of the same image. Names without a match are omitted.

    A name matches by path, or else by file name, stem or COCO id if that is one-to-one and the directories of one
    name are the last directories of the other. A Label Studio upload also matches by its original name.
    """
    paths = {name: normalize_path(name) for name in requested}
    available = dict.fromkeys(available)
    matches = _match_paths(paths, available)
    original_names = {
        name: upload[1]
        for name, path in paths.items()
        if name not in matches and (upload := _LABEL_STUDIO_UPLOAD.fullmatch(path))
    }
    if original_names:
        upload_matches, used = _match_paths(original_names, available), set(matches.values())
        counts = Counter(upload_matches.values())
        matches |= {name: match for name, match in upload_matches.items() if counts[match] == 1 and match not in used}
    return matches


def _match_paths(paths_by_name: dict[str, str], available: Collection[str]) -> dict[str, str]:
    available_by_path = {normalize_path(name): name for name in available}
    matches = {path: path for path in paths_by_name.values() if path in available_by_path}
    used = set(matches)
    pending = set(paths_by_name.values()) - used
    for get_key in _KEY_FUNCTIONS:
        if not pending or len(used) == len(available_by_path):
            break
        candidates = _find_candidates(pending, available_by_path, get_key)
        pending -= candidates.keys()  # An ambiguous name is not retried with a looser key.
        paths_by_target = defaultdict(list)
        for path, targets in candidates.items():
            if len(targets) == 1 and targets[0] not in used:
                paths_by_target[targets[0]].append(path)
        matches.update({paths[0]: target for target, paths in paths_by_target.items() if len(paths) == 1})
        used.update(paths_by_target)
    return {
        name: name if name in available else available_by_path[matches[path]]
        for name, path in paths_by_name.items()
        if path in matches
    }
