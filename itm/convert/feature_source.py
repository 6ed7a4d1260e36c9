"""The result of one validating pass over a feature source: a loader for each image, and no features."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from itm.convert import limits
from itm.convert.regions import DEFAULT_REGION_COUNT, NOMINAL_IMAGE_SIDE, ImportedRegions
from itm.errors import ItmError, format_count, format_list


@dataclass(frozen=True, slots=True)
class FeatureRow:
    """The validated metadata of one image's features."""

    location: str
    load: Callable[[], ImportedRegions]
    digest: str
    shape: tuple[int, ...]
    columns: str  # The names of its arrays, separated by spaces.
    has_boxes_out_of_bounds: bool
    has_nominal_size: bool

    @classmethod
    def from_loader(
        cls, location: str, load: Callable[[], ImportedRegions], preloaded: ImportedRegions | None = None
    ) -> "FeatureRow":
        """Validate the result of `load`, which is not called if that is given as `preloaded`."""
        raw = preloaded or load()
        raw.validate(location)
        regions = raw.to_pixel_boxes()
        return cls(
            location,
            load,
            regions.compute_digest(),
            regions.features.shape,
            " ".join(regions.arrays),
            regions.has_boxes_out_of_bounds(),
            raw.sizes is None and regions.sizes is not None,
        )

    @property
    def has_boxes(self) -> bool:
        """Return whether the source has both boxes and the image size, which a model needs to use them."""
        return {"boxes", "sizes"} <= set(self.columns.split())


@dataclass
class FeatureSource:
    kind: str  # A description of the format.
    region_count: int = DEFAULT_REGION_COUNT
    items: dict[str, FeatureRow] = field(default_factory=dict)  # By image name, in the source's order.
    captions: list[tuple[str, str, str]] = field(default_factory=list)  # Each is an image name, a caption and a split.
    messages: list[str] = field(default_factory=list)
    duplicate_count: int = 0  # The number of rows that repeat an earlier row.

    @property
    def shape(self) -> list[int]:
        return [self.region_count, next(iter(self.items.values())).shape[1]]

    @property
    def has_boxes(self) -> bool:
        return all(item.has_boxes for item in self.items.values())

    def add_image(self, name: str, item: FeatureRow) -> None:
        """Add `item` under `name`. A name may be repeated only with identical features."""
        has_invalid_character = any(character < " " or "\ud800" <= character <= "\udfff" for character in name)
        if has_invalid_character or not 0 < len(name) <= limits.MAX_NAME_CHARACTERS:
            raise ItmError(
                f"{item.location}: {name[:60]!r} is not a valid image name. Give one line of UTF-8 text, "
                f"of at most {limits.MAX_NAME_CHARACTERS:,} characters."
            )
        first = next(iter(self.items.values()), item)
        if item.shape[1] != first.shape[1]:
            raise ItmError(
                f"{item.location}: a region has {item.shape[1]:,} values, expected {first.shape[1]:,} as in "
                f"{first.location}. If the file is truncated, download it again; different features need two stores."
            )
        existing = self.items.setdefault(name, item)
        if existing.digest != item.digest:
            raise ItmError(
                f"{item.location}: {name} is also in {existing.location}, with different features or boxes. "
                "Keep one of the two, or give each a unique id."
            )
        self.duplicate_count += existing is not item

    def load(self, name: str) -> ImportedRegions:
        item = self.items[name]
        regions = item.load()
        regions.validate(item.location)
        regions = regions.to_pixel_boxes()
        if regions.compute_digest() != item.digest:
            raise ItmError(f"{item.location} changed during the import. Run this again once nothing is writing to it.")
        return regions.select_regions(self.region_count)

    def list_warnings(self) -> list[str]:
        """Return the format's messages, followed by a warning for each anomaly among the images."""
        names_by_anomaly: dict[str, list[str]] = defaultdict(list)
        count, any_has_boxes = self.region_count, any(item.has_boxes for item in self.items.values())
        for name, item in self.items.items():
            selection = "most confident" if "confidences" in item.columns else "first, since there are no confidences"
            size = f"{NOMINAL_IMAGE_SIDE} x {NOMINAL_IMAGE_SIDE}"
            anomalies = {
                f"with over {count} regions, reduced to the {selection}": item.shape[0] > count,
                f"with under {count} regions, padded by repeating them": item.shape[0] < count,
                "whose boxes exceed the image size (are width and height swapped?)": item.has_boxes_out_of_bounds,
                f"with relative boxes and no size, stored as {size} pixels": item.has_nominal_size,
                "with boxes but no size, so no model can use the boxes": "boxes" in item.columns and not item.has_boxes,
                "without boxes, so no model can use the other images' boxes": any_has_boxes
                and "boxes" not in item.columns,
            }
            for anomaly in filter(anomalies.get, anomalies):
                names_by_anomaly[anomaly].append(name)
        warnings = [
            f"{format_count(len(names), 'image')} {text}: {format_list(names, 3)}."
            for text, names in names_by_anomaly.items()
        ]
        return self.messages + warnings
