"""An explanation as one figure with the width of a two-column page. Lengths are in inches, measured from the top."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from itm.errors import ItmError
from itm.files.outputs import check_output_file
from itm.files.writing import write_bytes
from itm.progress import log
from itm.search import ImageFiles, PairExplanation
from itm.search.explanation import MemberExplanation
from itm.search.image_files import load_thumbnail
from itm.views import reasoning
from itm.views.plot_style import AXIS_COLOR, capitalize_model_names, encode_figure, use_plot_style
from itm.views.results import escape_control_characters

FILE_FORMATS = ("png", "pdf", "svg")
FIGURE_WIDTH, MARGIN, GAP, HEADING_HEIGHT, LABEL_HEIGHT = 7.0, 0.12, 0.06, 0.3, 0.2
CONTENT_WIDTH = FIGURE_WIDTH - 2 * MARGIN
MAX_WORD_COUNT = 23  # For a longer caption, the words with the most focused attention are shown.

AttentionRow = tuple[str, list[float]]  # A word, and its weight for each region.


@dataclass(frozen=True)
class _Section:
    """A horizontal strip of the figure, in whose coordinates axes and text are added."""

    figure: Figure
    top: float

    def add_axes(self, left: float, top: float, width: float, height: float) -> Axes:
        figure_height = self.figure.get_figheight()
        x, y = (MARGIN + left) / FIGURE_WIDTH, 1 - (self.top + top + height) / figure_height
        return self.figure.add_axes((x, y, width / FIGURE_WIDTH, height / figure_height))

    def add_text(self, left: float, top: float, text: str, **style: Any) -> None:
        position = (MARGIN + left) / FIGURE_WIDTH, 1 - (self.top + top) / self.figure.get_figheight()
        self.figure.text(*position, text, va="top", **style)


@dataclass(frozen=True)
class _Panel:
    title: str
    height: float
    draw: Callable[[_Section], object]


def check_figure_path(path: Path, image_path: str | Path | None) -> str:
    """Return the file format that the suffix of `path` selects.

    Raise if `path` is `image_path`, or another file that `itm` did not write.
    """
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in FILE_FORMATS:
        raise ItmError(f"Cannot draw {path}: its name must end in .png, .pdf or .svg.")
    check_output_file(path, [image_path])
    return file_format


def draw(explained: PairExplanation, path: str | Path) -> None:
    """Write the figure of `explained` to `path`, whose suffix selects PNG, PDF or SVG."""
    source = explained.source
    image_path = source.find(str(explained.image)) if isinstance(source, ImageFiles) else source
    file_format = check_figure_path(Path(path), image_path if isinstance(image_path, Path) else None)
    write_bytes(Path(path), render_explanation(explained, file_format))


def render_explanation(explanation: PairExplanation, file_format: str = "png", dpi: int = 300) -> bytes:
    image, member_count = _load_image(explanation), len(explanation.members)
    primary = MemberExplanation(explanation.model, explanation.score, explanation.attention, label=explanation.label)
    primary = replace(primary, counts=explanation.counts, whole_query=explanation.whole_query)
    if explanation.from_members:
        primary = replace(primary, regions_ask=explanation.members[0].regions_ask)
    title_suffix = " (mean of the members)" if explanation.from_members and member_count > 1 else ""
    panels = [_build_attention_panel(explanation, primary, image, title_suffix)]
    for member in explanation.members:
        if not explanation.from_members:
            panels.append(
                _build_attention_panel(
                    explanation, member, image, f", in the {capitalize_model_names(member.model)} head"
                )
            )
        panels += _build_member_panels(explanation, member)
    scores = textwrap.wrap(_format_scores(explanation), 115)
    title = textwrap.wrap(
        f"“{escape_control_characters(explanation.caption).strip()}”", 80, max_lines=4, placeholder=" …”"
    )
    title_bottom = MARGIN + 0.19 * len(title) + 0.05
    top = title_bottom + 0.14 * len(scores) + 0.07
    with use_plot_style():
        figure = Figure((FIGURE_WIDTH, top + sum(HEADING_HEIGHT + panel.height for panel in panels) + MARGIN))
        _Section(figure, MARGIN).add_text(0, 0, "\n".join(title), size=11)
        _Section(figure, title_bottom).add_text(0, 0, "\n".join(scores), color=AXIS_COLOR)
        for letter, panel in enumerate(panels, ord("a")):
            _Section(figure, top).add_text(0, 0.09, f"({chr(letter)}) {panel.title}", size=8.5, weight="bold")
            panel.draw(_Section(figure, top + HEADING_HEIGHT))
            top += HEADING_HEIGHT + panel.height
        return encode_figure(figure, file_format, dpi)


def _format_scores(explanation: PairExplanation) -> str:
    member_scores = [f"{capitalize_model_names(member.model)} {member.score:.3f}" for member in explanation.members]
    attribution = (
        f"the mean of {' and '.join(member_scores)}"
        if len(member_scores) > 1
        else f"by {capitalize_model_names(explanation.model)}"
    )
    text = f"Score {explanation.score:.3f}, {attribution}"
    if len(explanation.terms) > 1:
        text += ": " + ", ".join(f"{term} {value:+.3f}" for term, value in explanation.terms.items())
    return f"{text}. The caption was truncated." if explanation.cut else text


def _load_image(explanation: PairExplanation) -> Image.Image | None:
    source = explanation.source
    if isinstance(source, ImageFiles):
        image_files = source
        try:
            source = image_files.get_path(str(explanation.image))
        except ItmError as error:
            if image_files.directory or not image_files.is_imported:
                raise
            log.warning(f"Drawing without the image. {error}")
            return None
    return None if source is None else load_thumbnail(source, 480)


def _is_word(text: str) -> bool:
    return any(character.isalnum() for character in text)


def _build_attention_panel(
    explanation: PairExplanation, view: MemberExplanation, image: Image.Image | None, title_suffix: str
) -> _Panel:
    """Build the panel for the attention map of `view`. A query that was compared in full is drawn once."""
    rows = list(zip(explanation.words, view.attention, strict=True))
    if view.whole_query:
        rows = [(explanation.caption, view.attention[0])]
    else:
        rows = [row for row in rows if _is_word(row[0])] or rows
    focused_indices = sorted(sorted(range(len(rows)), key=lambda index: -max(rows[index][1]))[:MAX_WORD_COUNT])
    word_phrase = "each word" if len(rows) <= MAX_WORD_COUNT else f"each of the {MAX_WORD_COUNT} most focused words"
    if view.whole_query:
        title = "The similarity of each region to the query; the highest contributes to the score"
    elif view.label != "attention":
        title = f"The {view.label} of {word_phrase}, by region"
    elif view.regions_ask:
        title = f"How much each region attends to {word_phrase}"
    else:
        title = f"The regions that {word_phrase} attends to"
    title += title_suffix if view.counts else f"{title_suffix}: not part of the score"
    visible_rows = [rows[index] for index in focused_indices]
    if explanation.boxes:
        return _build_region_panel(explanation, view, title, visible_rows, image)
    return _build_matrix_panel(title, visible_rows, image)


def _build_region_panel(
    explanation: PairExplanation,
    view: MemberExplanation,
    title: str,
    visible_rows: Sequence[AttentionRow],
    image: Image.Image | None,
) -> _Panel:
    """Build a panel that shows `image`, and then once more for each of `visible_rows` with its regions highlighted."""
    assert explanation.size is not None
    size = np.maximum(explanation.size, 1)
    image = image or Image.new("RGB", tuple(np.ceil(size * 240 / size.max()).astype(int).tolist()), "#eef1f5")
    pixels = np.asarray(image)

    def scale_boxes(boxes: object) -> np.ndarray:
        return np.asarray(np.clip(np.array(boxes) / np.tile(size, 2), 0, 1) * np.tile(image.size, 2))

    boxes = scale_boxes(explanation.boxes)
    cell_count, aspect_ratio = len(visible_rows) + 1, min(1.6, max(0.4, image.height / image.width))
    row_count = math.ceil(cell_count / (8 if aspect_ratio > 1.1 else 6))
    column_count = max(3 if cell_count <= 2 else 4, math.ceil(cell_count / row_count))
    width = (CONTENT_WIDTH - GAP * (column_count - 1)) / column_count
    height = width * aspect_ratio

    def draw_panel(section: _Section) -> None:
        for cell_index, attention_row in enumerate([None, *visible_rows]):
            row, column = divmod(cell_index, column_count)
            axes = section.add_axes(
                column * (width + GAP), row * (height + LABEL_HEIGHT + GAP) + LABEL_HEIGHT, width, height
            )
            axes.set_axis_off()
            weights = None if attention_row is None else np.array(attention_row[1])
            axes.imshow(
                pixels if weights is None else _highlight_regions(pixels, boxes, weights), extent=(0, *image.size, 0)
            )
            if attention_row is None or weights is None:
                continue
            if not view.whole_query or explanation.box:
                x1, y1, x2, y2 = scale_boxes(explanation.box) if view.whole_query else boxes[weights.argmax()]
                for color, line_width in (("black", 2.0), ("white", 0.9)):  # Together they show on any color.
                    outline = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=color, lw=line_width)
                    axes.add_patch(outline).set_clip_on(False)
            axes.set_title(reasoning.truncate_word(attention_row[0], int(width * 11)), weight="normal", pad=3)
            axes.set_title(f"{weights.max():.0%}", loc="right", size=6.5, weight="normal", color=AXIS_COLOR, pad=3)

    return _Panel(title, math.ceil(cell_count / column_count) * (height + LABEL_HEIGHT + GAP), draw_panel)


def _highlight_regions(pixels: np.ndarray, boxes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Dim `pixels`, so that each has the brightness of the largest of `weights` among the `boxes` that cover it."""
    brightness = np.zeros(pixels.shape[:2], np.float32)
    for (x1, y1, x2, y2), weight in zip(boxes.round().astype(int), weights / max(weights.max(), 1e-30), strict=True):
        brightness[y1:y2, x1:x2] = np.maximum(brightness[y1:y2, x1:x2], weight)
    opacity = 0.8 * (1 - brightness[..., None])
    return (pixels * (1 - opacity) + opacity * np.array([51, 56, 69], np.float32)).astype(np.uint8)


def _build_matrix_panel(title: str, visible_rows: Sequence[AttentionRow], image: Image.Image | None) -> _Panel:
    """Build a heat map of `visible_rows` by region index, for features without boxes."""
    height, left = max(1.2, 0.16 * len(visible_rows)), 2.6 if image else 0.9

    def draw_panel(section: _Section) -> None:
        if image:
            axes = section.add_axes(0, 0.05, 1.7, height)
            axes.imshow(image)
            axes.set_anchor("NW")
            axes.set_axis_off()
        axes = section.add_axes(left, 0.05, CONTENT_WIDTH - left - 0.55, height)
        cells = axes.imshow([weights for _, weights in visible_rows], cmap="Blues", vmin=0, aspect="auto")
        axes.set_yticks(range(len(visible_rows)), [reasoning.truncate_word(word, 13) for word, _ in visible_rows])
        axes.set_xlabel("region (these features have no boxes)")
        section.figure.colorbar(cells, section.add_axes(CONTENT_WIDTH - 0.47, 0.05, 0.08, height))

    return _Panel(title, height + 0.45, draw_panel)


def _build_member_panels(explanation: PairExplanation, member: MemberExplanation) -> list[_Panel]:
    panels, name = [], capitalize_model_names(member.model)
    if member.weights:
        label_height = reasoning.get_label_height(explanation.words, CONTENT_WIDTH - 0.4)
        draw_bars = partial(reasoning.draw_weight_bars, member, explanation.words)
        draw_panel = partial(_draw_on_axes, (0.4, 0.1, CONTENT_WIDTH - 0.4, 1.1), draw_bars)
        panels.append(_Panel(f"{name}: {reasoning.get_common_label(member)}", 1.2 + label_height, draw_panel))
    if member.paths:
        height = 0.5 * len(member.cells) + 0.25
        draw_panel = partial(
            _draw_on_axes, (0, 0, CONTENT_WIDTH, height), partial(reasoning.draw_routing_graph, member)
        )
        panels.append(_Panel(f"{name}: the routing weights between its cells", height, draw_panel))
    return panels


def _draw_on_axes(
    bounds: tuple[float, float, float, float], draw_content: Callable[[Axes], None], section: _Section
) -> None:
    draw_content(section.add_axes(*bounds))
