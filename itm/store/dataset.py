"""A store as a dataset: captions joined to images by name, and divided into splits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from itm.errors import ItmError, format_count, format_list
from itm.graph import find_connected_components
from itm.manifests import match_names, normalize_split_name
from itm.progress import log
from itm.store import CaptionTable, ImageReader, TextReader, is_store, read_tables
from itm.store.index import get_index_signature, read_store_id
from itm.store.near_duplicates import find_near_duplicates
from itm.store.splits import index_assignments


@dataclass(frozen=True)
class Split:
    """The images and captions of one split, both in manifest order."""

    name: str
    images: list[str]  # Their names in the store.
    captions: list[str]
    caption_image_indices: np.ndarray  # [C]: the index of each caption's image.
    missing: int = 0  # The number of images that are omitted because they are missing from the store.
    groups: np.ndarray = field(default_factory=lambda: np.arange(0))  # [I]: equal for the images of one group.
    shared: np.ndarray | None = None  # [C]: whether the source gives that caption to several images.
    wrong_captions: list[str] = field(default_factory=list)  # [W]: the source's negative captions.
    wrong_caption_image_indices: np.ndarray = field(
        default_factory=lambda: np.arange(0)
    )  # [W]: the index of each one's image.
    # Each image's only caption is then its class name. A class is a group, and its captions are all `shared`.
    has_classes: bool = False

    def __post_init__(self) -> None:
        if not len(self.groups):  # An image without a group forms its own.
            object.__setattr__(self, "groups", np.arange(len(self.images)))

    @property
    def has_groups(self) -> bool:
        return len(np.unique(self.groups)) < len(self.images)

    def take(self, rows: np.ndarray) -> "Split":
        """Return the images at the indices `rows`, in that order, with their captions in the original order."""
        new_row = np.full(len(self.images), -1)
        new_row[rows] = np.arange(len(rows))
        columns, negatives = (
            np.flatnonzero(new_row[caption_image_indices] >= 0)
            for caption_image_indices in (self.caption_image_indices, self.wrong_caption_image_indices)
        )
        return replace(
            self,
            images=[self.images[row] for row in rows],
            captions=[self.captions[column] for column in columns],
            caption_image_indices=new_row[self.caption_image_indices[columns]],
            missing=0,
            groups=self.groups[rows],
            shared=None if self.shared is None else self.shared[columns],
            wrong_captions=[self.wrong_captions[column] for column in negatives],
            wrong_caption_image_indices=new_row[self.wrong_caption_image_indices[negatives]],
        )

    def take_range(self, start: int, stop: int) -> "Split":
        """Return the images from index `start` to `stop`, with their captions."""
        return self.take(np.arange(len(self.images))[start:stop])


class Dataset:
    def __init__(self, store: str | Path) -> None:
        self.path = Path(store)
        if not is_store(self.path):
            raise ItmError(f"{store} is not a store. Make one with `itm extract-images` or `itm import features`.")
        self._index_signatures = self._read_index_signatures()

    def _read_index_signatures(self) -> list[tuple[int, int] | None]:
        return [get_index_signature(self.path / modality) for modality in ("images", "text")]

    def has_changed(self) -> bool:
        """Return whether a command has written the store since this object was created."""
        return self._read_index_signatures() != self._index_signatures

    @cached_property
    def id(self) -> str:
        return read_store_id(self.path)

    @cached_property
    def images(self) -> ImageReader:
        reader = ImageReader(self.path)
        if not reader.names:
            raise ItmError(f"{self.path} contains no images. Run: itm extract-images DIR --out {self.path}")
        return reader

    @cached_property
    def text(self) -> TextReader:
        return TextReader(self.path)

    @cached_property
    def _source_tables(self) -> list[CaptionTable]:
        return read_tables(self.path)

    @cached_property
    def table(self) -> CaptionTable:
        """The captions of all sources. A row that an earlier source also has counts once."""
        tables = self._source_tables
        if len(tables) == 1:
            return tables[0]
        rows: list[tuple[str, str]] = []
        shared = []
        for table in tables:
            seen_counts, shared_rows = Counter(rows), set(table.shared)
            for row_index, row in enumerate(zip(table.images, table.captions, strict=True)):
                seen_counts[row] -= 1
                if seen_counts[row] < 0:
                    if row_index in shared_rows:
                        shared.append(len(rows))
                    rows.append(row)
        assignments = index_assignments(tables)
        images = [image for image, _ in rows]
        return CaptionTable(
            images,
            [caption for _, caption in rows],
            [assignments[image].split if image in assignments else "" for image in images],
            assignments=list(assignments.values()),
            groups={image: group for table in tables for image, group in table.groups.items()},
            shared=shared,
            wrong_images=[image for table in tables for image in table.wrong_images],
            wrong_captions=[caption for table in tables for caption in table.wrong_captions],
            has_classes=bool(rows) and all(table.has_classes for table in tables if table.images),
        )

    @cached_property
    def stored_image_names(self) -> dict[str, str]:
        """The name in the store of each image that the captions name and the store has."""
        matches = match_names(dict.fromkeys(self.table.images), self.images.names)
        image_splits: dict[str, str] = {}
        for image, split in zip(self.table.images, self.table.splits, strict=True):
            if split and image in matches and image_splits.setdefault(matches[image], split) != split:
                raise ItmError(
                    f"In {self.path}, the image {matches[image]} is in both {image_splits[matches[image]]} and "
                    f"{split}, under two names. Correct the caption file, and run extract-text again."
                )
        return matches

    def split(self, name: str, allow_missing: bool = False) -> Split:
        """Return the split `name`, or "all". A missing image outside train is an error unless `allow_missing`."""
        name, table = normalize_split_name(name), self.table
        if not table.captions:
            raise ItmError(f"{self.path} contains no captions. Run: itm extract-text CAPTIONS --out {self.path}")
        rows = [row for row, split in enumerate(table.splits) if name in (split, "all")]
        if not rows:
            existing_splits = format_list(sorted(set(table.splits) - {""}))
            raise ItmError(
                f"{self.path} has no {name} split; it has {existing_splits}. `extract-text --split` assigns them."
            )
        missing = {
            table.images[row]: table.splits[row] for row in rows if table.images[row] not in self.stored_image_names
        }
        rows = [row for row in rows if table.images[row] not in missing]
        if missing:
            problem = f"{self.path} is missing {format_count(len(missing), 'image')} of {name}: {format_list(missing)}."
            if not rows:
                raise ItmError(
                    f"{problem} That is the entire split. Its images have names like {self.images.names[0]}."
                )
            if not allow_missing and set(missing.values()) - {"train", ""}:
                raise ItmError(f"{problem} That would change the benchmark: extract them, or pass --allow-missing.")
            log.warning(f"{problem} Their captions are omitted.")
        image_indices: dict[str, int] = {}
        caption_image_indices = [
            image_indices.setdefault(self.stored_image_names[table.images[row]], len(image_indices)) for row in rows
        ]
        captions = [table.captions[row] for row in rows]
        has_classes = table.has_classes and len(captions) == len(image_indices)
        image_groups = dict(zip(image_indices, captions, strict=True)) if has_classes else self.image_groups
        group_ids: dict[str | int, int] = {}
        groups = [
            group_ids.setdefault(image_groups.get(stored_name, row), len(group_ids))
            for stored_name, row in image_indices.items()
        ]
        shared = np.isin(rows, table.shared) if table.shared else None
        # A positive caption of an image or of its group is never its negative, whatever another row states.
        positive_pairs = {
            (groups[row], text.lower())
            for row, text in zip(caption_image_indices, captions, strict=True)
            if self._negative_pairs
        }
        negatives = [
            (image_indices[stored_name], text)
            for stored_name, text in self._negative_pairs
            if stored_name in image_indices
        ]
        negatives = [(row, text) for row, text in negatives if (groups[row], text.lower()) not in positive_pairs]
        return Split(
            name,
            list(image_indices),
            captions,
            np.array(caption_image_indices),
            len(missing),
            np.array(groups),
            shared,
            wrong_captions=[text for _, text in negatives],
            wrong_caption_image_indices=np.array([row for row, _ in negatives], int),
            has_classes=has_classes,
        )

    def find_caption_ids(self, split: Split) -> list[str]:
        """Return the id that a source gives to each caption of `split`, or "" for a caption without one."""
        split_images, unused_ids = set(split.images), defaultdict[tuple[str, str], list[str]](list)
        for table in (table for table in self._source_tables if table.caption_ids):
            for image, text, caption_id in zip(table.images, table.captions, table.caption_ids, strict=True):
                stored_name = self.stored_image_names.get(image, "")
                if caption_id and stored_name in split_images and caption_id not in unused_ids[stored_name, text]:
                    unused_ids[stored_name, text].append(caption_id)
        keys = zip((split.images[row] for row in split.caption_image_indices), split.captions, strict=True)
        return [unused_ids[key].pop(0) if unused_ids[key] else "" for key in keys]

    @cached_property
    def _negative_pairs(self) -> list[tuple[str, str]]:
        """The distinct pairs of an image's name in the store and a negative caption."""
        table = self.table
        stored_image_names = self.stored_image_names | match_names(
            set(table.wrong_images) - self.stored_image_names.keys(), self.images.names
        )
        rows = zip(table.wrong_images, table.wrong_captions, strict=True)
        return list(
            dict.fromkeys((stored_image_names[image], text) for image, text in rows if image in stored_image_names)
        )

    @cached_property
    def image_groups(self) -> dict[str, str]:
        """The group of each image that has one, by its name in the store."""
        return {
            self.stored_image_names[image]: group
            for image, group in self.table.groups.items()
            if image in self.stored_image_names
        }

    def count_leaks(self, name: str, external_thumbnails: Sequence[np.ndarray] = ()) -> dict[str, int]:
        """Count the images of split `name` with a "copy", else a "near copy", else a "group mate" in train.

        Counts of 0 are omitted. `external_thumbnails` has the thumbnails of training images in other stores.
        """
        name, split_of = normalize_split_name(name), self.table.split_of
        train_images, tested_images = (
            {
                stored_name: self.images.get_digest(stored_name)
                for image, stored_name in self.stored_image_names.items()
                if split_name in (split_of[image], "all")
            }
            for split_name in ("train", name)
        )
        if name in ("train", "all"):
            train_images = {}
        if not train_images and not external_thumbnails:
            return {}
        train_digests, groups = (
            set(train_images.values()),
            {self.image_groups.get(stored_name) for stored_name in train_images} - {None},
        )
        digests, local_thumbnails = self.images.read_thumbnails(
            dict.fromkeys([*tested_images.values(), *train_images.values()])
        )
        thumbnails = np.concatenate([local_thumbnails, *external_thumbnails]) if digests else local_thumbnails
        query_mask = [digest not in train_digests for digest in digests] + [False] * (len(thumbnails) - len(digests))
        component = find_connected_components(find_near_duplicates(thumbnails, query_mask))
        train_components = {root for row, root in component.items() if not query_mask[row]}
        near_duplicate_digests = {
            digest for row, digest in enumerate(digests) if component.get(row) in train_components
        }
        leak_kinds = [
            "copy" if digest in train_digests else "near copy" if digest in near_duplicate_digests else "group mate"
            for stored_name, digest in tested_images.items()
            if digest in train_digests
            or digest in near_duplicate_digests
            or self.image_groups.get(stored_name) in groups
        ]
        return {kind: leak_kinds.count(kind) for kind in ("copy", "near copy", "group mate") if kind in leak_kinds}

    def require_token_states(self, captions: Sequence[str]) -> None:
        """Raise an error unless the store has the token states of all `captions`."""
        if missing_count := sum(caption not in self.text for caption in captions):
            raise ItmError(
                f"{self.path} has no token states for {format_count(missing_count, 'caption')}. "
                f"Run `itm extract-text {self.path} --out {self.path}`, or train with --set text=bigru."
            )
