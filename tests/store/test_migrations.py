"""Stores of formats 1 to 3 open with the same contents and splits, and can be extended."""

import json

import h5py
import pytest

from itm import pipeline
from itm.store.dataset import Dataset
from itm.store.migrations import migrate_caption_table
from itm.store.tables import Assignment


def read_files(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["store", "store-2"])
def test_format_1_store_is_read_completely_without_writes(run_cli_json, unpack_release, name):
    store = unpack_release(1) / name
    before, dataset, names = read_files(store), Dataset(store), []
    for path in sorted(store.glob("images/*.h5")):
        with h5py.File(path) as shard:
            rows = dataset.images.read(shard_names := shard["names"].asstr()[:].tolist())
            assert (rows.features == shard["features"][:]).all() and rows.digests == shard["digests"].asstr()[
                :
            ].tolist()
            names += shard_names
    table = json.loads(next(store.glob("text/captions-*.json")).read_text())
    assert dataset.images.names == names and dataset.split("all").captions == table["captions"]
    assert run_cli_json("info", store, "--verify")["id"] == dataset.id and len(dataset.id) == 32
    assert read_files(store) == before


@pytest.mark.parametrize("text_first", [False, True])
def test_format_1_store_keeps_id_and_splits_and_drops_deleted_items_on_upgrade(
    run_cli_json, unpack_release, text_first
):
    directory = unpack_release(1)
    old = Dataset(store := directory / "store-2")
    store_id, image_count, table = old.id, len(old.images.names), old.table
    stages = [["extract-images", directory / "photos-2"], ["extract-text", directory / "hashed.csv"]]
    for stage in stages[:: -1 if text_first else 1]:
        result = run_cli_json(*stage, "--out", store)
        assert result.get("extracted", 0) == result.get("encoded", 0) == 0 and Dataset(store).id == store_id
    new = Dataset(store)
    assert len(new.images.names) == image_count - 1 and new.images.index.format == new.text.index.format == 4
    assert (new.table.captions, new.table.splits) == (table.captions[:-1], table.splits[:-1])


def test_format_1_images_keep_their_splits_when_renamed(run_cli_json, unpack_release):
    directory = unpack_release(1)
    before = Dataset(store := directory / "store-2").table.split_of
    for path in list((directory / "photos-2").iterdir()):
        path.rename(path.with_name(f"new{path.name}"))
    existing_names = [name for name in before if (directory / "photos-2" / f"new{name}").exists()]
    (directory / "hashed.csv").write_text(
        "image,caption\n" + "".join(f"new{name},a red star\n" for name in existing_names)
    )
    assert run_cli_json("extract-images", directory / "photos-2", "--out", store)["extracted"] == 0
    run_cli_json("extract-text", directory / "hashed.csv", "--out", store)
    assert Dataset(store).table.split_of == {f"new{name}": before[name] for name in existing_names}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["store", "dual-store"])
def test_store_opens_unchanged_and_upgrades_without_extraction(run_cli_json, unpack_release, name, version):
    directory = unpack_release(version)
    before, old = read_files(store := directory / name), Dataset(store)
    rows, captions, splits, store_id = old.images.read(old.images.names), old.table.captions, old.table.splits, old.id
    assert splits == json.loads(next(store.glob("text/captions-*.json")).read_text())["splits"]
    for path in store.glob("images/*.h5"):
        with h5py.File(path) as shard:
            assert (old.images.read(shard["names"].asstr()[:].tolist()).features == shard["features"][:]).all()
    assert run_cli_json("info", store, "--verify")["images"] == len(rows.names) and read_files(store) == before

    assert run_cli_json("extract-images", directory / "photos", "--out", store)["extracted"] == 0
    assert run_cli_json("extract-text", directory / "captions.csv", "--out", store)["encoded"] == 0
    new = Dataset(store)
    assert (new.id, new.images.names, new.table.captions, new.table.splits) == (store_id, rows.names, captions, splits)
    assert new.images.index.format == 4 and (new.images.read(rows.names).features == rows.features).all()


def test_split_fields_of_format_3_become_assignments(tmp_path):
    columns = {
        "images": ["stated", "stated", "held-out", "moved", "seen", "unseen", "unrecorded", "unsplit"],
        "splits": ["test", "test", "train", "train", "val", "test", "train", ""],
        "hashed": {"seen": "d1", "unseen": "", "unrecorded": "?"},
        "photo_splits": {"d1": "val", "deleted": "test"},
        "moved": {"moved": "test"},
        "held_out": ["held-out"],
        "hold_out": "auto",
    }
    migrated = migrate_caption_table(columns, 3, tmp_path, is_hashed=False)
    assert migrated.keys() == {"images", "splits", "assignments", "hold_out"} and migrated["hold_out"] == "auto"
    assert migrated["splits"] == ["test", "test", "val", "train", "val", "test", "train", ""]
    assert [Assignment(*row) for row in migrated["assignments"]] == [
        Assignment("stated", "", "test", "explicit"),
        Assignment("held-out", "", "val", "explicit", is_held_out=True),
        Assignment("moved", "", "train", "explicit", file_split="test"),
        Assignment("seen", "d1", "val", "existing"),
        Assignment("unseen", "", "test", "hash"),
        Assignment("unrecorded", "", "train", "existing"),
        Assignment("unsplit", "", "", "explicit"),
        Assignment("", "d1", "val", "existing"),
        Assignment("", "deleted", "test", "existing"),
    ]


def test_format_2_store_without_val_holds_out_nothing_until_requested(run_cli_json, unpack_release):
    """Holding images out would change the train split of a paused run."""
    directory = unpack_release(2)
    store, captions = directory / "store", directory / "captions.csv"
    captions.write_text(captions.read_text().replace(",val", ",train"))
    run_cli_json("extract-text", captions, "--out", store, "--encoder", "none")
    assert "val" not in Dataset(store).table.splits
    run_cli_json("extract-text", captions, "--out", store, "--encoder", "none", "--split", "val=auto")
    assert "val" in Dataset(store).table.splits


def test_paused_run_of_format_3_resumes_after_its_store_is_upgraded(unpack_release):
    directory = unpack_release(3)
    arguments = json.loads((directory / "expected.json").read_text())["commands"]["dmrsn-paper"]
    store, run = directory / arguments.pop("store"), directory / "dmrsn-paper-paused"
    pipeline.extract_images(directory / "photos", store)
    pipeline.extract_text(directory / "captions.csv", store, splits=["val=none"])  # The flag rewrites the table.
    assert json.loads(next(store.glob("text/captions-*.json")).read_text())["format"] == 4
    options = {"device": "cpu", "precision": "float32"}
    pipeline.train(store, run, **arguments | options)
    scores, expected = (pipeline.evaluate(path, **options).scores for path in (run, directory / "dmrsn-paper"))
    assert scores.numpy() == pytest.approx(expected.numpy(), abs=1e-4)
