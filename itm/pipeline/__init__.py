"""One function for each command of `itm`. Each is imported on first use, so that `--help` does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from itm.pipeline.checkpoint_import import import_checkpoint as import_checkpoint
    from itm.pipeline.classification import label as label
    from itm.pipeline.comparison import compare_stores as compare_stores
    from itm.pipeline.demo_run import demo as demo
    from itm.pipeline.downloading import download as download
    from itm.pipeline.embedding import embed as embed
    from itm.pipeline.evaluation import compare as compare
    from itm.pipeline.evaluation import evaluate as evaluate
    from itm.pipeline.evaluation import evaluate_scores as evaluate_scores
    from itm.pipeline.exporting import export as export
    from itm.pipeline.image_extraction import extract_images as extract_images
    from itm.pipeline.importing import import_features as import_features
    from itm.pipeline.inspection import info as info
    from itm.pipeline.scoring import score as score
    from itm.pipeline.searching import load as load
    from itm.pipeline.sharing import pack as pack
    from itm.pipeline.sharing import push as push
    from itm.pipeline.source_removal import forget as forget
    from itm.pipeline.text_extraction import extract_text as extract_text
    from itm.pipeline.training import train as train

_MODULE_NAMES = {
    "extract_images": "image_extraction",
    "extract_text": "text_extraction",
    "train": "training",
    "evaluate": "evaluation",
    "evaluate_scores": "evaluation",
    "compare": "evaluation",
    "import_features": "importing",
    "import_checkpoint": "checkpoint_import",
    "export": "exporting",
    "compare_stores": "comparison",
    "forget": "source_removal",
    "embed": "embedding",
    "load": "searching",
    "score": "scoring",
    "label": "classification",
    "pack": "sharing",
    "push": "sharing",
    "info": "inspection",
    "download": "downloading",
    "demo": "demo_run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # conda's NumPy loads conda's C++ library. PyPI's pyarrow would load the system's, which is too old for torch.
        import_module("numpy")
        return getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
