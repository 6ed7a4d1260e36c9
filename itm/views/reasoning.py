"""Plots of a matcher's internal values: node weights as bars, and routing weights as a graph."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch

from itm.search.explanation import MemberExplanation
from itm.views.plot_style import AXIS_COLOR, GRID_COLOR, SERIES_COLORS, TEXT_COLOR
from itm.views.results import escape_control_characters

MAX_BAR_COUNT = 40  # For a longer caption, the words with the largest weights are shown.
CHARACTER_WIDTH = 0.062  # In inches, at the font size of the labels.
_GLOBAL_LABEL, _MARKERS_LABEL = "global", "start, end"


def truncate_word(word: str, max_length: int) -> str:
    word = escape_control_characters(word)
    return word if len(word) <= max_length else f"{word[: max_length - 1]}…"


def get_common_label(member: MemberExplanation) -> str:
    """Return the prefix before the last comma that the labels of `member.weights` have in common."""
    labels = list(member.weights)
    if len(labels) == 1:
        return labels[0]
    first, *others = {label.rpartition(", ")[0] for label in labels}
    return first if first and not others else "weights"


def get_label_height(words: Sequence[str], width: float) -> float:
    """Return the height of the labels of `words`, which are rotated if they do not fit in `width`."""
    longest = max(len(truncate_word(word, 14)) for word in (*words, _GLOBAL_LABEL))
    return (
        0.25
        if _can_use_horizontal_labels(words, width)
        else 0.2 + 0.7 * CHARACTER_WIDTH * max(longest, len(_MARKERS_LABEL))
    )


def _can_use_horizontal_labels(words: Sequence[str], width: float) -> bool:
    lengths = [len(word) for word in (_GLOBAL_LABEL, *words, _MARKERS_LABEL)]
    return max(a + b for a, b in pairwise(lengths)) / 2 * CHARACTER_WIDTH + 0.04 < width / len(lengths)


def draw_weight_bars(member: MemberExplanation, words: Sequence[str], axes: Axes) -> None:
    indices_by_weight = sorted(
        range(len(words)), key=lambda index: -max(weights.words[index] for weights in member.weights.values())
    )
    visible_indices = sorted(indices_by_weight[:MAX_BAR_COUNT])
    series_count, common_prefix = len(member.weights), f"{get_common_label(member)}, "
    colors = [SERIES_COLORS[0]] if series_count == 1 else list(colormaps["Blues"](np.linspace(0.4, 0.95, series_count)))
    positions = np.arange(len(visible_indices) + 2)
    for index, (label, weights) in enumerate(member.weights.items()):
        values = [weights.whole, *(weights.words[word_index] for word_index in visible_indices), weights.markers]
        bar_width = 0.74 / series_count
        axes.bar(
            positions + (index - (series_count - 1) / 2) * bar_width,
            values,
            bar_width,
            color=colors[index],
            label=label.removeprefix(common_prefix),
        )
    is_horizontal = _can_use_horizontal_labels(words, axes.bbox.width / axes.figure.dpi)
    label_style = {} if is_horizontal else {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(
        positions,
        [_GLOBAL_LABEL, *(truncate_word(words[word_index], 14) for word_index in visible_indices), _MARKERS_LABEL],
        size=7.5,
        color=TEXT_COLOR,
    )
    for tick in axes.get_xticklabels():
        tick.update(label_style)
    for tick in axes.get_xticklabels()[:: len(positions) - 1]:
        tick.set(color=AXIS_COLOR, style="italic")
    axes.set_xlim(-0.6, len(positions) - 0.4)
    axes.tick_params(length=0)
    axes.locator_params("y", nbins=4)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="y")
    if series_count > 1:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1.12), ncols=series_count, handlelength=0.9, borderaxespad=0)


def draw_routing_graph(member: MemberExplanation, axes: Axes) -> None:
    """Draw the layers of `member` from left to right. An edge's width increases with its routing weight."""
    cell_count, layer_count = len(member.cells), len(member.paths)
    middle, half_width, input_x = (cell_count - 1) / 2, 0.13, -0.62

    def draw_node(x: float, y: float, label: str, fill: str) -> None:
        corner, style = (x - half_width, y - 0.36), "round,pad=0,rounding_size=0.025"
        axes.add_patch(
            FancyBboxPatch(
                corner, 2 * half_width, 0.72, style, mutation_aspect=3.5, fc=fill, ec=AXIS_COLOR, lw=0.6, zorder=3
            )
        )
        axes.text(x, y, label, ha="center", va="center_baseline", zorder=4)

    draw_node(input_x, middle, "nodes", "white")
    draw_node(layer_count - 0.15, middle, "score", "white")
    for cell in range(cell_count):
        axes.plot([input_x + half_width, -half_width], [middle, cell], color=GRID_COLOR, lw=1)
    for layer, routing_weights in enumerate(member.paths):
        is_last_layer = layer == layer_count - 1
        axes.text(layer, -0.6, f"layer {layer + 1}", ha="center", va="center", color=AXIS_COLOR)
        for (cell, target_cell), routing_weight in np.ndenumerate(np.array(routing_weights)):
            y = cell if is_last_layer else cell + (target_cell - middle) * 0.76 / cell_count
            weight = float(np.clip(routing_weight, 0, 1))
            axes.text(
                layer + half_width + 0.015,
                y,
                f"{routing_weight:.2f}",
                size=5.5,
                va="center_baseline",
                alpha=0.5 + weight / 2,
            )
            if weight >= 0.005:
                end = (
                    (layer_count - 0.15 - half_width, middle)
                    if is_last_layer
                    else (layer + 1 - half_width, target_cell)
                )
                line = [layer + half_width + 0.125, end[0]], [y, end[1]]
                axes.plot(*line, color=SERIES_COLORS[0], lw=0.3 + 1.1 * weight, alpha=0.15 + 0.6 * weight)
        for cell, name in enumerate(member.cells):
            draw_node(layer, cell, name, "#e4edf8")
    axes.set(xlim=(input_x - half_width - 0.01, layer_count - 0.15 + half_width + 0.01), ylim=(cell_count - 0.55, -0.8))
    axes.set_axis_off()
