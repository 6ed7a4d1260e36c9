"""A store stays synchronized with its images and captions."""

import os
import shutil
import subprocess
import sys
import time
from functools import partial

import h5py
import numpy as np
import pandas
import pytest
from PIL import Image

from itm import pipeline
from itm.extract.grid import Grid
from itm.files.locking import lock_directory
from itm.search import image_files
from itm.search.image_files import ImageFiles
from itm.store import read_tables
from itm.store.dataset import Dataset
from itm.store.images import ImageReader
from tests.tiny import build_set_flags, make_bert, make_vit


def read_features(store, name):
    return Dataset(store).images.read([name]).features


def read_base_splits(store):
    """Return the splits of each caption table, counting held-out images as train."""
    return [{row.base_split for row in table.assignments} for table in read_tables(store)]


def read_shard_names(store):
    result = []
    for path in (store / "images").glob("*.h5"):
        with h5py.File(path) as file:
            result += file["names"].asstr()[:].tolist()
    return sorted(result)


def test_only_new_and_changed_images_are_extracted(extract_images, image_directory, store):
    assert [extract_images()["extracted"], extract_images()["extracted"]] == [30, 0]
    Image.open(image_directory / "scene-001.png").save(image_directory / "scene-000.png", compress_level=1)
    Image.open(image_directory / "scene-002.png").save(image_directory / "new.png", compress_level=1)
    assert extract_images()["extracted"] == 2
    np.testing.assert_allclose(read_features(store, "scene-000.png"), read_features(store, "scene-001.png"), atol=0.03)
    assert read_shard_names(store) == sorted(path.name for path in image_directory.iterdir())


def test_unreadable_image_is_reported_and_keeps_its_features(extract_images, image_directory, store):
    extract_images()
    before, original_bytes = read_features(store, "scene-003.png"), (image_directory / "scene-003.png").read_bytes()
    for name in ("scene-003.png", "junk.png", "more-junk.png"):
        (image_directory / name).write_bytes(b"oops")
    (image_directory / "gone.jpg").symlink_to("nowhere")
    (image_directory / "shot.nef").write_bytes(b"raw")
    result = extract_images("--prune")
    assert result["images"] == 30 and (read_features(store, "scene-003.png") == before).all()
    expected_names = ["gone.jpg", "junk.png", "more-junk.png", "scene-003.png", "shot.nef"]
    assert all(name in error for name, error in zip(expected_names, result["skipped"], strict=True))
    (image_directory / "scene-003.png").write_bytes(original_bytes)
    assert extract_images()["extracted"] == 0


def test_deleted_image_becomes_inactive_and_keeps_features_until_pruned(
    run_cli_json, run_cli, tiny_dataset, extract_images, image_directory, store
):
    extract_images()
    (image_directory / "scene-004.png").unlink()
    assert "1 image deleted from" in run_cli(*tiny_dataset.build_image_command(image_directory, store)).stderr
    assert "scene-004.png" not in Dataset(store).images and "scene-004.png" in read_shard_names(store)
    assert (run_cli_json("info", store)["images"], run_cli_json("info", store)["unused"]) == (29, 1)
    assert (
        sorted(name for _, names in Dataset(store).images.group_by_shard() for name in names)
        == Dataset(store).images.names
    )
    shutil.copy(tiny_dataset.image_directory / "scene-004.png", image_directory)
    assert (extract_images()["images"], extract_images()["extracted"]) == (30, 0)
    (image_directory / "scene-004.png").unlink()
    assert extract_images("--prune")["images"] == len(read_shard_names(store)) == 29


def test_renamed_or_duplicated_image_is_not_extracted_again(extract_images, image_directory, store):
    extract_images()
    before, keys = read_features(store, "scene-000.png"), {key for key, _ in Dataset(store).images.group_by_shard()}
    (image_directory / "sub").mkdir()
    (image_directory / "scene-000.png").rename(image_directory / "sub/x.png")
    shutil.copy(image_directory / "scene-029.png", image_directory / "copy.png")
    result = extract_images()
    assert (result["images"], result["extracted"]) == (31, 0) and (read_features(store, "sub/x.png") == before).all()
    assert "sub/x.png" in read_shard_names(store) and "scene-000.png" not in read_shard_names(store)
    assert len(keys & {key for key, _ in Dataset(store).images.group_by_shard()}) == 2  # of four shards


def test_image_moved_to_another_source_appears_once(extract_images, image_directory, tmp_path):
    extract_images()
    (other := tmp_path / "other").mkdir()
    (image_directory / "scene-000.png").rename(other / "x.png")
    assert extract_images(directory=other)["images"] == 30
    (subdirectory := image_directory / "inner").mkdir()
    (image_directory / "scene-001.png").rename(subdirectory / "y.png")
    assert [extract_images()["images"], extract_images(directory=subdirectory)["images"]] == [30, 30]


def test_names_that_differ_only_in_unicode_form_are_distinct_images(extract_images, image_directory, store):
    names = ["caf\u00e9.png", "cafe\u0301.png"]
    for index, name in enumerate(names):
        (image_directory / f"scene-00{index}.png").rename(image_directory / name)
    assert extract_images()["images"] == 30
    assert [ImageFiles(Dataset(store)).find(name).name for name in names] == names


def test_file_with_non_utf8_name_is_located(extract_images, image_directory, store):
    path = (image_directory / "scene-000.png").rename(image_directory / os.fsdecode(b"caf\xe9.png"))
    extract_images()
    assert ImageFiles(Dataset(store)).find("caf\\xe9.png") == path


def test_moved_store_ignores_another_directory_at_the_same_relative_path(
    run_cli_json, tiny_dataset, extract_images, image_directory, store, tmp_path
):
    extract_images()
    store_id = Dataset(store).id
    moved = shutil.move(store, tmp_path / "elsewhere/data/store")
    (foreign := tmp_path / "elsewhere/photos").mkdir()
    Image.open(image_directory / "scene-001.png").save(foreign / "scene-000.png", compress_level=1)
    assert ImageFiles(Dataset(moved)).find("scene-000.png") == image_directory / "scene-000.png"
    assert (
        run_cli_json(*tiny_dataset.build_image_command(foreign, shutil.copytree(moved, moved.with_name("copy"))))[
            "images"
        ]
        == 31
    )
    shutil.rmtree(image_directory)
    assert ImageFiles(Dataset(moved)).find("scene-000.png") is None
    assert Dataset(moved).id == store_id != Dataset(tiny_dataset.store).id


def test_forget_removes_an_existing_or_deleted_source(
    run_cli_json, run_cli_expecting_error, extract_images, extract_text, image_directory, store, tmp_path
):
    extract_images(), extract_text(["a.png,a star"]), extract_text(["b.png,a ring"], name="second.csv")
    assert str(image_directory) in run_cli_expecting_error("forget", store, tmp_path / "typo")
    assert run_cli_json("forget", store, image_directory)["images"] == 30 and run_cli_json("info", store)["images"] == 0
    assert (extract_images()["images"], len(list(image_directory.iterdir())), len(read_shard_names(store))) == (
        30,
        30,
        30,
    )
    assert run_cli_json("forget", store, tmp_path / "captions.csv")["captions"] == 1
    assert Dataset(store).table.captions == ["a ring"]
    shutil.rmtree(image_directory)
    run_cli_json("forget", store, image_directory, "--prune")
    assert read_shard_names(store) == [] and "a star" not in Dataset(store).text
    assert run_cli_json("info", store, "--verify")["sources"] == [str(tmp_path / "second.csv")]


def test_dataset_detects_a_changed_store(extract_images, image_directory, store):
    extract_images(), time.sleep(0.05), extract_images()
    dataset = Dataset(store)
    extract_images("--prune")
    assert not dataset.has_changed()
    (image_directory / "scene-000.png").unlink()
    extract_images()
    assert dataset.has_changed()


def test_unchanged_directory_is_not_hashed_and_imports_no_torch(extract_images, image_directory, store):
    (image_directory / "junk.jpg").write_bytes(b"oops")
    time.sleep(0.05)
    extract_images()
    program = (
        "import sys; from itm import pipeline; from itm.files import reading; from itm.store import sources\n"
        "reading.hashlib = sources.hashlib = None\n"
        "result = pipeline.extract_images(*sys.argv[1:], prune=True)\n"
        "assert (result['images'], len(result['skipped'])) == (30, 1) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, image_directory, store], check=True)


def test_edit_with_equal_size_and_mtime_is_detected(extract_images, image_directory):
    Image.new("RGB", (9, 9), "red").save(path := image_directory / "a.bmp")
    time.sleep(0.05)
    extract_images()
    original_stat = path.stat()
    Image.new("RGB", (9, 9), "blue").save(path)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert extract_images()["extracted"] == 1


def test_unmounted_source_keeps_its_features_even_with_prune(
    run_cli_expecting_error, tiny_dataset, extract_images, image_directory, store
):
    extract_images()
    shutil.rmtree(image_directory)
    image_directory.mkdir()
    assert "mounted" in run_cli_expecting_error(*tiny_dataset.build_image_command(image_directory, store), "--prune")
    assert len(read_shard_names(store)) == 30


def test_conflicting_names_of_two_sources_get_a_directory_prefix(
    run_cli, run_cli_json, tiny_dataset, extract_images, image_directory, store
):
    extract_images()
    (other := image_directory.with_name("other")).mkdir()
    shutil.copy(image_directory / "scene-000.png", other / "x.png")
    assert extract_images("--prune", directory=other)["images"] == 31
    first, second = read_features(store, "scene-001.png"), read_features(store, "scene-000.png")
    shutil.copy(image_directory / "scene-000.png", other / "scene-001.png")
    assert "as in other/scene-001.png" in run_cli(*tiny_dataset.build_image_command(other, store)).stderr
    assert extract_images("--prune")["images"] == 32 and "scene-001.png" not in Dataset(store).images
    for directory, expected in ((image_directory, first), (other, second)):
        name = f"{directory.name}/scene-001.png"
        assert (read_features(store, name) == expected).all()
        assert ImageFiles(Dataset(store)).get_path(name) == directory / "scene-001.png"
    run_cli_json("forget", store, other)
    assert (read_features(store, "scene-001.png") == first).all()


def test_name_prefix_grows_until_sources_differ(extract_images, image_directory, store, tmp_path):
    for index, camera in enumerate("ab"):
        (directory := tmp_path / camera / "DCIM").mkdir(parents=True)
        shutil.copy(image_directory / f"scene-00{index}.png", directory / "IMG_0001.png")
        extract_images(directory=directory)
    assert Dataset(store).images.names == ["a/DCIM/IMG_0001.png", "b/DCIM/IMG_0001.png"]


def test_parent_directory_replaces_its_subdirectory_source(extract_images, image_directory, store):
    (subdirectory := image_directory / "inner").mkdir()
    for index in range(3):
        (image_directory / f"scene-00{index}.png").rename(subdirectory / f"{index}.png")
    extract_images(directory=subdirectory)
    (subdirectory / "0.png").unlink()
    Image.new("RGB", (9, 9)).save(subdirectory / "1.png")
    assert extract_images()["extracted"] == 28
    assert Dataset(store).images.names == sorted(
        str(path.relative_to(image_directory)) for path in image_directory.rglob("*.png")
    )


def test_excluded_directory_is_not_extracted_and_keeps_features_until_pruned(extract_images, image_directory, store):
    (image_directory / "private").mkdir()
    (image_directory / "scene-000.png").rename(image_directory / "private/a.png")
    (image_directory / "@eaDir").mkdir()
    result = extract_images("--exclude", "private", "--exclude", "*-02?.png")
    assert (result["images"], result["extracted"], result["passed_over"]) == (19, 19, 1)
    assert extract_images()["extracted"] == 11
    assert extract_images("--exclude", "private")["images"] == 29 and "private/a.png" not in Dataset(store).images
    assert extract_images()["extracted"] == 0
    assert extract_images("--exclude", "a.png", "--prune")["images"] == 29
    assert extract_images()["extracted"] == 1


def test_file_lookup_hashes_only_modified_files_once(extract_images, image_directory, store, monkeypatch):
    time.sleep(0.05)
    extract_images()
    hashed_names, original = [], image_files.compute_file_digest
    monkeypatch.setattr(
        image_files, "compute_file_digest", lambda path: hashed_names.append(path.name) or original(path)
    )
    (image_directory / "scene-001.png").touch()
    Image.new("RGB", (9, 9)).save(image_directory / "scene-002.png")
    files = ImageFiles(Dataset(store))
    assert [bool(files.find(f"scene-00{n}.png")) for n in (0, 1, 2, 0, 1, 2)] == [True, True, False] * 2
    assert hashed_names == ["scene-001.png", "scene-002.png"]
    assert files.get_digest("scene-000.png") == original(image_directory / "scene-000.png")


def test_moved_directory_reuses_its_features(extract_images, image_directory, tmp_path):
    extract_images()
    moved = image_directory.rename(tmp_path / "moved")
    Image.open(moved / "scene-001.png").save(moved / "scene-000.png", compress_level=1)
    assert extract_images(directory=moved)["extracted"] == 1


def test_manifest_selects_images_and_prune_keeps_the_others(extract_images, tmp_path):
    (manifest := tmp_path / "some.csv").write_text("image,caption\nscene-001,a dog\nabsent.jpg,a cat\n")
    result = extract_images("--manifest", manifest)
    assert (result["images"], result["missing"]) == (1, ["absent.jpg"])
    extract_images()
    assert extract_images("--manifest", manifest, "--prune")["images"] == 30


def test_different_extractor_or_settings_raise_an_error(
    run_cli_expecting_error, tiny_dataset, extract_images, extract_text, image_directory, store, tmp_path
):
    extract_images(), extract_text(["a.png,a star"])
    for change in (["--weights", make_vit(tmp_path / "vit", seed=1)], build_set_flags(layers="1,2")):
        assert "Features do not mix" in run_cli_expecting_error(
            *tiny_dataset.build_image_command(image_directory, store), *change
        )
    other = make_bert(tmp_path / "bert", "a star", seed=1)
    assert "Features do not mix" in run_cli_expecting_error(
        *tiny_dataset.build_text_command(tiny_dataset.captions, store), "--encoder", other
    )
    assert (
        extract_images("--weights", shutil.copytree(tiny_dataset.vit, tmp_path / "copy"), *build_set_flags(workers=0))[
            "extracted"
        ]
        == 0
    )


@pytest.mark.parametrize("error", ["missing", "truncated", "altered"])
@pytest.mark.parametrize("file", ["images/00001.h5", "text/00001.h5", "text/captions-00000.json"])
def test_corrupt_file_is_reported_and_repaired_by_extraction(
    run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path, file, error
):
    store = shutil.copytree(tiny_dataset.store, tmp_path / "store")
    data = bytearray((store / file).read_bytes())
    data[-9] ^= 1
    if error == "missing":
        (store / file).unlink()
    else:
        (store / file).write_bytes(data[: len(data) // 2] if error == "truncated" else data)
    assert f"{file} is {error}" in run_cli_expecting_error("info", store, "--verify")
    if file.startswith("images"):
        assert run_cli_json(*tiny_dataset.build_image_command(tiny_dataset.image_directory, store))["extracted"] == 8
    else:
        assert run_cli_json(*tiny_dataset.build_text_command(tiny_dataset.captions, store))[
            "encoded"
        ] == 32 * file.endswith(".h5")
    result = run_cli_json("info", store, "--verify")
    assert (result["images"], result["captions"], result["not_encoded"]) == (30, 90, 0)


def test_images_lock_blocks_image_writers_but_not_text_writers(
    run_cli_expecting_error, tiny_dataset, extract_text, image_directory, store
):
    with lock_directory(store / "images"):
        assert "Another itm command is writing" in run_cli_expecting_error(
            *tiny_dataset.build_image_command(image_directory, store)
        )
        assert extract_text(["a.png,a star"])["captions"] == 1


def test_edited_and_removed_captions_update_the_table(extract_text, store):
    extract_text(["a.png,a star", "a.png,a circle", "a.png,a square", "b.png,a red star"])
    edited = ["a.png,a blue star", "a.png,a circle", "a.png,a square", "b.png,a red star"]
    assert extract_text(edited)["encoded"] == 1
    assert Dataset(store).table.captions == ["a blue star", "a circle", "a square", "a red star"]
    assert extract_text([edited[0], edited[2]])["captions"] == 2
    assert extract_text(edited)["encoded"] == 0
    extract_text(["b.png,a blue star"])
    assert Dataset(store).table.images == ["b.png"]
    assert extract_text([edited[0], edited[2]], "--prune")["captions"] == 2
    assert sum(shard.entry.rows for shard in Dataset(store).text.shards) == 2


def test_caption_files_are_concatenated_without_duplicates(extract_text, store):
    extract_text(["a.png,a star", "a.png,a star"])
    extract_text(["b.png,a circle"], "--prune", name="second.csv")
    assert extract_text(["a.png,a star", "a.png,a star"], name="copy.csv")["captions"] == 3
    assert Dataset(store).table.captions == ["a star", "a star", "a circle"]


def test_conflicting_explicit_splits_of_two_files_raise_an_error(
    run_cli_expecting_error, tiny_dataset, extract_text, store, tmp_path
):
    extract_text(["a.png,a star"])
    (other := tmp_path / "other.csv").write_text("image,caption\na.png,a circle\n")
    assert "another split" in run_cli_expecting_error(*tiny_dataset.build_text_command(other, store), "--split", "test")


def test_rerun_without_split_flags_keeps_the_splits(run_cli_json, tiny_dataset, extract_text, store, tmp_path):
    extract_text([f"{n}.png,a star" for n in range(30)])
    run_cli_json("extract-text", tmp_path / "captions.csv", "--out", store)  # and the encoder
    assert read_base_splits(store) == [{"train"}]


def test_non_empty_output_directory_is_rejected(run_cli_expecting_error, tiny_dataset, image_directory, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    assert "not empty" in run_cli_expecting_error(*tiny_dataset.build_image_command(image_directory, tmp_path))
    assert "not empty" in run_cli_expecting_error(
        *tiny_dataset.build_text_command(tiny_dataset.captions, image_directory)
    )
    assert sorted(tmp_path.rglob("*")) == before


def test_foreign_files_in_a_store_are_never_modified(
    run_cli_json, tiny_dataset, extract_images, extract_text, image_directory, store
):
    extract_images(), extract_text(["a.png,a star"])
    foreign_files = {
        store / "images/20240101.h5": (store / "images/00000.h5").read_bytes(),
        store / "images/00004.h5": b"has the next shard's name",
        store / "images/.notes.1.partial": b"mine",
        store / "text/captions-00002.json": b"has the next table's name",
        store / "text/captions-20270101.json": b'[{"image": "scene-001.png", "caption": "a red star"}]',
    }
    for path, data in foreign_files.items():
        path.write_bytes(data)
    Image.new("RGB", (9, 9)).save(image_directory / "new.png")
    assert extract_images("--prune")["extracted"] == 1
    assert (
        run_cli_json(*tiny_dataset.build_text_command(store / "text/captions-20270101.json", store), "--prune")[
            "captions"
        ]
        == 2
    )
    assert {path: path.read_bytes() for path in foreign_files} == foreign_files
    assert run_cli_json("info", store, "--verify")["images"] == 31


def test_corrupt_file_of_a_missing_source_requires_deletion_and_prune(
    run_cli_expecting_error, tiny_dataset, extract_images, extract_text, image_directory, store, tmp_path
):
    extract_images(), extract_text(["a.png,a star"])
    (other := tmp_path / "other").mkdir()
    (image_directory / "scene-000.png").rename(other / "x.png")
    shutil.rmtree(image_directory)
    (tmp_path / "captions.csv").unlink()
    for file in ("images/00001.h5", "text/captions-00000.json"):
        (store / file).write_bytes((store / file).read_bytes()[:-1])
    assert "not there to repair it from" in run_cli_expecting_error(*tiny_dataset.build_image_command(other, store))
    assert "not there to repair it from" in run_cli_expecting_error(
        *tiny_dataset.build_text_command(tiny_dataset.captions, store)
    )
    assert "delete it" in run_cli_expecting_error(*tiny_dataset.build_image_command(other, store), "--prune")
    assert "delete it" in run_cli_expecting_error(
        *tiny_dataset.build_text_command(tiny_dataset.captions, store), "--prune"
    )
    for file in ("images/00001.h5", "text/captions-00000.json"):
        (store / file).unlink()
    assert extract_images("--prune", directory=other)["images"] == 30 - 8  # x.png is one of them, renamed
    assert extract_text(["b.png,a star"], "--prune", name="new.csv")["captions"] == 1


def test_extract_text_reads_a_dataframe_and_lines_with_names(run_cli_json, store, tmp_path):
    frame = pandas.DataFrame({"image": ["a.png", "b.png"], "caption": ["a star", "a ring"]})
    assert pipeline.info(frame)["captions"] == pipeline.extract_text(frame, store, encoder="none")["captions"] == 2
    assert run_cli_json("forget", store, "DataFrame")["captions"] == 2
    (tmp_path / "lines.txt").write_text("a red star\na blue ring\n")
    (tmp_path / "names.txt").write_text("x.png\ny.png\n")
    run_cli_json(
        "extract-text", tmp_path / "lines.txt", "--names", tmp_path / "names.txt", "--out", store, "--encoder", "none"
    )
    assert Dataset(store).table.images == ["x.png", "y.png"]


def test_moved_caption_file_is_recognized_after_deletions(extract_text, store, tmp_path):
    extract_text(["a.png,a star", "b.png,a ring", "c.png,a square"]), extract_text(["a.png,a star"])
    (tmp_path / "captions.csv").unlink()
    extract_text(["a.png,a star"], "--prune", name="moved.csv")
    assert Dataset(store).table.captions == ["a star"]


def test_new_caption_file_is_rejected_until_corrupt_tables_are_repaired(
    run_cli_json, run_cli_expecting_error, tiny_dataset, extract_text, store, tmp_path
):
    rows = [f"{n}.png,a star" for n in range(40)]
    extract_text(rows)
    next(store.glob("text/captions-*.json")).write_text("{")
    (flags := tmp_path / "more.csv").write_text((tmp_path / "captions.csv").read_text().replace("star", "ring"))
    message = run_cli_expecting_error(*tiny_dataset.build_text_command(flags, store))
    extract_text(rows)
    run_cli_json(*tiny_dataset.build_text_command(flags, store))
    assert read_base_splits(store) == [{"train"}] * 2 and "captions.csv again" in message


def test_repair_never_replaces_explicit_splits_with_hashed_ones(
    run_cli_json, run_cli_expecting_error, tiny_dataset, extract_text, store, tmp_path
):
    rows = [f"{n}.png,a star" for n in range(40)]
    extract_text(rows)
    next(store.glob("text/captions-*.json")).write_text("{")
    command = tiny_dataset.build_text_command(tmp_path / "captions.csv", store)
    assert "Repeat the --split options" in run_cli_expecting_error(*command)
    extract_text(rows)
    assert read_base_splits(store) == [{"train"}]
    next(store.glob("text/captions-*.json")).unlink()
    run_cli_json(*command, "--prune")
    hashed_splits = Dataset(store).table.splits
    next(store.glob("text/captions-*.json")).write_text("{")
    run_cli_json(*command)
    assert Dataset(store).table.splits == hashed_splits != ["train"] * 40


@pytest.mark.parametrize("kind", ["bert", "bigru"])
def test_run_option_caches_word_vectors_with_the_runs_encoder(
    run_cli_json, tiny_dataset, train_run, store, tmp_path, kind
):
    run = shutil.copytree(train_run("sgraf", "paper", kind), tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    result = run_cli_json("extract-text", tiny_dataset.captions, "--out", store, "--run", run)
    assert result["cached"] == len(set(Dataset(store).table.captions)) and list(run.glob("cache/*.safetensors"))
    assert result["encoded"] == result["cached"] * (kind == "bert")


def test_suspicious_rows_are_logged(run_cli, store, tmp_path):
    (caption_file := tmp_path / "odd.csv").write_text('id,caption\n1,"a red star\n2,a ring"\n3,a cross\n')
    stderr = run_cli("extract-text", caption_file, "--out", store, "--encoder", "none").stderr
    assert "1 suspicious row kept" in stderr and "may contain other rows" in stderr


def test_truncated_captions_are_logged(run_cli, tiny_dataset, store):
    assert (
        "90 captions truncated at max_tokens=5"
        in run_cli(
            *tiny_dataset.build_text_command(tiny_dataset.captions, store), *build_set_flags(max_tokens=5)
        ).stderr
    )


def test_captions_can_be_stored_first_and_encoded_later(run_cli_json, tiny_dataset, store):
    assert run_cli_json("extract-text", tiny_dataset.captions, "--out", store, "--encoder", "none")["encoded"] == 0
    assert run_cli_json(*tiny_dataset.build_text_command(store, store))["encoded"] == len(
        set(Dataset(store).table.captions)
    )


def test_invalid_input_raises_one_error_and_creates_no_store(
    run_cli_expecting_error, tiny_dataset, image_directory, store, tmp_path
):
    (empty := tmp_path / "empty.csv").touch()
    assert "empty.csv" in run_cli_expecting_error(*tiny_dataset.build_text_command(empty, store))
    assert "not a directory" in run_cli_expecting_error(*tiny_dataset.build_image_command(tmp_path / "nowhere", store))
    assert "Did you mean 'shard_size'" in run_cli_expecting_error(
        *tiny_dataset.build_image_command(image_directory, store), *build_set_flags(shardsize=3)
    )
    assert "shard_size=many" in run_cli_expecting_error(
        *tiny_dataset.build_image_command(image_directory, store), *build_set_flags(shard_size="many")
    )
    assert "'cuda:99' does not exist" in run_cli_expecting_error(
        *tiny_dataset.build_image_command(image_directory, store), "--device", "cuda:99"
    )
    assert not store.exists()


def test_from_folders_flag_reads_classes_from_directories(run_cli_json, image_directory, store):
    for index, path in enumerate(sorted(image_directory.iterdir())):
        (directory := image_directory / ("cats", "dogs")[index % 2]).mkdir(exist_ok=True)
        path.rename(directory / path.name)
    assert (
        run_cli_json("extract-text", image_directory, "--out", store, "--from-folders", "--encoder", "none")["captions"]
        == 30
    )
    assert len(set(Dataset(store).table.captions)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="worker processes are only for CUDA hosts")
def test_pipelined_extraction_in_worker_processes_equals_the_sequential_one(
    tiny_dataset, run_cli_json, tmp_path, monkeypatch
):
    image_directory = shutil.copytree(tiny_dataset.image_directory, tmp_path / "images")
    (image_directory / "corrupt.png").write_bytes(b"not an image")
    run_cli_json(*tiny_dataset.build_image_command(image_directory, tmp_path / "sequential"))
    parent_id, initialize, prepare = os.getpid(), Grid.__init__, Grid.prepare

    def prepare_in_worker(self, image):
        assert os.getpid() != parent_id
        return prepare(self, image)

    def initialize_as_on_cuda(self, *args):
        initialize(self, *args)
        self.thread_count, self.prepare = 1, partial(prepare_in_worker, self)

    monkeypatch.setattr(Grid, "__init__", initialize_as_on_cuda)
    monkeypatch.setattr("itm.store.extraction.MIN_IMAGES_FOR_PROCESSES", 1)
    assert len(run_cli_json(*tiny_dataset.build_image_command(image_directory, tmp_path / "pipelined"))["skipped"]) == 1
    expected, actual = (ImageReader(tmp_path / name) for name in ("sequential", "pipelined"))
    assert actual.names == expected.names
    np.testing.assert_equal(vars(actual.read(actual.names)), vars(expected.read(expected.names)))
