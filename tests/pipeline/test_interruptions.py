"""Kills, signals and full disks lose no finished work. `make kills` tests twenty kill points in each stage."""

import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest

from itm.cli import main
from itm.runs.run import Run
from itm.store import writer
from tests.tiny import SMALL_MODEL_FLAGS, build_set_flags, has_equal_checkpoints

KILL_COUNT = int(os.environ.get("ITM_KILLS", 2))
# Children fork from a server that has the imports done, so each starts at once.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["itm.pipeline.training", "transformers.models.bert.modeling_bert", "transformers.models.dinov2.modeling_dinov2"]
)


def _run_child(args, stderr_path, operation_number, signal_number, file_limit):
    """Run the command `args`, and send `signal_number` at file operation `operation_number`.

    The last line written to `stderr_path` is the number of file operations.
    """
    operation_count = 0

    def count_operation(event, details):
        nonlocal operation_count
        if event in ("open", "os.rename", "os.remove") and str(details[0]).startswith(str(stderr_path.parent)):
            operation_count += 1
            if operation_count == operation_number:
                os.kill(os.getpid(), signal_number)

    writer.uuid4 = lambda: uuid.UUID(int=1)  # A fixed id makes two stores byte-identical.
    sys.stderr = stderr_path.open("w", buffering=1)
    if file_limit:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    sys.addaudithook(count_operation)
    try:
        main([str(arg) for arg in args])
    finally:
        print(operation_count, file=sys.stderr)


def run_in_child(args, directory, operation_number=None, signal_number=signal.SIGKILL, file_limit=None):
    directory.mkdir(exist_ok=True)
    child = PROCESS_CONTEXT.Process(
        target=_run_child, args=(args, directory / "stderr", operation_number, signal_number, file_limit)
    )
    child.start()
    child.join(300)
    child.kill()
    return child.exitcode, (directory / "stderr").read_text()


def read_files(store):
    return {
        path.relative_to(store): re.sub(rb'"stamp": \d+', b"", path.read_bytes())
        for path in store.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.fixture
def stages(tiny_dataset, tmp_path):
    """A function for each stage that returns its command for an output directory."""
    (precomp := tmp_path / "precomp").mkdir()
    np.save(precomp / "train_ims.npy", np.random.default_rng(0).random((30, 36, 8), np.float32))
    (precomp / "train_caps.txt").write_text("".join(f"a dog {index}\n" for index in range(150)))
    return {
        "images": lambda output_directory: tiny_dataset.build_image_command(
            tiny_dataset.image_directory, output_directory
        ),
        "text": lambda output_directory: tiny_dataset.build_text_command(tiny_dataset.captions, output_directory),
        "import": lambda output_directory: [
            "import",
            "features",
            precomp,
            "--out",
            output_directory,
            *build_set_flags(shard_size=8),
        ],
        "train": lambda output_directory: [
            "train",
            tiny_dataset.store,
            "--out",
            output_directory,
            "--model",
            "sgraf",
            *SMALL_MODEL_FLAGS,
            *build_set_flags(save_minutes=0),
        ],
    }


@pytest.mark.parametrize("stage", ["images", "text", "import", "train"])
def test_resumed_command_matches_an_uninterrupted_one_after_a_kill(stages, tmp_path, stage):
    exit_code, stderr = run_in_child(
        stages[stage](reference_directory := tmp_path / "reference" / "out"), reference_directory.parent
    )
    assert exit_code == 0, stderr
    operations = range(1, int(stderr.split()[-1]))
    for operation_number in random.Random(0).sample(operations, min(KILL_COUNT, len(operations))):
        output_directory = tmp_path / f"killed-at-{operation_number}" / "out"
        assert (
            run_in_child(stages[stage](output_directory), output_directory.parent, operation_number)[0]
            == -signal.SIGKILL
        )
        assert run_in_child(stages[stage](output_directory), output_directory.parent)[0] == 0
        if stage == "train":
            assert not list(output_directory.rglob("*.partial"))
            assert has_equal_checkpoints(output_directory, reference_directory)
            assert [line | {"seconds": 0} for line in Run(output_directory).read_metrics()] == [
                line | {"seconds": 0} for line in Run(reference_directory).read_metrics()
            ]
        else:
            assert read_files(output_directory) == read_files(reference_directory)


@pytest.mark.parametrize(
    ("stage", "signal_number"), [("train", signal.SIGINT), ("train", signal.SIGTERM), ("images", signal.SIGTERM)]
)
def test_sigint_and_sigterm_save_and_exit_cleanly(stages, tmp_path, stage, signal_number):
    output_directory = tmp_path / "stopped" / "out"
    exit_code, stderr = run_in_child(stages[stage](output_directory), output_directory.parent, 28, signal_number)
    assert exit_code == 130 and "Finished work is saved" in stderr and "Traceback" not in stderr
    assert list(output_directory.glob("sgr/last.safetensors" if stage == "train" else "images/*.h5"))
    assert not list(output_directory.rglob("*.partial"))


@pytest.mark.parametrize("stage", ["images", "text", "import", "train"])
def test_full_disk_is_reported_and_the_command_can_resume(run_cli_json, stages, tmp_path, stage):
    output_directory = tmp_path / "full" / "out"
    exit_code, stderr = run_in_child(stages[stage](output_directory), output_directory.parent, file_limit=6000)
    assert exit_code == 1 and "Free some space" in stderr and "Traceback" not in stderr
    assert not list(output_directory.rglob("*.partial"))
    run_cli_json(*stages[stage](output_directory))


def test_read_only_store_rejects_writes_and_allows_reads(
    run_cli_json, run_cli_expecting_error, tiny_dataset, train_run, tmp_path, monkeypatch
):
    store, trained_run = shutil.copytree(tiny_dataset.store, tmp_path / "store"), train_run()

    def raise_read_only(path, *args, **options):  # Permission modes would not block root.
        raise OSError(30, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", raise_read_only)
    assert "Read-only file system" in run_cli_expecting_error(
        *tiny_dataset.build_image_command(tiny_dataset.image_directory, store)
    )
    assert run_cli_json("evaluate", trained_run, "--store", store)["images"] == 6
