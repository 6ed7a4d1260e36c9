import json
import shutil

import numpy as np
import pytest
import torch

from itm import pipeline
from itm.distributed import ProcessGroup
from itm.evaluation import rescoring, scoring
from itm.match.execution import blocks, data_parallel
from itm.store.dataset import Dataset
from tests.tiny import SMALL_MODEL_FLAGS, make_vit

RECALL_KEYS = [(direction, key) for direction in ("i2t", "t2i") for key in ("r1", "r5", "r10")]


def list_recalls(result):
    return [result[direction][key] for direction, key in RECALL_KEYS]


def compute_recalls_by_sorting(scores, image_indices):
    i2t = np.array([np.flatnonzero(image_indices[np.argsort(-row)] == i)[0] for i, row in enumerate(scores)])
    t2i = np.array(
        [np.flatnonzero(np.argsort(-column) == i)[0] for i, column in zip(image_indices, scores.T, strict=True)]
    )
    return [100 * np.mean(ranks < k) for ranks in (i2t, t2i) for k in (1, 5, 10)]


def force_half_precision(monkeypatch):
    """Enable the first pass in bfloat16, regardless of the device, the pair count and the score margins."""
    monkeypatch.setattr("itm.device._get_fastest_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(scoring, "MIN_HALF_PRECISION_PAIRS", 0)
    monkeypatch.setattr(scoring, "MIN_HALF_PRECISION_DIM", 0)
    monkeypatch.setattr(rescoring, "MAX_CLOSE_FRACTION", 1)


def compute_scores(runs, **options):
    return pipeline.evaluate(runs, split="all", **{"precision": "float32", **options}).scores


@pytest.mark.parametrize("flags", [[], ["--shortlist", 4]])
def test_recalls_match_the_saved_score_matrix(run_cli_json, tiny_dataset, train_run, tmp_path, flags):
    result = run_cli_json("evaluate", train_run("sgraf"), "--split", "all", "--save-scores", tmp_path / "s.npz", *flags)
    saved = np.load(tmp_path / "s.npz")
    rows = [line.split(",")[0] for line in tiny_dataset.captions.read_text().splitlines()[1:]]
    assert saved["images"][saved["caption_image"]].tolist() == rows and len(saved["captions"]) == 90
    assert list_recalls(result) == pytest.approx(compute_recalls_by_sorting(saved["scores"], saved["caption_image"]))
    assert result["rsum"] == pytest.approx(sum(list_recalls(result)))
    assert [member["model"] for member in result["members"]] == ["sgr", "saf"] and result["protocol"]["ensemble"]


def test_ensemble_averages_members_with_different_text_encoders(train_run):
    runs = [train_run(), train_run("sgr", "paper", "bigru")]
    torch.testing.assert_close(compute_scores(runs), (compute_scores(runs[0]) + compute_scores(runs[1])) / 2)
    members = pipeline.evaluate(runs, split="all").summary["members"]
    assert list_recalls(members[1]) == list_recalls(pipeline.evaluate(runs[1], split="all").summary)


def test_folds_are_averaged_and_the_full_split_is_reported(run_cli_json, run_cli, train_run):
    scores, image_indices = compute_scores(train_run()).numpy(), np.arange(90) // 3
    result = run_cli_json("evaluate", train_run(), "--split", "all", "--folds", 2)
    fold_recalls = [
        compute_recalls_by_sorting(scores[:15, :45], image_indices[:45]),
        compute_recalls_by_sorting(scores[15:, 45:], image_indices[:45]),
    ]
    assert list_recalls(result) == pytest.approx(np.mean(fold_recalls, axis=0))
    assert list_recalls(result["whole"]) == pytest.approx(compute_recalls_by_sorting(scores, image_indices))
    output = run_cli("evaluate", train_run(), "--split", "all", "--folds", 2).stdout
    assert "mean of 2 folds of 15 images" in output and "all 30 images" in output
    assert "whole" not in run_cli_json("evaluate", train_run(), "--split", "all", "--folds", 2, "--shortlist", 3)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_shortlisted_pairs_keep_their_scores_and_outrank_the_others(train_run, recipe):
    full, shortlisted = (
        compute_scores(train_run("dmrsn", recipe)),
        compute_scores(train_run("dmrsn", recipe), shortlist=3),
    )
    scored_mask = (full - shortlisted).abs() < 1e-5
    assert scored_mask.sum(0).min() >= 3 and scored_mask.sum(1).min() >= 3 and scored_mask.sum() <= 3 * 120
    assert shortlisted[~scored_mask].max() < shortlisted[scored_mask].min()
    torch.testing.assert_close(compute_scores(train_run("dmrsn", recipe), shortlist=500), full)


def test_chunk_size_and_caching_do_not_change_scores(train_run, monkeypatch):
    expected = compute_scores(train_run("sgraf")), compute_scores(train_run("sgraf"), shortlist=3)
    monkeypatch.setattr(scoring, "ENCODE_BATCH_SIZE", 7)
    monkeypatch.setattr(scoring, "MAX_CACHED_ENCODINGS", 0)
    torch.testing.assert_close(
        (compute_scores(train_run("sgraf")), compute_scores(train_run("sgraf"), shortlist=3)), expected
    )


@pytest.mark.parametrize("run", [("dmrsn", "paper", "bert"), ("sgraf", "paper", "bigru"), ("sgraf", "fast", "bert")])
def test_default_precision_gives_float32_recalls_on_bfloat16_devices(train_run, monkeypatch, run):
    monkeypatch.setattr("itm.device._get_fastest_dtype", lambda device: torch.bfloat16)
    assert torch.equal(compute_scores(train_run(*run), precision="auto"), compute_scores(train_run(*run)))
    force_half_precision(monkeypatch)
    exact, default = (
        pipeline.evaluate(train_run(*run), split="all", precision=precision) for precision in ("float32", "auto")
    )
    assert [evaluation.summary["protocol"]["first_pass"] for evaluation in (exact, default)] == [None, "bfloat16"]
    for actual, expected in zip(
        *([evaluation.summary, *evaluation.summary.get("members", [])] for evaluation in (default, exact)), strict=True
    ):
        assert list_recalls(actual) == list_recalls(expected)
    assert not torch.equal(compute_scores(train_run(*run), precision="bfloat16"), exact.scores)


def test_model_with_close_scores_is_scored_once_in_float32(run_cli_json, run_cli, tiny_dataset, tmp_path, monkeypatch):
    run_cli_json(
        "train",
        tiny_dataset.store,
        "--out",
        tmp_path,
        "--model",
        "sgr",
        "--recipe",
        "paper",
        "--max-steps",
        1,
        *SMALL_MODEL_FLAGS,
    )
    monkeypatch.setattr("itm.device._get_fastest_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(scoring, "MIN_HALF_PRECISION_PAIRS", 0)
    monkeypatch.setattr(scoring, "MIN_HALF_PRECISION_DIM", 0)
    monkeypatch.setattr(scoring.SplitScorer, "score_listed_pairs", None)
    assert torch.equal(compute_scores(tmp_path, precision="auto"), compute_scores(tmp_path))
    output = run_cli("evaluate", tmp_path, "--device", "cpu")
    assert "on cpu in float32" in output.stderr and "bfloat16" not in output.output


@pytest.mark.parametrize("options", [{}, {"shortlist": 3}, {"precision": "auto", "folds": 2}])
def test_duplicate_captions_and_images_tie_despite_rounding(
    run_cli_json, tiny_dataset, train_run, tmp_path, monkeypatch, options
):
    run, store, images = train_run("sgraf"), tmp_path / "store", tmp_path / "images"
    images.mkdir()
    sources = sorted(tiny_dataset.image_directory.iterdir())
    for index, source in enumerate([*sources[:7], sources[1]]):
        shutil.copy(source, images / f"{index}{source.suffix}")
    texts = ["a red star", "a star", "a blue star", "a star", "red", "blue", "a red", "A Star"]
    (tmp_path / "c.csv").write_text("image,caption\n" + "".join(f"{n}.png,{text}\n" for n, text in enumerate(texts)))
    run_cli_json(*tiny_dataset.build_image_command(images, store))
    run_cli_json(*tiny_dataset.build_text_command(tmp_path / "c.csv", store))
    monkeypatch.setattr(
        blocks, "gather_rows", lambda *args: (x := data_parallel.gather_rows(*args)) + 1e-5 * torch.rand_like(x)
    )
    force_half_precision(monkeypatch)
    scores = compute_scores(run, store=store, **options)
    assert torch.equal(scores[1], scores[7]) and torch.equal(scores[:, [3, 7]], scores[:, [1, 1]])
    assert len(scores.unique()) == 7 * 6


def test_streamed_captions_are_encoded_in_float32_during_a_half_precision_pass(train_run, monkeypatch):
    run = train_run()
    force_half_precision(monkeypatch)
    cached_scores = compute_scores(run, precision="auto")
    monkeypatch.setattr(scoring, "MAX_CACHED_ENCODINGS", 0)
    assert torch.equal(compute_scores(run, precision="auto"), cached_scores)


def test_dual_encoder_store_scores_zero_shot_and_is_the_base_of_its_runs(run_cli_json, run_cli, dual_encoder):
    zero_shot, dataset = pipeline.evaluate(dual_encoder.store, split="all", shortlist=2), Dataset(dual_encoder.store)
    images, captions = dataset.images.read(zero_shot.split.images), dataset.text.read(zero_shot.split.captions)
    cosines = torch.cosine_similarity(torch.tensor(images.pooled)[:, None], torch.tensor(captions.pooled), dim=-1)
    torch.testing.assert_close(zero_shot.scores, cosines)
    assert zero_shot.summary["base"] is None and zero_shot.summary["protocol"]["shortlist"] is None

    result = run_cli_json("evaluate", dual_encoder.run(), "--split", "all")
    assert list_recalls(result["base"]) == list_recalls(zero_shot.summary)
    assert "\nzero-shot " in run_cli("evaluate", dual_encoder.run()).stdout


def test_term_weight_override_changes_scores_and_protocol(run_cli_json, run_cli, run_cli_expecting_error, train_run):
    command = ["evaluate", train_run(), "--split", "all", "--set"]
    assert not torch.equal(*(compute_scores(train_run(), settings={"head_weight": weight}) for weight in (0, 5)))
    result_without_head = run_cli_json(*command, "head_weight=0")
    assert list_recalls(run_cli_json(*command, "head_weight=5")["base"]) == list_recalls(result_without_head)
    assert result_without_head["base"] is None and "dmrsn" not in result_without_head["protocol"]["model"]
    assert "head_weight=5" in run_cli(*command, "head_weight=5").stdout
    assert "Unknown setting 'epochs'" in run_cli_expecting_error(*command, "epochs=1")


def test_output_reports_an_unfinished_run_its_store_and_the_chance_level(
    run_cli_json, run_cli, tiny_dataset, train_run, tmp_path
):
    run_cli_json("train", tiny_dataset.store, "--out", tmp_path / "run", "--max-steps", 1, *SMALL_MODEL_FLAGS)
    output, result = run_cli("evaluate", tmp_path / "run").stdout, run_cli_json("evaluate", train_run())
    assert all(
        phrase in output for phrase in ("NOT FINISHED", str(tiny_dataset.store), "epochs=3", "By chance", "interval")
    )
    assert result["protocol"]["unfinished"] is None
    assert result["chance"]["t2i"]["r1"] == pytest.approx(100 / result["images"])


def test_metrics_reflect_groups_shared_captions_and_leaks(
    run_cli_json, run_cli, tiny_dataset, train_run, tmp_path, monkeypatch
):
    run, names, store = (
        train_run(),
        sorted(path.name for path in tiny_dataset.image_directory.iterdir()),
        tmp_path / "store",
    )
    rows = [
        {"image": names[0], "caption": "a star", "kind": "star", "split": "train"},
        {"image": names[1], "caption": "a red star", "kind": "star", "split": "test"},
        {"image": names[2], "caption": "a blue star", "kind": "star", "split": "test"},
        {"image": names[3:5], "caption": "a circle", "kind": "", "split": "test"},
    ]
    (tmp_path / "c.json").write_text(json.dumps(rows))
    run_cli_json(*tiny_dataset.build_image_command(tiny_dataset.image_directory, store))
    run_cli_json(*tiny_dataset.build_text_command(tmp_path / "c.json", store), "--group-column", "kind")
    group_scores = torch.block_diag(torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([[1.0, 1], [2, 2]]))
    monkeypatch.setattr(scoring.ScoreMatrix, "compute_scores", lambda *_: group_scores)
    result = run_cli_json("evaluate", run, "--store", store)
    assert (result["rsum"], result["captions"]) == (600, 3)
    assert (result["i2t"]["map"], result["t2i"]["map"]) == pytest.approx((100, 100))
    assert sum(result["protocol"]["leaks"].values()) >= 2
    output = run_cli("evaluate", run, "--store", store, "--report", tmp_path / "r.html")
    assert "mAP" in output.stdout and "LEAKS" in output.stdout and "group mate in train" in output.stderr


def test_outputs_overwrite_only_earlier_outputs(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, tmp_path
):
    run = shutil.copytree(train_run(), tmp_path / "run")
    command, weights = ["evaluate", run, "--store", tiny_dataset.store], run / "dmrsn/last.safetensors"
    before = weights.read_bytes()
    for flag in ("--report", "--save-scores"):
        assert "not overwritten" in run_cli_expecting_error(*command, flag, weights)
        run_cli_json(*command, flag, tmp_path / flag[2:])
        run_cli_json(*command, flag, tmp_path / flag[2:])
    assert weights.read_bytes() == before
    assert "both name" in run_cli_expecting_error(*command, "--report", tmp_path / "x", "--save-scores", tmp_path / "x")


def test_only_the_main_process_selects_pairs(train_run, monkeypatch):
    """A second process must request the same pairs even if its sums differ, or the collectives would not match."""
    run, selections, requested_pairs, pairs = train_run("sgraf"), [], [], scoring.SplitScorer.score_listed_pairs
    force_half_precision(monkeypatch)
    monkeypatch.setattr(
        scoring.SplitScorer,
        "score_listed_pairs",
        lambda self, *indices: requested_pairs.append(indices) or pairs(self, *indices),
    )
    for options in ({"shortlist": 3}, {"precision": "auto"}):
        with monkeypatch.context() as patch:
            patch.setattr(
                ProcessGroup, "run_on_main_process", lambda _, function: selections.append(function()) or selections[-1]
            )
            compute_scores(run, **options)
            main_pairs, requested_pairs[:] = list(requested_pairs), []
            patch.setattr(ProcessGroup, "run_on_main_process", lambda _, function: selections.pop(0))
            patch.setattr(scoring.SplitScorer, "add_coarse_scores", lambda self, total: total.normal_())
            patch.setattr(scoring.SplitScorer, "score_all_pairs", lambda self, half: torch.rand(30, 90))
            compute_scores(run, **options)
        assert main_pairs and not selections
        torch.testing.assert_close(requested_pairs, main_pairs)
        requested_pairs.clear()


def test_markdown_and_latex_tables_contain_the_rsum(run_cli_json, run_cli, train_run):
    rsum = f"{run_cli_json('evaluate', train_run())['rsum']:.1f}"
    markdown = run_cli("evaluate", train_run(), "--table", "markdown").stdout
    assert markdown.partition("\n\n")[0].endswith(f" {rsum} |")
    assert f"{pipeline.evaluate(train_run()).table().loc['dmrsn', 'rSum']:.1f}" == rsum
    assert f"& {rsum} \\\\\n\\end{{tabular}}" in run_cli("evaluate", train_run(), "--table", "latex").stdout


def test_store_of_another_extractor_is_rejected(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, tmp_path
):
    run_cli_json(
        *tiny_dataset.build_image_command(tiny_dataset.image_directory, tmp_path / "store"),
        "--weights",
        make_vit(tmp_path / "vit", seed=1),
    )
    run_cli_json(*tiny_dataset.build_text_command(tiny_dataset.captions, tmp_path / "store"))
    assert "scores would mean nothing" in run_cli_expecting_error(
        "evaluate", train_run(), "--store", tmp_path / "store"
    )


def test_missing_test_image_raises_unless_allowed(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, tmp_path
):
    store = shutil.copytree(tiny_dataset.store, tmp_path / "store")
    (tmp_path / "c.csv").write_text("image,caption,split\nlost.png,a star,test\n")
    run_cli_json(*tiny_dataset.build_text_command(tmp_path / "c.csv", store))
    assert "lost.png" in run_cli_expecting_error("evaluate", train_run(), "--store", store)
    assert run_cli_json("evaluate", train_run(), "--store", store, "--allow-missing")["protocol"]["missing"] == 1


def test_run_finds_its_store_after_both_move_and_raises_after_only_one_does(
    run_cli_json, run_cli_expecting_error, tiny_dataset, tmp_path
):
    store = shutil.copytree(tiny_dataset.store, tmp_path / "a/store")
    run_cli_json("train", store, "--out", tmp_path / "a/run", "--max-steps", 1, *SMALL_MODEL_FLAGS)
    before = run_cli_json("evaluate", tmp_path / "a/run")
    (tmp_path / "a").rename(tmp_path / "b")
    before["protocol"]["store"] = str(tmp_path / "b/store")
    assert run_cli_json("evaluate", tmp_path / "b/run") == before
    assert "--store" in run_cli_expecting_error("evaluate", (tmp_path / "b/run").rename(tmp_path / "run"))


def test_protocol_counts_training_images(run_cli_json, run_cli, train_run):
    assert run_cli_json("evaluate", train_run())["protocol"]["trained_on"] == 0
    assert "trained on 21 of these images" in run_cli("evaluate", train_run(), "--split", "all").stdout


def test_report_flag_writes_the_metrics(run_cli_json, run_cli_expecting_error, train_run, tmp_path):
    rsum = run_cli_json("evaluate", train_run(), "--report", tmp_path / "r.html")["rsum"]
    assert f"{rsum:.1f}" in (tmp_path / "r.html").read_text()
    assert "is a directory" in run_cli_expecting_error("evaluate", train_run(), "--report", tmp_path)


def test_invalid_arguments_are_rejected(run_cli_expecting_error, tiny_dataset, train_run, tmp_path):
    assert "cannot score without training" in run_cli_expecting_error("evaluate", tiny_dataset.store)
    assert "is not a run" in run_cli_expecting_error("evaluate", tiny_dataset.image_directory)
    assert "no tset split; it has test, train, val" in run_cli_expecting_error(
        "evaluate", train_run(), "--split", "tset"
    )
    assert "--folds 7" in run_cli_expecting_error("evaluate", train_run(), "--folds", 7)
    run = shutil.copytree(train_run(), tmp_path / "run")
    (run / "dmrsn/best.safetensors").write_bytes(b"junk")
    assert "best.safetensors is corrupt" in run_cli_expecting_error("evaluate", run)


def test_ensemble_member_metrics_use_the_shortlist_of_that_member(train_run):
    runs, options = [train_run(), train_run("sgr", "paper", "bigru")], {"split": "all", "shortlist": 2}
    members = pipeline.evaluate(runs, **options).summary["members"]
    assert list(map(list_recalls, members)) == [list_recalls(pipeline.evaluate(run, **options).summary) for run in runs]
