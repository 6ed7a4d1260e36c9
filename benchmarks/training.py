"""`itm train` as a whole command, on a generated store. The times are from the run's `metrics.jsonl`."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.commands import ITM, list_warning_rows, run_python
from benchmarks.common import FLICKR30K, MODELS, Row, resolve_paper_member, write_store
from itm.device import DeviceConfig
from itm.runs.run import Run
from itm.training.job import MIN_COMPILED_STEPS


@dataclass(frozen=True)
class Workload:
    description: str
    image_counts: dict[str, int]
    feature_shape: tuple[int, int]
    token_dim: int
    epoch_count: int
    settings: tuple[str, ...]


PAPER_WORKLOAD = Workload(
    f"on BERT, with `--set compile=true` (the default from {MIN_COMPILED_STEPS:,} steps)",
    {"train": 4000, "val": 1000},
    (36, 2048),
    768,
    5,
    ("compile=true",),
)
SMALL_WORKLOAD = Workload(
    "at reduced sizes", {"train": 48, "val": 8}, (6, 32), 16, 3, ("width=16", "node_width=4", "batch_size=8")
)


class TrainingTimes(NamedTuple):
    step_seconds: float
    validation_seconds: float  # With the checkpoint.


def compute_training_times(records: list[dict[str, Any]]) -> TrainingTimes:
    """Return the medians over `records` of three or more epochs. The first epoch, which compiles, is excluded."""
    validation_indices = [index for index, record in enumerate(records) if "val" in record]
    step_seconds = median(
        (end["seconds"] - start["seconds"]) / (end["step"] - start["step"])
        for start, end in pairwise(records[validation_indices[0] :])
        if "loss" in start and "loss" in end
    )
    # A checkpoint follows its validation record, so the interval extends to the next loss record, less its steps.
    intervals = [(records[index - 1], records[index + 1]) for index in validation_indices[1:-1]]
    validation_seconds = median(
        end["seconds"] - start["seconds"] - step_seconds * (end["step"] - start["step"]) for start, end in intervals
    )
    return TrainingTimes(step_seconds, validation_seconds)


def compute_schedule_seconds(times: TrainingTimes, step_count: int, epoch_count: int) -> float:
    return step_count * times.step_seconds + epoch_count * times.validation_seconds


def describe_flickr30k_schedule(name: str, times: TrainingTimes, startup_seconds: float) -> Row:
    settings = resolve_paper_member(name).training
    step_count = settings.epochs * math.ceil(FLICKR30K.caption_count / settings.batch_size)
    minutes = (startup_seconds + compute_schedule_seconds(times, step_count, settings.epochs)) / 60
    return (
        f"The `paper` schedule of {name} at Flickr30K's size",
        f"{minutes:.1f} min, calculated for {step_count:,} steps, {settings.epochs} validations and the start-up above",
    )


def measure_training(hardware: DeviceConfig, only_model: str) -> Iterator[Row]:
    """Train each model, or `only_model`. The start-up is all time beyond the steady state, including compilation."""
    workload = PAPER_WORKLOAD if hardware.device.type == "cuda" else SMALL_WORKLOAD
    flags = ["--epochs", workload.epoch_count, "--device", hardware.device]
    flags += [f"--set={setting}" for setting in workload.settings]
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store")
        write_store(store, workload.image_counts, workload.feature_shape, workload.token_dim)
        for name in [only_model] if only_model else MODELS:
            run = Run(Path(directory, name))
            result = run_python(*ITM, "train", store, "--out", run.path, "--model", name, *flags)
            records = run.read_metrics()
            times = compute_training_times(records)
            startup = result.seconds - compute_schedule_seconds(times, records[-1]["step"], workload.epoch_count)
            yield (
                f"`train --model {name}` {workload.description}",
                f"{1000 * times.step_seconds:.1f} ms a step, {times.validation_seconds:.2f} s a validation and "
                f"checkpoint, {startup:.0f} s of start-up; {result.seconds:.0f} s in all",
            )
            if name == "dmrsn" and workload is PAPER_WORKLOAD:
                yield describe_flickr30k_schedule(name, times, startup)
            yield from list_warning_rows(name, result)
