"""Reading of `.npy` arrays without trusting their header, memory-mapping them or running pickled code."""

import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from itm.convert import limits
from itm.convert.text import reject_lfs_pointer
from itm.errors import ItmError
from itm.unpickle import load_pickle

_MAX_HEADER_BYTES = 2**14  # NumPy rejects a larger header.


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype
    data_offset: int

    @classmethod
    def from_bytes(cls, head: bytes, location: object) -> "Header":
        reject_lfs_pointer(head, location)
        stream = io.BytesIO(head[:_MAX_HEADER_BYTES])
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy warns about headers that Python 2 wrote.
                parse = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
                return cls(*parse(stream), stream.tell())
        except Exception as error:  # The header is a Python literal, and a corrupt one raises many exception types.
            raise ItmError(f"{location} is corrupt or not a .npy array. Download or copy it again.") from error

    def check_numeric(self, file_size: int, location: object) -> None:
        """Raise unless this header describes a non-empty numeric array that fills exactly `file_size` bytes."""
        if self.dtype.kind not in "fiu":
            kind = "pickled objects" if self.dtype.hasobject else f"values of type {self.dtype}"
            raise ItmError(f"{location} contains {kind}, expected numbers. Save it as one plain array of float32.")
        if 0 in self.shape:
            raise ItmError(f"{location} is empty: its shape is {list(self.shape)}. Create it again, or remove it.")
        expected_size = self.data_offset + math.prod(self.shape) * self.dtype.itemsize
        if expected_size != file_size or any(length < 0 or isinstance(length, bool) for length in self.shape):
            raise ItmError(
                f"{location} is {'truncated' if file_size < expected_size else 'corrupt'}: it has {file_size:,} bytes, "
                f"expected {expected_size:,} ({list(self.shape)} of {self.dtype}). Download or copy it again."
            )


def parse_array(data: bytes, location: str) -> np.ndarray:
    header = Header.from_bytes(data, location)
    header.check_numeric(len(data), location)
    values = np.frombuffer(data, header.dtype, offset=header.data_offset)
    return values.reshape(header.shape, order="F" if header.is_fortran_order else "C")


def parse_objects(data: bytes, location: str) -> list[Any]:
    """Return the items of the pickled object array in `data`, or an empty list for any other array."""
    header = Header.from_bytes(data, location)
    array = load_pickle(io.BytesIO(data[header.data_offset :]), location) if header.dtype.hasobject else None
    return list(array.flat) if isinstance(array, np.ndarray) and array.dtype == object else []


def read_limited(path: Path, max_bytes: int) -> bytes:
    if (size := path.stat().st_size) > max_bytes:
        raise ItmError(
            f"{path} has {size:,} bytes, over the limit of {max_bytes:,}. Check that it is the correct file."
        )
    return path.read_bytes()


class RowReader:
    """An array [images, regions, values] on disk. Rows are read directly, since mapped pages would count as RSS."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.path, self.header = path, Header.from_bytes(file.read(_MAX_HEADER_BYTES), path)
        self.header.check_numeric(path.stat().st_size, path)
        shape = self.header.shape
        if len(shape) != 3:
            raise ItmError(f"{path} has shape {list(shape)}, expected [images, regions, values].")
        if self.header.is_fortran_order:
            raise ItmError(f"{path} is in Fortran order. Save numpy.ascontiguousarray of it instead.")
        if shape[1] * shape[2] > limits.MAX_VALUES_PER_IMAGE:
            raise ItmError(
                f"{path} has {shape[1]:,} x {shape[2]:,} values for each image, over the limit of "
                f"{limits.MAX_VALUES_PER_IMAGE:,}. Keep fewer regions."
            )

    def __len__(self) -> int:
        return self.header.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        values = np.empty(self.header.shape[1:], self.header.dtype)
        with self.path.open("rb") as file:
            file.seek(self.header.data_offset + index * values.nbytes)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise ItmError(
                    f"{self.path} was truncated while it was being read. Run this again once it is complete."
                )
        return values
