"""The keys of every file in a store. Changing one requires a new format and a migration."""

import json

import h5py
import pytest

from itm import load

INDEX_KEYS = {"format", "id", "maker", "shape", "written", "shards", "tables", "retired", "has_photo_tables", "mounts"}
INDEX_KEYS |= {"is_view", "settled_for", "provisional", "completed_requests"}
ENTRY_KEYS = {"file", "rows", "bytes", "sha256", "source", "listing", "hashed", "columns", "digests", "stamp"}
EXTRACTOR_KEYS = {"kind", "fingerprint", "settings", "weights", "revision"}
CAPTION_TABLE_KEYS = {"format", "marker", "images", "captions", "splits", "assignments", "groups", "group_column"}
CAPTION_TABLE_KEYS |= {"shared", "wrong_images", "wrong_captions", "has_classes", "hold_out", "caption_ids"}
IMAGE_COLUMNS = {"names", "digests", "checksums", "features", "boxes", "sizes", "thumbnails", "pooled"}
TEXT_COLUMNS = {"texts", "starts", "checksums", "states", "offsets", "pooled"}


def read_json(directory, pattern):
    return json.loads(next(directory.glob(pattern)).read_text())


@pytest.mark.parametrize(("modality", "columns"), [("images", IMAGE_COLUMNS), ("text", TEXT_COLUMNS)])
def test_index_and_shard_keys(dual_encoder, modality, columns):
    index = read_json(dual_encoder.store / modality, "index.json")
    assert index.keys() == INDEX_KEYS and index["format"] == 4 and index["maker"].keys() == EXTRACTOR_KEYS
    assert index["shards"][0].keys() == index["tables"][0].keys() == ENTRY_KEYS
    assert index["tables"][0]["source"].keys() == {"absolute", "relative"}
    file_names = {path.name for path in (dual_encoder.store / modality).iterdir()} - {".lock"}
    assert file_names == {"index.json", *(entry["file"] for entry in index["shards"] + index["tables"])}
    with h5py.File(dual_encoder.store / modality / index["shards"][0]["file"]) as shard:
        assert set(shard) == columns and set(shard.attrs) == {"format", "marker", "maker"}
        assert json.loads(shard.attrs["maker"]).keys() == EXTRACTOR_KEYS


def test_table_keys(dual_encoder):
    image_table = read_json(dual_encoder.store, "images/photos-*.json")
    assert image_table.keys() == {"format", "marker", "names", "digests", "stamps"}
    caption_table = read_json(dual_encoder.store, "text/captions-*.json")
    assert caption_table.keys() == CAPTION_TABLE_KEYS
    image, split = caption_table["images"][0], caption_table["splits"][0]
    digest = image_table["digests"][image_table["names"].index(image)]
    assert caption_table["assignments"][0] == [image, digest, split, "explicit", False, ""]


def test_directory_cache_keys(dual_encoder, tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load(tiny_dataset.image_directory, weights=dual_encoder.weights)
    assert read_json(tmp_path, "itm/folders/*/checked.json").keys() == {"time"}
    for pattern, is_view in (("*/images/index.json", False), ("*/*/images/index.json", True)):
        index = read_json(tmp_path / "itm/folders", pattern)
        assert index.keys() == INDEX_KEYS and index["is_view"] == is_view
