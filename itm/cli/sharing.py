"""`itm pack` and `itm push`."""

import functools
from typing import Any

import click

from itm import pipeline
from itm.cli.common import PATH, Command, json_option, main, print_result


def with_evaluation_options(command: Command) -> Command:
    """Add the flags that select the model card's metrics. `command` receives only those that were given."""

    @click.option("--store", type=PATH, help="The store for the model card's metrics.  [default: the run's own]")
    @click.option("--split", help="Its split.  [default: test]")
    @click.option("--folds", type=click.IntRange(1), metavar="N", help="As in evaluate.")
    @click.option("--shortlist", type=click.IntRange(1), metavar="K", help="As in evaluate.")
    @click.option(
        "--evaluate/--no-evaluate", default=None, help="If off, the card has only the val rSum from training."
    )
    @click.option("--device", help="cpu, cuda, cuda:N or mps.  [default: the best available]")
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        command(**{key: value for key, value in options.items() if value is not None})

    return wrapper


@main.command()
@click.argument("run")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A new or empty directory, or an earlier pack.")
@with_evaluation_options
@json_option
def pack(as_json: bool, **options: Any) -> None:
    """Write a run's weights, settings and a model card to a directory for sharing."""
    print_result(pipeline.pack(**options), as_json, _format_pack)


@main.command()
@click.argument("run")
@click.argument("repository", metavar="OWNER/NAME")
@click.option("--public", is_flag=True, help="Let anyone download it.")
@click.option("--replace", is_flag=True, help="Replace the run that is already there.")
@with_evaluation_options
@json_option
def push(as_json: bool, **options: Any) -> None:
    """Pack a run and upload it to the Hugging Face Hub, privately. Commands then accept hf://OWNER/NAME."""
    print_result(pipeline.push(**options), as_json, _format_push)


def _format_pack(result: dict[str, Any]) -> str:
    return (
        f"Packed {result['bytes'] / 1e6:,.2f} MB into {result['pack']}. "
        f"Before you share it, read which training data it contains: {result['card']}"
    )


def _format_push(result: dict[str, Any]) -> str:
    return (
        f"Pushed to {result['model']}, which is {'private' if result['private'] else 'PUBLIC'}. "
        f"This version is {result['model']}@{result['commit']}"
    )
