"""One run of extract-images on one image directory."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from itm.extract.image_listing import ImageListing, as_prefixes
from itm.store.image_scan import ImageScan, NewImage
from itm.store.image_sources import ImageSource
from itm.store.images import ImageWriter
from itm.store.index import Location
from itm.store.splits import update_splits


@dataclass(frozen=True)
class DirectorySummary:
    active_count: int  # The active images of the whole store.
    readable_count: int  # The readable images of this directory.
    errors: list[str]  # A message for each of its unreadable files.


class DirectoryExtraction:
    """Call `sync_table`, extract the images that it returns, then call `finish_sync`, all under the lock of `images/`.

    `requested_names` restricts the extraction to those images, unless it is None.
    """

    def __init__(
        self, store: Path, listing: ImageListing, requested_names: Collection[str] | None, prune: bool, workers: int
    ) -> None:
        self.store, self.listing, self.requested_names = store, listing, requested_names
        self.prune, self.workers = prune, workers
        self.source = Location.from_path(listing.directory, store)
        self._is_listing_stale = False

    def sync_table(self) -> list[NewImage]:
        """Record the directory's current images in the store, and return those that have no features."""
        if self._is_listing_stale:
            self.listing = self.listing.list_again()
        self._is_listing_stale = True
        update_splits(self.store)  # Record the digests while the old names still find their images.
        self._writer = writer = ImageWriter(self.store)
        source = ImageSource(writer, self.listing.directory, self.prune, self.listing.is_excluded)
        known_files = source.get_known_files()
        self._scan = ImageScan(self.listing, self.requested_names, known_files, writer.index.mounts, self.workers)
        writer.index.mounts = self._scan.mounts
        source.sync_table(self._scan.table)
        return self._scan.list_new_images(writer.reader.find_missing_digests(self._scan.table))

    def finish_sync(self) -> DirectorySummary:
        """Update the splits, rewrite the stale shards, and summarize the result."""
        listing, table, requested_names = self.listing, self._scan.table, self.requested_names
        writer = self._writer if self._writer.is_current() else ImageWriter(self.store)
        update_splits(
            self.store
        )  # Pruning deletes the thumbnails by which near-duplicates of deleted images are found.
        empty_prefixes = as_prefixes(
            listing.walk.empty_directories
        )  # Each may be the mount point of an unmounted disk.
        writer.rewrite_stale_shards(self.prune, is_protected=lambda name: name.startswith(empty_prefixes))
        errors = self._scan.describe_errors(writer.reader.find_missing_digests(table))
        readable_count = len({*table.names, *(listing.files if requested_names is None else requested_names)}) - len(
            errors
        )
        errors += (
            listing.describe_skipped_files() if requested_names is None else listing.walk.errors_by_directory.values()
        )
        return DirectorySummary(len(writer.reader.names), readable_count, errors)
