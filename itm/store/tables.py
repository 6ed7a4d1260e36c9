"""What each source contained when it was last read: `images/photos-*.json` and `text/captions-*.json`."""

import hashlib
import json
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from itm.store.index import Entry, Index, read_snapshot
from itm.store.migrations import migrate_caption_table
from itm.store.shard import build_corruption_error, check_size

# Where a split came from, in order of precedence:
#   explicit   The source or `--split` states it.
#   existing   The store has assigned it to the image's content, and keeps it.
#   hash       It is the hash of the image's name or group, until the store has the image.
Origin = Literal["explicit", "existing", "hash"]
ORIGINS: tuple[Origin, ...] = ("explicit", "existing", "hash")


@dataclass(frozen=True)
class ImageTable:
    """One row for each image. Its features are in the shard that has its digest."""

    names: list[str]
    digests: list[str]
    stamps: list[int]  # Each file's stat signature when it was hashed, or 0 to hash it again.

    @classmethod
    def from_files(cls, files: Mapping[str, tuple[str, int]]) -> "ImageTable":
        return cls(
            list(files), [digest for digest, _ in files.values()], [signature for _, signature in files.values()]
        )

    def to_files(self) -> dict[str, tuple[str, int]]:
        """Return the digest and the stat signature of each image, by name."""
        return dict(zip(self.names, zip(self.digests, self.stamps, strict=True), strict=True))

    def find_missing_digests(self, stored_digests: Container[str]) -> dict[str, str]:
        """Return the digests that are not in `stored_digests`, by name."""
        rows = zip(self.names, self.digests, strict=True)
        return {name: digest for name, digest in rows if digest not in stored_digests}


class Assignment(NamedTuple):
    """The split of one image."""

    image: str  # The name that the captions use, or "" once the source no longer has this content.
    digest: str  # This is "" until the store has the image.
    split: str  # This is "" for an image in no split.
    origin: Origin
    is_held_out: bool = False  # The image belongs to train, and serves as val because no val is explicit.
    file_split: str = ""  # The split that the caption file states, if `--split` overrode it.

    @property
    def base_split(self) -> str:
        """The split without holdout."""
        return "train" if self.is_held_out else self.split


@dataclass(frozen=True)
class CaptionTable:
    """One row for each caption, in the order of its source. Without `assignments`, all of `splits` are explicit."""

    images: list[str]
    captions: list[str]
    splits: list[str]  # The split of each row's image, as in `assignments`.
    assignments: list[Assignment] = field(default_factory=list)
    groups: dict[str, str] = field(default_factory=dict)  # The group of each image that has one.
    group_column: str = ""  # The value of `--group-column`.
    shared: list[int] = field(default_factory=list)  # The rows whose caption the source gives to several images.
    wrong_images: list[str] = field(default_factory=list)  # These two have an item for each negative caption.
    wrong_captions: list[str] = field(default_factory=list)
    has_classes: bool = False  # The captions are class names.
    hold_out: str = "auto"  # Whether a val may be held out of this source's train: "auto" or "none".
    caption_ids: list[str] = field(default_factory=list)  # Each row's COCO id, or empty if the source has no ids.

    def __post_init__(self) -> None:
        if not self.assignments:
            self.assignments.extend(Assignment(image, "", split, "explicit") for image, split in self.split_of.items())

    @property
    def split_of(self) -> dict[str, str]:
        return dict(zip(self.images, self.splits, strict=True))

    @property
    def has_explicit_splits(self) -> bool:
        return any(assignment.origin == "explicit" for assignment in self.assignments)

    @property
    def all_rows(self) -> list[tuple[str, str]]:
        """The image and the caption of each row, followed by those of each negative caption."""
        return list(zip(self.images + self.wrong_images, self.captions + self.wrong_captions, strict=True))

    def with_assignments(self, assignments: Iterable[Assignment]) -> "CaptionTable":
        assignments = list(assignments)
        image_splits = {assignment.image: assignment.split for assignment in assignments}
        return replace(self, assignments=assignments, splits=[image_splits[image] for image in self.images])

    def rename_images(self, rename: Callable[[str], str]) -> "CaptionTable":
        return replace(
            self,
            images=list(map(rename, self.images)),
            wrong_images=list(map(rename, self.wrong_images)),
            groups={rename(image): group for image, group in self.groups.items()},
            assignments=[assignment._replace(image=rename(assignment.image)) for assignment in self.assignments],
        )


def _read_columns(directory: Path, entry: Entry) -> tuple[int, dict[str, Any]]:
    """Return the format and the columns of the table of `entry`, after checking its size and SHA-256."""
    path = directory / entry.file
    check_size(path, entry)
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != entry.sha256:
        raise build_corruption_error(path, "was altered after it was written")
    columns = json.loads(data)
    columns.pop("marker", None)
    return columns.pop("format"), columns


def read_image_table(directory: Path, entry: Entry) -> ImageTable:
    return ImageTable(**_read_columns(directory, entry)[1])


def read_caption_table(directory: Path, entry: Entry) -> CaptionTable:
    version, columns = _read_columns(directory, entry)
    columns = migrate_caption_table(columns, version, directory / entry.file, entry.hashed)
    columns["assignments"] = [Assignment(*row) for row in columns["assignments"]]
    return CaptionTable(**columns)


def read_tables(store: Path) -> list[CaptionTable]:
    """Return the caption table of each active source of `store`."""
    directory = store / "text"
    return read_snapshot(
        lambda: [read_caption_table(directory, entry) for entry in Index.read(directory).tables], directory
    )
