"""Lock a directory for writing."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from itm.errors import ItmError
from itm.files.leases import acquire_lease
from itm.files.writing import PARTIAL_SUFFIX, report_write_errors


class DirectoryLockedError(ItmError):
    """Another process holds the directory's lock."""


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Lock `directory` for writing, and delete the partial files that a killed writer left in it.

    If another process holds the lock, raise `DirectoryLockedError`, or block if `wait` is true. On a file system
    without `flock` the lock is a lease, and every write through this module fails once that lease is lost.
    """
    with ExitStack() as stack:
        with report_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            try:
                try:
                    timeout = -1 if wait else 0
                    stack.enter_context(filelock.FileLock(directory / ".lock", timeout, fallback_to_soft=False))
                except OSError as error:
                    if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                        raise
                    stack.enter_context(acquire_lease(directory, wait))
            except filelock.Timeout:
                raise DirectoryLockedError(
                    f"Another itm command is writing {directory}. Wait for it to end, or write elsewhere."
                ) from None
        for partial_path in directory.rglob(f".*.[0-9]*{PARTIAL_SUFFIX}"):
            has_own_lock = any((partial_path.parent / name).exists() for name in (".lock", ".lease"))
            if partial_path.parent == directory or not has_own_lock:
                partial_path.unlink(missing_ok=True)
        yield
