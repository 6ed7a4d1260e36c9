"""The plot style, colors and templates of the explanation plots, the report and the search page."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

from itm.files.outputs import MARKER
from itm.match.registry import ENSEMBLES, MATCHERS

TEXT_COLOR, AXIS_COLOR, GRID_COLOR = "#1d2430", "#5d6675", "#dfe3ea"
SERIES_COLORS = ("#1f5fa8", "#d9730d", "#2f8f6b", "#8a56b0", "#b8384f", "#6b7280")

_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # A caption may contain dollar signs.
    "axes.edgecolor": AXIS_COLOR,
    "axes.labelcolor": AXIS_COLOR,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 8.5,
    "axes.titleweight": "bold",
    "grid.color": GRID_COLOR,
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "xtick.color": AXIS_COLOR,
    "ytick.color": AXIS_COLOR,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "svg.fonttype": "none",  # The viewer then selects a font for each script.
}

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("itm.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def capitalize_model_names(name: str) -> str:
    """Return `name` with each name of a published model in capitals."""
    return re.sub(r"[\w-]+", lambda word: word[0].upper() if word[0] in {*MATCHERS, *ENSEMBLES} else word[0], name)


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the plot style in this context, overriding the user's matplotlibrc."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def encode_figure(figure: Figure, file_format: str, dpi: int = 300) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=file_format, dpi=dpi, metadata={"Creator": MARKER})
    return file.getvalue()
