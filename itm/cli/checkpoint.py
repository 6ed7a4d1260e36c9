"""`itm import checkpoint`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import PATH, json_option, print_result
from itm.cli.import_export import features_id_option, import_group


@import_group.command()
@click.argument("file", type=PATH)
@click.option("--vocab", type=PATH, required=True, metavar="F.json", help="The vocabulary that it was trained with.")
@click.option("--out", type=PATH, required=True, metavar="RUN", help="The run to write.")
@features_id_option
@click.option("--regions", type=click.IntRange(1), metavar="N", help="Per image, unless FILE fixes it.  [default: 36]")
@json_option
def checkpoint(as_json: bool, **options: Any) -> None:
    """Convert a published checkpoint of SGR, SAF, SCAN, VSE-infinity or RCAR to a run."""
    template = "{run}: {model} with a BiGRU of {words:,} words, for {shape[0]} x {shape[1]} features"
    print_result(pipeline.import_checkpoint(**options), as_json, template.format_map)
