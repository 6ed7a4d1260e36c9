"""Resolves a model's path or Hub name to a local directory."""

from os import PathLike, fspath
from pathlib import Path

from itm.runs.hub import Repository, download, is_hub_name


def resolve_model_path(name: str | PathLike[str]) -> Path:
    """Return `name` as a path, or the download directory if it is a Hub name."""
    if not is_hub_name(fspath(name)):
        return Path(name)
    from itm.runs.packing import check_download  # It imports torch, which `itm info` on a store avoids.

    return download(Repository.parse(fspath(name)), check_download)
