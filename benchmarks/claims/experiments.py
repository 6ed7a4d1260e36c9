"""The experiments, their sizes, and the comparisons between them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from itm.config import read_overrides
from itm.pipeline.demo_run import SMALL_MODEL_SETTINGS

TUNED_SETTINGS = read_overrides(Path(__file__).parents[2] / "configs" / "tuned.toml", [])


@dataclass(frozen=True)
class TrainingConfig:
    model: str
    overrides: dict[str, Any] = field(default_factory=dict)  # Applied on top of the size's settings.
    seed: int = 0


@dataclass(frozen=True)
class Comparison:
    """The mean rSum of the experiments in `treatment`, compared with that of `baseline`."""

    label: str
    treatment: tuple[str, ...]
    baseline: tuple[str, ...]


@dataclass(frozen=True)
class SizeConfig:
    """A dataset, and settings that reduce every model equally on it. A model ignores unsupported settings."""

    dataset: Literal["scenes", "flickr8k"]
    split: str  # The evaluation split.
    settings: dict[str, Any]
    comparisons: tuple[Comparison, ...] = ()
    extra_experiments: tuple[str, ...] = ()  # Experiments that are in no comparison.
    train_stride: int = 1  # Training uses every nth image.
    shortlist: int | None = None  # For evaluation.


CELLS = ("rrc", "src", "ggc", "lrc")
SEEDS = (0, 1, 2)
COMPONENTS = {
    **{cell: (cell.upper(), {"cells": ",".join(c for c in CELLS if c != cell)}) for cell in ("src", "lrc", "ggc")},
    "boxes": ("Box encoding", {"box_encoding": False}),
    "regulariser": ("Regularizer", {"regulariser": 0}),
    "phrases": ("Phrase convolutions", {"phrase_share": 1 / 64}),  # The minimum width is one or two channels.
}
TECHNIQUES = {
    "towers": ("Towers instead of the papers' encoders", {"towers": False, "standardise": True, "encoder_loss": True}),
    "cca": ("CCA initialization", {"cca_start": False}),
    "scales": ("Scales of the towers' two losses", {"global_scale": 1, "alignment_scale": 1}),
    "sharpness": ("Lower attention temperature", {"sharpness": 9}),
    "cosine-start": ("Cosine initialization", {"cosine_start": False}),
    "slow-reasoning": ("Lower learning rate for the reasoning layers", {"reasoning_rate": 1}),
    "reasoning": ("Training the reasoning layers", {"reasoning_rate": 0}),
    "infonce": ("InfoNCE instead of the hinge loss on the matcher's score", {"loss": "hinge"}),
    "dropping": ("Region dropout", {"drop_regions": 0}),
    "cosine-decay": ("Cosine decay with weight decay instead of step decay", {"decay_every": 3, "weight_decay": 0}),
}

# An experiment is one training run, or several that are scored as an ensemble.
EXPERIMENTS: dict[str, tuple[TrainingConfig, ...]] = {
    "demo": (TrainingConfig("dmrsn", SMALL_MODEL_SETTINGS),),
    **{f"{model}-{seed}": (TrainingConfig(model, seed=seed),) for seed in SEEDS for model in ("dmrsn", "sgr")},
    **{
        f"without-{key}": (TrainingConfig("dmrsn", overrides),)
        for key, (_, overrides) in (COMPONENTS | TECHNIQUES).items()
    },
    "dmrsn-regions": (TrainingConfig("dmrsn", {"queries": "regions"}),),
    "dmrsn-ensemble": tuple(TrainingConfig("dmrsn", {"queries": queries}) for queries in ("regions", "words")),
    "sgraf-bigru": (TrainingConfig("sgraf", {"text": "bigru"}),),
    **{f"{model}-tuned": (TrainingConfig(model, TUNED_SETTINGS),) for model in ("dmrsn", "sgraf")},
    "dmrsn-tuned-unmoved": (TrainingConfig("dmrsn", TUNED_SETTINGS | {"reasoning_rate": 0}),),
}


def list_seed_experiments(model: str) -> tuple[str, ...]:
    return tuple(f"{model}-{seed}" for seed in SEEDS)


def build_ablations(full_model: tuple[str, ...], variants: dict[str, tuple[str, Any]]) -> tuple[Comparison, ...]:
    return tuple(Comparison(label, full_model, (f"without-{key}",)) for key, (label, _) in variants.items())


ENSEMBLE_COMPARISON = Comparison(
    "Ensemble of DMRSN's two directions, over SGRAF with a BiGRU", ("dmrsn-ensemble",), ("sgraf-bigru",)
)
SINGLE_MODEL_COMPARISONS = (
    Comparison(
        "DMRSN with words as the queries, over SGR", list_seed_experiments("dmrsn"), list_seed_experiments("sgr")
    ),
    Comparison("DMRSN with regions as the queries, over SGR", ("dmrsn-regions",), list_seed_experiments("sgr")),
)
REASONING_COMPARISON = Comparison("Training the reasoning layers", ("dmrsn-tuned",), ("dmrsn-tuned-unmoved",))
COMPONENT_ABLATIONS = build_ablations(list_seed_experiments("dmrsn"), COMPONENTS)
TECHNIQUE_ABLATIONS = build_ablations(("dmrsn-0",), TECHNIQUES)

# Every model has the same schedule. With the papers' schedules, DMRSN's learning rate would decay first.
FLICKR8K_SETTINGS = {
    "width": 128,
    "node_width": 32,
    "phrase_share": 0.5,
    "queries": "words",
    "batch_size": 32,
    "captions_together": 2,
    "learning_rate": 8e-4,
    "epochs": 6,
    "warmup_epochs": 2,
    "decay_every": 4,
    "standardise": False,
}
# The scenes use only the hinge loss, and stop before recall saturates, which would hide differences. SGR and SAF read
# no boxes, so the scenes would be an unfair test of them.
SCENE_SETTINGS = {key: value for key, value in SMALL_MODEL_SETTINGS.items() if key != "encoder_loss"} | {"epochs": 16}
# The small size is for choosing settings, so it never reads the test split.
SMALL_SETTINGS = TUNED_SETTINGS | {"queries": "words", "width": 128, "batch_size": 96, "epochs": 4}
SIZES = {
    "scenes": SizeConfig("scenes", "test", SCENE_SETTINGS, COMPONENT_ABLATIONS, ("demo",)),
    "small": SizeConfig("flickr8k", "val", SMALL_SETTINGS, TECHNIQUE_ABLATIONS, train_stride=3, shortlist=16),
    "full": SizeConfig(
        "flickr8k",
        "test",
        FLICKR8K_SETTINGS,
        (ENSEMBLE_COMPARISON, *SINGLE_MODEL_COMPARISONS, *COMPONENT_ABLATIONS, REASONING_COMPARISON),
        ("sgraf-tuned",),
        shortlist=50,
    ),
}


def list_planned_experiments(size: str) -> list[str]:
    """Return the names of the experiments of `size`, in execution order."""
    compared_names = (
        name for comparison in SIZES[size].comparisons for name in comparison.treatment + comparison.baseline
    )
    return list(dict.fromkeys([*compared_names, *SIZES[size].extra_experiments]))
