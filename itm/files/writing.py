"""Write files atomically."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from itm.errors import ItmError
from itm.files.leases import check_leases

PARTIAL_SUFFIX = ".itm.partial"


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = "Free some space" if is_disk_full else "Make the directory writable or choose another"
        raise ItmError(
            f"Cannot write {path}: {error.strerror or error}. "
            f"{hint}, then run the command again; finished work is kept."
        ) from error


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file beside `path`. If the block succeeds, sync the file and rename it to `path`."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_leases(path)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # The rename must be durable before any file refers to this one.
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network disks cannot sync a directory.
                raise
        finally:
            os.close(descriptor)


def create_private_directory(directory: Path) -> Path:
    """Create `directory` if it is missing, and remove the permissions of other users."""
    with report_write_errors(directory):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if directory.stat().st_mode & 0o077:
            directory.chmod(0o700)
    return directory


def append_bytes(path: Path, data: bytes) -> None:
    check_leases(path)
    with report_write_errors(path), path.open("ab") as file:
        file.write(data)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with open_atomically(path) as file:
        file.write(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n")
