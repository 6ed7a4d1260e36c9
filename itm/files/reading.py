"""Read the JSON files that itm writes, and detect changes to files."""

import hashlib
import json
import os
import zlib
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from itm.errors import ItmError


def has_keys(path: Path, *keys: str) -> bool:
    """Return whether the JSON file at `path`, which may be missing or truncated, has all `keys` near its start."""
    try:
        with path.open("rb") as file:
            head = file.read(2**16)
    except OSError:
        return False
    return all(f'"{key}":'.encode() in head for key in keys)


def read_stat_signature(path: Path) -> int:
    """Return the stat signature of `path`, a number that changes when the file is written or replaced."""
    return compute_stat_signature(path.stat())


def compute_stat_signature(status: os.stat_result) -> int:
    return zlib.crc32(b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)) + 1


def is_stat_reliable(status: os.stat_result, now: int) -> bool:
    """Return whether `status` is old enough at `now` that any later write changes the file's timestamps."""
    resolution_ns = 2 * 10**9 if status.st_ctime_ns % 10**9 == 0 else 2 * 10**7
    return abs(now - status.st_ctime_ns) >= resolution_ns


def read_json(path: Path) -> Any:
    """Read a JSON file that this program wrote."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ItmError(f"{path} is corrupt ({error}). Restore it from a copy.") from error


def read_record[T](path: Path, kind: type[T], version: int) -> T:
    """Read the JSON file at `path` as the dataclass `kind`, if its format is at most `version`."""
    data = read_json(path)
    if isinstance(data, dict) and data.get("format") not in range(1, version + 1):
        raise ItmError(f"{path} has format {data.get('format')}, and this itm reads up to {version}. Upgrade itm.")
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        raise ItmError(f"{path} is corrupt ({error.errors()[0]['msg']}). Restore it from a copy.") from error


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
