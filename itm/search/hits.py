"""Search results: lists of dictionaries, which a notebook displays as images."""

import base64
from collections.abc import Iterable, Mapping
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from itm.errors import ItmError
from itm.search.image_files import encode_thumbnail

if TYPE_CHECKING:
    import pandas

MAX_DISPLAYED_HITS = 48  # In a notebook.


class ImageHit(TypedDict):
    image: str
    score: float
    confidence: float
    path: str | None  # The image's file, if it is known.
    cut: bool  # The query was truncated to the model's length.
    box: list[float] | None  # The region that shows a short query, as x1 y1 x2 y2 in pixels, if one is reliable.
    size: list[int] | None  # The image's width and height, if it has a `box`.
    unwanted: list[str]  # The negative texts that the image matches.


class CaptionHit(TypedDict):
    caption: str
    score: float
    confidence: float
    describes: list[str]  # The names of the images that have this caption.
    path: str | None  # The file of the first of those images, if it is known.


class Hits[Hit: Mapping[str, Any]](list[Hit]):
    """The results of one query, in descending order of score."""

    def __init__(self, hits: Iterable[Hit] = (), query: str = "", cut: bool = False, hit_type: type = ImageHit) -> None:
        """Store `hits`. The keys of `hit_type` are the columns of the DataFrame, even if there are no hits."""
        super().__init__(hits)
        self.query, self.cut, self.hit_type = query, cut, hit_type

    def to_dataframe(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self, columns=list(self.hit_type.__annotations__))

    def _repr_html_(self, max_count: int = MAX_DISPLAYED_HITS) -> str:
        messages = ["The query was truncated."] if self.cut else []
        if not self or len(self) > max_count:
            messages.append(f"The first {max_count} of {len(self):,} hits." if self else "No matches.")
        cards = "".join(map(_render_card, self[:max_count]))
        return (
            f"<p><b>{escape(self.query[:200])}</b> {' '.join(messages)}</p>"
            f'<div style="display: flex; flex-wrap: wrap; gap: 10px">{cards}</div>'
        )


class HitLists(list[Hits[ImageHit]]):
    """The results of several queries, in the order of the queries."""

    def to_dataframe(self) -> "pandas.DataFrame":
        import pandas

        rows = [{"query": hits.query, "rank": rank, **hit} for hits in self for rank, hit in enumerate(hits, 1)]
        return pandas.DataFrame(rows, columns=["query", "rank", *ImageHit.__annotations__])

    def _repr_html_(self) -> str:
        footer = f"<p>The first 8 of {len(self):,} queries.</p>" if len(self) > 8 else ""
        return "".join(hits._repr_html_(MAX_DISPLAYED_HITS // 4) for hits in self[:8]) + footer


def _render_card(hit: Mapping[str, Any]) -> str:
    image_html = ""
    with suppress(ItmError):
        if hit["path"]:
            data = base64.b64encode(encode_thumbnail(Path(hit["path"]), 320)).decode()
            style = "width: 160px; height: 120px; object-fit: contain"
            image_html = f'<img src="data:image/jpeg;base64,{data}" alt="" style="{style}"><br>'
    label = f"{escape(hit.get('caption') or hit['image'])}<br>confidence {hit['confidence']:.2f}"
    if hit.get("unwanted"):
        label += f"<br>may show {escape(', '.join(hit['unwanted']))}"
    return f'<div style="width: 160px; font-size: 12px; overflow-wrap: anywhere">{image_html}{label}</div>'
