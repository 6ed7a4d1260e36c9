"""The subset of a collection that a searcher exposes. Galleries cover the full store, so all subsets share a cache."""

import os
import secrets
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from itm.search.cache import EncodingCache
from itm.search.collection import Collection
from itm.search.name_filter import NO_FILTER, NameFilter, QueryError
from itm.search.queries import QueryImage

MAX_CACHED_FILTERS = 16  # Matching a million names takes longer than searching them.


class FilteredCollection(Collection):
    """A collection restricted by `name_filter`. A query's filter can only restrict it further."""

    def __init__(
        self, cache: EncodingCache, store: str | Path, image_directory: str | Path | None, name_filter: NameFilter
    ) -> None:
        super().__init__(cache, store, image_directory, name_filter)
        self.name_filter = name_filter
        self.version = secrets.token_hex(4)  # It changes each time that the store is read.
        self._predicates: dict[NameFilter, Callable[[str], bool]] = {}
        self._masks: dict[NameFilter, Tensor] = {}

    def _get_predicate(self, query_filter: NameFilter) -> Callable[[str], bool]:
        """Return a predicate that is true for the image names that both filters select."""

        def compile_predicate() -> Callable[[str], bool]:
            files, has_images = self.image_files, self.queries.has_images
            images = self.dataset.images if has_images else None
            resolved = query_filter
            if query_filter.exclude:
                names = files.names if has_images else self.dataset.table.images
                resolved = query_filter.resolve_exclusions(images, files.directory, names)
            is_selected = resolved.compile_predicate(images, files.directory)
            return lambda name: (
                is_selected(name) and (name in files if has_images else self._is_caption_image_selected(name))
            )

        return _get_or_compute(self._predicates, query_filter, compile_predicate)

    @cached_property
    def _is_caption_image_selected(self) -> Callable[[str], bool]:
        """The predicate of `name_filter` in a store without images, which has only the names that captions give."""
        return self.name_filter.compile_predicate(None, None)

    def get_image_mask(self, query_filter: NameFilter, query_image: QueryImage | None = None) -> Tensor | None:
        """Return the mask [images] of the images that a search may return, or None if it may return all.

        `query_image` is never returned.
        """
        names, query_name = self.image_gallery.names, query_image and self.queries.find_stored_name(query_image)
        if self.name_filter == query_filter == NO_FILTER and not query_name:
            return None
        is_selected = self._get_predicate(query_filter)
        mask = _get_or_compute(self._masks, query_filter, lambda: torch.tensor(list(map(is_selected, names))))
        if not mask.any():
            is_collection_empty = not any(map(self.image_files.is_selected, names))
            raise (self.name_filter if is_collection_empty else query_filter).build_empty_error()
        if query_name:
            mask = mask.clone()
            mask[names.index(query_name)] = False
        return mask

    def list_described_images(self, caption: str, query_filter: NameFilter) -> list[str]:
        """Return the selected images that have `caption`.

        An image that is missing from the store may have been excluded from the extraction, so it is never selected.
        """
        return list(filter(self._get_predicate(query_filter), self.images_by_caption[caption]))

    def get_caption_mask(self, query_filter: NameFilter) -> Tensor | None:
        """Return the mask [captions] of the captions that a search may return, or None if it may return all."""
        if self.name_filter == query_filter == NO_FILTER and self._has_all_images:
            return None
        is_selected = self._get_predicate(query_filter)
        mask = torch.tensor(
            [any(map(is_selected, self.images_by_caption[caption])) for caption in self.caption_gallery.names]
        )
        if not mask.any():
            raise QueryError("None of the selected images has a caption.")
        return mask

    @cached_property
    def _has_all_images(self) -> bool:
        return not self.queries.has_images or self.dataset.stored_image_names.keys() >= set(self.dataset.table.images)

    @cached_property
    def selected_captions(self) -> list[str]:
        """The caption of each row of the caption table whose image is selected."""
        table, is_selected = self.dataset.table, self._get_predicate(NO_FILTER)
        names = self.dataset.stored_image_names if table.captions and self.queries.has_images else {}
        rows = zip(table.images, table.captions, strict=True)
        return [caption for image, caption in rows if is_selected(names.get(image, image))]

    def get_absolute_path(self, name: str) -> str | None:
        file = self.image_files.find(name)
        return None if file is None else os.path.abspath(file)  # noqa: PTH100 (links stay as the user named them)


def _get_or_compute[T](cache: dict[NameFilter, T], name_filter: NameFilter, compute: Callable[[], T]) -> T:
    """Return the value of `name_filter` in `cache`, which keeps the most recently used values."""
    cache[name_filter] = value = cache.pop(name_filter) if name_filter in cache else compute()
    for stale_filter in list(cache)[:-MAX_CACHED_FILTERS]:
        del cache[stale_filter]
    return value
