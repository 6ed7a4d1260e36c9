"""Progress reporting on standard error: a bar on a terminal, or else a log line every 30 seconds."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger("itm")


class _LogWriter:
    """A file-like object that logs each update of a tqdm bar as one line."""

    def write(self, text: str) -> None:
        if text.strip():
            log.info(text.strip())

    def flush(self) -> None:
        pass


def create_progress_bar(label: str, total: int | None, unit: str, done: int = 0) -> "tqdm[Any]":
    """Create a progress bar, a context manager with `update(n)`, that counts `unit` from `done` to `total`.

    After a delay it shows `label`, the rate and the remaining time, so that a short operation prints nothing.
    """
    options: dict[str, Any] = {"desc": label, "total": total, "unit": f" {unit}", "initial": done, "smoothing": 0.05}
    if not log.isEnabledFor(logging.INFO):
        return tqdm(disable=True)
    if sys.stderr.isatty():
        return tqdm(**options, delay=1, leave=False, dynamic_ncols=True)
    return tqdm(**options, file=_LogWriter(), delay=10, mininterval=30, maxinterval=60, ncols=0, leave=False)  # type: ignore[call-overload]


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Drop the warnings that are logged in this context."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    log.addFilter(is_error)
    try:
        yield
    finally:
        log.removeFilter(is_error)
