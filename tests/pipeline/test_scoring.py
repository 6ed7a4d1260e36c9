import csv
import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from itm import load, pipeline
from itm.runs.scorer import Scorer

A, B, C = (f"scene-00{index}.png" for index in range(3))
SHORT, LONG = "red star", "a blue circle and a red star on a white background"


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_rows(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def score_individually(model, pairs):
    searcher = load(model)
    return [searcher.score(image, text).item() for image, text in pairs]


@pytest.mark.parametrize("kind", ["zero-shot", "fast", "ensemble"])
def test_score_matches_single_pair_scores_and_encodes_each_item_once(
    kind, tiny_dataset, dual_encoder, train_run, monkeypatch
):
    model = (
        dual_encoder.store
        if kind == "zero-shot"
        else train_run(*(("sgraf", "paper", "bigru") if kind == "ensemble" else ()))
    )
    generator, texts = (
        np.random.default_rng(0),
        [SHORT, LONG, "a star on white", *pd.read_csv(tiny_dataset.captions).caption[:9]],
    )
    pairs = [(f"scene-00{generator.integers(9)}.png", texts[generator.integers(12)]) for _ in range(40)]
    frame = pd.DataFrame(pairs, columns=["image", "caption"], index=range(40, 0, -1)).assign(n=range(40))
    pipeline.score(model, frame[:1])  # The first call calibrates the confidence.
    expected, encoded, encode = score_individually(model, pairs), Counter(), Scorer.encode
    monkeypatch.setattr(
        Scorer, "encode", lambda self, batch: encoded.update(batch.keys.tolist()) or encode(self, batch)
    )
    monkeypatch.setattr("itm.pipeline.pair_scores.IMAGE_BLOCK_SIZE", 4)
    monkeypatch.setattr("itm.pipeline.pair_scores.ENCODE_BATCH_SIZE", 5)

    table = pipeline.score(model, frame)
    assert table.score.tolist() == pytest.approx(expected, abs=1e-4)
    assert list(encoded.values()) == [1] * (frame.image.nunique() + frame.caption.nunique())
    assert table[frame.columns].equals(frame) and list(frame) == ["image", "caption", "n"]
    monkeypatch.setattr("itm.pipeline.pair_scores.MAX_CACHED_TEXT_BYTES", 0)
    assert pipeline.score(model, frame).score.tolist() == pytest.approx(expected, abs=1e-4)


def test_score_confidence_equals_search_confidence(dual_encoder):
    hits = [(text, hit) for text in (SHORT, LONG) for hit in load(dual_encoder.store).search(text, 3)]
    table = pipeline.score(
        dual_encoder.store, pd.DataFrame([{"image": hit["image"], "caption": text} for text, hit in hits])
    )
    assert table.confidence.tolist() == pytest.approx([hit["confidence"] for _, hit in hits], abs=1e-3)


def test_score_extracts_images_when_the_model_has_no_store(tiny_dataset, train_run, tmp_path, run_cli_json):
    run = shutil.copytree(train_run(), tmp_path / "run")
    config = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(config | {"store": None}))
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption"), ("scene-000", LONG), (B, LONG), (B, SHORT))
    result = run_cli_json("score", run, pairs, "--photos", tiny_dataset.image_directory)
    assert result["scores"] == pytest.approx(
        score_individually(train_run(), [(A, LONG), (B, LONG), (B, SHORT)]), abs=0.01
    )
    assert all(0 <= x <= 1 for x in result["confidences"]) and len(set(result["confidences"])) == 3


def test_score_is_empty_for_a_missing_or_unreadable_image(
    tiny_dataset, dual_encoder, tmp_path, run_cli, run_cli_expecting_error
):
    (tmp_path / "broken.png").write_bytes(b"not an image")
    shutil.copy(tiny_dataset.image_directory / B, tmp_path / "renamed.png")
    Image.open(tiny_dataset.image_directory / C).rotate(90).save(tmp_path / "new.png")
    names = ["broken.png", "new.png", "missing.png", "renamed.png", "", A]
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption"), *((name, LONG) for name in names), (A, ""))
    result = run_cli("score", dual_encoder.store, pairs, "--json")
    new, renamed, stored = score_individually(
        dual_encoder.store, [(name, LONG) for name in (tmp_path / "new.png", B, A)]
    )
    assert json.loads(result.stdout)["scores"] == pytest.approx(
        [None, new, None, renamed, None, stored, None], abs=1e-4
    )
    assert "4 rows with an empty score: line 2, line 4, line 6, line 8" in result.stderr
    assert "'missing.png'" in result.stderr and "1 unreadable image" in result.stderr
    for name in ("missing.png", "broken.png"):
        assert name in run_cli_expecting_error(
            "score", dual_encoder.store, write_rows(pairs, ("image", "caption"), (name, LONG))
        )


def test_score_ignores_the_store_when_files_differ_from_its_images(tiny_dataset, dual_encoder, tmp_path, run_cli_json):
    shutil.copy(tiny_dataset.image_directory / C, tmp_path / A)
    result = run_cli_json(
        "score", dual_encoder.store, write_rows(tmp_path / "p.csv", ("image", "caption"), (A, LONG), (B, LONG))
    )
    assert result["scores"] == pytest.approx([*score_individually(dual_encoder.store, [(C, LONG)]), None], abs=1e-5)


def test_score_neither_hashes_nor_decodes_stored_images(tiny_dataset, dual_encoder, run_cli_json, monkeypatch):
    monkeypatch.setattr("itm.pipeline.image_lookup.compute_file_digest", None)
    monkeypatch.setattr("itm.pipeline.image_lookup.load_reduced_image", None)
    assert (
        run_cli_json("score", dual_encoder.store, tiny_dataset.captions, "--photos", tiny_dataset.image_directory)[
            "unscored"
        ]
        == 0
    )


def test_score_reports_accuracy_for_negative_captions(dual_encoder, tmp_path, run_cli, run_cli_json):
    rows = [(A, SHORT, LONG), (A, LONG, SHORT), (B, SHORT, LONG)]
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption", "negative_caption"), *rows)
    result = run_cli_json("score", dual_encoder.store, pairs, "--out", tmp_path / "out.csv")
    positive, negative = (
        np.array(score_individually(dual_encoder.store, [(row[0], row[index]) for row in rows])) for index in (1, 2)
    )
    assert result["scores"] + result["wrong_scores"] == pytest.approx([*positive, *negative], abs=1e-5)
    assert result["accuracy"] == pytest.approx(100 * (positive > negative).mean())
    assert [float(row["accuracy"]) for row in read_rows(tmp_path / "out.csv")] == (positive > negative).tolist()
    assert "on 3 cases (chance 50.0, the shorter caption 66.7)" in run_cli("score", dual_encoder.store, pairs).stdout


def test_score_returns_a_matrix_for_paired_rows(dual_encoder, tmp_path, run_cli_json):
    rows = [{"image_0": A, "image_1": B, "caption_0": x, "caption_1": y} for x, y in ((SHORT, LONG), (LONG, SHORT))]
    (tmp_path / "w.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = run_cli_json("score", dual_encoder.store, tmp_path / "w.jsonl", "--out", tmp_path / "out.csv")
    expected = load(dual_encoder.store).score([A, B], [SHORT, LONG])
    np.testing.assert_allclose(result["scores"], [expected, expected[:, ::-1]], atol=1e-5)
    assert result["judged"] == {"text": 2, "image": 2, "group": 2}
    assert [json.loads(row["score"]) for row in read_rows(tmp_path / "out.csv")] == result["scores"]


def test_score_keeps_the_index_of_an_empty_caption_cell(dual_encoder):
    frame = pd.DataFrame({"image": [A], "caption_1": [None], "caption_2": [LONG]})
    [result] = pipeline.score(dual_encoder.store, frame).score
    assert result == pytest.approx([None, *score_individually(dual_encoder.store, [(A, LONG)])], abs=1e-5)


def test_score_reports_tau_c_and_preserves_input_columns(dual_encoder, tmp_path, run_cli_json):
    scores = score_individually(dual_encoder.store, [(name, LONG) for name in (A, B, C)])
    grades, notes = -np.argsort(np.argsort(scores)), ["=1+1", " @x", "007"]
    rows = [(name, LONG, grade, note) for name, grade, note in zip((A, B, C), grades, notes, strict=True)]
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption", "score", "+note"), *rows)
    result = run_cli_json("score", dual_encoder.store, pairs, "--grade-column", "score", "--out", tmp_path / "out.csv")
    assert result["kendall_tau_c"] == pytest.approx(-100)
    written = read_rows(tmp_path / "out.csv")
    assert list(written[0]) == ["image", "caption", "score", "'+note", "itm_score", "itm_confidence"]
    assert [row["'+note"] for row in written] == ["'=1+1", "'@x", "007"]
    assert [(int(row["score"]), float(row["itm_score"])) for row in written] == list(
        zip(grades, result["scores"], strict=True)
    )


def test_score_copies_columns_of_parquet_and_token_files(dual_encoder, tmp_path):
    frame = pd.DataFrame({"image": [A, B], "caption": LONG, "n": pd.array([2**60 + 1, None]), "bytes": [b"x", b"y"]})
    frame.to_parquet(tmp_path / "p.parquet")
    table = pipeline.score(dual_encoder.store, tmp_path / "p.parquet")
    assert list(table) == ["image", "caption", "n", "score", "confidence"] and table.n.tolist() == [2**60 + 1, None]
    (tmp_path / "tokens.txt").write_text(f"{A}#0\t{LONG}\n{B}#0\t{LONG}\n")
    assert (
        pipeline.score(dual_encoder.store, tmp_path / "tokens.txt").values.tolist()
        == table.drop(columns="n").values.tolist()
    )


def test_score_replaces_only_an_unedited_output(dual_encoder, tmp_path, run_cli_json, run_cli_expecting_error):
    pairs, output_path = write_rows(tmp_path / "p.csv", ("image", "caption"), (A, LONG)), tmp_path / "out.csv"
    for _ in range(2):
        run_cli_json("score", dual_encoder.store, pairs, "--out", output_path)
    assert "is an input" in run_cli_expecting_error("score", dual_encoder.store, output_path, "--out", output_path)
    assert "not an earlier result" in run_cli_expecting_error("score", dual_encoder.store, output_path, "--out", pairs)
    output_path.write_text(edited := output_path.read_text() + "reviewed\n")
    assert "not an earlier result" in run_cli_expecting_error("score", dual_encoder.store, pairs, "--out", output_path)
    assert output_path.read_text() == edited


def test_score_never_resolves_a_name_with_a_directory_to_a_namesake(tiny_dataset, dual_encoder, tmp_path, run_cli_json):
    names = [
        f"new/{A}",
        f"{tiny_dataset.image_directory.name}/{B}",
        f"./{C}",
        f"/mnt/camera/{tiny_dataset.image_directory.name}/scene-003.png",
    ]
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption"), *((name, LONG) for name in names))
    expected = [None, *score_individually(dual_encoder.store, [(B, LONG), (C, LONG)]), None]
    assert run_cli_json("score", dual_encoder.store, pairs)["scores"] == pytest.approx(expected, abs=1e-4)
    assert run_cli_json("score", dual_encoder.store, pairs, "--photos", tiny_dataset.image_directory)[
        "scores"
    ] == pytest.approx(expected, abs=1e-4)


def test_score_accepts_the_names_that_the_stores_captions_use(dual_encoder, tmp_path, run_cli_json):
    store = tmp_path / "store"
    shutil.copytree(dual_encoder.store / "images", store / "images")
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption"), (f"val2014/{A}", LONG))
    run_cli_json("extract-text", pairs, "--out", store, "--split", "test")
    assert run_cli_json("score", store, pairs)["scores"] == pytest.approx(
        score_individually(dual_encoder.store, [(A, LONG)]), abs=1e-3
    )


def test_score_with_an_image_directory_never_falls_back_to_the_store(
    tiny_dataset, dual_encoder, tmp_path, run_cli_json
):
    (tmp_path / "other").mkdir()
    shutil.copy(tiny_dataset.image_directory / B, tmp_path / "other")
    pairs = write_rows(tmp_path / "p.csv", ("image", "caption"), (A, LONG), (B, LONG))
    expected = [None, *score_individually(dual_encoder.store, [(B, LONG)])]
    assert run_cli_json("score", dual_encoder.store, pairs, "--photos", tmp_path / "other")["scores"] == pytest.approx(
        expected, abs=1e-4
    )


def test_score_crops_each_row_to_its_box(tiny_dataset, dual_encoder, tmp_path, run_cli_json, run_cli):
    image = Image.open(tiny_dataset.image_directory / A)
    width, height = image.width // 2, image.height
    crop_paths = [tmp_path / "left.png", tmp_path / "right.png"]
    for index, path in enumerate(crop_paths):
        image.crop((index * width, 0, (index + 1) * width, height)).save(path)
    boxes = [(0, 0, width, height), (width, 0, width, height + 9), ("",) * 4, (9999, 0, 5, 5)]
    header = ("image", "caption", "bbox_x", "bbox_y", "bbox_w", "bbox_h")
    pairs = write_rows(tmp_path / "p.csv", header, *((A, LONG, *box) for box in boxes))
    left_score, right_score, full_score = score_individually(
        dual_encoder.store, [(name, LONG) for name in (*crop_paths, A)]
    )
    result = run_cli("score", dual_encoder.store, pairs, "--json")
    assert json.loads(result.stdout)["scores"] == pytest.approx([left_score, right_score, full_score, None], abs=1e-4)
    assert left_score != pytest.approx(right_score, abs=1e-3) and "contains no pixel" in result.stderr
    assert run_cli_json("score", dual_encoder.store, pairs, "--box-column", "none")["scores"] == pytest.approx(
        [full_score] * 4, abs=1e-4
    )


def test_score_excludes_rejected_rows_from_the_metrics(dual_encoder, tmp_path, run_cli_json):
    rows = [(A, SHORT, LONG, 0), (A, LONG, SHORT, 1)]
    result = run_cli_json(
        "score", dual_encoder.store, write_rows(tmp_path / "p.csv", ("image", "caption", "foil", "excluded"), *rows)
    )
    assert (result["rejected"], result["unscored"], result["judged"]) == (1, 0, {"accuracy": 1})
    assert result["accuracy"] == 100 * (result["scores"][0] > result["scores"][1])
