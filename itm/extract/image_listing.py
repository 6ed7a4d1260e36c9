"""List the images under a directory in one walk, without opening them."""

import copy
import mimetypes
import os
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

from itm.errors import ItmError
from itm.extract.image_decoding import detect_image_format
from itm.files.reading import compute_stat_signature, is_stat_reliable
from itm.files.walking import IMAGE_SUFFIXES, DirectoryWalk
from itm.patterns import Pattern, Patterns, compile_patterns, parse_patterns, resolve_exclusions

_RAW_SUFFIXES = "3fr arw cr2 cr3 crw dcr dng erf iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
_UNSUPPORTED_SUFFIXES = "ai bpg dcm dds emf eps exr fits hdr icns ico jxr pcx psb psd qoi svg svgz tga wdp wmf xcf"
_UNSUPPORTED_FORMATS = {f".{suffix}": "a camera's raw file" for suffix in _RAW_SUFFIXES.split()}
_UNSUPPORTED_FORMATS |= {f".{suffix}": f"a .{suffix} image" for suffix in _UNSUPPORTED_SUFFIXES.split()}
_SIDECAR_SUFFIXES = {".xmp", ".aae", ".dop", ".pp3", ".thm"}  # A library may have one such file for each image.


class ImageListing:
    """The images under `directory` that `exclude` does not match. An image's name is its path from `directory`."""

    files: dict[str, str]  # The path of each image, as a string because a library may have a million.
    stat_signatures: dict[str, int]
    is_stat_reliable: bool  # Whether any later write is certain to change a signature.

    def __init__(self, directory: Path, exclude: Patterns = ()) -> None:
        self.directory = directory
        self._list_images(parse_patterns(exclude))
        if (resolved_patterns := resolve_exclusions(self.exclude, self._has_match, self.files)) != self.exclude:
            self._list_images(resolved_patterns)

    def list_again(self) -> "ImageListing":
        """Return a new listing with the same exclusions, which are not checked a second time."""
        listing = copy.copy(self)
        listing._list_images(self.exclude)
        return listing

    def describe_skipped_files(self) -> list[str]:
        """Return an error message for each unreadable directory and each image of an unsupported format or name."""
        messages = list(self.walk.errors_by_directory.values())
        for suffix, path in self._other_files:
            if suffix in _UNSUPPORTED_FORMATS:
                messages.append(f"Cannot read {path}: it is {_UNSUPPORTED_FORMATS[suffix]}. Save it as JPEG or PNG.")
            elif _can_be_image(suffix, path) and (kind := detect_image_format(Path(path))):
                messages.append(f"Cannot read {path} under that name: it is a {kind}. Add .{kind.lower()} to its name.")
        return sorted(messages)

    def _compile_exclusions(self, patterns: Iterable[Pattern]) -> Callable[[str], bool]:
        matches = compile_patterns(patterns, [self.directory.absolute(), self.directory.resolve()], ignore_case=True)
        return lambda name: matches(_normalize_name(name))

    def _has_match(self, pattern: Pattern) -> bool:
        return any(map(self._compile_exclusions([pattern]), chain(self.walk.excluded_names, self.files)))

    def _list_images(self, exclude: tuple[Pattern, ...]) -> None:
        if not self.directory.is_dir():
            raise ItmError(f"{self.directory} is not a directory. Give the directory that contains the images.")
        self.exclude = exclude
        self.is_excluded = self._compile_exclusions(exclude) if exclude else (lambda name: False)
        self.walk = DirectoryWalk(self.directory, self.is_excluded)
        self._other_files: list[tuple[str, str]] = []  # The suffix and path of each file without an image suffix.
        self.is_stat_reliable = True
        images, now = {}, time.time_ns()
        for name, entry in self.walk:
            if (suffix := name[name.rfind(".") :].lower()) not in IMAGE_SUFFIXES:
                self._other_files.append((suffix, entry.path))
                continue
            try:
                status = entry.stat()
            except OSError:  # The error is reported when the file is read.
                images[name] = entry.path, 0
            else:
                images[name] = entry.path, compute_stat_signature(status)
                self.is_stat_reliable = self.is_stat_reliable and is_stat_reliable(status, now)
        # macOS and Linux use different Unicode forms. A name is normalized unless that makes it equal to another.
        normalized_names = {name: _normalize_name(name) for name in images if not name.isascii()}
        name_counts = Counter(normalized_names.values())
        for name, normalized_name in normalized_names.items():
            images[normalized_name if name_counts[normalized_name] == 1 else _escape_name(name)] = images.pop(name)
        self.files = {name: images[name][0] for name in sorted(images)}
        self.stat_signatures = {name: signature for name, (_, signature) in images.items()}


def as_prefixes(subdirectories: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes of the names of the images under `subdirectories`."""
    return tuple(f"{convert(name)}/" for name in subdirectories for convert in (_normalize_name, _escape_name))


def _escape_name(name: str) -> str:
    """Replace each byte of `name` that is not valid UTF-8 with a backslash escape."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _normalize_name(name: str) -> str:
    return name if name.isascii() else unicodedata.normalize("NFC", _escape_name(name))


def _can_be_image(suffix: str, path: str) -> bool:
    return suffix not in _SIDECAR_SUFFIXES and (mimetypes.guess_type(path)[0] or "image/").startswith("image/")
