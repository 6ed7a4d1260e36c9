"""The command group, and the options and output functions that the commands have in common."""

import functools
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from itm import __version__
from itm.errors import ItmError

PATH = click.Path(path_type=Path)
Command = Callable[..., None]


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


class _CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of registration, not alphabetically.

    def invoke(self, ctx: click.Context) -> Any:
        log = logging.getLogger("itm")
        log.handlers, log.propagate = [_StderrHandler()], False
        log.setLevel(logging.INFO)
        # A caption that the terminal cannot encode must not cause a failure.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except ItmError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            subject = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{subject}{error.strerror or error}.") from error
        except (click.exceptions.Exit, click.Abort):  # These are subclasses of RuntimeError.
            raise
        except RuntimeError as error:
            from itm.device import is_out_of_memory  # This imports torch, which most commands do not need.

            if not is_out_of_memory(error):
                raise
            raise click.ClickException(
                "The GPU ran out of memory. Stop other jobs on it. train and extract-images also accept a smaller "
                "--set batch_size."
            ) from error
        except KeyboardInterrupt:
            click.echo("Stopped. Finished work is saved; the same command resumes it.", err=True)
            ctx.exit(130)
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Train, evaluate and search with image-text matching models. Try `itm demo`."""


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON value.")
image_directory_option = click.option(
    "--photos", type=PATH, metavar="DIR", help="The store's images, if they have moved."
)
store_output_option = click.option(
    "--out", type=PATH, required=True, metavar="STORE", help="The store to write or resume."
)
prune_option = click.option("--prune", is_flag=True, help="Delete the features of removed images and captions.")
allow_missing_option = click.option(
    "--allow-missing", is_flag=True, help="Skip val and test captions whose image is missing."
)
split_option = click.option(
    "--split", "splits", multiple=True, metavar="NAME[=LIST]", help="Put the listed images, or all, in this split."
)


def with_compute_options(command: Command) -> Command:
    """Add --device, --precision, --config and --set. `command` receives `device`, `precision` and `settings`."""

    @click.option("--device", help="cpu, cuda, cuda:N or mps.  [default: the best available]")
    @click.option("--precision", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto")
    @click.option("--config", type=PATH, metavar="F.toml", help="A file of settings.")
    @click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="One setting; overrides --config.")
    @functools.wraps(command)
    def wrapper(config: Path | None, assignments: tuple[str, ...], **options: Any) -> None:
        from itm.config import read_overrides

        command(settings=read_overrides(config, assignments), **options)

    return wrapper


def with_column_options(command: Command) -> Command:
    """Add the flags that describe a caption file's columns. `command` receives `columns` and `names`."""

    @click.option("--image-column", metavar="NAME", help="A table's column of image names, by header, number or path.")
    @click.option("--caption-column", metavar="NAME", help="Its column of captions.")
    @click.option("--wrong-column", metavar="NAME", help="Its column of negative captions, or 'none'.")
    @click.option(
        "--label-column", metavar="NAME", help="Its column of 1 for positives and 0 for negatives, or 'none'."
    )
    @click.option("--split-column", metavar="NAME", help="Its column of splits.")
    @click.option("--group-column", metavar="NAME", help="Its column of the person or object shown, or 'folder'.")
    @click.option("--names", type=PATH, metavar="FILE", help="An image name for each line of the caption file.")
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        roles = ("image", "caption", "wrong", "label", "split", "group")
        column_names = {role: options.pop(f"{role}_column") for role in roles}
        command(columns={role: name for role, name in column_names.items() if name} or None, **options)

    return wrapper


def is_main_process() -> bool:
    """Return False in every process of a torchrun job except the first."""
    return int(os.environ.get("RANK", 0)) == 0 or int(os.environ.get("WORLD_SIZE", 1)) == 1


def print_result(result: Any, as_json: bool, format_text: Callable[[Any], str]) -> None:
    """Print `result` in the main process, as JSON if `as_json` and otherwise with `format_text`."""
    if is_main_process():
        click.echo(json.dumps(result) if as_json else format_text(result))
