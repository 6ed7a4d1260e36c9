"""The calibration of the confidence, and the boxes that depend on it."""

import shutil

import numpy as np
import pytest
import torch

from itm import load
from itm.search import calibration
from itm.search.confidence import fit_scale
from itm.search.localization import select_regions
from itm.store.dataset import Dataset

TEXTS = ["red", "a red star and circle", "a red star on a white background"]


def get_confidences(searcher, text):
    return {hit["image"]: hit["confidence"] for hit in searcher.search(text, 999)}


def copy_images(source_directory, names, directory):
    directory.mkdir()
    for name in names:
        shutil.copy(source_directory / name, directory)
    return directory


@pytest.fixture
def preset(dual_encoder, monkeypatch, tmp_path):
    """A preset for the toy dual encoder."""
    preset = calibration.Preset(
        fingerprint=load(dual_encoder.store).model.config.text.fingerprint,
        mean_cosine=0.5,
        sentence_noise=calibration.Noise(mean=-0.3, std=0.1),
        keyword_noise=calibration.Noise(mean=-0.1, std=0.2),
        keyword_margin=1,
        keyword_direction=np.linspace(-1, 1, 16).tolist(),
    )
    (tmp_path / "preset.json").write_text(preset.model_dump_json())
    monkeypatch.setattr(calibration, "PRESET_PATH", tmp_path / "preset.json")
    return preset


def test_fit_scale_recovers_the_log_odds():
    generator = torch.Generator().manual_seed(0)
    positives, negatives = 3 + torch.randn(40_000, generator=generator), 1 + torch.randn(10_000, generator=generator)
    scale = fit_scale(positives, negatives)  # For two unit normals that are 2 apart, the log odds are 2 (x - 2).
    assert (scale.midpoint, scale.spread) == pytest.approx((2, 0.5), abs=0.03)
    assert fit_scale(negatives - 1, negatives) is fit_scale(torch.empty(0), negatives) is None
    scale = fit_scale(torch.ones(9), torch.zeros(9))
    assert (scale(-1e9), scale(0), scale(1)) == pytest.approx((0, 1 / 11, 10 / 11))


def test_confidence_increases_with_the_score_and_filters_hits(dual_encoder, train_run, run_cli_json, run_cli):
    for run in (dual_encoder.store, train_run()):
        hits = run_cli_json("search", run, "a red star", "--top", 99)
        confidences = [hit["confidence"] for hit in hits]
        assert confidences == sorted(confidences, reverse=True) and 0 <= confidences[-1] < confidences[4] <= 1
        assert run_cli_json("search", run, "a red star", "--min-confidence", confidences[3]) == hits[:4]
    result = run_cli("search", train_run(), "asdfgh", "--min-confidence", 1)
    assert (result.exit_code, result.stdout) == (0, "") and "No match" in result.stderr


@pytest.mark.parametrize("kind", ["preset", "store", "fast", "paper"])
def test_confidence_does_not_depend_on_the_searched_directory(
    kind, request, dual_encoder, tiny_dataset, train_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    directory = copy_images(
        tiny_dataset.image_directory, [f"scene-00{index}.png" for index in (1, 2, 3)], tmp_path / "images"
    )
    if kind == "preset":
        request.getfixturevalue("preset")
        full, small = load(dual_encoder.store), load(directory, weights=dual_encoder.weights)
    else:
        model = dual_encoder.store if kind == "store" else train_run("dmrsn", kind)
        full, small = load(model, tiny_dataset.image_directory), load(model, directory)
    for query in (*TEXTS, "scene-001.png"):
        actual, expected = get_confidences(small, query), get_confidences(full, query)
        assert actual == pytest.approx({name: expected[name] for name in actual}, abs=1e-3)


def test_preset_sets_the_midpoints_of_keywords_and_sentences(dual_encoder, preset):
    searcher = load(dual_encoder.store)
    for text, keyword_share in zip(TEXTS, (1, 1 / 3, 0), strict=True):
        [vector], [hit] = searcher.embed_texts(text), searcher.search(text, 1)
        keyword_midpoint = -0.1 + 0.2 * (1 + vector @ preset.keyword_direction)
        midpoint = keyword_share * keyword_midpoint + (1 - keyword_share) * (-0.3 + 0.1 * 3.5)
        spread = keyword_share * 0.1 + (1 - keyword_share) * 0.05
        assert hit["confidence"] == pytest.approx(1 / (1 + np.exp((midpoint - hit["score"]) / spread)), abs=1e-4)


def test_confidence_excludes_the_hubness_penalty_of_the_query(train_run):
    with_penalty, without_penalty = (load(train_run(), settings={"hub_weight": weight}) for weight in (2, 0))
    midpoint, spread = with_penalty.collection.calibration.sentences.tolist()
    shifts = []
    for text in ("a red star", "asdfgh", "a blue circle on a green square"):
        confidence = get_confidences(with_penalty, text)["scene-000.png"]
        score = midpoint + spread * np.log(confidence / (1 - confidence))
        shifts.append(score - without_penalty.score("scene-000.png", text).item())
    assert shifts == pytest.approx([shifts[0]] * 3, abs=1e-3)  # Only the image's penalty remains.


def test_box_is_on_the_object_and_absent_from_other_hits(color_scenes, run_cli_json):
    hits = run_cli_json("search", color_scenes.store, "green", "--top", 99)
    assert {hit["image"]: hit["box"] for hit in hits} == {
        name: boxes.get("green") for name, boxes in color_scenes.boxes.items()
    }
    for hit in (hits[0], hits[-1]):
        assert run_cli_json("explain", color_scenes.store, hit["image"], "green")["box"] == hit["box"]


def test_select_regions_skips_uniform_background_and_unreliable_regions():
    features = torch.tensor([0.0, 1, 0]).repeat(2, 36, 1)
    features[:, 7] = torch.tensor([0.0, 0, 1])  # Only this region looks different.
    cosines = torch.zeros(2, 36)
    cosines[:, :3], cosines[0, 7] = 0.1, 0.08
    assert select_regions(cosines, features, pooled_dim=1) == [7, None]


def test_siglip2_preset_separates_present_from_absent_in_three_images(test_data_directory, run_cli_json, tmp_path):
    captions = (test_data_directory / "flickr8k/Flickr8k.token.txt").read_text().lower()
    names = (test_data_directory / "flickr8k/Flickr_8k.devImages.txt").read_text().split()[500:]
    names = [name for name in names if f"{name}#0\ta black dog" in captions][:3]
    directory = copy_images(test_data_directory / "flickr8k/images", names, tmp_path / "images")
    run_cli_json("extract-images", directory, "--out", tmp_path / "store", "--detector", "siglip")
    preset = calibration.Preset.model_validate_json(calibration.PRESET_PATH.read_bytes())
    assert Dataset(tmp_path / "store").images.index.extractor.fingerprint == preset.fingerprint
    queries = ["dog", "a dog", "dogs", "pizza", "an airplane", "a chef slices a pizza in a kitchen"]
    is_match = [hits[0]["confidence"] >= 0.5 for hits in load(tmp_path / "store").search(queries, 1)]
    assert is_match == [True, True, True, False, False, False]
