"""Synchronize the index of a searched directory with its images. Nothing is ever written into the directory."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.errors import ItmError, format_count
from itm.extract.image_listing import ImageListing
from itm.patterns import Patterns
from itm.pipeline.image_extraction import ImageJob, load_detector
from itm.progress import log
from itm.store import Extractor, ImageWriter
from itm.store.directory_cache import DirectoryIndex, SharedFeatureCache, collect_garbage_if_due, open_writer
from itm.store.extraction import extract_new_images
from itm.store.image_scan import MAX_SCAN_COUNT, ImageScan, check_listing
from itm.store.index import get_index_signature
from itm.store.tables import ImageTable

MAX_UNTHROTTLED_LISTING_SECONDS = 0.05  # A directory that is listed within this time is listed before every query.
MAX_LISTING_TIME_FRACTION = 0.1  # A larger directory is listed for at most this fraction of the time.
MAX_SYNC_INTERVAL_SECONDS = 3600  # A server collects garbage this often even if its directory never changes.


class DirectorySync:
    """Keeps the cached `store` equal to `directory`, with the features of the extractor from `get_extractor`."""

    def __init__(
        self, directory: Path, exclude: Patterns, get_extractor: Callable[[], Extractor], hardware: DeviceConfig
    ) -> None:
        start_time = time.monotonic()
        listing = ImageListing(directory.resolve(), exclude)
        listing_seconds = time.monotonic() - start_time
        with _show_progress():
            check_listing(listing)  # This comes before any download.
            self.hardware, self.cache = hardware, SharedFeatureCache(get_extractor())
            self.index = DirectoryIndex.from_exclusions(self.cache, listing.directory, listing.exclude)
            self.store = self.index.store
            self._sync(listing)
        self._schedule_listing(listing_seconds)

    def update(self, force: bool = False) -> None:
        """Extract the new and changed images, and remove the deleted ones. `force` disables the throttling."""
        start_time = time.monotonic()
        is_cache_current = (  # Another search may have rewritten the index or a shard.
            start_time < self._next_sync_time
            and get_index_signature(self.store / "images") == self._index_signature
            and all(map(Path.exists, self._shard_paths))
        )
        if is_cache_current and start_time < self._next_listing_time and not force:
            return
        listing = self._listing.list_again()
        listing_seconds = time.monotonic() - start_time
        if not (
            is_cache_current
            and self._listing.is_stat_reliable
            and listing.stat_signatures == self._listing.stat_signatures
        ):
            with _show_progress():
                check_listing(listing)
                self._sync(listing)
        self._schedule_listing(listing_seconds)

    def _schedule_listing(self, listing_seconds: float) -> None:
        delay = listing_seconds * (1 / MAX_LISTING_TIME_FRACTION - 1)
        self._next_listing_time = time.monotonic() + delay if listing_seconds > MAX_UNTHROTTLED_LISTING_SECONDS else 0

    def _sync(self, listing: ImageListing) -> None:
        self.cache.initialize()
        with open_writer(self.store) as writer:
            initial_table = table = self.index.read_table()
            for _ in range(MAX_SCAN_COUNT):
                scan = self._scan_directory(listing, table, writer)
                table = scan.table
                if self._extract_new_images(scan):
                    break
                listing = listing.list_again()
            self._collect_garbage(scan.table, has_changed=table != initial_table)
            missing_digests = self.index.write_shard_list(writer, scan.table)
            self._index_signature = get_index_signature(writer.directory)
        if errors := scan.describe_errors(missing_digests) + listing.describe_skipped_files():
            log.warning(f"Search skips {format_count(len(errors), 'file')}. The first: {errors[0]}")
        if len(missing_digests) == len(scan.table.names):
            raise ItmError(f"None of the images under {listing.directory} could be read.")
        self._listing = scan.listing
        self._shard_paths = [self.cache.store / "images" / entry.file for entry in writer.index.shards]
        self._next_sync_time = time.monotonic() + MAX_SYNC_INTERVAL_SECONDS

    def _scan_directory(self, listing: ImageListing, old_table: ImageTable | None, writer: ImageWriter) -> ImageScan:
        """Hash the files of `listing` that have changed since `old_table`, and write the new table."""
        cached_files = old_table.to_files() if old_table else self.index.read_known_files()
        scan = ImageScan(listing, None, cached_files, writer.index.mounts, ImageJob().workers, keeps_unreadable=False)
        writer.index.mounts = scan.mounts
        if scan.table != old_table:
            self.index.write_table(writer, scan.table)
        return scan

    def _collect_garbage(self, table: ImageTable, has_changed: bool) -> None:
        """Remove the images deleted from this directory from its other indexes, which may never be searched again."""
        digests_by_name = dict(zip(table.names, table.digests, strict=True))
        for index in self.index.list_overlapping_indexes():
            has_changed |= index.remove_deleted_images(self.index.directory, digests_by_name)
        if has_changed:
            self.cache.collect_garbage()
        collect_garbage_if_due(self.index)

    def _extract_new_images(self, scan: ImageScan) -> bool:
        """Return whether every new image still had the content that `scan` hashed."""
        cache = self.cache
        if not scan.list_new_images(scan.table.find_missing_digests(cache.read_digests())):
            return True
        with open_writer(cache.store) as writer:  # Another search may have extracted some of them meanwhile.
            if not (new_images := scan.list_new_images(scan.table.find_missing_digests(cache.read_digests(writer)))):
                return True
            log.info(
                f"Indexing {format_count(len(new_images), 'image')} of {scan.listing.directory} into {cache.store}."
            )
            detector, extractor = load_detector(cache.extractor, self.hardware, {})
            if extractor.fingerprint != cache.extractor.fingerprint:
                raise ItmError(
                    f"The weights at {extractor.weights} differ from those of {cache.extractor}. Restore them."
                )
            if forecast := detector.describe_time_estimate(len(new_images)):
                log.warning(forecast)
            new_images = [replace(image, name=image.digest) for image in new_images]
            extracted_count = extract_new_images(
                new_images, detector, cache.store, None, ProcessGroup(), **vars(ImageJob())
            )
            cache.merge_small_shards(ImageWriter(cache.store))
        return extracted_count == len(new_images)


@contextmanager
def _show_progress() -> Iterator[None]:
    """Log to standard error if the program has not configured logging, since indexing can take an hour."""
    handler, level = logging.StreamHandler(), log.level
    if not log.hasHandlers() and level == logging.NOTSET:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
