"""`itm info`."""

from typing import Any

import click

from itm import pipeline
from itm.cli.common import PATH, json_option, main, print_result, split_option, with_column_options
from itm.views import text


@main.command()
@click.argument("path", type=PATH, metavar="MANIFEST|STORE|RUN")
@split_option
@with_column_options
@click.option("--verify", is_flag=True, help="Check every file of a store against its checksum.")
@json_option
def info(as_json: bool, **options: Any) -> None:
    """Describe a caption file, a store or a run."""
    print_result(pipeline.info(**options), as_json, text.format_info)
