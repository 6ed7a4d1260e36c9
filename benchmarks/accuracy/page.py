"""Render `docs/results.md` and its plots from the experiments' metrics and `results.md.j2`."""

from collections.abc import Callable
from pathlib import Path

import jinja2

from benchmarks.accuracy import experiments, measures, papers
from benchmarks.accuracy.experiments import Workspace
from benchmarks.claims.page import render_section
from itm.views import charts

CURVE_TITLES = {"val": "rSum on val", "loss": "Hinge loss of a caption"}


def format_recalls(metrics: dict) -> str:
    cells = [metrics[direction][f"r{k}"] for direction in ("i2t", "t2i") for k in (1, 5, 10)]
    return " | ".join(f"{value:.1f}" for value in [*cells, metrics["rsum"]])


def render_page(get_result: Callable[[str], dict]) -> str:
    """Render the page, where `get_result(name)` returns the metrics of an experiment."""
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    return environment.from_string(Path(__file__).with_name("results.md.j2").read_text("utf-8")).render(
        get_result=get_result,
        format_recalls=format_recalls,
        render_claims=render_section,
        format_gain=measures.format_gain,
        experiments=experiments,
        measures=measures,
        papers=papers,
    )


def write_page(workspace: Workspace, docs_directory: Path) -> None:
    (docs_directory / "results.md").write_text(render_page(workspace.get_or_run_experiment), "utf-8")
    for key, title in CURVE_TITLES.items():
        series = {
            name: workspace.get_or_run_experiment(f"paper-{model}")["curves"][key]
            for model, name in papers.MODELS.items()
        }
        (docs_directory / f"paper-{key}.svg").write_bytes(charts.curves(series, title))
