"""Leases, which replace locks on file systems without `flock`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from itm.errors import ItmError

LEASE_SECONDS = 30.0


_lease_tokens: dict[Path, str] = {}  # The token of each lease that this process holds, by the lease file's path.


def check_leases(path: Path) -> None:
    """Raise an error if this process has lost its lease on `path` or on a directory above it.

    A suspended process cannot renew its lease, and may resume before its renewal thread notices the loss. The lease
    file is therefore read before every change.
    """
    for lease_path, token in list(_lease_tokens.items()):
        if path.absolute().is_relative_to(lease_path.parent) and not _contains_token(lease_path, token):
            raise ItmError(
                f"The lock on {lease_path.parent} was lost, because it was not renewed for {LEASE_SECONDS:g} seconds "
                "or its file was deleted. Another itm command may be writing there. When that has finished, run this "
                "command again; finished work is kept."
            )


def _contains_token(lease_path: Path, token: str) -> bool:
    try:
        return token.encode() in lease_path.read_bytes()
    except OSError:
        return False


@contextmanager
def acquire_lease(directory: Path, wait: bool) -> Iterator[None]:
    """Hold a lease on `directory`, which a thread renews and which expires `LEASE_SECONDS` after a kill."""
    lease_path, timeout = directory.absolute() / ".lease", -1 if wait else 1.5 * LEASE_SECONDS
    with filelock.SoftFileLease(lease_path, lease_duration=LEASE_SECONDS, timeout=timeout) as lease:
        _lease_tokens[lease_path] = str(lease.token)
        try:
            yield
            if directory.exists():  # The holder may have renamed or deleted the directory.
                check_leases(directory)
        finally:
            del _lease_tokens[lease_path]
