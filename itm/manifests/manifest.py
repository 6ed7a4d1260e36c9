"""The positive and negative captions of each image in a caption file, with its split and group."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from itm.errors import format_count, format_list
from itm.manifests import limits, validation
from itm.manifests.classes import read_class_directories
from itm.manifests.formats import read_source
from itm.manifests.imagefolder import get_implied_split
from itm.manifests.name_matching import normalize_path
from itm.manifests.relative_paths import qualify_names
from itm.manifests.rows import Caption, Row, format_quoted
from itm.manifests.source import GROUP_BY_DIRECTORY, NO_COLUMN, Captions, Source
from itm.manifests.splits import assign_splits


@dataclass(frozen=True)
class Manifest:
    """Captions with their images and splits. The first seven lists have an item for each positive caption."""

    images: list[str]  # As in the file, with '/' as the separator and, if ambiguous, the file's directory as a prefix.
    captions: list[str]  # Stripped, on one line and in NFC.
    splits: list[str]  # "train", "val", "test", another lowercase name, or "" for no split.
    groups: list[str]  # The person or object shown, or "" for no group. It is the same for all captions of an image.
    shared: list[bool]  # Whether the file gives the caption to several images, each of which has an item.
    image_ids: list[str]  # The image's COCO id in a COCO or Karpathy file, else "".
    caption_ids: list[str]  # The annotation id or `sentid` in such a file, else "".
    wrong_images: list[str]  # This list and the next have an item for each negative caption.
    wrong_captions: list[str]
    kind: str  # A description of the format and its columns.
    notes: list[str]  # Messages that a command should log.
    warnings: list[str]  # Warnings about single rows, each with its location.
    conflicts: dict[str, list[str]]  # The splits of each image that is in more than one.
    auto_assigned_images: set[str]  # The images that have no explicit split in the file or from --split.
    overridden_splits: dict[str, str]  # The file's split of each image that also has one from --split.

    @property
    def hashed(self) -> bool:
        """Whether no image has an explicit split."""
        return self.auto_assigned_images.issuperset(self.images)


def read_manifest(
    captions: Captions,
    splits: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    *,
    names: str | Path | None = None,
    photos: Collection[str] | None = None,
    from_folders: bool = False,
) -> Manifest:
    """Read `captions`: a file in any supported format, an image directory with captions, or a DataFrame.

    `splits` has the values of --split, each "NAME" or "NAME=LIST". `columns` maps the roles "image", "caption",
    "wrong", "label", "split" and "group" to a header, a number from 1 or a JMESPath. `names` is a file with an image
    name for each line of `captions`. `photos` has the available image names, which help to infer the image column.
    With `from_folders`, each image's caption is the name of its directory.
    """
    source = Source.from_arguments(captions, columns or {}, names, photos)
    parsed = read_source(source, read_class_directories if from_folders else None)
    rows, messages = parsed.rows, parsed.messages
    if not any(row.split for row in rows) and (split := get_implied_split(source)):
        rows = [row._replace(split=split) for row in rows]
        messages.append(f"The file's directory makes it the {split} split. Choose another with --split.")
    _check_image_lists(source, rows)
    cross_negatives = source.columns.get("wrong") != NO_COLUMN
    all_captions = [caption for row in rows for caption in _iter_captions(row, cross_negatives)]
    validation.check_complete(source, all_captions)
    groups = _get_image_groups(source, all_captions)
    assignment = assign_splits(source, all_captions, groups, splits, from_folders, messages)
    positives = [caption for caption in all_captions if not caption.is_negative]
    negatives = [caption for caption in all_captions if caption.is_negative]
    captioned = {caption.image for caption in positives}
    if unused := dict.fromkeys(caption.image for caption in negatives if caption.image not in captioned):
        messages.append(
            f"{format_count(len(unused), 'image')} with only negative captions, not used: {format_list(unused)}."
        )
    if message := validation.describe_id_captions(rows):
        messages.append(message)
    images = list(dict.fromkeys(caption.image for caption in all_captions))
    qualified = dict(zip(images, images, strict=True)) | qualify_names(source, images, messages)
    return Manifest(
        images=[qualified[caption.image] for caption in positives],
        captions=[caption.text for caption in positives],
        splits=[assignment.splits_by_image[caption.image] for caption in positives],
        groups=[groups.get(caption.image, "") for caption in positives],
        shared=[from_folders or (len(caption.row.images) > 1 and not caption.row.paired) for caption in positives],
        image_ids=[caption.row.image_id for caption in positives],
        caption_ids=[caption.row.caption_id for caption in positives],
        wrong_images=[qualified[caption.image] for caption in negatives],
        wrong_captions=[caption.text for caption in negatives],
        kind=parsed.kind,
        notes=messages,
        warnings=parsed.warnings + validation.list_warnings(all_captions),
        conflicts=assignment.conflicts,
        auto_assigned_images={qualified[image] for image in assignment.auto_assigned_images},
        overridden_splits={qualified[image]: split for image, split in assignment.overridden_splits.items()},
    )


def _iter_captions(row: Row, cross_negatives: bool) -> Iterator[Caption]:
    """Yield the pairs of `row`. With `cross_negatives`, paired captions are also negatives of the other image."""
    images = row.images or [""]
    negatives = list(product(images, row.wrong_captions))
    if not row.paired:
        pairs = list(product(images, row.captions or ([] if negatives else [""])))
    else:
        pairs = [pair for pair in zip(images, row.captions, strict=True) if any(pair)] or [("", "")]
        if cross_negatives and len(images) == len(pairs) == 2 and row.label is not False:
            negatives += zip(images, reversed(row.captions), strict=True)
    yield from (Caption(row, image, text, row.label is False) for image, text in pairs)
    yield from (Caption(row, image, text, True) for image, text in negatives)


def _check_image_lists(source: Source, rows: list[Row]) -> None:
    list_rows = [row for row in rows if len(row.images) > 1 and not row.paired]
    for row in list_rows:
        image_count, caption_count = len(row.images), len(row.captions) + len(row.wrong_captions)
        if caption_count > 1 and image_count * caption_count > (limit := limits.MAX_PAIRS_PER_ROW):
            raise source.build_error(
                row.location,
                f"{image_count:,} images with {caption_count:,} captions are over the limit of {limit:,} pairs "
                "in a row. Give each image its own row, and join them with --group-column.",
            )
    if list_rows and all(len(row.images) == len(row.captions) and not row.group for row in list_rows):
        raise source.build_error(
            list_rows[0].location,
            "each list of images has as many captions, so it is unclear whether a caption describes one image or all. "
            "Write one caption per row, with the image or images that it describes.",
        )


def _get_image_groups(source: Source, captions: list[Caption]) -> dict[str, str]:
    """Map each image of `captions` that has a group to that group."""
    if "group" not in source.columns:
        return {}
    first_rows: dict[str, Row] = {}
    for row, image, _, _ in captions:
        if row.group and (first := first_rows.setdefault(image, row)).group != row.group:
            raise source.build_error(
                row.location,
                f"{format_quoted(image)} is in the group {format_quoted(row.group)} here, and in "
                f"{format_quoted(first.group)} on {first.location}. Give each image one group, or name another column "
                "with --group-column.",
            )
    groups = {image: row.group for image, row in first_rows.items()}
    if not groups and source.columns["group"] == GROUP_BY_DIRECTORY:
        groups = {image: parent for _, image, _, _ in captions if (parent := normalize_path(image).rpartition("/")[0])}
    if not groups:
        flag = source.columns["group"]
        raise source.build_error("", f"no image has a value for {flag!r}. Give --group-column another column.")
    return groups
