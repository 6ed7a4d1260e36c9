"""The recipes. Each is a function that returns the settings in which it differs from the components' defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ADAPTER_LOSS_SETTINGS = {"temperature": 0.014}  # Close to the temperature of a dual encoder's own training.


@dataclass(frozen=True)
class DataSummary:
    """What a recipe may know about the training data."""

    image_count: int
    caption_count: int
    has_boxes: bool = False
    is_dual: bool = False  # The features are a dual encoder's.


def get_paper_preset(data: DataSummary, is_composable: bool) -> dict[str, Any]:
    """Train as published. A scorer's `paper_recipe` adds its own schedule."""
    # The miner's warm-up ends by itself. A small data set gets more epochs, since it can take 2,000 steps.
    return {"miner.warmup_epochs": min(40, max(10, round(2000 * 128 / data.caption_count)))}


def get_fast_preset(data: DataSummary, is_composable: bool) -> dict[str, Any]:
    """Train small towers with InfoNCE, and make the scorer one term of a weighted sum."""
    captions_together = min(3, max(1, round(data.caption_count / data.image_count)))
    sizes = {"width": 256, "phrase_share": 0.375, "dropout": 0.15}
    scorer = sizes | {"node_width": 64, "queries": "words"} if is_composable else {}  # A `Matcher` keeps its own sizes.
    return {
        **{f"encoder.{key}": value for key, value in sizes.items()},
        **{f"scorer.{key}": value for key, value in scorer.items()},
        "loss": "infonce",
        "miner": "coarse",
        "training.epochs": 3 if data.is_dual else 6,  # More epochs would only overfit a small data set.
        "training.batch_size": 128 * captions_together,
        "training.captions_together": captions_together,
        "training.drop_regions": 1 / 3,
        "training.learning_rate": 2e-3,
        "training.lr_warmup_epochs": 0.3,
        "training.decay_every": 0,
        "training.weight_decay": 0.05,
    }


def get_tuned_preset(data: DataSummary, is_composable: bool) -> dict[str, Any]:
    """Keep the scorer as the full score, on the `fast` recipe's towers. `docs/results.md` has the ablations."""
    preset = {key: value for key, value in get_fast_preset(data, is_composable).items() if key != "miner"}
    preset |= {"training.epochs": 10, "training.learning_rate": 3e-3, "training.drop_regions": 0.0}
    scorer = {"node_width": 32, "dropout": 0.3, "cosine_start": True, "reasoning_rate": 0.15} if is_composable else {}
    return preset | {"towers": True, "encoder.dropout": 0.3} | {f"scorer.{key}": value for key, value in scorer.items()}


PRESETS: dict[str, Callable[[DataSummary, bool], dict[str, Any]]] = {
    "paper": get_paper_preset,
    "fast": get_fast_preset,
    "tuned": get_tuned_preset,
}
