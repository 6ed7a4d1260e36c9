"""List the files under a directory."""

import os
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from pathlib import Path

from itm.errors import ItmError

# JPEG XL is listed so that it is reported as unreadable instead of ignored.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm"}
IMAGE_SUFFIXES |= {".pgm", ".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jpf", ".jpx", ".pbm", ".pnm", ".mpo"}
IMAGE_SUFFIXES |= {".apng", ".dib"}
# Where Synology, QNAP, NetApp, Windows, macOS and Linux keep thumbnails, deleted files and snapshots.
IGNORED_DIRECTORY_NAMES = {
    "@eadir",
    "#recycle",
    "#snapshot",
    "@recycle",
    "@recently-snapshot",
    "@transcode",
    "@__thumb",
    "~snapshot",
}
IGNORED_DIRECTORY_NAMES |= {
    "$recycle.bin",
    "recycler",
    "system volume information",
    "__macosx",
    "network trash folder",
    "lost+found",
}
_APPLE_LIBRARY_SUFFIXES = (".photoslibrary", ".photolibrary", ".migratedphotolibrary", ".aplibrary")


class DirectoryWalk:
    """Yields the name and the entry of each file under `root` that is neither hidden nor excluded.

    Links are followed, into each directory once. They are followed last, so that a directory keeps its real name.
    """

    def __init__(self, root: Path, is_excluded: Callable[[str], bool] = lambda name: False) -> None:
        self.root, self.is_excluded = root, is_excluded
        self.ignored_directories: list[str] = []  # They contain thumbnails, deleted files or snapshots.
        self.errors_by_directory: dict[str, str] = {}
        self.excluded_names: list[str] = []  # The names for which `is_excluded` was true.
        self.broken_links: list[str] = []
        self.empty_directories: list[str] = []
        self.mount_points: list[str] = []  # The directories on another device than their parent.

    def __iter__(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        self._real_root = os.path.realpath(self.root)
        # The heap yields a directory before its subdirectories.
        self._link_heap = [(self._real_root, "", self.root.stat().st_dev)]
        self._visited_paths: set[str] = set()
        while self._link_heap:
            yield from self._walk_directory(*heappop(self._link_heap))

    def _walk_directory(
        self, real_path: str, directory: str, parent_device: int
    ) -> Iterator[tuple[str, os.DirEntry[str]]]:
        if real_path in self._visited_paths:
            return
        self._visited_paths.add(real_path)
        path = self.root / directory
        try:
            device = path.stat().st_dev
            with os.scandir(path) as scan:
                entries = [entry for entry in scan if entry.name[0] != "."]
        except OSError as error:
            self.errors_by_directory[directory] = f"Cannot list {path}: {error.strerror}."
            if not directory:
                raise ItmError(self.errors_by_directory[directory]) from error
            return
        if device != parent_device:
            self.mount_points.append(directory)
        if not entries:
            self.empty_directories.append(directory)
        prefix, subdirectories = f"{directory}/" if directory else "", []
        for entry in entries:
            name, target = prefix + entry.name, os.path.realpath(entry) if entry.is_symlink() else None
            if self.is_excluded(name):
                self.excluded_names.append(name)
            elif target and self._is_target_excluded(target):
                continue
            elif not (os.path.isdir(target) if target else entry.is_dir()):  # noqa: PTH112 (it raises no error)
                if target and not os.path.exists(target):  # noqa: PTH110
                    self.broken_links.append(name)
                yield name, entry
            elif self.is_excluded(f"{name}/"):
                self.excluded_names.append(f"{name}/")
            elif _is_ignored_directory(path.name, entry.name):
                self.ignored_directories.append(name)
            elif target:
                heappush(self._link_heap, (target, name, device))
            else:
                subdirectories.append((f"{real_path.rstrip('/')}/{entry.name}", name, device))
        for subdirectory in sorted(subdirectories):
            yield from self._walk_directory(*subdirectory)

    def _is_target_excluded(self, target: str) -> bool:
        """Return whether a link's `target` is an excluded path under the root."""
        name = target.removeprefix(f"{self._real_root}/")
        return name != target and (self.is_excluded(name) or self.is_excluded(f"{name}/"))


def _is_ignored_directory(parent: str, directory: str) -> bool:
    if parent.lower().endswith(_APPLE_LIBRARY_SUFFIXES):
        return directory.lower() not in ("originals", "masters")
    return directory.lower() in IGNORED_DIRECTORY_NAMES or directory.lower().endswith(".lrdata")  # Lightroom's previews


def list_visible_files(root: Path) -> Iterator[Path]:
    """Yield the files of a `DirectoryWalk`. An unreadable directory is an error, or its files would seem deleted."""
    walk = DirectoryWalk(root)
    yield from (Path(entry.path) for _, entry in walk)
    for message in walk.errors_by_directory.values():
        raise ItmError(message)
