"""Download weights from URLs into a cache next to the Hugging Face cache."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import httpx
from huggingface_hub import constants

from itm.errors import ItmError
from itm.extract.hub import compute_url_key, to_portable_reference
from itm.files.caches import get_assets_directory
from itm.files.locking import lock_directory
from itm.files.reading import compute_sha256, read_json
from itm.files.writing import open_atomically, write_json
from itm.progress import create_progress_bar, log

MAX_FILE_BYTES = 2_000_000_000  # The published files are 260 MB.
TIMEOUT_SECONDS = 30  # The maximum time without data.

# Each is a 36-box model. MILVLG's is first, because only it preserves the arithmetic of the papers' Caffe detector.
# None of the authors publishes a hash. A hash would be appended to its URL as #sha256=HASH.
AUTHORS_URLS = (
    "https://awma1-my.sharepoint.com/:u:/g/personal/yuz_l0_tn/EUKhQ3hSRv9JrrW64qpNLSIBGoOjEGCkF8zvgBP9gKax-w?download=1",
    "http://nlp.cs.unc.edu/models/faster_rcnn_from_caffe.pkl",
    "http://nlp.cs.unc.edu/models/faster_rcnn_from_caffe_attr.pkl",
    "https://cdn.huggingface.co/unc-nlp/frcnn-vg-finetuned/pytorch_model.bin",
    "https://s3.amazonaws.com/models.huggingface.co/bert/unc-nlp/frcnn-vg-finetuned/pytorch_model.bin",
)


class _DownloadError(Exception):
    """One URL did not return a valid file."""


def get_published_urls() -> list[str]:
    """Return the mirrors in ITM_BOTTOM_UP_URLS if it is set, otherwise the authors' URLs."""
    return os.environ.get("ITM_BOTTOM_UP_URLS", " ".join(AUTHORS_URLS)).split()


@dataclass(frozen=True)
class Download:
    """A cached file, which has a JSON record next to it."""

    path: Path
    url: str

    @property
    def _record_path(self) -> Path:
        return self.path.with_suffix(".json")

    def write_record(self, failures: Sequence[str]) -> None:
        write_json(
            self._record_path, {"url": redact_url(self.url), "sha256": compute_sha256(self.path), "failures": failures}
        )

    def read_record(self) -> dict[str, Any]:
        """Return the file's `sha256`, and the `failures` of the URLs before it."""
        return dict(read_json(self._record_path))

    def is_cached(self) -> bool:
        """Return True if the file has its record, which is written last."""
        return self.path.is_file() and self._record_path.is_file()


def fetch_first_available(urls: Sequence[str], check: Callable[[Path], object], retry: bool = False) -> Download:
    """Return the first cached file of `urls`, or download the first one for which `check` does not raise.

    If `retry` is True, the URLs before a cached one are requested again.
    """
    directory = get_assets_directory("bottom-up")
    downloads = [Download(directory / compute_url_key(url), url) for url in urls]

    def find_cached_download() -> Download | None:
        return next((download for download in (downloads[:1] if retry else downloads) if download.is_cached()), None)

    # Checked before any write, because the cache may be read-only on a compute node.
    if cached_download := find_cached_download():
        return _verify_download(cached_download)
    failures: list[str] = []
    with lock_directory(directory, wait=True):  # One process of a torchrun job downloads, and all use the same file.
        if cached_download := find_cached_download():
            return _verify_download(cached_download)
        for download in downloads:
            try:
                if download.is_cached():
                    _verify_download(download)
                else:
                    _download_file(download.url, download.path, check)
            except _DownloadError as failure:
                failures.append(f"{redact_url(download.url)}: {failure}")
                continue
            download.write_record(failures)
            return download
    failure_lines = "".join(f"\n  {failure}" for failure in failures)
    raise ItmError(
        f"The bottom-up weights are not in the cache, and could not be downloaded.{failure_lines}\n"
        "For an offline machine, run `itm download --detector bottom-up` on one that is online."
    )


def redact_url(url: str) -> str:
    """Return `url` in a form that is safe to log and store. The authors' URLs contain no token."""
    return url if url in AUTHORS_URLS else to_portable_reference(url)


def _verify_download(download: Download) -> Download:
    if compute_sha256(download.path) != download.read_record().get("sha256"):
        raise ItmError(f"{download.path} has changed since it was downloaded. Delete it, and run the command again.")
    return download


def _download_file(url: str, path: Path, check: Callable[[Path], object]) -> None:
    if constants.HF_HUB_OFFLINE:
        raise _DownloadError("not tried, since HF_HUB_OFFLINE is set")
    if url.endswith(f"#{path.name}"):
        raise _DownloadError("its query was not recorded; pass the full URL to `itm download --weights`")
    log.info(f"Downloading {redact_url(url)}")
    path.with_suffix(".json").unlink(missing_ok=True)  # The stale record of a deleted file.
    with open_atomically(path) as file:
        try:
            _stream_to_file(url, file)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            stage = f"the transfer failed after {file.tell():,} bytes" if file.tell() else "no response"
            raise _DownloadError(f"{stage} ({error or type(error).__name__})") from error
        file.flush()
        digest, expected_digest = compute_sha256(Path(file.name)), url.partition("#sha256=")[2].lower()
        if expected_digest and digest != expected_digest:
            raise _DownloadError(f"its file has the SHA-256 {digest}, but the URL specifies {expected_digest}")
        try:
            check(Path(file.name))
        except ItmError as error:
            raise _DownloadError(str(error).replace(file.name, "its file")) from error
    log.info(f"The file's SHA-256 is {digest}")


def _stream_to_file(url: str, file: BinaryIO) -> None:
    # The client retains cookies across redirects, which a SharePoint link requires.
    with httpx.stream("GET", url, follow_redirects=True, timeout=TIMEOUT_SECONDS) as response:
        if not response.is_success:
            raise _DownloadError(f"the server returned {response.status_code} {response.reason_phrase}")
        size = int(response.headers.get("Content-Length", 0))
        with create_progress_bar("Weights", size // 10**6 or None, "MB") as bar:
            for block in response.iter_bytes():
                if not file.tell() and block.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
                    raise _DownloadError("it returned a web page instead of the file")
                if max(size, file.tell()) > MAX_FILE_BYTES:
                    raise _DownloadError(f"its file exceeds the limit of {MAX_FILE_BYTES:,} bytes for these weights")
                bar.update((file.tell() + len(block)) // 10**6 - file.tell() // 10**6)
                file.write(block)
