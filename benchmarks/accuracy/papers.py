"""The full schedule of the `paper` recipe, with every model reduced equally so that one core can train it."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from itm import pipeline
from itm.match import get_scorer_class
from itm.runs.run import Run

MODELS = {"sgr": "SGR", "dmrsn": "DMRSN", "saf": "SAF", "vse": "VSE∞", "scan": "SCAN t-i", "rcar": "RCAR t-i"}
REDUCED_SETTINGS = {"epochs": 8, "warmup_epochs": 2, "batch_size": 32, "width": 256, "learning_rate": 8e-4}
NODE_WIDTH = 64
SCAN_OVERRIDES = {"margin": 0.1}  # The default margin limits SCAN's recall.


def train_reduced_model(store: Path, run: Path, model: str, **overrides: object) -> None:
    node_settings = {"node_width": NODE_WIDTH} if hasattr(get_scorer_class(model).Settings, "node_width") else {}
    feature_settings = {} if model == "vse" else {"standardise": False}  # The results page was measured without it.
    pipeline.train(
        store,
        run,
        model=model,
        recipe="paper",
        settings=REDUCED_SETTINGS | node_settings | feature_settings | overrides,
    )


def read_curves(run: Path) -> dict[str, list]:
    """Return the rSum on `val` for each epoch of `run`, and the mean hinge loss per caption for each quarter epoch."""
    records, losses_by_quarter = Run(run).read_metrics(), defaultdict(list)
    for record in records:
        if "loss" in record:
            losses_by_quarter[math.ceil(4 * record["epoch"]) / 4].append(record["loss"])
    return {
        "val": [(record["epoch"], record["val"]["rsum"]) for record in records if "val" in record],
        "loss": [(epoch, fmean(losses)) for epoch, losses in losses_by_quarter.items()],
    }
