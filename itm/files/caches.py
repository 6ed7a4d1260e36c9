"""The locations of the user's caches."""

import os
from pathlib import Path


def get_cache_directory(name: str) -> Path:
    """Return the path of the user's cache `name`, under `$XDG_CACHE_HOME/itm` or `~/.cache/itm`. It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "itm" / name


def get_assets_directory(name: str) -> Path:
    """Return the cache `name` beside the hub's own, so that copying `HF_HOME` to an offline machine includes it."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE).expanduser() / "itm" / name
