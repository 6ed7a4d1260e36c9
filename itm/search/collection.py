"""A snapshot of a store, with a model's galleries and calibration for it. Each is built on first use."""

import copy
import hashlib
import os
from functools import cached_property
from pathlib import Path

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.progress import log
from itm.runs.model import Model
from itm.search.cache import EncodingCache
from itm.search.calibration import load_calibration
from itm.search.confidence import Calibration
from itm.search.gallery import Gallery
from itm.search.image_files import ImageFiles
from itm.search.name_filter import NO_FILTER, NameFilter
from itm.search.queries import QueryReader
from itm.store.dataset import Dataset


class Collection:
    def __init__(
        self,
        cache: EncodingCache,
        store: str | Path,
        image_directory: str | Path | None = None,
        name_filter: NameFilter = NO_FILTER,
    ) -> None:
        self.cache, self.model, self.scorer, self.dataset = cache, cache.model, cache.model.scorer, Dataset(store)
        self.image_files = ImageFiles(self.dataset, image_directory, name_filter)
        # Galleries and calibrations cover the full store, so fine-tuned layers also read the filtered images.
        self.find_unfiltered_file = ImageFiles(self.dataset, image_directory).find
        self.queries = QueryReader(self.model, self.image_files)

    @cached_property
    def image_gallery(self) -> Gallery:
        dataset = self.dataset
        groups = dataset.images.group_by_shard()
        read_features = self.model.build_reader(dataset, self.find_unfiltered_file).read_images
        cache = self.cache
        if dataset.images.index.is_view and dataset.path != self.model.path:
            # A searched directory's encodings stay with its index, so that they are deleted with their images.
            cache = copy.copy(cache)
            cache.directory = (
                dataset.path / "cache" / hashlib.sha256(os.fsencode(self.model.path.resolve())).hexdigest()[:16]
            )
        return _warn_if_uncached(Gallery(cache, dataset.path, "image", groups, read_features))

    @cached_property
    def caption_gallery(self) -> Gallery:
        return _warn_if_uncached(self.build_caption_gallery())

    def build_caption_gallery(self) -> Gallery:
        """Encode the unique captions. A cache file is padded to its longest, so each shard's are sorted by length."""
        remaining_texts, groups = dict.fromkeys(self._get_caption_rows()[1]), []
        for shard in self.queries.stored_text.shards if self.queries.stored_text else ():
            # A shard still contains the states of captions that were edited or removed.
            shard_texts = [str(text) for text in shard.small["texts"] if text in remaining_texts]
            groups.append((shard.entry.sha256, sorted(shard_texts, key=len)))
            for text in shard_texts:
                del remaining_texts[text]
        # Without stored states, a caption's text alone determines its encoding.
        return Gallery(
            self.cache,
            self.dataset.path,
            "caption",
            [*groups, ("", sorted(remaining_texts, key=len))],
            self.queries.read_caption_batch,
        )

    @cached_property
    def images_by_caption(self) -> dict[str, dict[str, None]]:
        """The names of the images that have each caption, as an ordered set."""
        images, captions = self._get_caption_rows()
        names = self.dataset.stored_image_names if self.queries.has_images else {}
        images_by_caption: dict[str, dict[str, None]] = {}
        for image, caption in zip(images, captions, strict=True):
            images_by_caption.setdefault(caption, {})[names.get(image, image)] = None
        return images_by_caption

    def _get_caption_rows(self) -> tuple[list[str], list[str]]:
        """Return the image name and the caption of each row of the caption table."""
        path, table = self.dataset.path, self.dataset.table
        if not table.captions:
            raise ItmError(
                f"{path} contains no captions to search. Add some with `itm extract-text CAPTIONS --out {path}`, "
                "or find similar images with --like."
            )
        return table.images, table.captions

    @cached_property
    def calibration(self) -> Calibration:
        return load_calibration(self.cache, self.dataset, self.find_unfiltered_file)


def cache_caption_encodings(run: str | Path, store: str | Path, hardware: DeviceConfig) -> int:
    """Save the encodings of the captions of `store` in the cache of `run`, and return the number of unique captions."""
    gallery = Collection(EncodingCache(Model(run, hardware)), store).build_caption_gallery()
    if gallery.cache_error:
        raise ItmError(gallery.cache_error)
    return len(gallery.names)


def _warn_if_uncached(gallery: Gallery) -> Gallery:
    if gallery.cache_error:
        log.warning(f"Searching without a full cache, which is slower. {gallery.cache_error}")
    return gallery
