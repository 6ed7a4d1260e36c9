"""One HDF5 file: contiguous, uncompressed columns, so that a row is one read at a known offset."""

import hashlib
import io
import json
import math
import os
import resource
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast
from weakref import WeakSet, finalize

import h5py
import numpy as np

from itm.errors import ItmError
from itm.files.reading import read_stat_signature
from itm.files.writing import write_bytes
from itm.store.index import FORMAT, Entry, Extractor, Location

Columns = Mapping[str, np.ndarray | list[str]]
DIGEST_LENGTH = 32  # Hexadecimal characters.
# These columns grow with the features, and stay on disk until a row is requested.
LARGE_COLUMNS = ("features", "boxes", "sizes", "classes", "confidences", "states", "offsets", "pooled", "thumbnails")


def build_corruption_error(path: Path, cause: str) -> ItmError:
    return ItmError(
        f"{path} {cause}. To repair the store, delete that file and run the command that wrote it again. "
        f"`itm info {path.parent.parent} --verify` checks every file."
    )


def check_size(path: Path, entry: Entry) -> None:
    if not path.is_file():
        raise build_corruption_error(path, "is missing")
    if (size := path.stat().st_size) != entry.bytes:
        raise build_corruption_error(
            path, f"is {'truncated' if size < entry.bytes else 'altered'}: {size:,} bytes of {entry.bytes:,}"
        )


def compute_checksum(*parts: np.ndarray | list[str] | None) -> int:
    crc = 0
    for part in parts:
        if part is not None:
            crc = zlib.crc32(json.dumps(part).encode() if isinstance(part, list) else np.ascontiguousarray(part), crc)
    return crc


def _compute_small_column_checksum(columns: Columns) -> int:
    return compute_checksum(*(columns[name] for name in sorted(columns) if name not in LARGE_COLUMNS))


def write_shard(path: Path, columns: Columns, extractor: Extractor, source: Location | None, marker: str) -> Entry:
    # The file is built in memory, because HDF5 does not recover from a full disk.
    buffer, digests = io.BytesIO(), None
    with h5py.File(buffer, "w") as file:
        file.attrs.update(format=FORMAT, marker=np.bytes_(marker), maker=json.dumps(asdict(extractor)))
        for name, values in columns.items():
            dtype = h5py.string_dtype() if isinstance(values, list) else None
            if name == "digests" and {len(digest.encode()) for digest in values} == {DIGEST_LENGTH}:
                packed = np.array([digest.encode() for digest in values])
                digests = file.create_dataset(name, data=packed).id.get_offset(), compute_checksum(packed)
            else:
                file.create_dataset(name, data=values, dtype=dtype)
    data = buffer.getbuffer()
    write_bytes(path, data)
    entry = Entry(path.name, len(columns["checksums"]), len(data), hashlib.sha256(data).hexdigest(), source)
    return replace(
        entry,
        listing=_compute_small_column_checksum(columns),
        columns=" ".join(columns),
        digests=digests,
        stamp=read_stat_signature(path),
    )


class _ColumnLayout(NamedTuple):
    offset: int
    row_bytes: int
    row_type: tuple[tuple[int, ...], np.dtype]  # The shape and the dtype of one row.


class _Descriptor:
    """A file descriptor that is closed when this object is garbage-collected."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        finalize(self, os.close, self.number)


class _PositionalReader(io.RawIOBase):
    """A file object with its own position, so that threads and forked processes can share `descriptor`."""

    def __init__(self, descriptor: _Descriptor) -> None:
        self.descriptor, self.position = descriptor, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = os.fstat(self.descriptor.number).st_size if whence == os.SEEK_END else 0
        self.position = offset + (self.position if whence == os.SEEK_CUR else size)
        return self.position

    def readinto(self, buffer: Any) -> int:
        byte_count = os.preadv(self.descriptor.number, [buffer], self.position)
        self.position += byte_count
        return byte_count


_OPEN_DESCRIPTORS: WeakSet[_Descriptor] = WeakSet()


class Shard:
    """A shard that threads and processes can share. Its file stays open, and so readable after a writer deletes it."""

    def __init__(self, directory: Path, entry: Entry) -> None:
        self.path, self.entry = directory / entry.file, entry
        self._descriptor: _Descriptor | None = None
        check_size(self.path, entry)
        self._get_descriptor()
        self._verified_rows = bytearray(entry.rows)
        self._cached_columns: dict[str, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None}

    @contextmanager
    def _open_hdf5(self) -> Iterator[h5py.File]:
        try:
            # With a path, HDF5 would lock the file, or conflict with a handle that the user has open.
            with h5py.File(_PositionalReader(self._get_descriptor()), "r") as file:
                yield file
        except PermissionError:
            raise
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise build_corruption_error(self.path, f"is not readable HDF5 ({error})") from error

    def _build_deletion_error(self) -> ItmError:
        return ItmError(f"{self.path} was deleted by another command while it was being read. Run this again.")

    def _get_plain_dataset(self, file: h5py.File, name: str) -> h5py.Dataset:
        column = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
        if not isinstance(column, h5py.Dataset) or column.external or column.is_virtual:
            raise build_corruption_error(self.path, f"is rejected, because its {name!r} is a link to data elsewhere")
        is_contiguous = column.id.get_offset() is not None and not (name in LARGE_COLUMNS and column.dtype.hasobject)
        if not is_contiguous or column.nbytes > self.entry.bytes:
            raise build_corruption_error(self.path, f"was altered: its {name!r} is not a plain array")
        return column

    @cached_property
    def _column_names(self) -> set[str]:
        if self.entry.columns:
            return set(self.entry.columns.split())
        with self._open_hdf5() as file:
            return set(file)

    @cached_property
    def small(self) -> Columns:
        """The columns that are not in `LARGE_COLUMNS`."""
        with self._open_hdf5() as file:
            columns = {name: self._get_plain_dataset(file, name) for name in file if name not in LARGE_COLUMNS}
            values = {
                name: column.asstr()[:].tolist() if column.dtype.kind in "OS" else column[:]
                for name, column in columns.items()
            }
        if _compute_small_column_checksum(values) != self.entry.listing:
            raise build_corruption_error(self.path, "was altered after it was written")
        return values

    def read_digests(self) -> list[str]:
        if not self.entry.digests:
            return self.get_strings("digests")
        offset, crc = self.entry.digests
        descriptor = self._get_descriptor()
        data = os.pread(descriptor.number, DIGEST_LENGTH * self.entry.rows, offset)
        if zlib.crc32(data) != crc:
            raise build_corruption_error(self.path, "was altered after it was written")
        return [data[start : start + DIGEST_LENGTH].decode() for start in range(0, len(data), DIGEST_LENGTH)]

    @cached_property
    def _column_layouts(self) -> dict[str, _ColumnLayout]:
        """The position in the file of each large column."""
        with self._open_hdf5() as file:
            columns = {
                name: self._get_plain_dataset(file, name) for name in self._column_names.intersection(LARGE_COLUMNS)
            }
            return {
                name: _ColumnLayout(
                    column.id.get_offset(),
                    math.prod(column.shape[1:]) * column.dtype.itemsize,
                    (column.shape[1:], column.dtype),
                )
                for name, column in columns.items()
            }

    def __contains__(self, name: str) -> bool:
        return name in self._column_names

    def get_strings(self, name: str) -> list[str]:
        return cast(list[str], self.small[name])

    def get_row_shape(self, name: str) -> tuple[int, ...]:
        return self._get_column_layout(name).row_type[0]

    def _get_column_layout(self, name: str) -> _ColumnLayout:
        if name not in self._column_layouts:
            raise build_corruption_error(self.path, f"was altered: it has no {name!r}")
        return self._column_layouts[name]

    def _get_descriptor(self) -> _Descriptor:
        """Open the file. It stays open unless shards already use half of the process's file descriptors."""
        try:
            descriptor = self._descriptor or _Descriptor(self.path)
        except FileNotFoundError:
            raise self._build_deletion_error() from None
        if not self._descriptor and len(_OPEN_DESCRIPTORS) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self._descriptor = descriptor
            _OPEN_DESCRIPTORS.add(descriptor)
        return descriptor

    def read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        return read_spans(name, [(self, start, stop)])

    def read_cached_column(self, name: str, row_count: int | None = None) -> np.ndarray:
        """Return the first `row_count` rows of the column `name`, which is small enough to keep in memory."""
        if name not in self._cached_columns:
            self._cached_columns[name] = self.read_rows(name, 0, self.entry.rows if row_count is None else row_count)
        return self._cached_columns[name]

    def is_row_verified(self, row_index: int) -> bool:
        return bool(self._verified_rows[row_index])

    def verify_row(self, row_index: int, *parts: np.ndarray | None) -> None:
        """Raise an error if `parts`, the values of the row at `row_index`, do not match its checksum."""
        if not self._verified_rows[row_index]:
            if compute_checksum(*parts) != self.small["checksums"][row_index]:
                raise build_corruption_error(self.path, f"was altered after it was written (row {row_index})")
            self._verified_rows[row_index] = True


Span = tuple[Shard, int, int]  # A shard, and the start and stop indices of some of its rows.


def read_spans(name: str, spans: Sequence[Span]) -> np.ndarray:
    """Read and concatenate `spans` of the column `name`. Memory mapping would add to the process's resident size."""
    row_type = shape, dtype = spans[0][0]._get_column_layout(name).row_type
    rows = np.empty((sum(stop - start for _, start, stop in spans), *shape), dtype)
    buffer, filled_bytes = rows.reshape(-1).view(np.uint8).data, 0
    for shard, start, stop in spans:
        offset, row_bytes, shard_row_type = shard._get_column_layout(name)
        if shard_row_type != row_type:
            raise build_corruption_error(
                shard.path, f"was altered: its {name!r} has another shape or type than the store's"
            )
        descriptor, size = shard._descriptor or shard._get_descriptor(), (stop - start) * row_bytes
        if (
            os.preadv(descriptor.number, [buffer[filled_bytes : filled_bytes + size]], offset + start * row_bytes)
            != size
        ):
            raise build_corruption_error(shard.path, "is truncated")
        filled_bytes += size
    return rows


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Merge each of `spans` into the previous one if it starts where that stops."""
    merged: list[Span] = []
    for shard, start, stop in spans:
        if merged and merged[-1][0] is shard and merged[-1][2] == start:
            start = merged.pop()[1]
        merged.append((shard, start, stop))
    return merged


def to_half(values: np.ndarray, item: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        half = values.astype(np.float16, copy=False)
    if not np.isfinite(half).all():
        raise ItmError(
            f"The features of {item} are not finite, or are too large for float16 (65,504). "
            "Check the weights or the source file, or extract with --precision float32."
        )
    return half
