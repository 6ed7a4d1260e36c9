"""Output checks, and file systems without `flock` or directory `fsync`."""

import errno
import fcntl
import os
import stat

import pytest

from itm.errors import ItmError
from itm.files import caches, leases, locking, outputs, writing
from itm.store import is_store


def test_output_replaces_only_an_earlier_output_that_is_not_an_input(tmp_path):
    outputs.check_output_file(path := tmp_path / "out.png")
    path.write_bytes(bytes(200_000))
    with pytest.raises(ItmError, match="not an earlier result"):
        outputs.check_output_file(path)
    writing.append_bytes(path, outputs.MARKER.encode())
    outputs.check_output_file(path, [None, tmp_path / "other.png"])
    (tmp_path / "link.png").symlink_to(path)
    with pytest.raises(ItmError, match="is an input"):
        outputs.check_output_file(path, [tmp_path / "link.png"])


def test_demo_rejects_a_non_empty_directory(run_cli_expecting_error, tmp_path):
    (tmp_path / "captions.csv").write_text("mine")
    assert "not empty" in run_cli_expecting_error("demo", "--out", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("captions.csv", "mine")]


def test_write_succeeds_when_directory_fsync_is_unsupported(tmp_path, monkeypatch):
    def mock_fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", mock_fsync)
    writing.write_bytes(tmp_path / "a", b"data")
    assert (tmp_path / "a").read_bytes() == b"data"


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def without_flock(request, monkeypatch):
    def mock_flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", mock_flock)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.0)


def test_lost_lease_fails_every_write_and_preserves_the_new_lease(tmp_path, without_flock):
    lease_path, path = tmp_path / ".lease", tmp_path / "subdirectory/data"
    with pytest.raises(ItmError, match="was lost"), locking.lock_directory(tmp_path):
        writing.write_bytes(path, b"first")
        (tmp_path / "successor").write_text("the lease of another process")
        (tmp_path / "successor").replace(lease_path)
        for write in (writing.write_bytes, writing.append_bytes):
            with pytest.raises(ItmError, match="was lost"):
                write(path, b"second")
    assert path.read_bytes() == b"first" and lease_path.read_text() == "the lease of another process"


def test_cache_directory_follows_xdg_cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert caches.get_cache_directory("results") == tmp_path / ".cache/itm/results"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert caches.get_cache_directory("results") == tmp_path / "other/itm/results"


def test_lease_blocks_a_second_writer_and_expires_after_a_kill_on_another_node(tmp_path, without_flock):
    with locking.lock_directory(tmp_path):
        lease = (tmp_path / ".lease").read_text()
        with pytest.raises(locking.DirectoryLockedError), locking.lock_directory(tmp_path):
            pass
    assert os.uname().nodename in lease
    (tmp_path / ".lease").write_text(lease.replace(os.uname().nodename, "another-node"))
    with locking.lock_directory(tmp_path):
        assert "another-node" not in (tmp_path / ".lease").read_text()


def test_is_store_rejects_a_foreign_index_and_accepts_a_corrupt_one(run_cli_expecting_error, tiny_dataset, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/index.json").write_text('{"format": 1, "files": ["a.jpg"]}')
    assert not is_store(tmp_path) and "not empty" in run_cli_expecting_error(
        *tiny_dataset.build_image_command(tiny_dataset.image_directory, tmp_path)
    )
    (tmp_path / "images/index.json").write_text("")
    (tmp_path / "images/00000.h5").touch()
    assert is_store(tmp_path)
