"""Hash the images of a directory. A file whose stat signature has not changed is not read."""

import io
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from itm.errors import ItmError, format_count, format_list
from itm.extract.image_decoding import MAX_PIXELS, ReducedImage, load_reduced_image
from itm.extract.image_listing import ImageListing, as_prefixes
from itm.files.reading import compute_stat_signature, is_stat_reliable
from itm.prefetch import prefetch
from itm.progress import create_progress_bar, log
from itm.store.image_sources import FileState, drop_duplicate_digests
from itm.store.sources import compute_digest
from itm.store.tables import ImageTable

MAX_SCAN_COUNT = 3  # A directory is scanned again if its images change while they are extracted.
MAX_FILE_BYTES = 8 * MAX_PIXELS  # A file is read into memory.


@dataclass(frozen=True)
class NewImage:
    """A file whose content had no features when it was hashed."""

    name: str
    path: Path
    digest: str

    def decode(self, min_side: int | None) -> ReducedImage:
        """Check the digest and decode the pixels from the same bytes, so that features always match their digest."""
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise ItmError(f"Cannot read {self.path}: {error.strerror}.") from error
        if compute_digest(io.BytesIO(data)) != self.digest:
            raise ItmError(f"{self.path} changed while it was read. Run the command again.")
        return load_reduced_image(data, min_side, str(self.path))


def check_listing(listing: ImageListing) -> None:
    """Log the ignored directories, and raise an error if `listing` has no images, as on an unmounted disk."""
    if directories := sorted(listing.walk.ignored_directories):
        log.info(f"Ignored as thumbnails, trash or snapshots: {format_list(directories, 3)}")
    _require_images(listing)


def _require_images(listing: ImageListing) -> None:
    if not listing.files:
        hint = format_list(listing.describe_skipped_files(), 3) or "Check the path, and that its disk is mounted."
        exception = ", apart from those excluded" if listing.exclude else ""
        raise ItmError(f"There are no images under {listing.directory} that itm can read{exception}. {hint}")


class ImageScan:
    """The `table` of the images in `requested_names` (all, if None) and in `known_files` that `listing` has.

    `mounts` are the paths on which a disk was mounted before. The images of an unmounted disk stay in the table.
    With `keeps_unreadable`, an image whose file has become unreadable keeps its previous content.
    """

    def __init__(
        self,
        listing: ImageListing,
        requested_names: Collection[str] | None,
        known_files: Mapping[str, FileState],
        mounts: Collection[str],
        workers: int,
        keeps_unreadable: bool = True,
    ) -> None:
        _require_images(listing)  # Its disk may have been unmounted since the command began.
        self.listing, self.errors, self.keeps_unreadable = listing, list[str](), keeps_unreadable
        directory, walk = listing.directory.resolve(), listing.walk
        self.mounts = sorted({*mounts, *(str(directory / name) for name in walk.mount_points)})
        names = [
            name for name in listing.files if requested_names is None or name in requested_names or name in known_files
        ]
        files = {
            name: state
            for name in names
            if (state := known_files.get(name)) and 0 != state[1] == listing.stat_signatures[name]
        }
        files |= self._hash_files([name for name in names if name not in files], known_files, workers)

        unmounted_directories = [name for name in walk.empty_directories if str(directory / name) in mounts]
        if prefixes := as_prefixes([*unmounted_directories, *walk.broken_links, *walk.errors_by_directory]):
            unavailable_names = [
                name for name in known_files if name.startswith(prefixes) and not listing.is_excluded(name)
            ]
            files |= {name: known_files[name] for name in unavailable_names}
            names = sorted(files)
            if unavailable_names:
                log.warning(
                    f"A part of {listing.directory} is unavailable. "
                    f"It had {format_count(len(unavailable_names), 'image')}, "
                    f"still in use: {format_list(unavailable_names, 3)}. To remove them, delete its link or "
                    "its empty directory."
                )
        self.table = ImageTable.from_files({name: files[name] for name in names if name in files})

    def list_new_images(self, missing_digests: Mapping[str, str]) -> list[NewImage]:
        """Return one file for each of `missing_digests`, or none if all are undecodable, so that no model is loaded."""
        paths = self.listing.files
        digests = drop_duplicate_digests({name: digest for name, digest in missing_digests.items() if name in paths})
        images = [NewImage(name, Path(paths[name]), digest) for name, digest in digests.items()]
        return [] if all(image.path.exists() and _find_decoding_error(image.path) for image in images) else images

    def describe_errors(self, missing_names: Collection[str]) -> list[str]:
        """Return a message for each file that could not be hashed, and for each of `missing_names`."""
        paths = [Path(self.listing.files[name]) for name in missing_names if name in self.listing.files]
        return sorted(
            self.errors + [_find_decoding_error(path) or f"{path} changed while it was read." for path in paths]
        )

    def _hash_files(self, names: list[str], known_files: Mapping[str, FileState], workers: int) -> dict[str, FileState]:
        paths, files = self.listing.files, {}
        results = prefetch(lambda name: hash_image_file(Path(paths[name]), known_files.get(name)), names, workers, 64)
        with create_progress_bar("Checking", len(names), "images") as bar:
            for name, result in zip(names, results, strict=True):
                if not isinstance(result, str):
                    files[name] = result
                elif name in known_files and self.keeps_unreadable:
                    files[name] = known_files[name][0], 0
                    self.errors.append(f"{result} Any features from before stay in use.")
                else:
                    self.errors.append(result)
                bar.update()
        return files


def hash_image_file(path: Path, old_state: FileState | None) -> FileState | str:
    """Return the state of `path`, or an error message. Content that differs from `old_state` must decode."""
    try:
        if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:  # A named pipe, which would block, has size 0.
            return f"Cannot read {path}: it {f'has over {MAX_FILE_BYTES:,} bytes' if size else 'is empty'}."
        with path.open("rb") as file:
            status = os.fstat(file.fileno())  # The path may be replaced while this file is hashed.
            signature = compute_stat_signature(status) if is_stat_reliable(status, time.time_ns()) else 0
            digest = compute_digest(file)
    except OSError as error:
        return f"Cannot read {path}: {error.strerror}."
    message = _find_decoding_error(path) if old_state and old_state[0] != digest else None
    return message or (digest, signature)


def _find_decoding_error(path: Path) -> str | None:
    try:
        load_reduced_image(path, 32)
    except ItmError as error:
        return str(error)
    return None
