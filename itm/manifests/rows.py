"""The rows of a caption file, after its columns have been interpreted."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels.


class Row(NamedTuple):
    """One row of a file. Each of its captions describes each of its images, unless the row is `paired`."""

    location: str  # The position in the file, for messages: "line 12", "annotation 7".
    images: Sequence[str]
    captions: Sequence[str]
    wrong_captions: Sequence[str] = ()
    label: bool | None = None  # False if the file marks `captions` as negatives.
    grade: float | None = None
    paired: bool = False  # Each caption describes only the image at its index, as in Winoground.
    split: str = ""
    group: str = ""
    image_id: str = ""  # COCO and Karpathy files have this id and the next.
    caption_id: str = ""
    cells: Mapping[str, object] | None = None  # The original cells by column. Only `read_pairs` sets the last three.
    box: Box | None = None  # The crop of the image that the captions describe.
    rejected: bool = False  # The file marks the row as invalid, so no metric includes it.


class Caption(NamedTuple):
    """One image-caption pair of a row."""

    row: Row
    image: str
    text: str
    is_negative: bool


def format_quoted(value: object, max_length: int = 60) -> str:
    """Quote `value` for a message, truncated to `max_length` characters."""
    text = str(value)
    return repr(text if len(text) <= max_length else text[:max_length] + "...")
