"""Runs of formats 1 to 3 open, score the same and resume."""

import json

import pytest
import torch
from torch.testing import assert_close

from itm import load, pipeline
from itm.runs.run import Run, read_checkpoint, read_tensors

EXACT = {"device": "cpu", "precision": "float32"}
SETTINGS = {"width": 4, "node_width": 4, "word_width": 4, "batch_size": 18, "epochs": 2, "warmup_epochs": 1}


def read_last_weights(run):
    [member] = run.read_config().members
    tensors, _ = read_checkpoint(run.get_last_path(member.name), member)
    return {key: tensor for key, tensor in tensors.items() if key.endswith(".weight") and tensor.ndim > 1}


def assert_resumed(paused, finished, tolerance):
    """Compare `paused` with `finished`. Runs with dropout need a larger `tolerance`, as format 4 changed its seeds."""
    actual, expected = read_last_weights(paused), read_last_weights(finished)
    assert len(expected) > 10 and paused.describe_unfinished() is None
    assert_close(actual, expected, atol=tolerance, rtol=0)


def get_store(directory, run_name):
    return directory / ("dual-store" if run_name.startswith("dual") else "store")


def test_format_1_runs_keep_their_scores(unpack_release):
    directory = unpack_release(1)
    expected = json.loads((directory / "expected.json").read_text())
    for name, scores in expected["test_scores"].items():
        assert_close(pipeline.evaluate(directory / name, **EXACT).scores, torch.tensor(scores), atol=2e-5, rtol=0)
    search = expected["search"]
    hits = load(directory / search["run"], **EXACT).search(search["text"], top=20)
    assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(
        {hit["image"]: hit["score"] for hit in search["hits"]}, abs=1e-3
    )


@pytest.mark.parametrize(("version", "top"), [(2, 8), (3, 5)])
def test_runs_and_packs_keep_their_scores_and_hits(unpack_release, version, top):
    directory = unpack_release(version)
    expected = json.loads((directory / "expected.json").read_text())
    for name, scores in expected["test_scores"].items():
        evaluation = pipeline.evaluate(directory / name, store=get_store(directory, name), **EXACT)
        assert_close(evaluation.scores, torch.tensor(scores), atol=2e-5, rtol=0)
        assert not evaluation.summary["protocol"]["data_changed"]
    for search in expected["searches"]:
        model = load(directory / search["run"], get_store(directory, search["run"]), **EXACT)
        hits = model.search(search["text"], top=top)
        assert {hit["image"]: hit["score"] for hit in hits} == pytest.approx(search["hits"], abs=1e-3)


@pytest.mark.parametrize(("recipe", "tolerance"), [("paper", 3e-4), ("fast", 2e-5)])
def test_format_1_paused_run_resumes(unpack_release, recipe, tolerance):
    directory = unpack_release(1)
    paused, finished = Run(directory / f"dmrsn-{recipe}-paused"), Run(directory / f"dmrsn-{recipe}")
    pipeline.train(directory / "store", paused.path, recipe=recipe, settings=SETTINGS, **EXACT)
    assert_resumed(paused, finished, tolerance)


@pytest.mark.parametrize(("name", "tolerance"), [("dual-given", 2e-5), ("dmrsn-fast", 2e-5), ("dmrsn-paper", 3e-4)])
def test_format_2_paused_run_resumes_with_its_command(unpack_release, name, tolerance):
    directory, is_dual = unpack_release(2), name.startswith("dual")
    paused, finished = Run(directory / f"{name}-paused"), Run(directory / name)
    weights = {"adapter_weight": 0.8, "global_weight": 0.6, "word_weight": 0.5, "head_weight": 0.4, "hub_weight": 0.3}
    settings, recipe = SETTINGS | {"batch_size": 24} | (weights if is_dual else {}), None if is_dual else name[6:]
    pipeline.train(get_store(directory, name), paused.path, settings=settings, recipe=recipe, **EXACT)
    assert_resumed(paused, finished, tolerance)
    assert pipeline.evaluate(paused.path, **EXACT).summary["protocol"]["unfinished"] is None


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("dmrsn-paper", 2e-6),
        ("sgr-standardised", 2e-6),
        ("dmrsn-tuned", 2e-5),
        ("dual-keywords", 2e-5),
        ("saf-fast", 1e-3),  # Its batch norm did not update in format 3.
    ],
)
def test_format_3_paused_run_resumes_to_the_finished_weights(unpack_release, name, tolerance):
    directory = unpack_release(3)
    command = json.loads((directory / "expected.json").read_text())["commands"][name]
    paused = Run(directory / f"{name}-paused")
    pipeline.train(directory / command.pop("store"), paused.path, **command, **EXACT)
    assert_resumed(paused, Run(directory / name), tolerance)


def test_format_3_run_with_overwritten_tower_sizes_is_recovered(unpack_release):
    directory = unpack_release(3)
    config_path = directory / "saf-fast-paused" / "run.json"
    config = json.loads(config_path.read_text())
    config["members"][0]["fast"] |= {"width": 1024, "phrase_share": 1.0, "dropout": 0.4}
    config_path.write_text(json.dumps(config))
    encoder = Run(config_path.parent).read_config().members[0].encoder.settings
    assert (encoder["width"], encoder["phrase_share"], encoder["dropout"]) == (4, 0.5, 0)
    command = json.loads((directory / "expected.json").read_text())["commands"]["saf-fast"]
    pipeline.train(directory / command.pop("store"), config_path.parent, **command, **EXACT)
    assert Run(config_path.parent).describe_unfinished() is None


def test_format_2_run_with_zero_weights_is_named_and_packed_as_zero_shot(unpack_release, run_cli_json, tmp_path):
    run = unpack_release(2) / "dual-fitted"
    run_cli_json("pack", run, "--out", tmp_path / "pack")
    assert list(read_tensors(Run(tmp_path / "pack").get_best_path("dmrsn"))[0]) == ["terms.zero_shot._extra_state"]
    assert run_cli_json("info", run)["model"] == run_cli_json("evaluate", run)["protocol"]["model"] == "zero-shot"
    assert "dmrsn" not in (tmp_path / "pack/README.md").read_text()
    assert (
        run_cli_json("evaluate", run, "--set", "word_weight=1")["protocol"]["model"] == "towers"
    )  # Its files contain them.
