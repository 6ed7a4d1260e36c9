"""Measure how similar the regions of one image are in two stores."""

from typing import Any

import numpy as np

from itm.store.images import ImageRows


def compare_regions(first: ImageRows, second: ImageRows, boxes: bool, cosines: bool) -> dict[str, Any]:
    """Return the overlap metrics if `boxes` is true, and the feature metrics if `cosines` is true.

    Each region of `first` is paired with the region of `second` that has the highest IoU or, without boxes, cosine.
    """
    iou = _compute_iou(first, second) if boxes else None
    metrics: dict[str, Any] = {}
    if iou is not None:
        best_iou = iou.max(1)
        metrics |= {"iou": best_iou.mean(), "iou_50": (best_iou >= 0.5).mean(), "iou_90": (best_iou >= 0.9).mean()}
    if cosines:
        cosine = _compute_cosines(first, second)
        paired_cosines = cosine.max(1) if iou is None else cosine[np.arange(len(iou)), iou.argmax(1)]
        metrics |= {"cosine": paired_cosines.mean(), "cosine_any": cosine.mean()}
        if metrics.get("iou_50"):
            metrics["cosine_50"] = paired_cosines[best_iou >= 0.5].mean()
    return {key: float(value) for key, value in metrics.items()}


def _compute_iou(first: ImageRows, second: ImageRows) -> np.ndarray:
    """Return the intersection over union [R, R'] of the boxes, relative to their image sizes."""

    def normalize_boxes(rows: ImageRows) -> np.ndarray:
        assert rows.boxes is not None and rows.sizes is not None
        return np.asarray(rows.boxes[0] / np.tile(rows.sizes[0], 2))

    def compute_area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.asarray((high - low).clip(0).prod(-1))

    a, b = normalize_boxes(first)[:, None], normalize_boxes(second)[None]
    intersection = compute_area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = compute_area(a[..., :2], a[..., 2:]) + compute_area(b[..., :2], b[..., 2:]) - intersection
    return np.where((a == b).all(-1), 1.0, intersection / union.clip(1e-12))  # A box with no area equals itself.


def _compute_cosines(first: ImageRows, second: ImageRows) -> np.ndarray:
    """Return the cosines [R, R'] of the region features."""
    features = (rows.features[0].astype(np.float32) for rows in (first, second))
    first_vectors, second_vectors = (x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-8) for x in features)
    return np.asarray(first_vectors @ second_vectors.T)
