"""`index.json`: the list of the files in `images/` or `text/`, and their extractor.

Replacing the index is the one step that changes a store. A file that it does not list is not part of the store.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StringConstraints, TypeAdapter

from itm.errors import ItmError
from itm.files.reading import compute_stat_signature, has_keys, read_record
from itm.files.writing import write_json
from itm.store.migrations import derive_store_id

FORMAT = 4


@dataclass(frozen=True)
class Extractor:
    """The model that extracted some features. Features mix only if `kind`, `fingerprint` and `settings` are equal."""

    kind: str  # a detector, "bert", or "imported"
    fingerprint: str | None = None  # the hash of the weights; for imported features, the user's --features-id
    settings: dict[str, Any] = field(default_factory=dict)
    weights: str | None = field(default=None, compare=False)  # The path, URL or Hub name from which to load them again.
    revision: str | None = field(default=None, compare=False)

    @property
    def imported(self) -> bool:
        return self.kind == "imported"

    def has_other_weights(self, weights: str | None) -> bool:
        """Return whether `weights` is given, and differs from the location of this extractor's weights."""
        return weights is not None and self.weights not in (weights, str(Path(weights).resolve()))

    def matches_options(self, kind: str | None, weights: str | None, settings: Mapping[str, Any]) -> bool:
        """Return whether the options certainly select this extractor. Otherwise only the fingerprint can decide."""
        has_same_settings = all(
            key in self.settings and str(self.settings[key]) == str(value) for key, value in settings.items()
        )
        return (
            has_same_settings
            and not self.imported
            and kind in (None, self.kind)
            and not self.has_other_weights(weights)
        )

    def __str__(self) -> str:
        if self.imported:
            return f"imported features named {self.fingerprint!r}" if self.fingerprint else "imported features"
        details = [
            f"weights {(self.fingerprint or '')[:8]}",
            *(f"{key}={value}" for key, value in self.settings.items()),
        ]
        return f"{self.kind} on {self.weights} ({', '.join(details)})"


@dataclass(frozen=True)
class Location:
    """A path that is also stored relative to a base directory, so that the two can be moved together."""

    absolute: str
    relative: str = field(compare=False)

    @classmethod
    def from_path(cls, path: Path, base_directory: Path) -> "Location":
        return cls(str(path.resolve()), os.path.relpath(path.resolve(), base_directory.resolve()))

    def list_candidates(self, base_directory: Path) -> tuple[Path, Path]:
        return (base_directory.resolve() / self.relative).resolve(), Path(self.absolute)

    def find(self, base_directory: Path) -> Path | None:
        return next((path for path in self.list_candidates(base_directory) if path.exists()), None)

    def is_available(self, base_directory: Path) -> bool:
        """Return whether the path is a file or a non-empty directory. An empty one may be an unmounted disk."""
        paths = self.list_candidates(base_directory)
        return self == DATAFRAME or any(path.is_file() or any(path.glob("[!.]*")) for path in paths)


DATAFRAME = Location("DataFrame", "DataFrame")  # The source of every DataFrame of captions.


@dataclass(frozen=True)
class Entry:
    """One file: a shard of features, or the table of one source."""

    file: Annotated[str, StringConstraints(pattern=r"^[\w-]+\.(h5|json)$")]  # This cannot be a path.
    rows: int
    bytes: int
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
    source: Location | None = None  # The directory or file that its items came from.
    listing: int = 0  # A shard's CRC-32 over its small columns.
    hashed: bool = False  # A caption table with no explicit split, which its source alone can rebuild.
    # With these two, a store opens without HDF5, which takes milliseconds for each shard.
    columns: str = ""  # A shard's column names, separated by spaces.
    digests: tuple[int, int] | None = None  # the offset and the CRC-32 of a shard's digests, of 32 characters each
    stamp: int = field(default=0, compare=False)  # The file's stat signature when it was last verified.

    @property
    def number(self) -> int:
        return int(re.sub(r"\D", "", Path(self.file).stem) or 0)


@dataclass
class Index:
    format: int = FORMAT
    id: str = ""  # The store's id.
    extractor: Annotated[Extractor | None, Field(alias="maker")] = None  # the key in index.json
    shape: list[int] = field(default_factory=list)  # The shape of one item: [R, F] for an image, [H] for a token.
    written: int = 0  # The number of the next file.
    shards: list[Entry] = field(default_factory=list)
    tables: list[Entry] = field(default_factory=list)
    retired: list[Entry] = field(default_factory=list)  # text: The inactive tables, kept until --prune.
    has_photo_tables: bool = False  # images: The tables list the active images. Otherwise every row is active.
    mounts: list[str] = field(default_factory=list)  # images: The subdirectories on which a disk was mounted.
    is_view: bool = False  # images: The shards are in the enclosing store. See `directory_cache.py`.
    settled_for: str = ""  # text: The `content_hash` of the images that the splits were last resolved against.
    provisional: bool = False  # text: The encoder is the default of a store that had no images yet.
    completed_requests: list[str] = field(default_factory=list)  # text: See `requests.py`.

    @property
    def files(self) -> set[str]:
        return {entry.file for entry in (*self.shards, *self.tables, *self.retired)}

    @property
    def content_hash(self) -> str:
        """A hash that changes whenever an active file does."""
        hashes = "".join(entry.sha256 for entry in (*self.shards, *self.tables))
        return hashlib.sha256(hashes.encode()).hexdigest()[:32]

    @property
    def image_entries(self) -> list[Entry]:
        """The files that name the active images."""
        return self.tables if self.has_photo_tables else self.shards

    @classmethod
    def read(cls, directory: Path) -> "Index":
        path = directory / "index.json"
        if not path.exists():
            if _has_store_files(directory):
                raise ItmError(
                    f"{directory} contains shards or caption tables but no index.json. "
                    "Restore that file, or use a new store."
                )
            return cls()
        return read_record(path, cls, FORMAT)

    def as_json(self) -> Any:
        return _ADAPTER.dump_python(self, mode="json", by_alias=True)

    def write(self, directory: Path) -> None:
        write_json(directory / "index.json", self.as_json())


_ADAPTER = TypeAdapter(Index)


def get_index_signature(directory: Path) -> tuple[int, int] | None:
    """Return a value that changes whenever the `index.json` in `directory` is replaced, or None if there is none."""
    try:
        status = (directory / "index.json").stat()
    except OSError:
        return None
    return compute_stat_signature(status), status.st_ino


def read_snapshot[T](read: Callable[[], T], *directories: Path) -> T:
    """Call `read`, and call it again if it failed while a writer replaced the index of one of `directories`.

    Readers take no lock, so a writer can delete a file between the reading of an index and the opening of that file.
    """
    while True:
        signatures = list(map(get_index_signature, directories))
        try:
            return read()
        except (ItmError, FileNotFoundError):
            if signatures == list(map(get_index_signature, directories)):
                raise


def is_store(path: Path) -> bool:
    return any(has_index(path / modality) for modality in ("images", "text"))


def has_index(directory: Path) -> bool:
    """Return whether `directory` has an `index.json` with a store's keys, or a corrupt one beside a store's files."""
    index = directory / "index.json"
    return has_keys(index, "format", "maker", "shards") or (os.path.isfile(index) and _has_store_files(directory))  # noqa: PTH113


def _has_store_files(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in (f"{'[0-9]' * 5}.h5", f"captions-{'[0-9]' * 5}.json"))


def read_store_id(store: Path) -> str:
    """Return the id of `store`, or "" if nothing has been written to it."""
    images, text = Index.read(store / "images"), Index.read(store / "text")
    return images.id or text.id or derive_store_id(images, text)
