"""A store without a val split holds one out of train, and --split moves only the listed images."""

import random
import shutil
from collections import Counter
from functools import partial

import pytest

from itm.store.dataset import Dataset

SCENE_NAMES = [f"scene-{index:03d}.png" for index in range(30)]
EXPLICIT_SPLITS = dict.fromkeys(SCENE_NAMES[:24], "train") | dict.fromkeys(SCENE_NAMES[24:], "test")


def read_splits(store):
    return Dataset(store).table.split_of


def read_val_images(store):
    return {image for image, split in read_splits(store).items() if split == "val"}


@pytest.fixture
def extract_explicit_splits(run_cli, store, tmp_path):
    def run(split_of, *flags, name="stated.csv"):
        rows = (f"{image},a picture of some shapes,{split}\n" for image, split in split_of.items())
        (tmp_path / name).write_text("image,caption,split\n" + "".join(rows))
        result = run_cli("extract-text", tmp_path / name, "--out", store, "--encoder", "none", *flags)
        assert result.exit_code == 0, result.output
        return result.stderr

    return run


@pytest.mark.parametrize("images_first", [True, False])
def test_holdout_is_logged_and_stable(run_cli_json, extract_images, extract_explicit_splits, store, images_first):
    if images_first:
        extract_images()
    stderr = extract_explicit_splits(EXPLICIT_SPLITS)
    extract_images()
    held_out_images = read_val_images(store)
    assert Counter(read_splits(store).values()) == {"train": 20, "val": 4, "test": 6} and held_out_images < set(
        SCENE_NAMES[:24]
    )
    assert "4 images of train are held out as val" in stderr and "20 train, 4 val, 6 test" in stderr
    extract_explicit_splits(EXPLICIT_SPLITS)
    assert read_val_images(store) == held_out_images and run_cli_json("info", store)["held_out"] == 4


def test_image_that_was_in_train_is_not_held_out_later(extract_images, extract_explicit_splits, store):
    extract_images(), extract_explicit_splits(dict.fromkeys(SCENE_NAMES[:12], "train"))
    before = read_splits(store)
    extract_explicit_splits(dict.fromkeys(SCENE_NAMES, "train"))
    assert before.items() < read_splits(store).items() and len(read_val_images(store)) == 6


def test_duplicates_are_held_out_together(extract_images, extract_explicit_splits, image_directory, store):
    for name in SCENE_NAMES[:24]:
        shutil.copy(image_directory / name, image_directory / f"copy-{name}")
    extract_explicit_splits(EXPLICIT_SPLITS | {f"copy-{name}": "train" for name in SCENE_NAMES[:24]}), extract_images()
    assert len(read_val_images(store)) == 8 and Dataset(store).count_leaks("val") == {}


def test_explicit_val_returns_held_out_images_to_train(extract_images, extract_explicit_splits, store):
    extract_images(), extract_explicit_splits(dict.fromkeys(SCENE_NAMES[:24], "train"))
    extract_explicit_splits(dict.fromkeys(SCENE_NAMES[24:], "val"), name="val.csv")
    assert read_val_images(store) == set(SCENE_NAMES[24:])


def test_holdout_can_be_disabled_and_enabled(run_cli_json, extract_images, extract_explicit_splits, store):
    (
        extract_images(),
        extract_explicit_splits(EXPLICIT_SPLITS, "--split", "val=none"),
        extract_explicit_splits(EXPLICIT_SPLITS),
    )
    assert read_splits(store) == EXPLICIT_SPLITS
    run_cli_json("extract-text", store, "--out", store, "--encoder", "none", "--split", "val=auto")
    assert len(read_val_images(store)) == 4


def test_split_list_moves_only_its_images_and_persists(extract_images, extract_explicit_splits, store, tmp_path):
    def move_images(split, names):
        (tmp_path / "list.txt").write_text("\n".join(names))
        extract_explicit_splits(EXPLICIT_SPLITS, "--split", f"{split}={tmp_path / 'list.txt'}")

    extract_images(), move_images("val", SCENE_NAMES[:3]), extract_explicit_splits(EXPLICIT_SPLITS)
    assert read_splits(store) == EXPLICIT_SPLITS | dict.fromkeys(SCENE_NAMES[:3], "val")
    move_images("train", SCENE_NAMES[:1])
    assert read_splits(store) == EXPLICIT_SPLITS | dict.fromkeys(SCENE_NAMES[1:3], "val")


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_split_list_does_not_change_other_hashed_splits(
    extract_images, extract_hashed_captions, store, tmp_path, split
):
    extract_images(), extract_hashed_captions(SCENE_NAMES)
    before = read_splits(store)
    (tmp_path / "list.txt").write_text("\n".join(SCENE_NAMES[:3]))
    (
        extract_hashed_captions(SCENE_NAMES, "--split", f"{split}={tmp_path / 'list.txt'}"),
        extract_hashed_captions(SCENE_NAMES),
    )
    assert read_splits(store) == before | dict.fromkeys(SCENE_NAMES[:3], split)


@pytest.mark.parametrize("seed", range(3))
def test_splits_are_stable_under_additions_deletions_and_renames(
    extract_images, extract_explicit_splits, image_directory, store, seed
):
    rng, names, first_splits = random.Random(seed), list(SCENE_NAMES), {}
    for count in (14, 18, 22, 26):
        old, names[0] = names[0], f"{count}.png"
        (image_directory / old).rename(image_directory / names[0])
        shutil.copy(image_directory / rng.choice(names[:14]), image_directory / f"copy-{count}.png")
        names[:14] = rng.sample(names[:14], 14)
        listed_names = [*rng.sample(names[:count], count - 1), f"copy-{count}.png"]
        for step in rng.sample(
            [extract_images, partial(extract_explicit_splits, dict.fromkeys(listed_names, "train"))], 2
        ):
            step()
        digest = Dataset(store).images.get_digest
        assert all(first_splits.setdefault(digest(name), split) == split for name, split in read_splits(store).items())
        assert len(read_val_images(store)) >= 2
