"""The training loop in docs/python.md is short, and learns."""

import torch

import itm
from tests.library.documentation import read_code_blocks


def test_documented_training_loop_beats_chance(scenes, capsys):
    code = read_code_blocks("python.md", "python")[0]
    assert len(code.splitlines()) < 25
    torch.manual_seed(0)
    exec(code.replace('"itm-demo/store"', repr(str(scenes.store))), {})
    val = itm.FeatureDataset(scenes.store, "val")
    chance = itm.evaluate_scores(torch.rand(len(val.split.images), len(val)), scenes.store, "val").summary["chance"]
    assert float(capsys.readouterr().out) > 1.5 * chance["rsum"]
