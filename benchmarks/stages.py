"""Time the pipeline's stages on generated stores."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row, build_trainer, get_peak_gb, time_call, time_interleaved, write_run, write_store
from itm import pipeline
from itm.device import DeviceConfig
from itm.runs.features import FeatureReader
from itm.store.dataset import Dataset
from itm.training.features import StoredFeatures
from itm.training.sampler import Sampler


def measure_shortlist(hardware: DeviceConfig, size: str) -> Iterator[Row]:
    """Time `evaluate --shortlist 20` with SGR at the paper's size, from opening the store to the metrics.

    `size` is the number of images. "full" is 1,000 images, and also scores all pairs.
    """
    with tempfile.TemporaryDirectory() as directory:
        store, run, count = Path(directory, "store"), Path(directory, "run"), 1000 if size == "full" else int(size)
        write_store(store, {"test": count})
        write_run(run, store)
        start = time.perf_counter()
        scores = pipeline.evaluate(run, shortlist=20, device=str(hardware.device)).scores
        elapsed, memory = time.perf_counter() - start, get_peak_gb(hardware)
        pair_count = sum(int((row > 0).sum()) for row in scores)  # The pairs outside the shortlist are negative.
        yield (
            f"Shortlist of 20, {count:,} x {5 * count:,}",
            f"{elapsed:.0f} s and {memory:.1f} GB, for {pair_count:,} pairs",
        )
        if size == "full":
            reference_seconds = time_call(lambda: pipeline.evaluate(run, device=str(hardware.device)), hardware)
            yield "All of those pairs", f"{reference_seconds:.0f} s: {reference_seconds / elapsed:.1f} x"


def measure_reading(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    """Time shuffled reads without prefetching, and a DMRSN step. The files are in the page cache."""
    with tempfile.TemporaryDirectory() as directory:
        write_store(store := Path(directory, "store"), {"train": 2000}, token_dim=768)
        dataset, trainer = Dataset(store), build_trainer("dmrsn", hardware)
        features = StoredFeatures(FeatureReader(dataset), dataset.split("train"))
        sampler = Sampler(features, trainer.settings, seed=0)
        read_seconds = (
            time_call(lambda: sum(1 for _ in sampler.iterate_batches(0, 20, features, 0, False)), hardware) / 20
        )
        batch = next(sampler.iterate_batches(0, 1, features, 0, False))
        [step] = time_interleaved([lambda: trainer.run_step(batch, 2e-4, warm_up=False)], hardware)
        yield "Shuffled reading, batch 64", f"{1000 * read_seconds:.0f} ms: {read_seconds / step:.1%} of a DMRSN step"


def measure_scaling(hardware: DeviceConfig, image_count: str) -> Iterator[Row]:
    """Measure training's start-up, step and memory on `image_count` images. Small features limit the disk use."""
    with tempfile.TemporaryDirectory() as directory:
        write_store(store := Path(directory, "store"), {"train": int(image_count)}, shape=(36, 64), token_dim=32)
        start = time.perf_counter()
        result = pipeline.train(store, Path(directory, "run"), recipe="fast", max_steps=10, device=str(hardware.device))
        elapsed, step_seconds = time.perf_counter() - start, result["members"][0]["seconds"]
        description = (
            f"start-up {elapsed - step_seconds:.1f} s, {step_seconds / 10:.2f} s a step, {get_peak_gb(hardware):.1f} GB"
        )
        yield f"Training on {int(image_count):,} images", description
