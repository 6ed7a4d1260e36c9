"""A caption source never removes another's captions, and its negatives and classes reach the splits."""

import json
import os
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from itm import pipeline
from itm.store import Index
from itm.store.dataset import Dataset

SCENE_NAMES = [f"scene-{index:03d}.png" for index in range(30)]


def read_captions(store):
    return Dataset(store).table.captions


@pytest.mark.parametrize("duplicate_count", [0, 20])
def test_deleted_import_source_keeps_its_captions_and_splits(run_cli_json, run_cli, store, tmp_path, duplicate_count):
    (directory := tmp_path / "precomp").mkdir()
    for seed, split in enumerate(("train", "dev")):
        np.save(directory / f"{split}_ims.npy", np.random.default_rng(seed).random((3, 36, 8), np.float32))
        (directory / f"{split}_caps.txt").write_text("".join(f"a {split} caption {n}\n" for n in range(15)))
    run_cli_json("import", "features", directory, "--out", store)
    before = Dataset(store).table
    shutil.rmtree(directory)
    rows = [*before.all_rows[:duplicate_count], (before.images[0], "one more")]
    pd.DataFrame(rows, columns=["image", "caption"]).to_csv(extra := tmp_path / "extra.csv", index=False)
    stderr = run_cli("extract-text", extra, "--out", store, "--encoder", "none", "--prune").stderr
    after = Dataset(store).table
    assert (after.captions, after.split_of) == ([*before.captions, "one more"], before.split_of)
    assert "itm forget" not in stderr


def test_translated_captions_do_not_replace_a_missing_file(run_cli, tiny_dataset, extract_text, store, tmp_path):
    extract_text(["a.png,a star", "b.png,a ring"], name="en.csv")
    (tmp_path / "en.csv").unlink()
    (tmp_path / "de.csv").write_text("image,caption\na.png,ein Stern\nb.png,ein Ring")
    stderr = run_cli(*tiny_dataset.build_text_command(tmp_path / "de.csv", store), "--prune").stderr
    assert read_captions(store) == ["a star", "a ring", "ein Stern", "ein Ring"]
    assert f"itm forget {store} {tmp_path / 'en.csv'}" in stderr


def test_equal_captions_of_other_images_do_not_replace_a_missing_file(extract_text, store, tmp_path):
    extract_text(["a.png,cat", "b.png,dog"], name="old.csv")
    (tmp_path / "old.csv").unlink()
    assert extract_text(["c.png,cat", "d.png,dog"])["captions"] == 4


@pytest.mark.parametrize("prune", [[], ["--prune"]])
def test_renamed_file_replaces_its_table_which_is_restorable_until_pruned(
    run_cli, tiny_dataset, extract_text, store, tmp_path, prune
):
    extract_text(["a.png,a star", "b.png,a ring", "c.png,a crosss"], name="old.csv")
    (tmp_path / "old.csv").unlink()
    rows = ["a.png,a star", "b.png,a ring", "c.png,a cross"]
    extract_text(rows, *prune)
    assert read_captions(store) == ["a star", "a ring", "a cross"]
    result = run_cli(*tiny_dataset.build_text_command(tmp_path / "old.csv", store))
    extract_text(rows)
    assert ("a crosss" in read_captions(store)) == (result.exit_code == 0) == (not prune)
    assert len(list(store.glob("text/captions-*"))) == len(Index.read(store / "text").tables)


def test_dataframe_replaces_another_only_if_most_captions_match(run_cli_json, store):
    def add_dataframe(**rows):
        frame = pd.DataFrame({"image": [f"{name}.png" for name in rows], "caption": list(rows.values())})
        pipeline.extract_text(frame, store, splits=["train"], encoder="none")
        return read_captions(store)

    add_dataframe(a="a star", b="a ring", c="a crosss")
    assert add_dataframe(a="a star", b="a ring", c="a cross") == ["a star", "a ring", "a cross"]
    assert add_dataframe(a="ein Stern") == ["a star", "a ring", "a cross", "ein Stern"]
    assert run_cli_json("forget", store, "DataFrame")["captions"] == 4 and not read_captions(store)
    run_cli_json("extract-text", "DataFrame", "--out", store, "--encoder", "none")
    assert set(read_captions(store)) == {"a star", "a ring", "a crosss", "a cross", "ein Stern"}


def test_captions_that_differ_only_in_unicode_form_count_once(extract_text, store):
    extract_text(["café.png,un café"]), extract_text(["cafe\u0301.png,un cafe\u0301"], name="mac.csv")
    assert Dataset(store).table.all_rows == [("café.png", "un café")]


def test_negative_captions_are_encoded_and_split_with_their_images(
    run_cli_json, tiny_dataset, extract_images, store, tmp_path
):
    rows = [(0, "a star", 1, "train"), (1, "a ring", 1, "train"), (2, "a cross", 1, "test"), (1, "a square", 0, "")]
    rows += [(2, "a circle", 0, "test"), (0, "A star", 0, ""), (3, "a blue star", 0, "train")]
    caption_file = "image,caption,label,split\n" + "".join(
        f"{SCENE_NAMES[n]},{','.join(map(str, rest))}\n" for n, *rest in rows
    )
    (tmp_path / "pairs.csv").write_text(caption_file)
    extract_images()
    result = run_cli_json(*tiny_dataset.build_text_command(tmp_path / "pairs.csv", store), "--prune")
    assert (result["captions"], result["wrong_captions"], result["encoded"]) == (3, 4, 7)
    train, test = map(Dataset(store).split, ("train", "test"))
    assert (train.captions, train.wrong_captions, train.wrong_caption_image_indices.tolist()) == (
        ["a star", "a ring"],
        ["a square"],
        [1],
    )
    assert (test.wrong_captions, test.wrong_caption_image_indices.tolist()) == (["a circle"], [0])


def move_into_directories(image_directory, directories):
    for name, directory in zip(SCENE_NAMES, directories, strict=True):
        (image_directory / directory).mkdir(parents=True, exist_ok=True)
        (image_directory / name).rename(image_directory / directory / name)


def test_from_folders_splits_each_class_separately(extract_images, image_directory, store):
    move_into_directories(image_directory, ["red_star"] * 20 + ["train"] * 7 + ["birds/owl"] * 3)
    extract_images(), pipeline.extract_text(image_directory, store, from_folders=True, encoder="none")
    dataset = Dataset(store)
    train, val, test = map(dataset.split, ("train", "val", "test"))
    assert Counter(train.captions) == {"red star": 16, "train": 5, "owl": 1}
    assert Counter(val.captions) == Counter(test.captions) == {"red star": 2, "train": 1, "owl": 1}
    assert val.has_classes and val.shared.all() and val.groups.tolist() == [0, 1, 1, 2]
    assert dataset.count_leaks("val") == {} and pipeline.info(store)["classes"] == 3


def test_holdout_takes_images_from_each_class(extract_images, image_directory, store):
    move_into_directories(image_directory, [f"train/{n % 3}" for n in range(24)] + [f"test/{n % 3}" for n in range(6)])
    extract_images(), pipeline.extract_text(image_directory, store, from_folders=True, encoder="none")
    sizes = [Counter(Dataset(store).split(name).captions) for name in ("train", "val", "test")]
    assert sizes == [dict.fromkeys("012", count) for count in (7, 1, 2)]


def test_too_few_groups_for_val_raise_an_error(run_cli_expecting_error, store, tmp_path):
    (caption_file := tmp_path / "sheet.json").write_text(json.dumps({f"{n % 3}/{n}.png": "a star" for n in range(30)}))
    assert "only 3 groups" in run_cli_expecting_error(
        "extract-text", caption_file, "--out", store, "--group-column", "folder"
    )
    assert not store.exists()


def test_text_reader_merges_reads_of_adjacent_rows(tiny_dataset, monkeypatch):
    reader, reads, read = Dataset(tiny_dataset.store).text, [], os.preadv
    texts = [text for shard in reader.shards for text in shard.get_strings("texts")]
    unbatched = {text: reader.read([text]) for text in texts}
    monkeypatch.setattr(os, "preadv", lambda *args: reads.append(args) or read(*args))
    batch = [texts[n] for n in (5, 0, 1, 2, 5)]
    rows = reader.read(batch)
    assert len(reads) == 3
    for text, states, offsets in zip(batch, rows.states, rows.offsets, strict=True):
        assert np.array_equal(states, unbatched[text].states[0]) and np.array_equal(offsets, unbatched[text].offsets[0])
        assert len(states) == reader.get_token_count(text)
