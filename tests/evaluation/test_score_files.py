import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from itm import ItmError, pipeline
from itm.pipeline.evaluation import evaluate_scores
from itm.store.dataset import Dataset

METRIC_KEYS = ("images", "captions", "i2t", "t2i", "rsum", "intervals", "chance")


class FileCreator:
    """Unpickling this object creates `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def select_metrics(summary):
    return {key: summary[key] for key in METRIC_KEYS}


@pytest.fixture(scope="module")
def score_path(train_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("scores") / "scores.npz"
    pipeline.evaluate(train_run(), save_scores=path)
    return path


@pytest.fixture
def arrays(score_path):
    return dict(np.load(score_path))


@pytest.mark.parametrize("fold_count", [1, 2])
def test_saved_scores_give_the_metrics_of_their_run(run_cli_json, tiny_dataset, train_run, tmp_path, fold_count):
    flags, path = ["--split", "all", "--folds", fold_count], tmp_path / "scores"
    expected = run_cli_json("evaluate", train_run(), *flags, "--save-scores", path)
    result = run_cli_json("evaluate", path, "--store", tiny_dataset.store, *flags)
    assert select_metrics(result) == select_metrics(expected) and result.get("whole") == expected.get("whole")
    assert result.keys() == expected.keys() and result["protocol"].keys() == expected["protocol"].keys()


def test_rows_and_columns_are_matched_by_name_and_text(tiny_dataset, score_path, arrays, tmp_path):
    generator = np.random.default_rng(0)
    rows, columns = map(generator.permutation, arrays["scores"].shape)
    np.savez_compressed(
        tmp_path / "shuffled.npz",
        scores=arrays["scores"][rows][:, columns],
        images=[f"/data/{name}".encode() for name in arrays["images"][rows]],
        captions=[f" {text}\n" for text in arrays["captions"][columns]],
        caption_image=rows.argsort()[arrays["caption_image"][columns]],
    )
    shuffled, original = (
        pipeline.evaluate(path, store=tiny_dataset.store) for path in (tmp_path / "shuffled.npz", score_path)
    )
    assert torch.equal(shuffled.scores, original.scores)
    assert select_metrics(shuffled.summary) == select_metrics(original.summary)


def drop_last_image(arrays):
    mask = arrays["caption_image"] < len(arrays["images"]) - 1
    columns = {key: arrays[key][mask] for key in ("captions", "caption_image")}
    return columns | {"images": arrays["images"][:-1], "scores": arrays["scores"][:-1, mask]}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda arrays: {"scores": arrays["scores"].T}, "has the shape [18, 6], expected [6, 18]"),
        (lambda arrays: {"scores": arrays["scores"].T}, "It is transposed"),
        (lambda arrays: {"scores": arrays["scores"][:, 1:]}, "has the shape [6, 17]"),
        (lambda arrays: {"scores": arrays["scores"].astype(str)}, "real numbers"),
        (lambda arrays: {"scores": np.where(np.eye(6, 18, 2), np.nan, 0)}, "6 pairs, such as nan at [0, 2]"),
        (lambda arrays: {"scores": np.where(np.eye(6, 18), -np.inf, 0)}, "not finite"),
        (drop_last_image, "is incomplete"),
        (lambda arrays: {key: arrays[key][..., 1:] for key in ("scores", "captions", "caption_image")}, "no column"),
        (lambda arrays: {"caption_image": arrays["caption_image"] + 1}, "in [0, 5], got 6"),
        (lambda arrays: {"caption_image": arrays["caption_image"][1:]}, "expected 18 integers"),
        (lambda arrays: {"images": arrays["images"][[0] * 6]}, "'images' repeats"),
        (lambda arrays: {"images": list("abcdef")}, "Check --store"),
        (lambda arrays: {"images": None}, "has no array 'images'"),
    ],
)
def test_invalid_score_file_is_rejected(run_cli_expecting_error, tiny_dataset, arrays, tmp_path, edit, expected):
    np.savez(tmp_path / "s.npz", **{key: value for key, value in (arrays | edit(arrays)).items() if value is not None})
    message = run_cli_expecting_error("evaluate", tmp_path / "s.npz", "--store", tiny_dataset.store)
    assert expected in message and "s.npz" in message


def test_file_of_another_split_names_that_split(run_cli_expecting_error, tiny_dataset, score_path):
    message = run_cli_expecting_error("evaluate", score_path, "--store", tiny_dataset.store, "--split", "val")
    assert "6 images outside the val split" in message and "pass --split test" in message


def test_truncated_file_is_rejected(run_cli_expecting_error, tiny_dataset, score_path, tmp_path):
    (tmp_path / "s.npz").write_bytes(score_path.read_bytes()[:-100])
    assert "truncated" in run_cli_expecting_error("evaluate", tmp_path / "s.npz", "--store", tiny_dataset.store)


def test_pickles_are_rejected_without_running_code(run_cli_expecting_error, tiny_dataset, arrays, tmp_path):
    payload = FileCreator(tmp_path / "created")
    for key in ("scores", "captions"):
        np.savez(tmp_path / f"{key}.npz", **arrays | {key: np.array([payload], dtype=object)})
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(payload))
    torch.save(payload, tmp_path / "torch.pt")
    for path in list(tmp_path.iterdir()):
        assert "can run code" in run_cli_expecting_error("evaluate", path, "--store", tiny_dataset.store)
    assert not payload.path.exists()


def test_flags_that_need_a_model_are_rejected(run_cli_expecting_error, tiny_dataset, train_run, score_path):
    command = ["evaluate", score_path, "--store", tiny_dataset.store]
    assert "Add --store" in run_cli_expecting_error("evaluate", score_path)
    assert "Omit --shortlist" in run_cli_expecting_error(*command, "--shortlist", 3)
    assert "Omit --set" in run_cli_expecting_error(*command, "--set", "hub_weight=0")
    assert "Add --each" in run_cli_expecting_error(*command, train_run())
    for flag in ("--save-scores", "--report"):
        assert "is an input" in run_cli_expecting_error(*command, flag, score_path)
    assert "is an input" in run_cli_expecting_error("evaluate", f"A={score_path}", "--each", "--report", score_path)


def test_score_file_works_with_each_table_and_report(
    run_cli, run_cli_json, tiny_dataset, train_run, score_path, tmp_path
):
    comparison = run_cli_json("evaluate", score_path, train_run(), "--each", "--report", tmp_path / "each.html")
    assert comparison["differences"][0]["interval"] == [0, 0]
    assert f"Ranks of {score_path}" in (tmp_path / "each.html").read_text()
    flags = ["--store", tiny_dataset.store, "--table", "latex", "--report", tmp_path / "single.html"]
    stdout, rsum = run_cli("evaluate", score_path, *flags).stdout, comparison["runs"][1]["rsum"]
    assert f"& {rsum:.1f} \\\\" in stdout and "scores computed outside itm evaluate" in stdout
    assert f"rSum {rsum:.1f}</h1>" in (tmp_path / "single.html").read_text()


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.double, torch.nn.Parameter])
def test_evaluate_scores_equals_the_evaluation_of_the_run(tiny_dataset, train_run, convert):
    expected = pipeline.evaluate(train_run(), split="all")
    evaluation = evaluate_scores(convert(expected.scores.clone()), tiny_dataset.store, "all", name="mine")
    assert select_metrics(evaluation.summary) == select_metrics(expected.summary)
    assert torch.equal(evaluation.scores.float(), expected.scores)
    assert evaluation.table().loc["mine", "rSum"] == expected.summary["rsum"]


def test_evaluate_scores_gives_600_for_an_oracle_and_0_for_a_constant(tiny_dataset):
    split = Dataset(tiny_dataset.store).split("all")
    oracle = np.arange(30)[:, None] == split.caption_image_indices
    for scores, expected_rsum in ((oracle, 600), (1 + 1e-12 * oracle, 600), (torch.ones(30, 90).bfloat16(), 0)):
        assert evaluate_scores(scores, tiny_dataset.store, "all").summary["rsum"] == expected_rsum


def test_evaluate_scores_rejects_a_transposed_matrix(tiny_dataset):
    with pytest.raises(ItmError, match=re.escape("[18, 6], expected [6, 18]") + ".*transposed"):
        evaluate_scores(torch.zeros(18, 6), tiny_dataset.store, "test")
