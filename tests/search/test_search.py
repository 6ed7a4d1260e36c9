import io
import shutil

import numpy as np
import pytest
from PIL import Image

from itm import ItmError, load, pipeline
from itm.search import gallery
from tests.search.cases import copy_run_with_data, train_on_imported_features
from tests.tiny import FLOAT32_FLAGS, make_vit

KINDS = [("dmrsn", "fast", "bert"), ("dmrsn", "paper", "bert"), ("sgraf", "paper", "bigru"), None]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_search_scores_equal_evaluate_scores(kind, train_run, tiny_dataset, run_cli_json, run_cli_expecting_error):
    run = train_run(*kind) if kind else train_on_imported_features(tiny_dataset, run_cli_json)
    result = pipeline.evaluate(run, split="all", precision="float32")
    scores, images, captions = result.scores.numpy(), result.split.images, result.split.captions
    for _ in ("filling the cache", "reading it"):
        hits = run_cli_json("search", run, captions[4], "--top", 99)
        assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(
            dict(zip(images, scores[:, 4], strict=True)), abs=1e-5
        )
        assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
        hits = run_cli_json(
            "search", run, "--image", tiny_dataset.image_directory / images[2] if kind else images[2], "--top", 999
        )
        assert {hit["caption"]: hit["score"] for hit in hits} == pytest.approx(
            dict(zip(captions, scores[2], strict=True)), abs=1e-5
        )
    if not kind:
        assert "imported features" in run_cli_expecting_error(
            "search", run, "--image", tiny_dataset.image_directory / images[2]
        )
    assert next(hit["describes"] for hit in hits if hit["caption"] == captions[0]) == [images[0]]
    np.testing.assert_allclose(load(run).score(images[:3], captions[:7]), scores[:3, :7], atol=1e-5)


def test_run_without_a_store_extracts_the_same_features(
    train_run, tiny_dataset, run_cli_json, tmp_path, run_cli_expecting_error
):
    run = shutil.copytree(train_run(), tmp_path / "run")
    config_path = run / "run.json"
    config_path.write_text(config_path.read_text().replace(str(tiny_dataset.store.resolve()), "/missing"))
    original, path = load(train_run()), tiny_dataset.image_directory / "scene-003.png"  # A training image.
    captions = original.collection.dataset.table.captions[:3]
    run_cli_json(*tiny_dataset.build_image_command(tiny_dataset.image_directory, tmp_path / "exact"), *FLOAT32_FLAGS)
    expected = load(run, tmp_path / "exact").score([path] * 2, captions)
    np.testing.assert_allclose(load(run).score([path, path.read_bytes()], captions), expected, atol=1e-3)
    held_out = tiny_dataset.image_directory / "scene-002.png"
    np.testing.assert_allclose(*load(run).score([held_out, Image.open(held_out)], captions), atol=1e-5)
    assert "--store" in run_cli_expecting_error("search", run, "a red star")


@pytest.mark.parametrize("kind", KINDS[::2], ids=str)
def test_shortlist_reranks_the_top_coarse_scores(kind, train_run):
    searcher, text = load(train_run(*kind)), "a red star on a white background"
    all_scores = {hit["image"]: hit["score"] for hit in searcher.search(text, 30, shortlist=0)}
    reader, names = searcher.model.open_reader(searcher.collection.dataset), searcher.collection.dataset.images.names
    images, caption = (
        batch.to(searcher.model.hardware.device)
        for batch in (reader.read_images(names), searcher.queries.read_caption_batch([text]))
    )
    coarse = sum(
        member.encode(images).coarse @ member.encode(caption).coarse[0] for member in searcher.model.members.values()
    )
    expected = sorted((names[row] for row in coarse.topk(5).indices), key=all_scores.get, reverse=True)
    hits = searcher.search(text, 3, shortlist=5)
    assert [hit["score"] for hit in hits] == pytest.approx([all_scores[name] for name in expected[:3]], abs=1e-5)
    assert {hit["image"] for hit in searcher.search(text, 5, shortlist=2)} == set(expected)


def test_shortlist_is_used_only_for_a_large_gallery_with_coarse_scores(
    train_run, tiny_dataset, run_cli_json, monkeypatch
):
    def count_scored_rows(run):
        searcher, rows = load(run), []
        read_encodings, _ = searcher.collection.image_gallery.read_encodings, searcher.collection.calibration
        searcher.collection.image_gallery.read_encodings = lambda batch_rows: (
            rows.extend(batch_rows) or read_encodings(batch_rows)
        )
        searcher.search("a red star", 1)
        return len(rows)

    monkeypatch.setattr(gallery, "SHORTLIST_SIZE", 6)
    assert count_scored_rows(train_run()) == 30
    monkeypatch.setattr(gallery, "MAX_EXHAUSTIVE_SIZE", 29)
    assert count_scored_rows(train_run()) == 6
    assert count_scored_rows(train_on_imported_features(tiny_dataset, run_cli_json)) == 30


def test_search_supports_stores_with_only_images_or_only_captions(
    train_run, tiny_dataset, run_cli_json, run_cli_expecting_error, tmp_path
):
    run, *_ = copy_run_with_data(tiny_dataset, train_run(), tmp_path)
    image_store, caption_store, query = (
        tmp_path / "images-only",
        tmp_path / "captions-only",
        tiny_dataset.image_directory / "scene-001.png",
    )
    run_cli_json(*tiny_dataset.build_image_command(tiny_dataset.image_directory, image_store))
    run_cli_json("extract-text", tiny_dataset.captions, "--out", caption_store, "--encoder", "none")
    actual, expected = (
        run_cli_json("search", run, "a star", "--store", image_store),
        run_cli_json("search", run, "a star"),
    )
    assert [(hit["image"], hit["score"]) for hit in actual] == [(hit["image"], hit["score"]) for hit in expected]
    assert "no captions" in run_cli_expecting_error("search", run, "--image", query, "--store", image_store)
    assert len(run_cli_json("search", run, "--image", query, "--store", caption_store)) == 10
    assert "itm extract-images" in run_cli_expecting_error("search", run, "a star", "--store", caption_store)


def test_search_reports_invalid_arguments(train_run, tiny_dataset, run_cli_json, run_cli_expecting_error, tmp_path):
    run = train_run()
    (tmp_path / "notes.png").write_text("not an image")
    assert "either" in run_cli_expecting_error("search", run)
    assert "either" in run_cli_expecting_error("search", run, "a star", "--image", "scene-001.png")
    assert "empty" in run_cli_expecting_error("search", run, " ")
    assert "limit" in run_cli_expecting_error("search", run, "star " * 5000)
    assert "UTF-8" in run_cli_expecting_error("search", run, "caf\udce9")
    assert "not a file" in run_cli_expecting_error("search", run, "--image", "nowhere.png")
    assert "notes.png" in run_cli_expecting_error("search", run, "--image", tmp_path / "notes.png")
    assert "Unknown setting" in run_cli_expecting_error("search", run, "a star", "--set", "no_such_key=3")
    run_cli_json(
        *tiny_dataset.build_image_command(tiny_dataset.image_directory, tmp_path / "other"),
        "--weights",
        make_vit(tmp_path / "vit", seed=1),
    )
    assert "was made for" in run_cli_expecting_error("search", run, "a star", "--store", tmp_path / "other")
    searcher = load(run)
    for name, value in {"top": 0, "shortlist": -1, "offset": -2, "min_confidence": 1.5}.items():
        with pytest.raises(ItmError, match=f"{name} must be .* got {value}"):
            searcher.search("a star", **{name: value})


def test_search_rejects_a_new_image_for_imported_features(tiny_dataset, run_cli_json):
    file = io.BytesIO()
    Image.new("RGB", (50, 40)).save(file, "PNG")
    with pytest.raises(ItmError, match="imported features"):
        load(train_on_imported_features(tiny_dataset, run_cli_json)).search_captions(file.getvalue())


def test_search_prints_a_table_and_warns_about_unknown_words_and_truncation(train_run, run_cli):
    result = run_cli("search", train_run("sgraf", "paper", "bigru"), "a zebra", "--top", 2)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["rank", "1", "2"]
    assert "'zebra'" in result.stderr
    assert "Truncated to" in run_cli("search", train_run(), "star " * 200).stderr
