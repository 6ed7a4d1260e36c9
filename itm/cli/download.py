"""`itm download`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import json_option, main, print_result
from itm.errors import ItmError


@main.command()
@click.argument("models", nargs=-1, metavar="[RUN|STORE]...")
@click.option("--detector", "detectors", multiple=True, help="This detector's weights, and its text encoder.")
@click.option("--weights", metavar="NAME_OR_URL", help="Other weights for that detector.")
@click.option("--encoder", metavar="NAME", help="Another text encoder.")
@json_option
def download(as_json: bool, **options: Any) -> None:
    """Download the pretrained models, so that every command works offline.

    By default, these are the models that the commands use with no flags. For a run or a store, they are the exact
    revisions that it was built with.
    """
    result = pipeline.download(**options)
    print_result(result, as_json, lambda result: f"Ready for offline use: {', '.join(result['ready']) or 'nothing'}")
    if result["failed"]:
        raise ItmError(f"Could not fetch {', '.join(result['failed'])}; the reasons are above.")
