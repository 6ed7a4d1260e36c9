"""Run an experiment and save its metrics.

A saved file contains the rSum of each bootstrap sample. The samples depend only on the split, so experiments can be
compared with paired intervals after their runs are deleted.
"""

import csv
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.claims.experiments import EXPERIMENTS, SIZES, SizeConfig, TrainingConfig
from benchmarks.claims.explanations import measure_word_grounding
from itm import pipeline
from itm.files.writing import write_bytes
from itm.match import get_member_names
from itm.pipeline.demo_run import GRID, format_command
from itm.scenes import build_scenes, write_scenes
from itm.training.configuration import resolve_member
from itm.training.presets import DataSummary

METRICS_DIRECTORY = Path(__file__).with_name("metrics")
DATA_SUMMARY = DataSummary(6000, 30_000, has_boxes=True)
SPLIT_LIST_NAMES = {"train": "trainImages", "val": "devImages", "test": "testImages"}


def get_effective_settings(size: SizeConfig, training: TrainingConfig) -> dict[str, Any]:
    """Return the settings that the model reads, except its default architecture, so equal trainings share a run."""
    name, requested = get_member_names(training.model)[0], size.settings | training.overrides
    member, default = (resolve_member(name, "paper", DATA_SUMMARY, settings) for settings in (requested, {}))
    used, defaults = member.to_flat_dict(), default.to_flat_dict()
    training_keys = {"loss", "warmup_epochs", *member.get_sections()["training"]}
    return {
        key: value
        for key, value in requested.items()
        if key in training_keys or (key in used and defaults.get(key) != used[key])
    }


def format_commands(size: str, name: str) -> list[str]:
    """Return the training command lines of the experiment `name` at `size`."""
    common_arguments = "train", "STORE", "--out", "RUN", "--recipe", "paper"
    return [
        format_command(
            *common_arguments,
            "--model",
            training.model,
            "--seed",
            training.seed,
            settings=get_effective_settings(SIZES[size], training),
        )
        for training in EXPERIMENTS[name]
    ]


def read_saved_metrics(size: str, name: str, metrics_directory: Path = METRICS_DIRECTORY) -> dict[str, Any] | None:
    """Return the saved metrics of the experiment `name` at `size`, or None if they are missing or out of date."""
    path = metrics_directory / size / f"{name}.json"
    metrics = json.loads(path.read_text()) if path.is_file() else None
    return metrics if metrics and metrics["commands"] == format_commands(size, name) else None


@dataclass
class Workspace:
    work_directory: Path  # For the stores and runs.
    flickr8k_directory: Path | None = None
    metrics_directory: Path = METRICS_DIRECTORY
    stores: dict[str, Path] = field(default_factory=dict)  # The extracted stores, by size.

    def run_experiment(self, size: str, name: str) -> None:
        """Run the experiment `name` at `size`, unless its metrics are saved. An interrupted run is resumed."""
        if read_saved_metrics(size, name, self.metrics_directory):
            return
        if size not in self.stores:
            self.stores[size] = self._extract_store(SIZES[size], self.work_directory / size)
        runs, command_lines = [], format_commands(size, name)
        for training, command_line in zip(EXPERIMENTS[name], command_lines, strict=True):
            runs.append(self.work_directory / size / f"{training.model}-{_compute_digest(command_line)}")
            options = {
                "model": training.model,
                "seed": training.seed,
                "settings": get_effective_settings(SIZES[size], training),
            }
            pipeline.train(self.stores[size], runs[-1], recipe="paper", **options)
        evaluation = pipeline.evaluate(runs, split=SIZES[size].split, shortlist=SIZES[size].shortlist)
        metrics = {
            "commands": command_lines,
            "test_set": _compute_digest([evaluation.split.images, evaluation.split.captions]),
            **{key: evaluation.summary[key] for key in ("images", "i2t", "t2i", "rsum")},
        }
        if (size, name) == ("scenes", "demo"):
            metrics["words_on_their_shapes"] = measure_word_grounding(runs[0], SIZES[size].split)
        metrics["draws"] = [round(draw, 1) for draw in evaluation.resampled_recalls.sum((1, 2)).tolist()]
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items())
        write_bytes(self.metrics_directory / size / f"{name}.json", f"{{\n{lines}\n}}\n".encode())

    def _extract_store(self, size: SizeConfig, directory: Path) -> Path:
        if size.dataset == "scenes":
            (image_directory, captions), settings = write_scenes(directory, build_scenes()), GRID
        else:
            assert self.flickr8k_directory is not None
            image_directory, captions, settings = (
                self.flickr8k_directory / "images",
                write_flickr8k_captions(self.flickr8k_directory, size, directory),
                {},
            )
        pipeline.extract_images(
            image_directory, directory / "store", manifest=captions, detector="grid", settings=settings
        )
        pipeline.extract_text(captions, directory / "store")
        return directory / "store"


def write_flickr8k_captions(flickr8k_directory: Path, size: SizeConfig, directory: Path) -> Path:
    """Write a caption file in `directory` with only the images that `size` uses, and return its path."""
    names_by_split = {
        split: (flickr8k_directory / f"Flickr_8k.{file}.txt").read_text().split()
        for split, file in SPLIT_LIST_NAMES.items()
    }
    names_by_split["train"] = names_by_split["train"][:: size.train_stride]
    split_of = {name: split for split in ("train", "val", size.split) for name in names_by_split[split]}
    lines = (
        line.split("\t", 1) for line in (flickr8k_directory / "Flickr8k.token.txt").read_text("utf-8").splitlines()
    )
    pairs = ((key.rpartition("#")[0], caption) for key, caption in lines)
    rows = [(name, caption, split_of[name]) for name, caption in pairs if name in split_of]
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "captions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    return directory / "captions.csv"


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
