"""An import syncs with its source, and resumes, as an extraction does."""

import signal
import subprocess
import sys

import numpy as np

from itm.convert import FeatureSource
from itm.files.locking import lock_directory
from itm.store.dataset import Dataset
from tests.convert.sources import make_features, write_scan_directory, write_tsv

KILLED_IMPORT_SCRIPT = """
import os, signal, sys
from itm import pipeline
from itm.store import ImageWriter
add = ImageWriter.add
def add_then_exit(writer, *shard):
    if len(writer.index.shards) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    add(writer, *shard)
ImageWriter.add = add_then_exit
pipeline.import_features(*sys.argv[1:], settings={"shard_size": 3})
"""


def read_files(store):
    return {path.relative_to(store): path.read_bytes() for path in store.rglob("[!.]*") if path.is_file()}


def test_killed_import_resumes_to_the_same_store(tmp_path, import_features, run_cli_json, store):
    source = write_scan_directory(tmp_path / "scan", with_boxes=True)
    assert subprocess.run([sys.executable, "-c", KILLED_IMPORT_SCRIPT, source, store]).returncode == -signal.SIGKILL
    assert import_features(source, "--set", "shard_size=3")[0]["imported"] == 5
    run_cli_json("import", "features", source, "--out", tmp_path / "unbroken", "--set", "shard_size=3")
    actual, expected = Dataset(store), Dataset(tmp_path / "unbroken")
    assert actual.table == expected.table and (names := actual.images.names) == expected.images.names
    assert np.array_equal(actual.images.read(names).features, expected.images.read(names).features)
    assert read_files(store).keys() == read_files(expected.path).keys()
    assert import_features(source)[0]["imported"] == 0


def test_only_a_changed_image_is_imported_again(tmp_path, import_features):
    values = make_features(4)
    import_features(write_tsv(tmp_path / "a.tsv", values))
    values[2] = 1
    result, rows = import_features(write_tsv(tmp_path / "a.tsv", values))
    assert (result["imported"], result["images"]) == (1, 4)
    assert np.array_equal(rows.features[np.argsort(rows.names)], values)


def test_removed_images_are_inactive_until_pruned(tmp_path, import_features, store):
    source = write_scan_directory(tmp_path / "scan")
    import_features(source)
    (source / "dev_ims.npy").unlink()
    assert import_features(source)[0]["images"] == 9 and "val" not in Dataset(store).table.splits
    assert len(Dataset(store).images.digest_row_indices) == 11
    assert import_features(source, "--prune")[0]["images"] == len(Dataset(store).images.digest_row_indices) == 9


def test_second_unnamed_source_raises(tmp_path, import_features, read_import_error):
    import_features(first := write_tsv(tmp_path / "a.tsv", make_features(2), "ab"))
    assert "--features-id" in read_import_error(write_tsv(tmp_path / "b.tsv", make_features(2, 1), "cd"))
    assert import_features(first.rename(tmp_path / "moved.tsv"))[1].names == ["a", "b"]


def test_corrupt_shard_is_repaired(tmp_path, import_features, store):
    source = write_tsv(tmp_path / "a.tsv", make_features(4))
    import_features(source, "--set", "shard_size=2")
    (store / "images/00001.h5").write_bytes(b"")
    result, rows = import_features(source)
    assert result["imported"] == 2 and np.array_equal(rows.features, make_features(4))


def test_sources_are_combined_only_under_one_features_id(tmp_path, import_features, read_import_error, store):
    import_features(write_tsv(tmp_path / "a.tsv", make_features(2), "ab"), "--features-id", "caffe")
    second = write_tsv(tmp_path / "b.tsv", make_features(2, 1), "cd")
    assert "do not mix" in read_import_error(second, "--features-id", "other")
    assert import_features(second, "--features-id", "caffe", "--prune")[1].names == list("abcd")
    before = read_files(store)
    assert "different images named a" in read_import_error(
        write_tsv(tmp_path / "c.tsv", make_features(1, 2), "a"), "--features-id", "caffe"
    )
    assert "[36, 4]" in read_import_error(write_tsv(second, make_features(2, width=4), "cd"), "--features-id", "caffe")
    assert read_files(store) == before
    assert "a store already" in read_import_error(store)


def test_concurrent_import_raises(tmp_path, read_import_error, store):
    with lock_directory(store / "images"):
        assert "Another itm command" in read_import_error(write_tsv(tmp_path / "a.tsv", make_features(1)))


def test_source_changed_between_passes_raises(tmp_path, monkeypatch, read_import_error):
    monkeypatch.setattr(
        FeatureSource, "list_warnings", lambda _: write_tsv(tmp_path / "a.tsv", make_features(1, 1)) and []
    )
    assert "changed during the import" in read_import_error(write_tsv(tmp_path / "a.tsv", make_features(1)))
