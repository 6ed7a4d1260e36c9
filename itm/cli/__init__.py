"""The `itm` command. Each subcommand parses its arguments, calls one function of `itm.pipeline`, and prints."""

from importlib import import_module

from itm.cli.common import main

# This is the order of `--help`.
for _module_name in (
    "extract",
    "train",
    "evaluate",
    "search",
    "scoring",
    "sharing",
    "import_export",
    "checkpoint",
    "info",
    "demo",
    "download",
):
    import_module(f"{__name__}.{_module_name}")

__all__ = ["main"]
