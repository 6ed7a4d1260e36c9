"""Image-text matching, from images and captions to a trained, evaluated and searchable model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from itm.errors import ItmError

if TYPE_CHECKING:
    from itm import testing as testing
    from itm.library.dataset import FeatureDataset, PairBatch
    from itm.library.module import load_module
    from itm.pipeline.evaluation import evaluate_scores
    from itm.pipeline.searching import load
    from itm.search import Hits, PairExplanation, Searcher
    from itm.views.explanation_plot import draw

__all__ = [
    "FeatureDataset",
    "Hits",
    "ItmError",
    "PairBatch",
    "PairExplanation",
    "Searcher",
    "draw",
    "evaluate_scores",
    "load",
    "load_module",
]

__version__ = "0.4.0"

# The module that defines each name. It is imported on first use, because it imports torch.
_MODULE_NAMES = {
    "load": "pipeline.searching",
    "evaluate_scores": "pipeline",
    "Searcher": "search",
    "PairExplanation": "search",
    "Hits": "search",
    "draw": "views.explanation_plot",
    "FeatureDataset": "library.dataset",
    "PairBatch": "library.dataset",
    "load_module": "library.module",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("pipeline", "testing"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
