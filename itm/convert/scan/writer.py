"""Writing of a `precomp` directory, one image at a time."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from itm.convert.regions import ImportedRegions
from itm.convert.scan.layout import (
    BOXES_SUFFIX,
    CAPTIONS_PER_IMAGE,
    CAPTIONS_SUFFIX,
    FEATURES_SUFFIX,
    IDS_SUFFIX,
    SIZES_SUFFIX,
)
from itm.files.writing import open_atomically, write_bytes


def get_rows_per_image(split: str) -> int:
    """Follow SCAN's archive, in which every `split` but train has a row for each caption."""
    return 1 if split == "train" else CAPTIONS_PER_IMAGE


def list_file_names(split: str, has_boxes: bool) -> list[str]:
    box_suffixes = (BOXES_SUFFIX, SIZES_SUFFIX) if has_boxes else ()
    return [split + suffix for suffix in (FEATURES_SUFFIX, CAPTIONS_SUFFIX, IDS_SUFFIX, *box_suffixes)]


def write_split(
    directory: Path, split: str, ids: Sequence[int], captions: Sequence[str], load: Callable[[int], ImportedRegions]
) -> None:
    """Write the images `ids` with five `captions` each. The features are committed last, and mark a complete split."""
    assert len(captions) == CAPTIONS_PER_IMAGE * len(ids)
    repeat_count = get_rows_per_image(split)
    lines_by_suffix = {
        CAPTIONS_SUFFIX: [" ".join(caption.split()) for caption in captions],
        IDS_SUFFIX: [str(image_id) for image_id in ids for _ in range(repeat_count)],
    }
    for suffix, lines in lines_by_suffix.items():
        write_bytes(directory / f"{split}{suffix}", "".join(f"{line}\n" for line in lines).encode())
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {}
        sizes = []
        for regions in map(load, ids):
            for suffix, array in ((FEATURES_SUFFIX, regions.features), (BOXES_SUFFIX, regions.boxes)):
                if array is not None:
                    if suffix not in files:
                        files[suffix] = stack.enter_context(open_atomically(directory / f"{split}{suffix}"))
                        _write_header(files[suffix], "<f4", len(ids) * repeat_count, *array.shape)
                    files[suffix].write(array.astype("<f4").tobytes() * repeat_count)
            if regions.sizes is not None:
                sizes += [{"image_h": int(regions.sizes[1]), "image_w": int(regions.sizes[0])}] * repeat_count
        if sizes:
            _write_objects(directory / f"{split}{SIZES_SUFFIX}", sizes)


def _write_header(file: BinaryIO, dtype: str, *shape: int) -> None:
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})


def _write_objects(path: Path, records: list[dict[str, int]]) -> None:
    """Save `records` as `numpy.save` does, in a pickle that Python 2 and NumPy 1 can load."""
    with open_atomically(path) as file:
        _write_header(file, "|O", len(records))
        file.write(pickle.dumps(np.array(records, object), protocol=2).replace(b"numpy._core", b"numpy.core"))
