"""The names that extractors give to an image's arrays in .npz and HDF5 files."""

from collections.abc import Collection, Mapping

import numpy as np

from itm.convert.regions import ImportedRegions, parse_image_size
from itm.errors import ItmError, format_list

ARRAY_NAMES = {
    "features": ("x", "features", "feat", "image_features"),
    "boxes": ("boxes", "bbox", "image_bb"),
    "relative_boxes": ("norm_bb", "normalized_boxes", "spatial_features"),  # Columns after x1 y1 x2 y2 are ignored.
    "confidences": ("conf", "confidences", "obj_conf", "objects_conf", "scores"),
    "width": ("image_w", "img_w"),
    "height": ("image_h", "img_h"),
}


def resolve_array_names(names: Collection[str], location: object) -> dict[str, str]:
    """Map each role of ARRAY_NAMES to its array among `names`. Raise if there are no features."""
    resolved = {role: name for role, aliases in ARRAY_NAMES.items() for name in reversed(aliases) if name in names}
    if "features" not in resolved:
        raise ItmError(
            f"{location} has no features: its arrays are {format_list(names) or 'none'}. "
            f"Name them {' or '.join(ARRAY_NAMES['features'])}, or remove the file."
        )
    return resolved


def build_regions(arrays: Mapping[str, np.ndarray], location: str) -> ImportedRegions:
    """Build one image's regions from its `arrays`, keyed by role."""
    features, boxes, sizes = arrays["features"], arrays.get("boxes"), None
    if "width" in arrays and "height" in arrays:
        width, height = (side.item() if side.size == 1 else None for side in (arrays["width"], arrays["height"]))
        sizes = parse_image_size(width, height, location)
    if (relative_boxes := arrays.get("relative_boxes")) is not None and relative_boxes.ndim == 2:
        relative_boxes = relative_boxes[:, :4]
        if boxes is None:
            boxes = relative_boxes
        elif sizes is None and boxes.shape == relative_boxes.shape and boxes.shape[1] == 4 and boxes.size:
            with np.errstate(all="ignore"):  # parse_image_size rejects a ratio that is not finite.
                width, height = np.round(boxes[:, 2:].max(0) / relative_boxes[:, 2:].max(0).astype(float)).tolist()
            sizes = parse_image_size(width, height, location)
    if boxes is not None and features.ndim == boxes.ndim == 2 and len(features) != len(boxes) == features.shape[1]:
        features = features.T  # Some extractors save [feature_dim, regions].
    confidences = arrays.get("confidences")
    if confidences is not None and confidences.shape in (features.shape[:1], (*features.shape[:1], 1)):
        return ImportedRegions(features, boxes, sizes, confidences=confidences.reshape(-1).astype(np.float64))
    return ImportedRegions(features, boxes, sizes)
