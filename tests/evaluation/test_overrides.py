import json
import shutil

import pytest
import torch

from itm import pipeline


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("key", ["sharpness", "scorer.sharpness"])
def test_scorer_override_scores_like_a_run_that_stores_the_value(train_run, tiny_dataset, tmp_path, recipe, key):
    run = train_run("dmrsn", recipe)
    edited_run = shutil.copytree(run, tmp_path / "run")
    config = json.loads((edited_run / "run.json").read_text())
    config["members"][0]["scorer"]["sharpness"] = 1.5
    (edited_run / "run.json").write_text(json.dumps(config))
    evaluation = pipeline.evaluate(run, settings={key: "1.5"})
    assert torch.equal(evaluation.scores, pipeline.evaluate(edited_run, store=tiny_dataset.store).scores)
    assert not torch.equal(evaluation.scores, pipeline.evaluate(run).scores)


def test_protocol_names_each_override(run_cli, train_run):
    stdout = run_cli("evaluate", train_run(), "--set", "sharpness=2", "--set", "head_weight=1").stdout
    assert "sharpness=2" in stdout and "head_weight=1" in stdout


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("node_width=4", "node_width=4 changes the names or shapes"),
        ("cells=rrc", "cells=rrc changes the names or shapes"),
        ("sharpness=-1", "Bad setting sharpness=-1"),
        ("sharpnes=1", "Did you mean 'sharpness'"),
        ("learning_rate=1", "Unknown setting 'learning_rate'"),
    ],
)
def test_invalid_override_is_rejected(run_cli_expecting_error, train_run, assignment, expected):
    assert expected in run_cli_expecting_error("evaluate", train_run("dmrsn", "paper"), "--set", assignment)
