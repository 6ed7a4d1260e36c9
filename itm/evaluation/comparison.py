"""Compare methods on one test set, by their means over seeds."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from itm.errors import ItmError
from itm.evaluation.benchmark import Benchmark, Evaluation
from itm.evaluation.methods import Method, Source
from itm.evaluation.score_files import ScoreFile
from itm.evaluation.statistics import RunSample, aggregate_metrics, estimate_difference
from itm.runs.model import Model

METRIC_KEYS = ("i2t", "t2i", "rsum", "accuracy", "whole", "eccv", "cxc")  # These are averaged over seeds.


def find_matching_benchmark(
    reference: Benchmark, model: Model, build_benchmark: Callable[[Path], Benchmark]
) -> Benchmark:
    """Return the test set of `reference` in the store of `model`, whose features may differ, or else `reference`."""
    with suppress(ItmError):
        candidate = build_benchmark(model.find_training_store())
        if _has_same_test_set(reference, candidate):
            return candidate
    try:
        model.open_reader(reference.dataset)
    except ItmError as error:
        raise ItmError(
            f"One table needs one test set, and {model.path} has no store with the {reference.split.name} images and "
            f"captions of {reference.dataset.path}, in their order. {error}"
        ) from error
    return reference


def _has_same_test_set(first: Benchmark, second: Benchmark) -> bool:
    def describe_images(benchmark: Benchmark) -> list[str]:
        if is_imported:  # Imported features have no digest of the image's content.
            return [Path(name).stem for name in benchmark.split.images]
        return list(map(benchmark.dataset.images.get_digest, benchmark.split.images))

    extractors = (benchmark.dataset.images.index.extractor for benchmark in (first, second))
    is_imported = any(extractor and extractor.imported for extractor in extractors)
    return (
        first.split.captions == second.split.captions
        and np.array_equal(first.split.caption_image_indices, second.split.caption_image_indices)
        and np.array_equal(first.split.groups, second.split.groups)
        and describe_images(first) == describe_images(second)
    )


def compare_methods(
    methods: Sequence[Method],
    sources: Sequence[Source],
    benchmarks: Sequence[Benchmark],
    callback: Callable[[Evaluation], object] | None = None,
) -> dict[str, Any]:
    """Evaluate each of `sources` on its item of `benchmarks`, and return what `--each --json` prints.

    `callback` receives each evaluation before its score matrix is freed.
    """
    runs, samples = [], []
    for source, benchmark in zip(sources, benchmarks, strict=True):
        evaluation = benchmark.evaluate_file(source) if isinstance(source, ScoreFile) else benchmark.evaluate([source])
        runs.append({"run": str(source.path), **evaluation.summary})
        samples.append(RunSample(evaluation.summary["rsum"], evaluation.resampled_recalls.sum((1, 2))))
        if callback:
            callback(evaluation)
        del evaluation  # This frees its matrix before the next one is allocated.
    summaries = [_summarize_method(method, runs) for method in methods]
    differences = [
        {"run": runs[method.run_indices[0]]["run"], **_describe_difference(method, methods[0], samples)}
        for method in methods[1:]
    ]
    seeds = [summary for summary in summaries if summary["std"]]
    return {"runs": runs, "methods": summaries, "seeds": seeds, "differences": differences}


def _summarize_method(method: Method, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    method_runs = [runs[index] for index in method.run_indices]
    metrics = [{key: run[key] for key in METRIC_KEYS if key in run} for run in method_runs]
    return {
        "name": method.name,
        "runs": [run["run"] for run in method_runs],
        "mean": aggregate_metrics(metrics),
        "std": aggregate_metrics(metrics, torch.std) if len(metrics) > 1 else None,
        "covers_seeds": method.covers_seeds,
    }


def _describe_difference(method: Method, baseline: Method, samples: Sequence[RunSample]) -> dict[str, Any]:
    difference, (low, high) = estimate_difference(
        [samples[index] for index in method.run_indices], [samples[index] for index in baseline.run_indices]
    )
    covers_seeds = method.covers_seeds and baseline.covers_seeds
    return {
        "method": method.name,
        "against": baseline.name,
        "rsum": difference,
        "interval": [low, high],
        "significant": not low <= 0 <= high if covers_seeds else None,
    }
