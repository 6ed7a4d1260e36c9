"""Training on a dual encoder's store: its gains, the scores that it preserves, and the run's contents."""

import csv
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from torch.testing import assert_close

from itm import load, pipeline
from itm.match import Loss
from itm.match.registry import LOSSES
from itm.runs.run import Run, read_tensors
from tests.tiny import SMALL_MODEL_FLAGS, build_set_flags, has_equal_checkpoints

SHORT_QUERY, LONG_QUERY = "a red star", "there is a red star with a blue circle, against white"


def compute_scores(model, store, texts=(SHORT_QUERY, LONG_QUERY)):
    searcher = load(model, store)
    return searcher.score(searcher.images, texts).T


def rank_top_images(scores):
    return np.argsort(scores, kind="stable")[-20:].tolist()


def build_modified_store(run_cli_json, scenes, directory, transform_row):
    """Build a store of the images of `scenes`, with the rows that `transform_row` returns for each caption row."""
    store = directory / "store"
    shutil.copytree(scenes.store / "images", store / "images")
    with scenes.captions.open() as file:
        rows = dict.fromkeys(new for row in csv.DictReader(file) for new in transform_row(**row))
    with (directory / "c.csv").open("w") as file:
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    run_cli_json("extract-text", directory / "c.csv", "--out", store)
    return store


def test_default_training_beats_zero_shot_on_sentences_and_keywords(run_cli_json, run_cli, scenes):
    result, zero_shot = run_cli_json("evaluate", scenes.run), run_cli_json("evaluate", scenes.store)
    assert result["base"]["rsum"] == zero_shot["rsum"] < result["rsum"] - 50
    assert result["keywords"]["base"] == zero_shot["keywords"]["map"] < result["keywords"]["map"] - 3
    [member] = scenes.train_result["members"]
    assert member["start"]["rsum"] == pytest.approx(run_cli_json("evaluate", scenes.store, "--split", "val")["rsum"])
    assert member["val"]["rsum"] == pytest.approx(run_cli_json("evaluate", scenes.run, "--split", "val")["rsum"])
    last_line = run_cli("train", scenes.store, "--out", scenes.run).stdout
    assert f"rSum {member['val']['rsum']:.1f} (zero-shot: {member['start']['rsum']:.1f})" in last_line


def test_default_training_has_no_head_and_no_output_names_one(run_cli_json, run_cli, scenes, tmp_path):
    run_cli_json("pack", scenes.run, "--out", tmp_path / "pack")
    outputs = [
        run_cli(*command).output
        for command in (
            ("info", scenes.run),
            ("evaluate", scenes.run),
            ("explain", scenes.run, "scene-000.png", LONG_QUERY),
        )
    ]
    assert not any(
        word in text.lower()
        for text in (*outputs, (tmp_path / "pack/README.md").read_text())
        for word in ("dmrsn", "head", "towers")
    )
    assert (
        "adapter_weight=" in outputs[0]
        and run_cli_json("info", scenes.run)["members"][0]["weights"]["adapter_weight"] > 0
    )
    assert "most frequent words" in (tmp_path / "pack/README.md").read_text()
    [file] = scenes.run.glob("*/*st.safetensors")
    assert not any("tower" in key for key in read_tensors(file)[0])
    np.testing.assert_allclose(
        compute_scores(tmp_path / "pack", scenes.store), compute_scores(scenes.run, scenes.store), atol=1e-6
    )


def test_search_scores_equal_evaluation_scores_with_or_without_the_store(scenes, tmp_path):
    result, searcher = pipeline.evaluate(scenes.run, split="train"), load(scenes.run)
    names, captions = result.split.images, result.split.captions
    hits = {hit["image"]: hit["score"] for hit in searcher.search(captions[0], 500)}
    assert [hits[name] for name in names] == pytest.approx(result.scores[:, 0].tolist(), abs=1e-5)
    pipeline.extract_images(
        scenes.image_directory, tmp_path / "exact", weights=searcher.model.config.images.weights, precision="float32"
    )
    detached_run = shutil.copytree(scenes.run, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    (detached_run / "run.json").write_text(
        (detached_run / "run.json").read_text().replace(str(scenes.store.resolve()), "/gone")
    )
    files, texts = (
        [scenes.image_directory / name for name in names[:3]],
        [SHORT_QUERY, "a red star and circle", LONG_QUERY],
    )
    np.testing.assert_allclose(
        load(detached_run).score(files, texts), load(detached_run, tmp_path / "exact").score(files, texts), atol=1e-3
    )


def test_run_keeps_the_zero_shot_score_when_val_is_too_small(run_cli_json, dual_encoder):
    assert run_cli_json("info", dual_encoder.run())["model"] == "zero-shot"
    np.testing.assert_allclose(
        compute_scores(dual_encoder.run(), dual_encoder.store),
        compute_scores(dual_encoder.store, dual_encoder.store),
        atol=1e-6,
    )
    assert {key.split(".")[1] for key in read_tensors(Run(dual_encoder.run()).get_best_path("dmrsn"))[0]} == {
        "zero_shot",
        "keyword",
        "region",
    }


@pytest.mark.parametrize("phrase", ["{}", "this is a picture with a {} background"])
def test_training_on_class_names_or_templates_preserves_sentence_scores(run_cli_json, scenes, tmp_path, phrase):
    def to_class_caption(image, caption, split):
        return [
            (
                image,
                phrase.format(("white" if "white" in caption else "black") + ("", " star")["star" in caption]),
                split,
            )
        ]

    store = build_modified_store(run_cli_json, scenes, tmp_path, to_class_caption)
    run_cli_json("train", store, "--out", tmp_path / "run")
    trained, zero_shot = (
        compute_scores(model, store, ["white star", LONG_QUERY]) for model in (tmp_path / "run", store)
    )
    np.testing.assert_allclose(trained[1], zero_shot[1], atol=1e-6)
    assert rank_top_images(trained[0]) != rank_top_images(zero_shot[0])


def test_init_preserves_the_parent_scores_when_val_is_small(run_cli_json, scenes, tmp_path):
    store = build_modified_store(
        run_cli_json, scenes, tmp_path, lambda **row: [tuple(row.values())] if row["image"] < "scene-040" else []
    )
    result = run_cli_json("train", store, "--out", tmp_path / "child", "--init", scenes.run)
    np.testing.assert_allclose(compute_scores(tmp_path / "child", store), compute_scores(scenes.run, store), atol=1e-6)
    assert (
        result["started_from"] == "run"
        and result["members"][0]["weights"] == scenes.train_result["members"][0]["weights"]
    )


def test_init_preserves_the_parent_scores_when_captions_are_mismatched(run_cli_json, scenes, tmp_path):
    def shift_train_image(image, caption, split):
        return [(f"scene-{(int(image[6:9]) + 10) % 500:03d}.png" if split == "train" else image, caption, split)]

    run_cli_json(
        "train",
        build_modified_store(run_cli_json, scenes, tmp_path, shift_train_image),
        "--out",
        tmp_path / "child",
        "--init",
        scenes.run,
    )
    np.testing.assert_allclose(
        compute_scores(tmp_path / "child", scenes.store), compute_scores(scenes.run, scenes.store), atol=1e-6
    )


def test_requested_head_is_trained_and_resumes_to_the_same_weights(
    run_cli_json, run_cli_expecting_error, scenes, tmp_path
):
    command = [
        "train",
        scenes.store,
        "--model",
        "sgr",
        "--init",
        scenes.run,
        *SMALL_MODEL_FLAGS,
        *build_set_flags(batch_size=192, epochs=2),
    ]
    result = run_cli_json(*command, *build_set_flags(head_weight=0.05), "--out", tmp_path / "uninterrupted")
    assert result["model"] == "sgr" and result["members"][0]["best_epoch"] > 0
    for steps in (["--max-steps", 5], []):
        run_cli_json(*command, *build_set_flags(head_weight=0.05), "--out", tmp_path / "paused", *steps)
    assert has_equal_checkpoints(tmp_path / "paused", tmp_path / "uninterrupted")
    assert [base["label"] for base in run_cli_json("evaluate", tmp_path / "uninterrupted")["bases"]] == [
        "zero-shot",
        "without the head",
    ]
    explanation = load(tmp_path / "uninterrupted").explain("scene-000.png", LONG_QUERY)
    assert (explanation.label, explanation.counts, [member.model for member in explanation.members]) == (
        "similarity",
        False,
        ["sgr"],
    )
    assert [
        member.label for member in load(tmp_path / "uninterrupted").explain("scene-000.png", SHORT_QUERY).members
    ] == ["best region"]

    labels = build_modified_store(
        run_cli_json, scenes, tmp_path, lambda image, caption, split: [(image, str("red" in caption), split)]
    )
    run_cli_json("train", labels, "--init", tmp_path / "uninterrupted", "--out", tmp_path / "child", "--epochs", 1)
    child, parent = (compute_scores(tmp_path / name, labels, [LONG_QUERY]) for name in ("child", "uninterrupted"))
    np.testing.assert_allclose(child, parent, atol=1e-5)  # Its val has no sentence on which to evaluate the head.
    assert "cannot initialize adapters" in run_cli_expecting_error(
        "train", labels, "--init", tmp_path / "uninterrupted", "--out", tmp_path / "x", "--model", "adapters"
    )


def test_ensemble_returns_the_same_box_as_the_zero_shot_model(dual_encoder):
    ensemble, zero_shot = (
        load(path).search(SHORT_QUERY, 1)[0] for path in (dual_encoder.run("sgraf"), dual_encoder.store)
    )
    assert ensemble["box"] == zero_shot["box"] and ensemble["confidence"] == pytest.approx(
        zero_shot["confidence"], abs=1e-3
    )


def test_head_settings_without_a_head_suggest_the_model_flag(run_cli, run_cli_expecting_error, dual_encoder, tmp_path):
    assert "Add --model dmrsn" in run_cli_expecting_error(
        "train", dual_encoder.store, "--out", tmp_path / "run", *build_set_flags(head_weight=0.3)
    )
    result = run_cli("train", dual_encoder.store, "--out", tmp_path / "run", "--epochs", 2, *build_set_flags(width=8))
    assert result.exit_code == 1 and "has no effect on adapters" in result.stderr and "--model dmrsn" in result.stderr
    assert "is a store" in run_cli_expecting_error(
        "train", dual_encoder.store, "--out", tmp_path / "other", "--init", dual_encoder.store
    )


def test_adapters_train_with_a_custom_loss_and_report_to_the_callback(scenes, tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Settings:
        sign: float = 1.0

    class Softmax(Loss):
        def __call__(self, compute_scores, positive_weights, negative_mask):
            return -self.settings.sign * (positive_weights * (20 * compute_scores).log_softmax(1)).sum()

    monkeypatch.setitem(LOSSES, "softmax", type("Softmax", (Softmax,), {"Settings": Settings}))
    records = []
    for sign in (1, -1):
        pipeline.train(
            scenes.store, tmp_path / str(sign), settings={"loss": "softmax", "sign": sign}, callback=records.append
        )
    assert records == Run(tmp_path / "1").read_metrics() + Run(tmp_path / "-1").read_metrics()
    assert records[0]["val"]["rsum"] > records[1]["val"]["rsum"] + 20
    assert "adapter_weight" not in records[1]["weights"]
    assert Run(tmp_path / "-1").read_config().departures.items() >= {"loss": "softmax", "sign": -1}.items()


def test_train_rejects_a_val_with_one_group(run_cli_json, run_cli_expecting_error, scenes, tmp_path):
    def keep_one_val_image(image, caption, split):
        return [(image, caption, split)] if split != "val" or image == "scene-001.png" else []

    assert "has no negatives" in run_cli_expecting_error(
        "train", build_modified_store(run_cli_json, scenes, tmp_path, keep_one_val_image), "--out", tmp_path / "run"
    )


def test_keywords_are_encoded_once_per_store(scenes, monkeypatch):
    expected = pipeline.evaluate(scenes.run)
    monkeypatch.setattr("itm.runs.encoders.load_extractor", None)
    actual = pipeline.evaluate(scenes.run)
    assert actual.summary["keywords"] == expected.summary["keywords"]
    assert_close(actual.scores, expected.scores)
