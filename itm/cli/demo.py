"""`itm demo`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import PATH, json_option, main, print_result, with_compute_options
from itm.views import recall_tables


@main.command()
@click.option("--out", type=PATH, default="itm-demo", metavar="DIR", help="The directory for its outputs.")
@with_compute_options
@json_option
def demo(as_json: bool, **options: Any) -> None:
    """Train DMRSN on drawn scenes and explain a match, in a few minutes."""
    from itm.views.samples import draw_sample_explanation, run_sample_search

    evaluation = pipeline.demo(**options)
    print_result(evaluation.summary, as_json, recall_tables.format_evaluation)
    click.echo(f"\n{run_sample_search(evaluation)}", err=as_json)
    click.echo(f"\n{draw_sample_explanation(evaluation, options['out'] / 'explanation.png')}", err=as_json)
