"""Compare two stores of the same images, by the overlap of their boxes and the cosine of their features."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from itm.errors import ItmError, format_list
from itm.manifests import match_names
from itm.progress import create_progress_bar, log
from itm.store.comparison import compare_regions
from itm.store.dataset import Dataset

METRIC_KEYS = ("iou", "iou_50", "iou_90", "cosine", "cosine_50", "cosine_any")
WORST_IMAGE_COUNT = 5


def compare_stores(first: str | Path, second: str | Path) -> dict[str, Any]:
    """Pair each region of `first` with the region of the same image in `second` that has the highest IoU.

    Without boxes, the highest cosine selects the pair. Each metric is a mean over images, or None if the stores
    do not support it.
    """
    first_reader, second_reader = Dataset(first).images, Dataset(second).images
    matched_names = match_names(first_reader.names, second_reader.names)
    if not matched_names:
        raise ItmError(
            f"{first} ({format_list(first_reader.names, 2)}) and {second} "
            f"({format_list(second_reader.names, 2)}) have no image in common. "
            "Images are paired by name: extract the same images, or import the features with their ids."
        )
    compares_boxes, compares_features = (
        first_reader.has_boxes and second_reader.has_boxes,
        first_reader.index.shape[1] == second_reader.index.shape[1],
    )
    if not (compares_boxes or compares_features):
        raise ItmError(
            f"{first} and {second} have features of dimensions {first_reader.index.shape[1]} and "
            f"{second_reader.index.shape[1]}, and one has no boxes, so nothing can be compared. "
            "Import the boxes too, or extract with the same detector."
        )
    image_metrics, resized_names = [], []
    with create_progress_bar("Comparing", len(matched_names), "images") as bar:
        for name, second_name in matched_names.items():
            first_rows, second_rows = first_reader.read([name]), second_reader.read([second_name])
            image_metrics.append(
                {"image": name, **compare_regions(first_rows, second_rows, compares_boxes, compares_features)}
            )
            if compares_boxes and not np.array_equal(np.asarray(first_rows.sizes), np.asarray(second_rows.sizes)):
                resized_names.append(name)
            bar.update()
    if resized_names:
        log.warning(f"The stores have different sizes for {format_list(resized_names, 3)}. Their boxes are normalized.")
    values_by_key = {key: [metrics[key] for metrics in image_metrics if key in metrics] for key in METRIC_KEYS}
    return {
        "images": len(matched_names),
        "only_first": len(first_reader.names) - len(matched_names),
        "only_second": len(second_reader.names) - len(set(matched_names.values())),
        "other_size": len(resized_names),
        "matched_by": "boxes" if compares_boxes else "features",
        **{key: fmean(values) if values else None for key, values in values_by_key.items()},
        "worst": sorted(image_metrics, key=lambda metrics: metrics["iou" if compares_boxes else "cosine"])[
            :WORST_IMAGE_COUNT
        ],
    }
