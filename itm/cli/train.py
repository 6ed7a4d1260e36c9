"""`itm train`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import (
    PATH,
    json_option,
    main,
    print_result,
    with_compute_options,
)
from itm.views import run_text


@main.command()
@click.argument("store", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run to write or continue.")
@click.option(
    "--model",
    help="dmrsn, sgraf, sgr, saf, scan, rcar, vse, or an installed one.  "
    "[default: none but the adapters on a dual encoder's store, else dmrsn]",
)
@click.option(
    "--recipe",
    type=click.Choice(["paper", "fast", "tuned"]),
    help="[default: fast on a dual encoder's store, else paper]",
)
@click.option("--init", type=PATH, metavar="RUN", help="Fine-tune: start from this run's model, weights and recipe.")
@click.option(
    "--epochs", type=click.IntRange(1), metavar="N", help="Instead of the recipe's number. More can be added later."
)
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Pause each model after this many steps.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N")
@click.option("--allow-missing", is_flag=True, help="Train even if some val images or most train images are missing.")
@click.option(
    "--keep-existing", is_flag=True, help="If RUN has other data or settings, rename it to RUN.1 and train a new one."
)
@with_compute_options
@json_option
def train(as_json: bool, **options: Any) -> None:
    """Train on the train split of STORE. The same command resumes it."""
    print_result(pipeline.train(**options), as_json, run_text.format_training)
