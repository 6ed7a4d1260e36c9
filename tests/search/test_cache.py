import shutil
from contextlib import nullcontext

import pytest
from PIL import Image
from safetensors.numpy import load_file

from itm import ItmError, load
from itm.device import select_device
from itm.files.locking import lock_directory
from itm.runs.run import Run, read_tensors, write_tensors
from itm.search import cache, cache_caption_encodings
from itm.search.gallery import Gallery
from tests.search.cases import copy_run_with_data


@pytest.fixture
def run_copy(tiny_dataset, train_run, tmp_path):
    return copy_run_with_data(tiny_dataset, train_run(), tmp_path / "original")


@pytest.fixture
def encoded_names(monkeypatch):
    """The names of the items that any gallery has encoded."""
    names, init = [], Gallery.__init__

    def init_with_recording(self, cache, store, modality, groups, read):
        init(self, cache, store, modality, groups, lambda batch: names.extend(batch) or read(batch))

    monkeypatch.setattr(Gallery, "__init__", init_with_recording)
    return names


def list_gallery_files(run):
    """Return the names of the cache files of `run` that contain encodings."""
    return {path.name for path in (run / "cache").glob("*.safetensors") if "whole" in load_file(path)}


def get_scores(searcher):
    return {hit["image"]: hit["score"] for hit in searcher.search("a red star", 99)}


def test_cache_encodes_only_new_images_and_updates_replaced_ones(run_copy, tiny_dataset, run_cli_json, encoded_names):
    run, store, image_directory = run_copy
    before = get_scores(load(run))
    encoded_names.clear()
    Image.new("RGB", (60, 40), "red").save(image_directory / "new.png")
    run_cli_json(*tiny_dataset.build_image_command(image_directory, store))
    assert "new.png" in get_scores(load(run))
    assert encoded_names == ["new.png"]

    shutil.copy(image_directory / "new.png", image_directory / "scene-000.png")
    run_cli_json(*tiny_dataset.build_image_command(image_directory, store))
    searcher = load(run)
    after = get_scores(searcher)
    assert after["scene-000.png"] == pytest.approx(after["new.png"], abs=1e-5) != before["scene-000.png"]
    assert len(list_gallery_files(run)) == len(searcher.collection.image_gallery.chunks)


def test_cache_is_replaced_when_the_weights_change(run_copy):
    run = run_copy[0]
    before, old = get_scores(load(run)), list_gallery_files(run)
    weights, name = read_tensors(Run(run).get_best_path("dmrsn"))[0], "towers.images.project.weight"
    write_tensors(Run(run).get_best_path("dmrsn"), weights | {name: -weights[name]}, {})
    assert get_scores(load(run)) != pytest.approx(before, abs=1e-3)
    assert list_gallery_files(run) and list_gallery_files(run).isdisjoint(old)


def test_cache_keeps_the_files_of_two_stores_until_one_is_deleted(
    run_copy, tiny_dataset, run_cli_json, tmp_path, encoded_names
):
    run, other = run_copy[0], tmp_path / "other"
    (tmp_path / "more").mkdir()
    Image.new("RGB", (60, 40), "red").save(tmp_path / "more/red.png")
    run_cli_json(*tiny_dataset.build_image_command(tmp_path / "more", other))
    for store in (None, other, None, other):
        get_scores(load(run, store))
    assert len(encoded_names) == 31 and len(list_gallery_files(run)) == 5
    shutil.rmtree(other)
    get_scores(load(run))
    assert len(list_gallery_files(run)) == 4


def test_cache_is_reused_after_moving_the_run_or_the_store(run_copy, tmp_path, encoded_names):
    run, store, _ = run_copy
    cache_caption_encodings(run, store, select_device("cpu"))
    before = get_scores(load(run))
    encoded_names.clear()
    run = (tmp_path / "original").rename(tmp_path / "moved") / run.name
    assert get_scores(load(run)) == before
    searcher = load(run, (tmp_path / "moved/store").rename(tmp_path / "separate"))
    assert get_scores(searcher) == before
    assert searcher.search_captions("scene-000.png") and not encoded_names


def test_cache_caption_encodings_is_reused_by_search_and_drops_edited_captions(
    run_copy, tiny_dataset, run_cli_json, tmp_path, encoded_names
):
    run, store, _ = run_copy
    old = load(run).collection.dataset.table.captions
    assert cache_caption_encodings(run, store, select_device("cpu")) == len(set(old)) == len(encoded_names)
    load(run).search_captions("scene-000.png")
    assert sum(name in old for name in encoded_names) == len(set(old))

    captions, store = tmp_path / "captions.csv", tmp_path / "text-first"
    for first in (old[0], "a star and a star"):
        captions.write_text(tiny_dataset.captions.read_text().replace(old[0], first))
        run_cli_json(*tiny_dataset.build_text_command(captions, store))
        cache_caption_encodings(run, store, select_device("cpu"))
    actual = {
        hit["caption"] for hit in load(run, store).search_captions(tiny_dataset.image_directory / "scene-000.png", 999)
    }
    assert actual == {"a star and a star", *old[1:]}


@pytest.mark.parametrize("failure", ["unwritable", "locked", "full"])
def test_search_succeeds_when_the_cache_cannot_be_written(failure, run_copy, train_run, run_cli, monkeypatch):
    run, store, _ = run_copy
    expected = get_scores(load(train_run()))
    if failure == "unwritable":
        (run / "cache").touch()  # Unlike a permission mode, this also blocks root.
    if failure == "full":
        monkeypatch.setattr(cache, "MIN_FREE_DISK_BYTES", 10**20)
    with lock_directory(run / "cache") if failure == "locked" else nullcontext():
        assert get_scores(load(run)) == pytest.approx(expected, abs=1e-5)
        assert "without a full cache" in run_cli("search", run, "a star", "--shortlist", 12).stderr
        with pytest.raises(ItmError, match="cache"):
            cache_caption_encodings(run, store, select_device("cpu"))
    assert not list_gallery_files(run)


def test_search_results_are_unchanged_when_the_cache_is_corrupt_or_deleted(run_copy, encoded_names):
    run = run_copy[0]
    searcher = load(run)
    expected = get_scores(searcher)
    encoded_names.clear()
    path = searcher.collection.image_gallery.chunks[0].path
    path.write_bytes(path.read_bytes()[:-100])
    assert get_scores(load(run)) == expected
    assert len(encoded_names) == 8
    shutil.rmtree(run / "cache")
    assert get_scores(searcher) == pytest.approx(expected, abs=1e-5)


def test_cache_deletes_and_replaces_only_files_listed_in_its_index(run_copy, run_cli):
    run = run_copy[0]
    get_scores(load(run))
    user_file = run / "cache" / f"{'a' * 32}.safetensors"
    user_file.write_text("the user's")
    weights = read_tensors(Run(run).get_best_path("dmrsn"))[0]
    write_tensors(Run(run).get_best_path("dmrsn"), {name: 2 * tensor for name, tensor in weights.items()}, {})
    get_scores(load(run))
    assert user_file.read_text() == "the user's"

    for content in ('{"mine": 1}', '{"weights": "", "claims": [{"files": {"photos": ["../run.json"]}}]}'):
        (run / "cache/index.json").write_text(content)
        result = run_cli("search", run, "a star")
        assert result.exit_code == 0 and (run / "cache/index.json").read_text() == content and Run(run).exists()


def test_cache_keeps_the_default_files_when_a_setting_is_overridden(run_copy, encoded_names):
    default_scores, other = (get_scores(load(run_copy[0], settings=settings)) for settings in ({}, {"hub_weight": 5}))
    assert other != pytest.approx(default_scores, abs=1e-3)
    encoded_names.clear()
    assert get_scores(load(run_copy[0])) == default_scores and not encoded_names


def test_search_never_writes_into_a_pack(train_run, tiny_dataset, run_cli_json, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    run_cli_json("pack", train_run(), "--out", tmp_path / "pack")
    before = set((tmp_path / "pack").rglob("*"))
    assert get_scores(load(tmp_path / "pack", tiny_dataset.store)) == pytest.approx(
        get_scores(load(train_run())), abs=1e-5
    )
    assert set((tmp_path / "pack").rglob("*")) == before and any((tmp_path / "assets").rglob("*.safetensors"))
