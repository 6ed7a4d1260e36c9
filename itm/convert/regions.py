"""The regions of one image, as another project's file stores them."""

import hashlib
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from itm.convert import limits
from itm.errors import ItmError

DEFAULT_REGION_COUNT = 36
NOMINAL_IMAGE_SIDE = 1000  # Relative boxes of an image whose size is unknown are scaled to this many pixels.
_MAX_RELATIVE_COORDINATE = 1.1  # A detector's boxes may extend slightly past the image.
_FLOAT16_MAX = 65504
_EXTRACT_HINT = "Extract that image again, or remove it."


@dataclass(frozen=True)
class ImportedRegions:
    features: np.ndarray  # [R, F]
    boxes: np.ndarray | None = None  # [R, 4]: x1 y1 x2 y2
    sizes: np.ndarray | None = None  # [2]: width, height
    classes: np.ndarray | None = None  # [R]
    confidences: np.ndarray | None = None  # [R]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def validate(self, location: str) -> None:
        shape = list(self.features.shape)
        if len(shape) != 2 or not 0 < self.features.size <= limits.MAX_VALUES_PER_IMAGE:
            raise ItmError(
                f"{location}: the features have shape {shape}, expected [regions, feature_dim] with 1 to "
                f"{limits.MAX_VALUES_PER_IMAGE:,} values."
            )
        if self.boxes is not None and self.boxes.shape != (shape[0], 4):
            raise ItmError(
                f"{location}: the features have shape {shape}, and the boxes {list(self.boxes.shape)}. "
                "Give one box, x1 y1 x2 y2, for each region."
            )
        bounds = {"features": _FLOAT16_MAX, "boxes": 2 * limits.MAX_IMAGE_SIDE, "classes": 2**15 - 1}
        bounds["confidences"] = _FLOAT16_MAX
        for name, array in self.arrays.items():
            if name in bounds and not -bounds[name] <= float(array.min()) <= float(array.max()) <= bounds[name]:
                raise ItmError(
                    f"{location}: the {name} contain NaN or a value beyond ±{bounds[name]:,}. {_EXTRACT_HINT}"
                )

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        for name, array in self.arrays.items():
            digest.update(f"{name}{array.shape}{array.dtype.str}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def to_pixel_boxes(self) -> "ImportedRegions":
        """Scale boxes that are fractions of the image to its size or, if that is unknown, to a nominal size."""
        if self.boxes is None or not 0 < self.boxes.max() <= _MAX_RELATIVE_COORDINATE:
            return self
        sizes = np.full(2, NOMINAL_IMAGE_SIDE, np.int32) if self.sizes is None else self.sizes
        return replace(self, boxes=(self.boxes * np.tile(sizes, 2)).astype(np.float32), sizes=sizes)

    def select_regions(self, region_count: int) -> "ImportedRegions":
        """Keep the `region_count` most confident regions, or else the first. Too few are repeated cyclically."""
        if len(self.features) == region_count:
            return self
        indices = np.arange(region_count) % len(self.features)
        if len(self.features) > region_count and self.confidences is not None:
            indices = np.sort(np.argsort(-self.confidences, kind="stable")[:region_count])
        return replace(self, **{name: array[indices] for name, array in self.arrays.items() if name != "sizes"})

    def has_boxes_out_of_bounds(self) -> bool:
        if self.boxes is None or self.sizes is None:
            return False
        return bool((self.boxes[:, 2:].max(0) > 1.05 * self.sizes + 1).any())


def parse_image_size(width: object, height: object, location: str) -> np.ndarray:
    sides = [side for side in (width, height) if isinstance(side, Real)]
    if len(sides) < 2 or not all(1 <= side <= limits.MAX_IMAGE_SIDE for side in sides):  # type: ignore[operator]
        raise ItmError(
            f"{location}: the image's width and height must be numbers in [1, {limits.MAX_IMAGE_SIDE:,}], got "
            f"{width!s:.20} and {height!s:.20}. {_EXTRACT_HINT}"
        )
    return np.array(sides, np.int32)
