"""Searching a directory indexes each image once, in a private cache."""

import inspect
import itertools
import shutil
import stat
import threading
import time
from types import SimpleNamespace

import h5py
import pytest
from PIL import Image

from itm import load, pipeline
from itm.errors import ItmError
from itm.extract.dual.vision import Siglip
from itm.pipeline import directory_sync
from itm.store import ImageReader, Index, directory_cache
from itm.store.sources import compute_file_digest
from tests.tiny import make_dual_encoder


@pytest.fixture
def library(dual_encoder, tiny_dataset, tmp_path, monkeypatch):
    """Twelve images, four in each of `a`, `b` and `private`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("itm.pipeline.directory_sync.MAX_UNTHROTTLED_LISTING_SECONDS", 1e9)
    detected, detect = [], Siglip.detect
    monkeypatch.setattr(Siglip, "detect", lambda self, batch: detected.extend(batch) or detect(self, batch))
    for index, path in enumerate(sorted(tiny_dataset.image_directory.iterdir())[:12]):
        (directory := tmp_path / "photos" / ("a", "b", "private")[index // 4]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / f"{index % 4}.png")

    def count_stored():
        return sum(len(h5py.File(path)["digests"]) for path in (tmp_path / "cache").rglob("*.h5"))

    return SimpleNamespace(
        directory=tmp_path / "photos",
        cache=tmp_path / "cache/itm/folders",
        detected=detected,
        count_stored=count_stored,
        open=lambda directory=tmp_path / "photos", **options: load(directory, weights=dual_encoder.weights, **options),
    )


def search_scores(searcher, prefix=""):
    return {prefix + hit["image"]: hit["score"] for hit in searcher.search("a red star", 99)}


def test_parent_subdirectory_and_renamed_directory_reuse_features(library):
    first = search_scores(library.open(library.directory / "a"), "a/")
    all_scores = search_scores(library.open())
    second = search_scores(library.open(library.directory / "b"), "b/")
    assert first | second == pytest.approx(
        {name: all_scores[name] for name in all_scores if "private" not in name}, abs=1e-5
    )
    moved = library.directory.rename(library.directory.with_name("moved"))
    hits = library.open(moved).search("a red star", 99)
    assert {hit["path"] for hit in hits} == set(map(str, moved.rglob("*.png")))
    assert len(library.detected) == library.count_stored() == 12


def test_excluded_images_are_neither_indexed_nor_returned_from_the_shared_cache(library):
    filtered_searcher = library.open(exclude=["private"])
    assert len(filtered_scores := search_scores(filtered_searcher)) == len(library.detected) == 8
    assert len(search_scores(library.open())) == 12 and search_scores(filtered_searcher) == filtered_scores
    with pytest.raises(ItmError, match="no image named"):
        filtered_searcher.collection.image_files.get_path("private/0.png")


def test_features_are_retained_after_deletion_until_they_expire(library, monkeypatch):
    searcher, other = library.open(), library.open(library.directory / "b")
    moved_path = (library.directory / "a").rename(library.directory.with_name("moved"))
    assert len(search_scores(searcher)) == 8
    moved_path.rename(library.directory / "a")
    assert len(search_scores(searcher)) == len(library.detected) == 12
    shutil.rmtree(library.directory / "a")
    search_scores(searcher)
    monkeypatch.setattr(directory_cache, "RETENTION_SECONDS", 0)
    assert len(search_scores(library.open())) == library.count_stored() == 8
    assert len(search_scores(other)) == 4 and len(library.detected) == 12


def test_cache_is_private_and_is_rebuilt_after_corruption_or_deletion(library):
    library.cache.mkdir(0o755, parents=True)
    expected = search_scores(searcher := library.open())
    assert stat.S_IMODE(library.cache.stat().st_mode) == 0o700
    for pattern in ("*.h5", "photos-*.json"):
        next(library.cache.rglob(pattern)).write_bytes(b"corrupt")
        assert search_scores(library.open()) == pytest.approx(expected, abs=1e-5)
    shutil.rmtree(library.cache.parent)
    assert (
        search_scores(searcher) == pytest.approx(expected, abs=1e-5)
        and stat.S_IMODE(library.cache.stat().st_mode) == 0o700
    )


def test_concurrent_first_search_waits_for_the_lock(library, monkeypatch, caplog):
    result, detect = [], Siglip.detect
    second = threading.Thread(target=lambda: result.append(search_scores(library.open())))

    def detect_after_second_search_waits(self, batch):
        if not second.ident:
            second.start()
        while second.is_alive() and "Waiting for another" not in caplog.text:
            time.sleep(0.01)
        return detect(self, batch)

    monkeypatch.setattr(Siglip, "detect", detect_after_second_search_waits)
    monkeypatch.setattr(directory_cache.log, "handlers", [caplog.handler])
    with caplog.at_level("INFO", "itm"):
        searcher = library.open()
        second.join()
    assert result == [search_scores(searcher)] and len(library.detected) == 12


def test_store_that_no_search_reads_is_deleted_from_the_cache(library, unpack_release):
    store = shutil.copytree(unpack_release(2) / "dual-store/images", library.cache / "0123456789abcdef/images").parent
    assert len(search_scores(library.open())) == 12 and not store.exists()


def advance_clock(monkeypatch, days):
    now = directory_cache.time.time() + days * 24 * 3600
    monkeypatch.setattr(directory_cache, "time", SimpleNamespace(time=lambda: now))


def read_cache(library):
    return b"".join(path.read_bytes() for path in library.cache.rglob("*") if path.is_file())


@pytest.mark.parametrize("change", ["delete", "replace", "delete_directory"])
@pytest.mark.parametrize("last_search", ["full", "excluding", "sibling"])
def test_deleted_image_leaves_every_index_and_then_the_features(library, monkeypatch, last_search, change):
    path = (library.directory / "private/0.png").rename(library.directory / "private/passport.png")
    digest = compute_file_digest(path).encode()
    searches = {
        "full": library.open,
        "excluding": lambda: library.open(exclude="private"),
        "sibling": lambda: library.open(library.directory / "a"),
        "subdirectory": lambda: library.open(library.directory / "private"),
    }
    for search in searches.values():
        search_scores(search())
    if change == "replace":
        Image.new("RGB", (9, 9)).save(path)
    else:
        path.unlink() if change == "delete" else shutil.rmtree(path.parent)
    advance_clock(monkeypatch, 2 if last_search == "sibling" else 0)
    search_scores(searches[last_search]())
    assert digest in read_cache(library)
    advance_clock(monkeypatch, 31)
    search_scores(searches[last_search]())
    assert digest not in read_cache(library)
    assert (b"passport" in read_cache(library)) == (change == "replace" and last_search == "full")
    expected_count = {"delete": 11, "replace": 11 + (last_search == "full"), "delete_directory": 8}[change]
    assert library.count_stored() == expected_count


def test_unmounted_directory_keeps_its_index_and_features_during_the_retention_time(library, monkeypatch):
    expected = search_scores(library.open(library.directory / "a"))
    unmounted = (library.directory / "a").rename(library.directory.with_name("unmounted"))
    for days in (2, 20):
        advance_clock(monkeypatch, days)
        library.open(library.directory / "b")
    assert len(list(library.cache.rglob("photos-*.json"))) == 2
    unmounted.rename(library.directory / "a")
    assert search_scores(library.open(library.directory / "a")) == expected and len(library.detected) == 8


def test_encodings_of_a_run_are_deleted_with_their_image(library, dual_encoder):
    search_scores(searcher := load(dual_encoder.run(), store=library.directory))
    encoding_paths = [chunk.path for chunk in searcher.collection.image_gallery.chunks]
    assert all(path.exists() for path in encoding_paths)
    (library.directory / "private/0.png").unlink()
    library.open(exclude="private")
    assert not any(path.exists() for path in encoding_paths)


def add_image(library, index):
    Image.new("RGB", (9, 9), (index, 0, 0)).save(library.directory / f"a/new-{index}.png")


def test_shards_of_a_live_directory_are_merged_and_open_readers_keep_working(library, monkeypatch):
    monkeypatch.setattr(directory_cache, "MIN_SHARD_ROW_COUNT", 16)
    searcher, other_searcher = library.open(), library.open(library.directory / "b")
    expected, open_reader = search_scores(other_searcher), ImageReader(searcher.collection.dataset.path)
    for index in range(15):
        add_image(library, index)
        searcher.update_store()
        assert len(list(library.cache.rglob("*.h5"))) <= 1 + directory_cache.MAX_SMALL_SHARD_COUNT
    assert not open_reader.shards[0].path.exists() and library.count_stored() == len(library.detected) == 27
    late_reader = ImageReader(other_searcher.collection.dataset.path)  # Its index still lists the deleted shard.
    assert (late_reader.read(["0.png"]).features == open_reader.read(["b/0.png"]).features).all()
    assert search_scores(other_searcher) == pytest.approx(expected, abs=1e-5)
    merged_scores = search_scores(searcher)
    shutil.rmtree(library.cache)
    assert merged_scores == pytest.approx(search_scores(library.open()), abs=1e-3)


@pytest.mark.parametrize("read_number", range(3))
def test_label_succeeds_when_another_command_updates_the_index_after_any_read(
    library, dual_encoder, monkeypatch, read_number
):
    other_searcher, read_index, counter = library.open(), Index.read, itertools.count()

    def read_then_update(directory):
        index = read_index(directory)
        is_unlocked = not any(frame.filename == directory_sync.__file__ for frame in inspect.stack(0))
        if index.is_view and is_unlocked and next(counter) == read_number:
            (library.directory / "a/0.png").rename(library.directory / "a/renamed.png")
            add_image(library, 0)
            other_searcher.update_store()
        return index

    monkeypatch.setattr(Index, "read", read_then_update)
    table = pipeline.label(library.directory, ["red", "blue"], weights=dual_encoder.weights)
    assert len(table) in (12, 13) and len(library.detected) == 13


def test_changed_weights_at_the_same_path_rebuild_the_index(library, tmp_path):
    result = [
        search_scores(load(library.directory, weights=make_dual_encoder(tmp_path / "model", "a red star", seed=seed)))
        for seed in (1, 2)
    ]
    assert result[0] != result[1] and len(library.detected) == 24


def test_image_renamed_during_indexing_is_returned_under_its_new_name(library, monkeypatch):
    def load_detector(*options, original=directory_sync.load_detector):
        if not library.detected:
            a, b = library.directory / "a", library.directory / "b"
            a.rename(temporary := a.with_name("spare")), b.rename(a), temporary.rename(b)
        return original(*options)

    monkeypatch.setattr(directory_sync, "load_detector", load_detector)
    result = search_scores(library.open())
    shutil.rmtree(library.cache)
    assert result == pytest.approx(search_scores(library.open()), abs=1e-5) and len(result) == 12


def test_foreign_json_files_do_not_make_a_directory_a_run_or_a_store(library):
    (library.directory / "images").mkdir()
    for name in ("run.json", "images/index.json"):
        (library.directory / name).write_text('{"format": 1, "distance": "5 km"}')
    assert len(search_scores(library.open())) == 12


@pytest.mark.parametrize("kind", ["dual", "grid"])
def test_run_indexes_a_directory_with_its_own_detector(library, dual_encoder, tiny_dataset, train_run, kind):
    run, image_directory = (
        dual_encoder.run() if kind == "dual" else train_run(),
        shutil.copytree(tiny_dataset.image_directory, library.directory / "all"),
    )
    searcher = load(run, store=image_directory)
    assert search_scores(searcher) == pytest.approx(search_scores(load(run)), abs=2e-3)
    Image.new("RGB", (60, 40), "red").save(image_directory / "new.png")
    assert "new.png" in search_scores(searcher)


def test_pack_shares_the_directory_cache_with_a_zero_shot_search(library, dual_encoder, run_cli_json, tmp_path):
    pipeline.pack(dual_encoder.run(), tmp_path / "pack")
    with pytest.raises(ItmError, match="give it as --weights"):
        load(tmp_path / "pack", store=library.directory)
    result = search_scores(load(tmp_path / "pack", store=library.directory, weights=dual_encoder.weights))
    hits = run_cli_json("search", tmp_path / "pack", "a red star", "--store", library.directory, "--top", 99)
    assert result == {hit["image"]: hit["score"] for hit in hits}
    assert len(result) == len(search_scores(library.open())) == len(library.detected) == 12
