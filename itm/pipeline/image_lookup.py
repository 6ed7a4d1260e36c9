"""Resolution of a table's image names to files or stored images, and the features of those images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from itm.errors import ItmError
from itm.extract.image_decoding import ReducedImage, load_reduced_image
from itm.extract.image_listing import ImageListing
from itm.files.reading import read_stat_signature
from itm.manifests import match_names
from itm.manifests.name_matching import has_same_directories, is_image_name
from itm.manifests.rows import Box
from itm.match import ImageBatch
from itm.prefetch import prefetch
from itm.runs.features import ENCODE_BATCH_SIZE, as_image_batch
from itm.runs.model import Model
from itm.search.image_files import ImageFiles
from itm.store import ImageRows
from itm.store.dataset import Dataset
from itm.store.sources import compute_file_digest

DECODE_THREAD_COUNT = 2


class ImageLookup:
    """Identifies each image by its digest, so that it is read once, and not at all if its features are stored.

    With `image_directory`, names are resolved in that directory alone. Otherwise they are paths from
    `table_directory`, or names in `dataset`.
    """

    def __init__(
        self, model: Model, dataset: Dataset | None, image_directory: Path | None, table_directory: Path
    ) -> None:
        self.model, self.dataset = model, dataset
        self.image_directory, self.table_directory = image_directory, table_directory
        self.can_extract = not model.config.images.imported
        if image_directory and not self.can_extract:
            raise ItmError(
                f"--photos {image_directory} cannot be used: {model.path} was made for imported features, so it "
                "cannot read image files. Give --store a store that contains the images."
            )
        self.errors: list[str] = []  # One message for each image that could not be read.
        self._listed_paths = ImageListing(image_directory).files if image_directory else {}
        self._paths_by_digest: dict[str, Path] = {}
        self._boxes_by_digest: dict[str, Box] = {}

    @property
    def available_names(self) -> Sequence[str]:
        if self.image_directory:
            return list(self._listed_paths)
        return self.dataset.images.names if self.dataset else []

    def describe_search_path(self) -> str:
        locations = [f"under {self.image_directory or self.table_directory}"] if self.can_extract else []
        locations += [f"in {self.dataset.path}"] if self.dataset and not self.image_directory else []
        return " or ".join(locations)

    def find_digests(self, names: Sequence[str]) -> dict[str, str]:
        """Return the digest of each of `names` that resolves. A file takes precedence over a stored image."""
        stored_names = self._match_stored_names(names)
        stored_digests = {
            name: self.dataset.images.get_digest(stored_names[name]) for name in stored_names if self.dataset
        }
        if not self.can_extract:
            return stored_digests
        digests, paths = {}, self._find_paths(names)
        for name, path in paths.items():
            try:
                is_unchanged = self._is_unchanged(path, stored_names.get(name))
                digests[name] = stored_digests[name] if is_unchanged else compute_file_digest(path)
            except OSError as error:
                self.errors.append(f"Cannot read {path}: {error.strerror}.")
            else:
                self._paths_by_digest[digests[name]] = path
        # A file that differs from the stored image of its name shows that the table describes another collection.
        if self.image_directory or any(stored_digests.get(name, digest) != digest for name, digest in digests.items()):
            return digests
        return digests | {name: digest for name, digest in stored_digests.items() if name not in paths}

    def register_crop(self, digest: str, box: Box) -> str | None:
        """Return a digest for the `box` of the image `digest`, or None if the image's file is unavailable."""
        if digest not in self._paths_by_digest:
            assert self.dataset is not None
            try:
                self._paths_by_digest[digest] = ImageFiles(self.dataset).get_path(self._stored_names_by_digest[digest])
            except ItmError as error:
                self.errors.append(str(error))
                return None
        crop_digest = f"{digest}{box}"
        self._paths_by_digest[crop_digest], self._boxes_by_digest[crop_digest] = self._paths_by_digest[digest], box
        return crop_digest

    def _match_stored_names(self, names: Sequence[str]) -> dict[str, str]:
        """Match `names` to stored images. A name's directories must be the image's, or the store's captions use it."""
        if not (dataset := self.dataset):
            return {}

        def is_same_image(name: str, stored_name: str) -> bool:
            paths = (
                directory / source_name
                for source, source_name, _ in dataset.images.list_origins(stored_name)
                for directory in source.list_candidates(dataset.path)
            )
            return (
                has_same_directories(name, stored_name)
                or any(has_same_directories(name, path.as_posix()) for path in paths)
                or self._caption_image_names.get(name) == stored_name
            )

        matches = match_names(names, dataset.images.names)
        return {name: match for name, match in matches.items() if name == match or is_same_image(name, match)}

    @cached_property
    def _caption_image_names(self) -> dict[str, str]:
        assert self.dataset is not None
        return match_names(dict.fromkeys(self.dataset.table.images), self.dataset.images.names)

    def _find_paths(self, names: Sequence[str]) -> dict[str, Path]:
        if self.image_directory:
            roots = {self.image_directory.absolute().as_posix(), self.image_directory.resolve().as_posix()}
            return {
                name: Path(self._listed_paths[match])
                for name, match in match_names(names, self._listed_paths).items()
                if any(has_same_directories(name, f"{root}/{match}") for root in roots)
            }
        paths, optional_prefix = {}, f"{self.table_directory.name}/"
        for name in filter(is_image_name, names):
            relative_paths = dict.fromkeys([name, name.removeprefix(optional_prefix)])
            if path := next(filter(os.path.isfile, map(self.table_directory.joinpath, relative_paths)), None):
                paths[name] = path
        return paths

    def _is_unchanged(self, path: Path, stored_name: str | None) -> bool:
        """Return whether `path` is the file that `stored_name` was extracted from, and so need not be hashed."""
        origins = self.dataset.images.list_origins(stored_name) if self.dataset and stored_name else []
        return any(read_stat_signature(path) == stat_signature for _, _, stat_signature in origins)

    @cached_property
    def _stored_names_by_digest(self) -> dict[str, str]:
        return (
            {self.dataset.images.get_digest(name): name for name in self.dataset.images.names} if self.dataset else {}
        )

    def iter_features(self, digests: Sequence[str]) -> Iterator[tuple[Sequence[str], ImageBatch]]:
        """Yield batches of `digests` with their features. An unreadable image is skipped and added to `errors`."""
        stored_names = self._stored_names_by_digest
        for batch in batched((digest for digest in digests if digest in stored_names), ENCODE_BATCH_SIZE):
            yield batch, self._read_stored_features([stored_names[digest] for digest in batch])
        if new_digests := [digest for digest in digests if digest not in stored_names]:
            yield from self._extract_features(new_digests)

    def _read_stored_features(self, names: Sequence[str]) -> ImageBatch:
        assert self.dataset is not None
        get_digest = self.dataset.images.get_digest
        reader = self.model.build_reader(self.dataset, lambda name: self._paths_by_digest.get(get_digest(name)))
        return reader.read_images(names)

    def _load_image(self, digest: str, min_side: int | None) -> ReducedImage:
        path = self._paths_by_digest[digest]
        if (box := self._boxes_by_digest.get(digest)) is None:
            return load_reduced_image(path, min_side)
        image = load_reduced_image(path).image
        x1, y1, x2, y2 = np.clip(np.round(box), 0, image.size * 2).astype(int).tolist()
        if x1 >= x2 or y1 >= y2:
            raise ItmError(f"The box {box} contains no pixel of {path}, whose size is {image.size}.")
        crop = image.crop((x1, y1, x2, y2))
        return ReducedImage(crop, crop.size)

    def _extract_features(self, digests: Iterable[str]) -> Iterator[tuple[list[str], ImageBatch]]:
        detector = self.model.encoders.detector

        def prepare_image(digest: str) -> tuple[str, Any, ReducedImage] | None:
            try:
                decoded = self._load_image(digest, detector.min_side)
            except ItmError as error:
                self.errors.append(str(error))
                return None
            sizes_only = ReducedImage(Image.new("1", decoded.image.size, None), decoded.size)
            return digest, detector.prepare(decoded.image), sizes_only

        prepared = filter(None, prefetch(prepare_image, digests, DECODE_THREAD_COUNT, 2 * detector.batch_size))
        for batch in batched(prepared, detector.batch_size):
            batch_digests, pixels, images = map(list, zip(*batch, strict=True))
            detections = detector.detect(pixels)
            pooled = [regions.pooled for regions in detections if regions.pooled is not None]
            boxes = [image.to_original_pixels(regions.boxes) for image, regions in zip(images, detections, strict=True)]
            rows = ImageRows(
                names=batch_digests,
                digests=batch_digests,
                features=np.stack([regions.features for regions in detections]).astype(np.float16),
                boxes=np.stack(boxes),
                sizes=np.array([image.size for image in images], np.int32),
                pooled=np.stack(pooled) if pooled else None,
            )
            yield batch_digests, as_image_batch(rows)
