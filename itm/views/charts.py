"""The report's charts, as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from itm.evaluation.ranks import CUTOFFS
from itm.views.plot_style import AXIS_COLOR, SERIES_COLORS, encode_figure, use_plot_style

FIGURE_SIZE_INCHES = (3.9, 2.3)
MAX_LEGEND_CHARACTERS = 52  # In one line of a legend.


def draw_curves(series: Mapping[str, Sequence[tuple[float, float]]], title: str, max_value: float = math.inf) -> bytes:
    """Draw a line through the (epoch, value) points of each of `series`. The y axis ends at `max_value` or below."""
    with use_plot_style():
        figure = Figure(FIGURE_SIZE_INCHES, layout="constrained")
        axes = figure.subplots()
        lines = [
            axes.plot(
                *zip(*points, strict=True),
                color=SERIES_COLORS[index % len(SERIES_COLORS)],
                lw=1.3,
                marker="o" if len(points) <= 40 else "",
                clip_on=False,
                ms=2.5,
            )[0]
            for index, points in enumerate(series.values())
        ]
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y")
        if math.isfinite(max_value):
            _clamp_y_axis(axes, max_value)
        if len(series) > 1:
            _add_legend(figure, lines, list(series))
        return encode_figure(figure, "svg")


def draw_recalls(results: Mapping[str, Mapping[str, Any]], direction: str, title: str) -> bytes:
    """Draw each recall of `results` in `direction` as a marker, and its interval as a vertical line."""
    labels = {f"r{k}": f"R@{k}" for k in CUTOFFS}
    with use_plot_style():
        figure = Figure(FIGURE_SIZE_INCHES, layout="constrained")
        axes, markers = figure.subplots(), []
        for index, result in enumerate(results.values()):
            x, color = (
                np.arange(len(labels)) + 0.6 * ((index + 0.5) / len(results) - 0.5),
                SERIES_COLORS[index % len(SERIES_COLORS)],
            )
            bounds = zip(*(result["intervals"][direction][key] for key in labels), strict=True)
            axes.vlines(x, *bounds, color=color, lw=1.3)
            markers += axes.plot(x, [result[direction][key] for key in labels], "o", color=color, ms=4, clip_on=False)
        axes.set_xticks(range(len(labels)), list(labels.values()))
        axes.set(title=title, ylabel="% of queries")
        axes.grid(axis="y")
        _clamp_y_axis(axes, 100)
        _add_legend(figure, markers, list(results))
        return encode_figure(figure, "svg")


def _clamp_y_axis(axes: Axes, max_value: float) -> None:
    """Limit the y axis to [0, `max_value`], so that its margins show no impossible value."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, 0), min(high, max_value))


def _add_legend(figure: Figure, lines: Sequence[Artist], labels: Sequence[str]) -> None:
    """Extend `figure` with a legend below its axes. Long `labels` keep their end, which distinguishes runs."""
    limit = MAX_LEGEND_CHARACTERS
    labels = [label if len(label) <= limit else f"…{label[1 - limit :]}" for label in labels]
    column_count = max(1, min(len(labels), limit // (max(map(len, labels)) + 5)))
    figure.set_figheight(FIGURE_SIZE_INCHES[1] + 0.18 * math.ceil(len(labels) / column_count))
    figure.legend(lines, labels, loc="outside lower center", ncols=column_count)


def compute_rank_histogram(ranks: np.ndarray) -> dict[str, float]:
    """Compute the percentage of `ranks`, rounded down, in each bin up to that of the largest rank."""
    ranks = np.floor(ranks)
    percentages: dict[str, float] = {}
    low = 1
    for high in (1, 2, 5, 10, 20, 50, 100, 500, None):
        label = f"{low}+" if high is None else str(low) if low == high else f"{low}–{high}"
        percentages[label] = 100 * float(np.mean((ranks >= low) & (ranks <= (high or np.inf))))
        if high is None or high >= max(10, ranks.max()):
            break
        low = high + 1
    return percentages


def draw_rank_histogram(ranks: np.ndarray, title: str) -> bytes:
    histogram = compute_rank_histogram(ranks)
    with use_plot_style():
        figure = Figure(FIGURE_SIZE_INCHES, layout="constrained")
        axes = figure.subplots()
        bars = axes.bar(range(len(histogram)), list(histogram.values()), 0.72, color=SERIES_COLORS[0])
        axes.bar_label(bars, fmt="%.1f", size=7, color=AXIS_COLOR, padding=1.5)
        axes.set_xticks(range(len(histogram)), list(histogram), size=6 if len(histogram) > 7 else 7.5)
        axes.set_title(title, pad=12)  # This leaves space for the label of a bar at 100 %.
        axes.set(xlabel="rank of the best positive", ylabel="% of queries")
        axes.margins(y=0.1)
        _clamp_y_axis(axes, 100)
        axes.tick_params(axis="x", length=0)
        return encode_figure(figure, "svg")
