"""Read other projects' pickles and torch files without running the code that such a file can carry."""

import argparse
import collections
import math
import operator
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy._core import multiarray, numeric

from itm.errors import ItmError

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
}
# This replaces numpy.ndarray, whose constructor would let a file read raw bytes as objects.
_NDARRAY_PLACEHOLDER = object()


# numpy's own __setstate__ methods trust the pickle, and crash the process on a corrupt one.
class _SafeDtype:
    """A replacement for numpy.dtype that uses only the byte order of its pickled state."""

    def __init__(self, code: str, *_: object) -> None:
        self.numpy_dtype = np.dtype(str(code))

    def __setstate__(self, state: Any) -> None:
        self.numpy_dtype = self.numpy_dtype.newbyteorder(state[1])


class _SafeArray(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, is_fortran_order, data = state
        if dtype.numpy_dtype.hasobject and len(data) != math.prod(shape):
            raise ValueError(f"an object array of shape {shape} must have {math.prod(shape)} items, got {len(data)}")
        super().__setstate__((1, shape, dtype.numpy_dtype, is_fortran_order, data))


def _create_empty_array(*_: object) -> np.ndarray:
    """Return an empty array. numpy pickles an array as an empty one, followed by the state that fills it."""
    return np.empty(0, np.int8).view(_SafeArray)


def _rebuild_scalar(dtype: _SafeDtype, data: Any) -> Any:
    return multiarray.scalar(dtype.numpy_dtype, data)


def _from_buffer(data: bytes, dtype: _SafeDtype, *layout: object) -> Any:
    return vars(numeric)["_frombuffer"](data, dtype.numpy_dtype, *layout)


def _encode_latin1(text: str = "", _encoding: str = "latin1") -> bytes:
    """Convert `text` to bytes. Python 3 pickles bytes as latin1 text under protocols below 3."""
    return text.encode("latin1")


_NUMPY_CORES = ("numpy.core", "numpy._core")  # numpy 1, numpy 2
_ALLOWED_GLOBALS: dict[str, object] = {
    "numpy.ndarray": _NDARRAY_PLACEHOLDER,
    "numpy.dtype": _SafeDtype,
    **{f"{core}.multiarray._reconstruct": _create_empty_array for core in _NUMPY_CORES},
    **{f"{core}.multiarray.scalar": _rebuild_scalar for core in _NUMPY_CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _NUMPY_CORES},
    **{
        f"{module_name}.{kind.__name__}": kind
        for module_name in ("builtins", "__builtin__")
        for kind in (set, frozenset, complex)
    },
    "__builtin__.bytes": _encode_latin1,
    "_codecs.encode": _encode_latin1,
    "collections.OrderedDict": collections.OrderedDict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only the globals in `allowed_globals`. Error messages call the file `file_name`."""

    def __init__(self, file: BinaryIO, file_name: str) -> None:
        super().__init__(file, encoding="latin1")
        self.file_name = file_name
        self.allowed_globals = dict(_ALLOWED_GLOBALS)

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.allowed_globals:
            raise _make_forbidden_global_error(self.file_name, f"{module}.{name}")
        return self.allowed_globals[f"{module}.{name}"]


class _LegacyTorchUnpickler(_RestrictedUnpickler):
    """Reads the object pickle of a file from before torch 1.6. Tensors are views of `buffers`, which are filled later.

    Such a file is five pickles (magic number, version, system information, object, storage keys), followed by each
    storage's element count and raw bytes.
    """

    def __init__(self, file: BinaryIO, file_name: str, file_size: int) -> None:
        import torch

        super().__init__(file, file_name)
        self.buffers: dict[str, np.ndarray] = {}
        self.remaining_bytes = file_size
        self.allowed_globals |= {
            **{f"torch.{name}Storage": getattr(torch, dtype) for name, dtype in _STORAGE_DTYPES.items()},
            "torch._utils._rebuild_tensor": _rebuild_tensor,
            "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch.Size": tuple,
            "argparse.Namespace": argparse.Namespace,
        }

    def persistent_load(self, storage_id: Any) -> Any:
        import torch

        _, dtype, key, _, element_count, view = storage_id
        if key not in self.buffers:
            self.remaining_bytes -= operator.index(element_count) * dtype.itemsize
            if self.remaining_bytes < 0:
                raise ValueError("the storages are larger than the file")
            self.buffers[key] = np.zeros(element_count, f"i{dtype.itemsize}")
        storage = torch.from_numpy(self.buffers[key]).view(dtype)
        return storage if view is None else storage.narrow(0, *view[1:])


def _rebuild_tensor(storage: Any, offset: int, shape: Any, strides: Any, *_: object) -> Any:
    """Return a view of `storage`. `as_strided` raises if the view exceeds the storage's bounds."""
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


def load_pickle(file: BinaryIO, name: str) -> Any:
    """Read a pickle of numpy arrays and plain containers, from Python 2 or 3. Error messages call the file `name`."""
    try:
        return _RestrictedUnpickler(file, name).load()
    except ItmError:
        raise
    except Exception as error:  # Corrupt opcodes raise many exception types.
        raise _make_corruption_error(name, "a pickle") from error


def is_torch_file(header: bytes) -> bool:
    """Return True if `header`, the first 32 bytes of a file, starts either of torch's formats."""
    return header.startswith(_ZIP_MAGIC) or _LEGACY_TORCH_MAGIC.to_bytes(10, "little") in header


def load_torch(path: Path, mmap: bool = False) -> Any:
    """Read a torch file of tensors, numpy scalars, command-line options and plain containers, onto the CPU.

    With `mmap`, a file in the zip format is memory-mapped.
    """
    try:
        with path.open("rb") as file:
            is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    except OSError as error:
        raise ItmError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    try:
        content = _load_zip_format(path, mmap) if is_zip else _load_legacy_format(path)
    except ItmError:
        raise
    except Exception as error:
        raise _make_corruption_error(str(path), "a torch file") from error
    # Overlapping views let a small file describe tensors that exhaust memory when they are copied.
    if (element_count := _count_tensor_elements(content)) > (file_size := path.stat().st_size):
        raise ItmError(
            f"{path} is corrupt: its tensors claim more values than the file contains ({element_count:,} in "
            f"{file_size:,} bytes). Download or copy it again."
        )
    return content


def _load_zip_format(path: Path, mmap: bool) -> Any:
    import torch

    allowed: list[Any] = [argparse.Namespace, np.dtype]
    allowed += [(multiarray.scalar, f"{core}.multiarray.scalar") for core in _NUMPY_CORES]
    allowed += {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap, encoding="latin1")
    except pickle.UnpicklingError as error:
        # torch's message is not passed on, because it advises turning the protection off.
        if forbidden := re.search(r"GLOBAL (\w+(?:\.\w+)+)", str(error)):
            raise _make_forbidden_global_error(str(path), forbidden[1]) from error
        raise


def _load_legacy_format(path: Path) -> Any:
    with path.open("rb") as file:
        if _RestrictedUnpickler(file, str(path)).load() != _LEGACY_TORCH_MAGIC:
            raise ValueError("the magic number is not that of a torch file")
        for _ in ("version", "system information"):
            _RestrictedUnpickler(file, str(path)).load()
        unpickler = _LegacyTorchUnpickler(file, str(path), path.stat().st_size)
        content = unpickler.load()
        keys = _RestrictedUnpickler(file, str(path)).load()
        if sorted(keys) != sorted(unpickler.buffers):
            raise ValueError("the storage keys differ from those of the tensors")
        for key in keys:
            buffer = unpickler.buffers[key]
            if int.from_bytes(file.read(8), "little") != len(buffer) or file.readinto(buffer.data) != buffer.nbytes:
                raise ValueError(f"storage {key} is truncated")
    return content


def _count_tensor_elements(content: Any) -> int:
    """Return the total size of the tensors in the nested containers of `content`, counting each reference."""
    import torch

    element_count, pending, visited_ids = 0, [content], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            element_count += item.numel()
        elif isinstance(item, dict | list | tuple) and id(item) not in visited_ids:
            visited_ids.add(id(item))
            pending.extend(item.values() if isinstance(item, dict) else item)
    return element_count


def _make_forbidden_global_error(file_name: str, global_name: str) -> ItmError:
    return ItmError(
        f"{file_name} asks for {global_name} as it loads, and itm runs no pickled code. "
        "If you trust the file, load it yourself and save only its arrays, in plain dicts and lists."
    )


def _make_corruption_error(file_name: str, expected_format: str) -> ItmError:
    return ItmError(f"{file_name} is corrupt, truncated or not {expected_format}. Download or copy it again.")
