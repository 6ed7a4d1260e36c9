"""Run each command on a simulated CUDA device in a new process, and compare it with the CPU in float32."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

from tests.tiny import build_set_flags
from tests.training.test_processes import run_torchrun

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.startswith("2.16."),
    reason="the simulated device needs torch 2.16, on Linux",
)

SIMULATE = [sys.executable, "-m", "tests.cuda.simulate"]
ROOT = Path(__file__).parents[2]
SMALL = build_set_flags(width=16, batch_size=32, epochs=2, warmup_epochs=1)
TRAIN = "train --out {out} " + " ".join(SMALL)
NO_NOISE = " --set word_noise=0 --set region_noise=0 --set warmup_epochs=0"
DETR_SIZE_FLAGS = "--set short_side=64 --set long_side=64"
NODES = " --set node_width=8 --set dropout=0"  # CUDA draws other dropout.
PAPER, FAST = TRAIN + " {store} --recipe paper", TRAIN + " --recipe fast" + NODES

# A name, the command, and the device's precision. A word in braces is one of the `inputs`, or the directory `out`.
COMMANDS = {
    "extract-grid": ("extract-images {photos} --out {out} --detector grid --weights {vit}", "float32"),
    "extract-detr": (
        "extract-images {photos} --out {out} --detector detr --weights {detr} " + DETR_SIZE_FLAGS,
        "float32",
    ),
    "extract-siglip": ("extract-images {photos} --out {out} --detector siglip --weights {siglip}", "bfloat16"),
    "extract-bert": ("extract-text {captions} --out {out} --encoder {bert} --set shard_size=32", "float16"),
    "extract-siglip-text": ("extract-text {captions} --out {out} --encoder {siglip}", "float32"),
    "train-sgraf": (PAPER + NODES + " --model sgraf --set text=bigru --set warmup_epochs=0", "float32"),
    "train-dmrsn": (PAPER + NODES + " --model dmrsn", "bfloat16"),
    "train-tuned": (TRAIN + " {store} --recipe tuned --model dmrsn" + NODES, "float32"),
    "train-scan": (PAPER + " --model scan", "float16"),
    "train-rcar": (PAPER + NODES + " --model rcar --set word_noise=0", "bfloat16"),
    "train-vse": (PAPER + " --model vse --set text=bigru" + NO_NOISE, "float32"),
    "train-fast": (FAST + " {store} --model dmrsn", "bfloat16"),
    "train-dual": (FAST + " {dual_store} --model dmrsn", "float32"),
    "train-finetuned": (FAST + " {store} --model sgr --set image_finetune_layers=2", "float32"),
    "train-adapters": ("train {dual_store} --out {out}", "float32"),
    "evaluate": ("evaluate {paper_run} {run} --store {store} --shortlist 3 --save-scores {out}/s.npz", "float32"),
    "evaluate-half": ("evaluate {run} --store {store} --save-scores {out}/s.npz", "bfloat16"),
    "evaluate-zero-shot": ("evaluate {dual_store} --save-scores {out}/s.npz", "float32"),
    "search": ("search {run} 'a red star' --store {store} --shortlist 12", "float32"),
    "search-directory": ("search {photos} 'a red star' --weights {siglip}", "float32"),
    "search-by-image": ("search {dual_run} --image {photo} --store {dual_store} --top 1", "float32"),
    "score": ("score {dual_run} {captions} --store {dual_store}", "float32"),
    "label": ("label {dual_store} {labels}", "float32"),
    "explain": ("explain {run} {photo} 'a red star' --store {store} --out {out}/why.png", "float32"),
    "embed": ("embed {run} --store {store} --out {out}/vectors.parquet", "bfloat16"),
    "pack": ("pack {dual_run} --store {dual_store} --out {out}", None),  # it has no --precision
}
TORCHRUN_COMMANDS = ["extract-bert", "train-dmrsn", "train-tuned", "train-dual", "evaluate"]
TOLERANCE = {"float32": 2e-3, "float16": 5e-3, "bfloat16": 3e-2, None: 2e-3}
IGNORED_KEYS = {"seconds", "device", "precision", "hardware"}


@pytest.fixture(autouse=True)
def simulator(test_data_directory, monkeypatch):
    if not (test_data_directory / "simulated_device.py").is_file():
        pytest.skip(f"no simulated_device.py in {test_data_directory}")
    monkeypatch.setenv("ITM_TEST_DATA", str(test_data_directory))


def make_detr(directory):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    torch.manual_seed(0)
    resnet = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    DetrForObjectDetection(DetrConfig(backbone_config=resnet, num_queries=1, **sizes)).save_pretrained(directory)
    return directory


@pytest.fixture
def inputs(tiny_dataset, dual_encoder, train_run, tmp_path):
    """The paths that commands can name. A function is called only for a command that names it."""
    paths = {key: getattr(tiny_dataset, key) for key in ("captions", "vit", "bert", "store")} | {
        "photos": tiny_dataset.image_directory
    }
    paths |= {
        "photo": min(tiny_dataset.image_directory.iterdir()),
        "siglip": dual_encoder.weights,
        "dual_store": dual_encoder.store,
    }
    paths["labels"] = tmp_path / "labels.txt"
    paths["labels"].write_text("a red star\ncircle\n")
    paths["detr"] = lambda: make_detr(tmp_path / "detr")
    return paths | {
        "run": train_run,
        "paper_run": lambda: train_run("sgraf", "paper", "bigru"),
        "dual_run": dual_encoder.run,
    }


@pytest.fixture
def build_arguments(inputs, tmp_path, monkeypatch):
    """A function that fills in a command's paths, as new copies, so that neither device reads the other's caches."""
    work_directory = tmp_path / "work"
    monkeypatch.setenv("XDG_CACHE_HOME", str(work_directory / "cache"))

    def format_command(command):
        shutil.rmtree(work_directory, ignore_errors=True)
        (work_directory / "out").mkdir(parents=True)
        paths = {"out": work_directory / "out"}
        for key in (key for key in inputs if f"{{{key}}}" in command):
            paths[key] = inputs[key]() if callable(inputs[key]) else inputs[key]
            if key.endswith(("run", "store")):
                paths[key] = shutil.copytree(paths[key], work_directory / key, ignore=shutil.ignore_patterns("cache"))
        return [word.format(**paths) for word in shlex.split(command)]

    return format_command


def read_arrays(file):
    match file.suffix:
        case ".npz":
            return dict(np.load(file))
        case ".parquet":
            return {"vectors": np.stack(pd.read_parquet(file)["embedding"])}
        case ".jsonl":
            return {"losses": pd.read_json(file, lines=True).filter(["loss"]).dropna().to_numpy()}
        case ".safetensors":
            # Adam turns rounding into full steps where the true gradient is 0: for a bias before a softmax, and for
            # the weights of a constant feature before a batch norm.
            weights = {key: x for key, x in load_file(file).items() if key.endswith("weight")}
            return {key: x for key, x in weights.items() if not key.endswith("regions.mlp.0.weight")}
        case ".h5":
            with h5py.File(file) as shard:
                return {key: x[()] for key, x in shard.items()}
    return {}


def read_float_arrays(directory):
    """Return the floating-point arrays in the files under `directory`."""
    actual = {
        (file.relative_to(directory), key): x for file in directory.rglob("*") for key, x in read_arrays(file).items()
    }
    return {key: x for key, x in actual.items() if x.dtype.kind == "f"}


def flatten_json(value, path=""):
    """Return the JSON `value` as a flat dictionary, which `pytest.approx` can compare."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        leaf_path: leaf
        for key, x in items
        if key not in IGNORED_KEYS
        for leaf_path, leaf in flatten_json(x, f"{path}/{key}").items()
    }


def run_simulated(*args):
    process = subprocess.run([*SIMULATE, *args], capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize(
    ("name", "process_count"), [*((name, 1) for name in COMMANDS), *((name, 2) for name in TORCHRUN_COMMANDS)]
)
def test_command_on_cuda_equals_the_cpu(name, process_count, run_cli_json, build_arguments, tmp_path):
    command, precision = COMMANDS[name]
    out, tolerance = tmp_path / "work" / "out", TOLERANCE[precision]
    on_cpu, on_device = (f"{command} --precision {x}" if precision else command for x in ("float32", precision))
    expected, expected_arrays = run_cli_json(*build_arguments(on_cpu), "--device", "cpu"), read_float_arrays(out)

    args = ["itm", *build_arguments(on_device), "--device", "cuda:0", "--json"]
    stdout = run_simulated(*args) if process_count == 1 else run_torchrun("tests.cuda.simulate", *args)
    actual, actual_arrays = json.loads(stdout), read_float_arrays(out)

    if precision in ("float16", "bfloat16"):  # which may swap ranks, so only the files are compared
        assert expected_arrays
    else:
        assert flatten_json(actual) == pytest.approx(flatten_json(expected), abs=tolerance)
    assert actual_arrays.keys() == expected_arrays.keys()
    for key, x in actual_arrays.items():
        np.testing.assert_allclose(x, expected_arrays[key], rtol=tolerance, atol=tolerance, err_msg=str(key))


def test_serve_on_cuda_equals_the_cpu(run_cli_json, build_arguments):
    model = "{dual_run} --store {dual_store} --precision float32"
    expected = run_cli_json("search", *build_arguments(model), "star", "--device", "cpu")
    command = [*SIMULATE, "itm", "serve", *build_arguments(model), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            url = server.stdout.readline().split()[-1].rstrip("/")
            with build_opener(ProxyHandler({})).open(f"{url}/api/search?text=star&top=10", timeout=300) as response:
                actual = json.load(response)
        finally:
            server.terminate()
    assert flatten_json(actual) == pytest.approx(flatten_json(expected), abs=TOLERANCE["float32"])


def test_bottom_up_on_cuda_equals_the_reference_layers():
    pytest.importorskip("detectron2")
    assert "features within" in run_simulated("tests.cuda.bottom_up")


def test_step_uploads_only_indices_never_waits_and_repeats_its_operators(tiny_dataset):
    for steps in json.loads(run_simulated("tests.cuda.step", tiny_dataset.store)):
        assert all(step["batch_bytes"] < 3000 and not step["step_bytes"] and not step["waits"] for step in steps), steps
        shape_count = len({step["shape"] for step in steps})
        assert len({(step["shape"], step["operators"]) for step in steps}) == shape_count < len(steps)
