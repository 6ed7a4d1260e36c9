"""Two CPU processes on loopback give the same results as one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from itm.distributed import ProcessGroup
from itm.runs.run import Run
from itm.store.dataset import Dataset
from tests.tiny import FLOAT32_FLAGS, SMALL_MODEL_FLAGS, build_set_flags


def build_loopback_environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def run_torchrun(module, *args):
    env = build_loopback_environment()
    options = ["--nproc-per-node", "2", "--master-addr", env["MASTER_ADDR"], "--master-port", env["MASTER_PORT"]]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", module, *map(str, args)]
    process = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=600, cwd=Path(__file__).parents[2]
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_distributed_extraction_and_evaluation_equal_a_single_process(run_cli_json, tiny_dataset, train_run, tmp_path):
    store = tmp_path / "store"
    assert (
        json.loads(
            run_torchrun(
                "itm",
                *tiny_dataset.build_image_command(tiny_dataset.image_directory, store),
                "--device",
                "cpu",
                "--json",
            )
        )["extracted"]
        == 30
    )
    run_torchrun("itm", *tiny_dataset.build_text_command(tiny_dataset.captions, store), "--device", "cpu")
    actual, expected = Dataset(store), Dataset(tiny_dataset.store)
    assert actual.images.names == expected.images.names and actual.table == expected.table

    command = ["evaluate", train_run("sgraf"), "--split", "all", *FLOAT32_FLAGS, "--save-scores"]
    run_cli_json(*command, tmp_path / "one.npz")
    run_torchrun("itm", *command, tmp_path / "two.npz", "--store", store)
    np.testing.assert_allclose(*(np.load(tmp_path / f"{n}.npz")["scores"] for n in ("one", "two")), atol=1e-3)


def test_distributed_gradients_equal_a_single_process():
    results = [json.loads(line) for line in run_torchrun("tests.training.distributed_gradients").splitlines()]
    assert len(results) == 22 and all(error < 1e-12 < norm for error, norm in results)


def test_distributed_training_equals_a_single_process(run_cli_json, tiny_dataset, tmp_path):
    command = [
        "train",
        tiny_dataset.store,
        "--recipe",
        "fast",
        *SMALL_MODEL_FLAGS,
        *build_set_flags(dropout=0),
        "--out",
    ]
    run_torchrun("itm", *command, tmp_path / "two")
    run_cli_json(*command, tmp_path / "one")
    two, one = Run(tmp_path / "two"), Run(tmp_path / "one")
    assert [line.get("loss", 0) for line in two.read_metrics()] == pytest.approx(
        [m.get("loss", 0) for m in one.read_metrics()], rel=1e-4
    )
    # Adam amplifies a gradient of pure rounding error into full steps, as for a bias that a softmax ignores.
    actual, expected = (
        {k: x for k, x in run.read_weights(run.read_config().members[0])[0].items() if not k.endswith("bias")}
        for run in (two, one)
    )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_killed_process_is_reported_and_the_run_resumes(run_cli_json, tiny_dataset, tmp_path):
    command = [
        "train",
        tiny_dataset.store,
        "--out",
        tmp_path / "run",
        *SMALL_MODEL_FLAGS,
        *build_set_flags(epochs=10_000),
    ]
    env = build_loopback_environment() | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    main_process, worker_process = (
        subprocess.Popen(
            [sys.executable, "-m", "itm", *map(str, command)],
            env=env | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        next(line for line in main_process.stderr if "epoch 2 of" in line)
        worker_process.kill()
        message = main_process.communicate(timeout=120)[1]
    finally:
        main_process.kill(), worker_process.kill(), worker_process.communicate()
    assert main_process.returncode == 1 and "has died" in message and "Traceback" not in message
    assert run_cli_json(*command, "--max-steps", 1)["members"][0]["step"] >= 8


@pytest.mark.parametrize(("core_factor", "expected_factor"), [(64, 3), (1, 1)])
def test_main_process_uses_the_threads_of_waiting_processes(monkeypatch, core_factor, expected_factor):
    thread_count = torch.get_num_threads()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr(os, "cpu_count", lambda: core_factor * thread_count)
    monkeypatch.setattr(ProcessGroup, "all_gather", lambda _, value: [value])
    assert ProcessGroup(0, 6).run_on_main_process(torch.get_num_threads) == expected_factor * thread_count
    assert torch.get_num_threads() == thread_count


def test_out_of_memory_in_a_collective_is_not_reported_as_a_lost_process(monkeypatch):
    def raise_out_of_memory(tensor):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.distributed, "all_reduce", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        ProcessGroup(0, 2, torch.device("cpu")).all_reduce(torch.zeros(1))
