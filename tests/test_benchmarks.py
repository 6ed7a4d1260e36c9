from functools import partial

import pytest
import torch

from benchmarks import checks, reference, training
from benchmarks.commands import run_python
from benchmarks.common import build_paper_matcher, write_run, write_store
from itm.device import select_device
from tests.match import reference as equations
from tests.match.samples import PAPERS, build_batch, build_matcher


@pytest.mark.parametrize(("name", "settings"), PAPERS)
def test_reference_loss_equals_the_equations(name, settings):
    model, (images, captions) = build_matcher(name, **settings), build_batch(lengths=[3, 1, 4, 2])
    expected = equations.compute_hinge_loss(equations.compute_scores(model, images, captions), torch.arange(4))
    torch.testing.assert_close(reference.compute_hinge_loss(model, images, captions), expected)


def test_generated_store_and_run_can_be_verified_and_evaluated(run_cli_json, tmp_path):
    write_store(tmp_path / "store", {"test": 3}, token_dim=4)
    write_run(tmp_path / "run", tmp_path / "store")
    assert run_cli_json("info", tmp_path / "store", "--verify")["not_encoded"] == 0
    assert run_cli_json("evaluate", tmp_path / "run")["captions"] == 15


def test_training_times_exclude_the_first_epoch_and_include_the_checkpoint():
    records, seconds = [], 60.0  # Compilation.
    for epoch in range(4):
        for step, step_count in ((20, 20), (40, 20), (50, 10)):
            seconds += step_count * (0.01 if epoch else 0.5)
            records.append({"step": 50 * epoch + step, "seconds": seconds, "loss": 0.4})
        records.append({"step": 50 * epoch + 50, "seconds": seconds + 2, "val": {}})
        seconds += 3  # The checkpoint is written after the validation record.
    times = training.compute_training_times(records)
    assert times == pytest.approx((0.01, 3))
    assert training.describe_flickr30k_schedule("dmrsn", times, 60)[1].startswith("13.8 min, calculated for 67,980 ")


def test_run_python_returns_warnings_without_progress_lines():
    warning = "Training continues without CUDA graphs, which is slower: out of memory"
    stderr = f"Training sgr by the paper recipe on 4 images\nsgr: epoch 1 of 5\n{warning}"
    assert run_python("-c", f"import sys; print({stderr!r}, file=sys.stderr)").warnings == [warning]


def test_check_device_fails_without_detectron2(monkeypatch):
    monkeypatch.setattr(checks, "find_spec", lambda _: None)
    with pytest.raises(SystemExit, match="not checked"):
        list(checks.check_device(select_device("cpu", "float32"), "bottom-up"))


@pytest.mark.parametrize(
    ("name", "constant"),
    [("saf", "benchmarks.reference.INVERSE_TEMPERATURE"), ("bottom-up", "benchmarks.detector.BINS")],
)
def test_check_device_passes_on_a_cpu_and_fails_on_an_incorrect_result(name, constant, monkeypatch):
    if name == "bottom-up":
        pytest.importorskip("detectron2")
    monkeypatch.setattr(checks, "build_paper_matcher", partial(build_paper_matcher, width=16, node_width=4))
    cpu = select_device("cpu", "float32")
    [(_, description)] = checks.check_device(cpu, name)
    assert "within" in description
    monkeypatch.setattr(constant, 1)
    with pytest.raises(SystemExit, match="disagrees"):
        list(checks.check_device(cpu, name))
