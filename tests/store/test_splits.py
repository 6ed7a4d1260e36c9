"""Automatic splits depend on the images' content, and do not leak."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from itm.graph import find_connected_components
from itm.manifests import get_hashed_split
from itm.store import near_duplicates
from itm.store.dataset import Dataset, Split

SCENE_NAMES = [f"scene-{index:03d}.png" for index in range(30)]


def read_splits(store):
    return Dataset(store).table.split_of


def find_name_with_hashed_split(split, pattern):
    """Return a name of the form `pattern` that hashes to `split`."""
    return next(name for index in range(99) if get_hashed_split(name := pattern.format(index)) == split)


def add_duplicates(image_directory, original, split):
    image = Image.open(image_directory / original)
    names = [
        find_name_with_hashed_split(split, pattern) for pattern in ("same-{}.png", "resaved-{}.jpg", "brighter-{}.png")
    ]
    shutil.copy(image_directory / original, image_directory / names[0])
    image.resize((150, 150)).save(image_directory / names[1], quality=50)
    ImageEnhance.Brightness(image).enhance(1.04).save(image_directory / names[2])
    return names


@pytest.mark.parametrize("order", ["images first", "captions first", "duplicates later"])
def test_duplicates_and_near_duplicates_share_the_split_of_their_original(
    extract_images, extract_hashed_captions, image_directory, store, order
):
    original = next(name for name in SCENE_NAMES if get_hashed_split(name) == "train")
    if order == "duplicates later":
        extract_images(), extract_hashed_captions(SCENE_NAMES)
    duplicate_names = add_duplicates(image_directory, original, "test")
    if order == "images first":
        extract_images(), extract_hashed_captions(SCENE_NAMES + duplicate_names)
    else:
        extract_hashed_captions(SCENE_NAMES + duplicate_names), extract_images()
    assert read_splits(store) == {name: get_hashed_split(name) for name in SCENE_NAMES} | dict.fromkeys(
        duplicate_names, "train"
    )
    assert Dataset(store).count_leaks("test") == Dataset(store).count_leaks("val") == {}


@pytest.mark.parametrize("order", ["images first", "captions first"])
def test_renamed_images_keep_their_splits(extract_images, extract_hashed_captions, image_directory, store, order):
    extract_images(), extract_hashed_captions(SCENE_NAMES)
    before = list(read_splits(store).values())
    (image_directory / "sub").mkdir()
    renamed = [f"sub/{index}.png" for index in range(30)]
    for old, new in zip(SCENE_NAMES, renamed, strict=True):
        (image_directory / old).rename(image_directory / new)
    if order == "images first":
        assert extract_images("--prune")["extracted"] == 0
    extract_hashed_captions(renamed)
    assert extract_images()["images"] == 30
    assert list(read_splits(store).values()) == before != [get_hashed_split(name) for name in renamed]


def test_explicit_splits_are_kept_and_their_leaks_are_counted(
    run_cli_json, extract_images, image_directory, store, tmp_path
):
    duplicate_names = add_duplicates(image_directory, SCENE_NAMES[0], "test")
    rows = [
        f"{SCENE_NAMES[0]},a star,train,ann",
        f"{SCENE_NAMES[1]},a ring,test,ann",
        f"{SCENE_NAMES[2]},a cross,test,bo",
    ]
    rows += [f"{name},a copy,test," for name in duplicate_names]
    (caption_file := tmp_path / "stated.csv").write_text("image,caption,split,person\n" + "\n".join(rows))
    (
        extract_images(),
        run_cli_json("extract-text", caption_file, "--out", store, "--encoder", "none", "--group-column", "person"),
    )
    assert Dataset(store).count_leaks("test") == {"copy": 1, "near copy": 2, "group mate": 1}
    assert Dataset(store).split("all").groups.tolist() == [0, 0, 1, 2, 3, 4]
    assert (
        run_cli_json("info", store)["groups"]
        == run_cli_json("info", caption_file, "--group-column", "person")["groups"]
        == 2
    )


@pytest.mark.parametrize("with_images", [True, False])
def test_group_shares_one_split_even_if_declared_later(extract_images, extract_hashed_captions, store, with_images):
    if with_images:
        extract_images()
    extract_hashed_captions(SCENE_NAMES[:24])
    for count in (24, 30):
        extract_hashed_captions(
            SCENE_NAMES[:count], "--group-column", "person", person=lambda name: f"p{SCENE_NAMES.index(name) % 6}"
        )
        result = list(read_splits(store).values())
        assert result == result[:6] * (count // 6)


def test_group_column_persists_until_disabled(extract_hashed_captions, store):
    def count_group_rows(count, *flags):
        extract_hashed_captions(SCENE_NAMES[:count], *flags, person=lambda name: f"p{SCENE_NAMES.index(name) % 6}")
        return len(Dataset(store).table.groups)

    assert [count_group_rows(12, "--group-column", "person"), count_group_rows(18)] == [12, 18]
    assert [count_group_rows(18, "--group-column", "none"), count_group_rows(18)] == [0, 0]


def test_split_subset_keeps_its_groups_and_captions():
    groups, shared = np.array([5, 5, 7]), np.array([True, False, False, True])
    split = Split("test", ["a", "b", "c"], ["a1", "c1", "b1", "c2"], np.array([0, 2, 1, 2]), 0, groups, shared)
    subset = split.take(np.array([2, 0]))
    assert (subset.images, subset.captions, subset.caption_image_indices.tolist()) == (
        ["c", "a"],
        ["a1", "c1", "c2"],
        [1, 0, 0],
    )
    assert (subset.groups.tolist(), subset.shared.tolist()) == ([7, 5], [True, False, True])
    assert split.take_range(0, 2).has_groups and not subset.has_groups


def test_locality_sensitive_hashing_matches_exhaustive_search(monkeypatch):
    random = np.random.default_rng(0)
    originals = random.integers(30, 220, (600, 16, 16, 3))
    flat = np.full((2, 16, 16, 3), 99)
    thumbnails = np.concatenate([originals, originals[:100] + random.integers(-8, 9, (100, 16, 16, 3)), flat])
    expected = {(600 + n, n) for n in range(100)}
    query_mask = np.arange(702) >= 600
    assert near_duplicates.find_near_duplicates(thumbnails, query_mask) == expected
    monkeypatch.setattr(near_duplicates, "MAX_EXHAUSTIVE_COUNT", 64)
    assert near_duplicates.find_near_duplicates(thumbnails, query_mask) == expected


def test_drifting_frames_form_one_component_with_linear_edge_count():
    random = np.random.default_rng(0)
    first, last = random.integers(30, 220, (2, 16, 16, 3))
    frames = random.permutation(np.linspace(first, last, 500))
    edges = near_duplicates.find_near_duplicates(frames, np.arange(500) == 0)
    assert len(edges) == 499 and find_connected_components(edges) == dict.fromkeys(range(500), 0)


@pytest.mark.parametrize("images_first", [True, False])
def test_large_component_goes_to_train_and_split_sizes_are_logged(
    run_cli, tiny_dataset, image_directory, store, tmp_path, images_first
):
    scene = Image.open(image_directory / SCENE_NAMES[0])
    frames = [find_name_with_hashed_split("test", "first-{}.png"), *(f"frame-{index}.png" for index in range(19))]
    for index, name in enumerate(frames):
        scene.putpixel((0, 0), (index, 0, 0))
        scene.save(image_directory / name)
    (tmp_path / "frames.csv").write_text("".join(f"{name},a star\n" for name in frames + SCENE_NAMES[1:]))
    commands = [
        tiny_dataset.build_image_command(image_directory, store),
        tiny_dataset.build_text_command(tmp_path / "frames.csv", store),
    ]
    stderr = [run_cli(*command).stderr for command in commands[:: 1 if images_first else -1]][-1]
    sizes = Counter(read_splits(store).values())
    assert {read_splits(store)[name] for name in frames} == {"train"}
    assert f"{sizes['train']} train, {sizes['val']} val, {sizes['test']} test" in stderr


def test_split_subset_keeps_its_negative_captions():
    negatives = {"wrong_captions": ["not c", "not b", "not a"], "wrong_caption_image_indices": np.array([2, 1, 0])}
    subset = Split("train", list("abc"), list("ABC"), np.arange(3), has_classes=True, **negatives).take(
        np.array([2, 0])
    )
    assert (subset.wrong_captions, subset.wrong_caption_image_indices.tolist(), subset.has_classes) == (
        ["not c", "not a"],
        [0, 1],
        True,
    )


def test_explicit_split_of_a_second_file_overrides_a_hashed_split(extract_images, extract_hashed_captions, store):
    extract_images(), extract_hashed_captions(SCENE_NAMES)
    expected = read_splits(store) | dict.fromkeys(SCENE_NAMES[:6], "test")
    extract_hashed_captions(SCENE_NAMES[:6], "--split", "test", name="test.csv"), extract_hashed_captions(SCENE_NAMES)
    assert read_splits(store) == expected


def test_new_duplicate_joins_an_explicit_split_before_an_existing_one(
    extract_images, extract_hashed_captions, image_directory, store
):
    original = next(name for name in SCENE_NAMES if get_hashed_split(name) == "train")
    extract_images(), extract_hashed_captions(SCENE_NAMES)
    for name in ("stated.png", find_name_with_hashed_split("val", "new-{}.png")):
        shutil.copy(image_directory / original, image_directory / name)
    (
        extract_images(),
        extract_hashed_captions(["stated.png"], "--split", "test", name="test.csv"),
        extract_hashed_captions([*SCENE_NAMES, name]),
    )
    assert (read_splits(store)[original], read_splits(store)[name]) == ("train", "test")
