"""Render the claims section of `docs/results.md` from the saved metrics. Run this module to print it."""

from pathlib import Path
from statistics import fmean

import jinja2
import numpy as np

from benchmarks.accuracy.measures import format_gain
from benchmarks.claims import experiments
from benchmarks.claims.experiments import Comparison
from benchmarks.claims.running import METRICS_DIRECTORY, read_saved_metrics

NOT_RUN = "not run"


def compute_comparison(size: str, comparison: Comparison, metrics_directory: Path = METRICS_DIRECTORY) -> dict | None:
    """Return the rSum gain of `comparison` at `size` with its paired 95 % interval, or None if a run is missing."""
    treatment, baseline = (
        [read_saved_metrics(size, name, metrics_directory) for name in names]
        for names in (comparison.treatment, comparison.baseline)
    )
    if not all(treatment + baseline):
        return None
    if len({metrics["test_set"] for metrics in treatment + baseline}) > 1:
        raise ValueError(f"{metrics_directory / size} contains metrics of different test sets. Delete the older files.")
    draws = np.mean([metrics["draws"] for metrics in treatment], axis=0) - np.mean(
        [metrics["draws"] for metrics in baseline], axis=0
    )
    rsum = fmean(metrics["rsum"] for metrics in treatment) - fmean(metrics["rsum"] for metrics in baseline)
    return {"gain": rsum, "interval": np.quantile(draws, [0.025, 0.975]).tolist()}


def render_section(metrics_directory: Path = METRICS_DIRECTORY) -> str:
    def format_comparison(size: str, comparison: Comparison) -> str:
        return (
            format_gain(difference)
            if (difference := compute_comparison(size, comparison, metrics_directory))
            else NOT_RUN
        )

    def format_rsums(size: str, *names: str) -> str:
        return ", ".join(
            f"{metrics['rsum']:.1f}" if (metrics := read_saved_metrics(size, name, metrics_directory)) else NOT_RUN
            for name in names
        )

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    template = environment.from_string(Path(__file__).with_name("section.md.j2").read_text("utf-8"))
    return template.render(
        experiments=experiments,
        demo=read_saved_metrics("scenes", "demo", metrics_directory),
        format_comparison=format_comparison,
        format_rsums=format_rsums,
    )


if __name__ == "__main__":
    print(render_section(), end="")
