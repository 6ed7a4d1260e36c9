import re
import shutil

import numpy as np
import pytest

from itm import pipeline
from itm.evaluation.tables import table
from itm.store.dataset import Dataset
from itm.views import recall_tables
from tests.tiny import HEAD_FLAGS, SMALL_MODEL_FLAGS


@pytest.fixture(scope="module")
def seed_runs(run_cli_json, tiny_dataset, train_run, tmp_path_factory):
    second_run = tmp_path_factory.mktemp("seeds") / "b"
    run_cli_json(
        "train",
        tiny_dataset.store,
        "--out",
        second_run,
        "--recipe",
        "fast",
        "--seed",
        1,
        *HEAD_FLAGS,
        *SMALL_MODEL_FLAGS,
    )
    return [train_run(), second_run]


@pytest.fixture(scope="module")
def comparison(seed_runs, train_run):
    return pipeline.compare([seed_runs[0], train_run("sgraf"), seed_runs[1], seed_runs[0]], split="all")


@pytest.fixture(scope="module")
def score_directory(tiny_dataset, tmp_path_factory):
    """Three score files each of a weak and a strong method, for the split "all"."""
    directory, split = tmp_path_factory.mktemp("scores"), Dataset(tiny_dataset.store).split("all")
    positive_mask, generator = np.arange(30)[:, None] == split.caption_image_indices, np.random.default_rng(0)
    for name, margin in (("weak", 0.5), ("strong", 3)):
        for seed in range(3):
            np.savez(
                directory / f"{name}-seed={seed}.npz",
                scores=margin * positive_mask + generator.normal(size=(30, 90)),
                images=split.images,
                captions=split.captions,
                caption_image=split.caption_image_indices,
            )
    return directory


def test_runs_that_differ_only_by_seed_form_one_row(comparison):
    [method], rsums = comparison["seeds"], [comparison["runs"][index]["rsum"] for index in (0, 2)]
    mean, std = np.mean(rsums), np.std(rsums, ddof=1)
    assert (method["mean"]["rsum"], method["std"]["rsum"]) == pytest.approx((mean, std))
    assert f"{mean:.1f} ± {std:.1f}" in recall_tables.format_evaluation(comparison)
    assert f"{mean:.1f} ± {std:.1f} |" in recall_tables.format_evaluation(comparison, "markdown").replace("**", "")
    tabular = recall_tables.format_evaluation(comparison, "latex").partition("tabular")[2]
    assert f"$\\pm$ {std:.1f} \\\\" in tabular and tabular.count("/b ") == 1
    assert table(comparison).loc[method["name"], "rSum"] == method["mean"]["rsum"]


def test_difference_is_between_the_means_of_methods(comparison):
    [difference], single_run = comparison["differences"], comparison["runs"][1]
    assert difference["run"] == single_run["run"]
    assert difference["rsum"] == pytest.approx(single_run["rsum"] - comparison["seeds"][0]["mean"]["rsum"])
    assert difference["interval"][0] < difference["rsum"] < difference["interval"][1]
    assert table(comparison).loc[single_run["run"], "t2i R@5"] == single_run["t2i"]["r5"]


def test_method_with_one_seed_is_never_significant(comparison):
    assert comparison["differences"][0]["significant"] is None
    assert f"ONE SEED: {comparison['runs'][1]['run']}." in recall_tables.format_evaluation(comparison)


def test_seeds_of_one_method_are_never_compared(run_cli_expecting_error, seed_runs):
    result = pipeline.compare(seed_runs)
    assert result["differences"] == [] and "**" not in recall_tables.format_evaluation(result, "markdown")
    message = run_cli_expecting_error("evaluate", f"A={seed_runs[0]}", f"B={seed_runs[1]}", "--each")
    assert "A and B differ only by their seed" in message


def test_copy_of_a_run_is_not_another_seed(tiny_dataset, train_run, tmp_path):
    result = pipeline.compare({"A": [train_run(), shutil.copytree(train_run(), tmp_path / "copy")]})
    assert result["seeds"] == [] and not result["methods"][0]["covers_seeds"]


def test_row_that_mixes_configurations_gets_a_warning(run_cli, train_run):
    result = run_cli("evaluate", f"A={train_run()}", f"A={train_run('sgraf')}", "--each")
    assert result.exit_code == 0 and "The runs of A differ by more than their seed" in result.stderr


def test_named_rows_keep_their_order_and_the_best_is_bold(run_cli, run_cli_json, tiny_dataset, score_directory):
    arguments = [f"Weak, lr=1={score_directory}/weak-*", f"Strong={score_directory}/strong-*"]
    command = ["evaluate", *arguments, "--each", "--store", tiny_dataset.store, "--split", "all", "--folds", 2]
    result = run_cli_json(*command)
    assert [(method["name"], len(method["runs"])) for method in result["methods"]] == [("Weak, lr=1", 3), ("Strong", 3)]
    assert result["differences"][0]["significant"] is True
    for style, bold in (("markdown", r"\*\*[\d.]+\*\*"), ("latex", r"\\textbf\{[\d.]+\}")):
        lines = [line for line in run_cli(*command, "--table", style).stdout.splitlines() if line[-1:] in ("|", "\\")]
        rows = [(line.strip("| ")[:4], len(re.findall(bold, line))) for line in lines[2:]]
        assert rows == [("Weak", 0), ("Stro", 9)] * 2  # The folds, then the full split. The lowest median is best.


def test_existing_path_with_an_equals_sign_is_not_a_name(run_cli_json, tiny_dataset, score_directory):
    path = score_directory / "weak-seed=0.npz"
    result = run_cli_json("evaluate", path, "--each", "--store", tiny_dataset.store, "--split", "all")
    assert result["methods"][0]["name"] == str(path)


def test_invalid_row_name_is_rejected(run_cli_expecting_error, train_run, tmp_path):
    assert "matches no run" in run_cli_expecting_error("evaluate", f"A={tmp_path}/missing-*", "--each")
    assert "Add --each" in run_cli_expecting_error("evaluate", f"A={train_run()}")


def test_row_names_are_escaped(train_run):
    result = pipeline.compare({"[a]|<b>_*\n50%\\x": train_run(), "007": train_run()})
    markdown, latex = (
        recall_tables.format_evaluation(result, "markdown"),
        recall_tables.format_evaluation(result, "latex"),
    )
    assert r"| \[a\]\|\<b\>\_\* 50%\\x |" in markdown and "| 007 " in markdown
    assert r"{[}a]\textbar{}\textless{}b\textgreater{}\_{*} 50\%\textbackslash{}x &" in latex


def test_comparison_uses_one_test_set(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, dual_encoder, tmp_path
):
    runs = run_cli_json("evaluate", train_run(), dual_encoder.store, "--each")["runs"]
    assert [run["protocol"]["store"] for run in runs] == [str(tiny_dataset.store), str(dual_encoder.store)]

    (tmp_path / "c.csv").write_text("\n".join(tiny_dataset.captions.read_text().splitlines()[:-12]))
    run_cli_json(*tiny_dataset.build_image_command(tiny_dataset.image_directory, tmp_path / "store"))
    run_cli_json(*tiny_dataset.build_text_command(tmp_path / "c.csv", tmp_path / "store"))
    run_cli_json("train", tmp_path / "store", "--out", tmp_path / "run", "--max-steps", 1, *SMALL_MODEL_FLAGS)
    runs = run_cli_json("evaluate", train_run(), tmp_path / "run", "--each", "--split", "all")["runs"]
    assert [(run["captions"], run["protocol"]["store"]) for run in runs] == [(90, str(tiny_dataset.store))] * 2
    assert "one test set" in run_cli_expecting_error(
        "evaluate", tmp_path / "run", dual_encoder.store, "--each", "--split", "all"
    )
    shutil.rmtree(tmp_path / "store")
    assert run_cli_json("evaluate", train_run(), tmp_path / "run", "--each", "--split", "all")["runs"] == runs
