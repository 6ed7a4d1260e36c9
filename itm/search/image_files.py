"""Locate the files of a store's images, of which the store contains only the features."""

import io
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from PIL import Image

from itm.errors import ItmError
from itm.extract.image_decoding import load_reduced_image
from itm.extract.image_listing import ImageListing
from itm.files.reading import read_stat_signature
from itm.manifests import match_names
from itm.progress import log
from itm.search.name_filter import NO_FILTER, NameFilter
from itm.store.dataset import Dataset
from itm.store.sources import compute_file_digest, find_image_file

HINT = "Give the directory that contains the images with --photos DIR."


class ImageFiles:
    """Finds an image in its source by its digest, or by its name alone if `directory` is given."""

    def __init__(
        self, dataset: Dataset, directory: str | Path | None = None, name_filter: NameFilter = NO_FILTER
    ) -> None:
        self.dataset, self.directory = dataset, None if directory is None else Path(directory)
        if self.directory and not self.directory.is_dir():
            raise ItmError(f"{self.directory} is not a directory. {HINT}")
        self.name_filter = name_filter  # The other images are treated as if the store did not contain them.

    @cached_property
    def is_selected(self) -> Callable[[str], bool]:
        """The predicate of `name_filter` over the store's image names."""
        if self.name_filter == NO_FILTER:
            return lambda name: True
        return self.name_filter.compile_predicate(self.dataset.images, self.directory)

    def __contains__(self, name: str) -> bool:
        return name in self.dataset.images and self.is_selected(name)

    @cached_property
    def names(self) -> list[str]:
        if names := list(filter(self.is_selected, self.dataset.images.names)):
            return names
        raise self.name_filter.build_empty_error()

    @property
    def is_imported(self) -> bool:
        """Whether the features were imported, so that the store records no image files."""
        extractor = self.dataset.images.index.extractor
        return extractor is not None and extractor.imported

    def find(self, name: str) -> Path | None:
        """Return the file of the image `name`, or None. It is never outside the image directory."""
        if name not in self:
            return None
        if self.directory:
            return self._listing.get(name)
        if self.is_imported:
            return None
        for source, source_name, stored_signature in self.dataset.images.list_origins(name):
            for directory in dict.fromkeys(source.list_candidates(self.dataset.path)):
                with suppress(OSError):
                    path = find_image_file(directory, source_name)
                    if path and (
                        (signature := read_stat_signature(path)) == stored_signature
                        or _compute_cached_digest(path, signature) == self.get_digest(name)
                    ):
                        return path
        return None

    def get_digest(self, name: str) -> str:
        """Return the stored digest of the image `name`, without reading its file."""
        return self.dataset.images.get_digest(name)

    def get_path(self, name: str) -> Path:
        """Return the file of the image `name`, or raise an error that says why it is missing."""
        if path := self.find(name):
            return path
        if name not in self:
            raise ItmError(f"The store has no image named {name!r}.")
        if self.directory:
            raise ItmError(f"The image {name} is not under {self.directory}. {HINT}")
        if self.is_imported:
            raise ItmError(f"{self.dataset.path} contains imported features, which have no image paths. {HINT}")
        raise ItmError(f"The image {name} has moved or changed since it was extracted. {HINT}")

    def check_files_exist(self) -> None:
        """Look up a sample of the images. Raise an error if all are missing, and warn if some are."""
        names, errors = self.names, []
        for name in (sample := names[:: max(1, len(names) // 20)]):
            try:
                self.get_path(name)
            except ItmError as error:
                errors.append(error)
        if len(errors) == len(sample):
            raise errors[0]
        if errors:
            log.warning(f"Some images cannot be shown. {errors[0]}")

    @cached_property
    def _listing(self) -> dict[str, Path]:
        """The file of each image under `directory`. Names are matched, since they may be ids or not in NFC."""
        assert self.directory is not None
        files = ImageListing(self.directory).files
        return {name: Path(files[match]) for name, match in match_names(self.dataset.images.names, files).items()}


@lru_cache(maxsize=4096)
def _compute_cached_digest(path: Path, stat_signature: int) -> str:
    """Return the digest of `path`, which is read once for each `stat_signature`."""
    return compute_file_digest(path)


def load_thumbnail(source: Path | bytes, max_side: int) -> Image.Image:
    """Decode `source` upright and at most `max_side` pixels long. A large JPEG is decoded at reduced size."""
    image = load_reduced_image(source, max_side // 5).image  # This is a lower bound on the shorter side.
    image.thumbnail((max_side, max_side))
    return image


def encode_thumbnail(source: Path | bytes, max_side: int) -> bytes:
    """Return `load_thumbnail(source, max_side)` as a JPEG without metadata."""
    file = io.BytesIO()
    load_thumbnail(source, max_side).save(file, "JPEG", quality=85)
    return file.getvalue()
