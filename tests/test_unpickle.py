import argparse
import collections
import io
import os
import pickle

import numpy as np
import pytest
import torch

from itm.errors import ItmError
from itm.unpickle import load_pickle, load_torch


class CreatesDirectoryOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def load_pickle_bytes(data):
    return load_pickle(io.BytesIO(data), "weights.pkl")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_load_pickle_round_trips_arrays_and_containers(protocol):
    arrays = collections.OrderedDict(
        plain=np.arange(6, dtype=np.float32).reshape(2, 3),
        transposed=np.arange(6).reshape(2, 3).T,
        empty=np.zeros((0, 4)),
        words=np.array(["é", "b"]),
        boxed=np.array({"width": 640}),
    )
    others = [np.float32(1.5), {1, 2}, (b"\xff", b"", None)]
    loaded = load_pickle_bytes(pickle.dumps({"arrays": arrays, "others": others}, protocol))
    assert loaded["others"] == others
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded["arrays"][name], array, strict=True)


def test_load_pickle_reads_a_python_2_numpy_1_array():
    data = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01\x85"
        b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x04\x00\x00\xc0\xbftb."
    )
    np.testing.assert_array_equal(load_pickle_bytes(data), np.float32([-1.5]), strict=True)


def test_load_pickle_rejects_code_without_running_it(tmp_path):
    with pytest.raises(ItmError, match=r"weights\.pkl asks for \w+\.mkdir"):
        load_pickle_bytes(pickle.dumps({"model": CreatesDirectoryOnLoad(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", pickle.dumps(np.zeros(100))[:400]])
def test_load_pickle_rejects_corrupt_data(data):
    with pytest.raises(ItmError, match=r"weights\.pkl is corrupt"):
        load_pickle_bytes(data)


@pytest.mark.parametrize("is_zip", [True, False])
class TestTorch:
    def test_load_torch_round_trips_a_checkpoint(self, tmp_path, is_zip):
        saved = {"w": torch.arange(3.0), "opt": argparse.Namespace(lr=0.1), "best": np.float64(499.6), "n": np.int32(3)}
        torch.save(saved, tmp_path / "f", _use_new_zipfile_serialization=is_zip)
        loaded = load_torch(tmp_path / "f")
        assert torch.equal(loaded.pop("w"), saved.pop("w"))
        assert loaded == saved

    def test_load_torch_rejects_code_without_running_it(self, tmp_path, is_zip):
        torch.save(CreatesDirectoryOnLoad(tmp_path / "ran"), tmp_path / "f", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(ItmError, match=r"asks for \w+\.mkdir"):
            load_torch(tmp_path / "f")
        assert not (tmp_path / "ran").exists()

    def test_load_torch_rejects_a_truncated_file(self, tmp_path, is_zip):
        torch.save(torch.zeros(1000), tmp_path / "f", _use_new_zipfile_serialization=is_zip)
        os.truncate(tmp_path / "f", 2000)
        with pytest.raises(ItmError, match="is corrupt"):
            load_torch(tmp_path / "f")


def test_load_torch_reads_a_numpy_1_scalar(tmp_path):
    path = tmp_path / "f"
    torch.save({"best": np.float64(1.5)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert load_torch(path) == {"best": 1.5}


def test_load_torch_raises_for_a_missing_file(tmp_path):
    with pytest.raises(ItmError, match=r"Cannot read .*absent"):
        load_torch(tmp_path / "absent")


def test_load_pickle_rejects_an_object_array_with_an_inconsistent_shape():
    data = pickle.dumps(np.array([{}, {}]), 2).replace(b"K\x02\x85", b"K\xc8\x85")
    with pytest.raises(ItmError, match="corrupt"):
        load_pickle(io.BytesIO(data), "sizes.npy")


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


def test_load_torch_reads_every_dtype_and_view_of_a_legacy_file(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool]
    expected = [base, base.T, base[1:, ::2], base[2, 3], torch.empty(0, 3), torch.nn.Parameter(base + 1)]
    expected += [base.to(dtype) for dtype in dtypes]
    torch.testing.assert_close(load_torch(save_legacy(expected, tmp_path / "f")), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        (b"cpuq\x04K{", b"cpuq\x04\x8a\x06\x00\x00\x00\x00\x00\x01"),  # A storage of 2**40 elements.
        (b"K{\x85", b"K\xff\x85"),  # A tensor that is larger than its storage.
    ],
)
def test_load_torch_rejects_legacy_sizes_that_exceed_the_data(tmp_path, original, replacement):
    path = save_legacy(torch.zeros(ord("{")), tmp_path / "f")
    assert original in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(original, replacement))
    with pytest.raises(ItmError, match="is corrupt"):
        load_torch(path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_load_torch_rejects_views_that_are_larger_than_the_file(tmp_path, is_zip):
    torch.save({"model": [torch.zeros(1).expand(10**12)]}, tmp_path / "f", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ItmError, match="claim more values"):
        load_torch(tmp_path / "f")
