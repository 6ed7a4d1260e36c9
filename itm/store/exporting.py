"""Arrange a store's splits and captions for SCAN's layout."""

from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

from itm.convert.scan.layout import CAPTIONS_PER_IMAGE
from itm.errors import ItmError, format_count, format_list
from itm.progress import log
from itm.store.dataset import Dataset, Split

COCO_TEST_IMAGE_COUNT = 5000


def build_scan_splits(
    dataset: Dataset, repeat_captions: bool, allow_missing: bool
) -> tuple[dict[str, Split], dict[str, list[str]]]:
    """Return the splits of `dataset` under SCAN's names, and each split's captions, five for each image."""
    splits = _read_splits(dataset, allow_missing)
    captions = {name: _select_five_captions(split, dataset, repeat_captions) for name, split in splits.items()}
    if any(split.has_groups for split in splits.values()):
        log.warning("SCAN's layout has no groups, so recalls on the export will differ from itm's.")
    if "test" in splits and len(splits["test"].images) == COCO_TEST_IMAGE_COUNT and "testall" not in splits:
        fold_size = COCO_TEST_IMAGE_COUNT // 5
        log.info(
            f"As in SCAN's COCO directory, testall is the whole test split, and test its first {fold_size:,} images."
        )
        splits |= {"testall": splits["test"], "test": splits["test"].take_range(0, fold_size)}
        captions |= {"testall": captions["test"], "test": captions["test"][: fold_size * CAPTIONS_PER_IMAGE]}
    return splits, captions


def _read_splits(dataset: Dataset, allow_missing: bool) -> dict[str, Split]:
    """Return every split of `dataset`, with val named dev."""
    table = dataset.table
    names = [name for name in dict.fromkeys(table.splits) if name]
    if not names:
        raise ItmError(
            f"{dataset.path} has no captions in a split. Run: itm extract-text CAPTIONS --out {dataset.path}"
        )
    if unsafe_names := [name for name in names if Path(name).name != name]:
        raise ItmError(f"{dataset.path} has a split named {unsafe_names[0]!r}, which cannot name a file. Rename it.")
    splits = {"dev" if name == "val" else name: dataset.split(name, allow_missing) for name in names}
    exported_images = {image for split in splits.values() for image in split.images}
    if omitted_images := [name for name in dataset.images.names if name not in exported_images]:
        log.warning(
            f"Omitted {format_count(len(omitted_images), 'image')} without captions or a split: "
            f"{format_list(omitted_images, 3)}"
        )
    return splits


def _select_five_captions(split: Split, dataset: Dataset, repeat: bool) -> list[str]:
    image_captions = defaultdict(list)
    for image_index, caption in zip(split.caption_image_indices.tolist(), split.captions, strict=True):
        image_captions[split.images[image_index]].append(caption)
    if short_images := [image for image in split.images if len(image_captions[image]) < CAPTIONS_PER_IMAGE]:
        problem = (
            f"{split.name} has {format_count(len(short_images), 'image')} with under five captions "
            f"({format_list(short_images, 3)})"
        )
        if not repeat:
            raise ItmError(
                f"In {dataset.path}, {problem}, and SCAN's layout pairs five with each image by position. "
                "Add captions, or pass --repeat-captions."
            )
        log.warning(f"{problem}. Theirs are repeated in turn, so recalls on the export will differ from itm's.")
    if long_images := [image for image in split.images if len(image_captions[image]) > CAPTIONS_PER_IMAGE]:
        log.warning(
            f"{split.name} has {format_count(len(long_images), 'image')} with over five captions "
            f"({format_list(long_images, 3)}). "
            "Only the first five are written."
        )
    return [caption for image in split.images for caption in islice(cycle(image_captions[image]), CAPTIONS_PER_IMAGE)]
