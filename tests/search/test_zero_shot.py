"""Search without training, in a dual encoder's store and in an image directory."""

import shutil

import numpy as np
import pytest
from PIL import Image

from itm import load
from itm.extract.dual.vision import Siglip
from itm.store.dataset import Dataset


def l2_normalize(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_store_scores_by_the_cosine_of_its_pooled_vectors(dual_encoder, run_cli_json):
    dataset = Dataset(dual_encoder.store)
    names, texts = dataset.images.names, list(dict.fromkeys(dataset.table.captions))
    cosines = l2_normalize(dataset.images.read(names).pooled) @ l2_normalize(dataset.text.read(texts).pooled).T
    for _ in ("filling the cache", "reading it"):
        image_scores = {
            hit["image"]: hit["score"] for hit in run_cli_json("search", dual_encoder.store, texts[3], "--top", 99)
        }
        assert image_scores == pytest.approx(dict(zip(names, cosines[:, 3], strict=True)), abs=1e-5)
    caption_scores = {
        hit["caption"]: hit["score"]
        for hit in run_cli_json("search", dual_encoder.store, "--image", names[2], "--top", 999)
    }
    assert caption_scores == pytest.approx(dict(zip(texts, cosines[2], strict=True)), abs=1e-5)


def test_explain_compares_each_word_with_each_region(dual_encoder, run_cli_json, tmp_path):
    result = run_cli_json(
        "explain", dual_encoder.store, "scene-002.png", "a Red star on white ground", "--out", tmp_path / "why.svg"
    )
    regions = Dataset(dual_encoder.store).images.read(["scene-002.png"]).features[0, :, :16].astype(np.float32)
    texts = load(dual_encoder.store).embed_texts(
        [f"a photo of a {word}." for word in ("thing", *["a", "red", "star", "on", "white", "ground"])]
    )
    expected = np.exp(100 * ((texts[1:] - texts[0]) @ l2_normalize(regions).T).astype(float))
    assert result["words"][:3] == ["a", "Red", "star"] and (result["label"], result["counts"]) == ("similarity", False)
    np.testing.assert_allclose(result["attention"], expected / expected.sum(1, keepdims=True), atol=1e-3)


def test_short_query_uses_the_best_region_in_hits_and_explanations(dual_encoder, run_cli_json, run_cli):
    dataset, [text] = Dataset(dual_encoder.store), load(dual_encoder.store).embed_texts(["red star"])
    rows = dataset.images.read(dataset.images.names)
    regions = l2_normalize(rows.features[..., :16].astype(np.float32)) @ text
    expected = (l2_normalize(rows.pooled) @ text + regions.max(1)) / 2
    hits = run_cli_json("search", dual_encoder.store, "red star", "--top", 5)
    best = expected.argsort()[::-1][:5]
    assert [hit["score"] for hit in hits] == pytest.approx(expected[best].tolist(), abs=1e-5)
    assert run_cli_json("search", dual_encoder.store, "a red star on a white background")[0]["box"] is None

    explanation = run_cli_json("explain", dual_encoder.store, hits[0]["image"], "red star")
    assert explanation["whole_query"] and explanation["counts"] and explanation["box"] == hits[0]["box"]
    assert np.argmax(explanation["attention"], 1).tolist() == [regions[best[0]].argmax()] * 2
    assert explanation["terms"]["best region"] == pytest.approx(regions[best[0]].max() / 2, abs=1e-5)
    assert sum(explanation["terms"].values()) == pytest.approx(hits[0]["score"], abs=1e-5)
    assert "\nred star " in run_cli("explain", dual_encoder.store, hits[0]["image"], "red star").stdout


def test_directory_is_indexed_once_and_then_synchronized(
    dual_encoder, tiny_dataset, run_cli_json, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("itm.pipeline.directory_sync.MAX_UNTHROTTLED_LISTING_SECONDS", 1e9)
    image_directory, detected, detect = (
        shutil.copytree(tiny_dataset.image_directory, tmp_path / "photos"),
        [],
        Siglip.detect,
    )
    monkeypatch.setattr(Siglip, "detect", lambda self, batch: detected.extend(batch) or detect(self, batch))
    listing, command = (
        set(image_directory.iterdir()),
        ("search", image_directory, "a red star", "--weights", dual_encoder.weights, "--top", 99),
    )
    hits = run_cli_json(*command)
    assert {hit["path"] for hit in hits} == set(map(str, listing)) and run_cli_json(*command) == hits
    assert len(detected) == 30 and set(image_directory.iterdir()) == listing and (tmp_path / "cache/itm").is_dir()

    searcher = load(image_directory, weights=dual_encoder.weights)
    (image_directory / "scene-000.png").unlink()
    (image_directory / "more").mkdir()
    Image.new("RGB", (60, 40), "red").save(image_directory / "more/new.png")
    result = {hit["image"] for hit in searcher.search("a red star", 99)}
    assert result == {path.name for path in listing} - {"scene-000.png"} | {"more/new.png"} and len(detected) == 31
    # Overwriting a file does not change its directory's timestamp.
    Image.new("RGB", (60, 40), "blue").save(image_directory / "more/new.png")
    assert all(hit["path"] for hit in searcher.search("a red star", 99)) and len(detected) == 32


def test_search_reports_an_invalid_model_argument(
    dual_encoder, tiny_dataset, run_cli_expecting_error, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "does not exist" in run_cli_expecting_error("search", tmp_path / "nowhere", "a star")
    assert "no images" in run_cli_expecting_error("search", tmp_path, "a star", "--weights", dual_encoder.weights)
    assert "itm train" in run_cli_expecting_error("search", tiny_dataset.store, "a star")
    assert "--weights" in run_cli_expecting_error(
        "search", dual_encoder.store, "a star", "--weights", dual_encoder.weights
    )
    assert "--like" in run_cli_expecting_error(
        "search", tiny_dataset.image_directory, "--image", "scene-000.png", "--weights", dual_encoder.weights
    )


def test_search_logs_one_warning_for_all_unreadable_files(dual_encoder, tiny_dataset, run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (image_directory := tmp_path / "photos").mkdir()
    shutil.copy(tiny_dataset.image_directory / "scene-000.png", image_directory)
    for name in ("a.jpg", "b.nef", "c.nef"):
        (image_directory / name).write_text(name)
    result = run_cli("search", image_directory, "a star", "--weights", dual_encoder.weights)
    assert "scene-000.png" in result.stdout and "3 files" in result.stderr and result.stderr.count("Cannot read") == 1
