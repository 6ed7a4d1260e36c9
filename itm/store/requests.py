"""Recognize an extract-text command that has already completed, so that repeating it loads no model or caption file."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from itm import manifests
from itm.errors import ItmError
from itm.files.locking import DirectoryLockedError, lock_directory
from itm.files.reading import compute_stat_signature, is_stat_reliable
from itm.files.walking import list_visible_files
from itm.store.index import Index, Location
from itm.store.text import TextWriter

MAX_RECORDED_REQUESTS = 16


def hash_request(store: Path, input_paths: Sequence[Path], options: object) -> str | None:
    """Return a hash of `options`, of the stat signatures of `input_paths` and of the images in `store`.

    Return None if a change of the inputs might not change the hash.
    """
    reader_paths = sorted(Path(manifests.__file__).parent.glob("*.py"))  # An upgrade may read a file differently.
    signatures, now = [], time.time_ns()
    try:
        for input_path in (*input_paths, *reader_paths):
            for path in sorted(list_visible_files(input_path)) if input_path.is_dir() else [input_path]:
                if not path.is_file() or not is_stat_reliable(status := path.stat(), now):
                    return None
                signatures.append((str(path.absolute()), compute_stat_signature(status)))
        images_version = Index.read(store / "images").content_hash
    except (OSError, ItmError):
        return None
    return _hash_values([Location.from_path(path, store) for path in input_paths], images_version, signatures, options)


def is_request_completed(store: Path, request_hash: str) -> bool:
    """Return whether the request has completed before, and no file in `text/` has changed since."""
    if not Index.read(store / "text").completed_requests:
        return False
    with lock_directory(store / "text"):
        writer = TextWriter(store)
        return (
            _hash_result(request_hash, writer.index) in writer.index.completed_requests
            and not writer.find_corrupt_files()
        )


def record_request(store: Path, request_hash: str) -> None:
    """Record that the request has produced the current `text/`."""
    with suppress(DirectoryLockedError), lock_directory(store / "text"):
        writer = TextWriter(store)
        requests = dict.fromkeys([*writer.index.completed_requests, _hash_result(request_hash, writer.index)])
        writer.index.completed_requests = list(requests)[-MAX_RECORDED_REQUESTS:]
        writer.commit()


def _hash_result(request_hash: str, index: Index) -> str:
    return _hash_values(request_hash, index.content_hash, index.retired, index.extractor, index.provisional)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=repr).encode()).hexdigest()[:32]
