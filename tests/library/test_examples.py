"""Runs the scripts in `examples/` with bash, and with a stand-in for SLURM's `scontrol`."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from itm.runs.run import Run
from tests.library.documentation import REPOSITORY_DIRECTORY
from tests.tiny import SMALL_MODEL_FLAGS, has_equal_checkpoints

SWEEP_SCRIPT, SLURM_SCRIPT = (REPOSITORY_DIRECTORY / "examples" / name for name in ("sweep.sh", "resume.sbatch"))
TIMEOUT_SECONDS = 600


@pytest.fixture
def environment(tmp_path):
    """The environment of a SLURM job. `itm` writes its pid to itm.pid, and `scontrol` its arguments to scontrol.log."""
    (bin_directory := tmp_path / "bin").mkdir()
    programs = {
        "itm": f'echo $$ > "$STATE_DIRECTORY/itm.pid"; exec {shlex.quote(sys.executable)} -m itm "$@"',
        "scontrol": 'echo "$@" >> "$STATE_DIRECTORY/scontrol.log"',
    }
    for name, command in programs.items():
        (bin_directory / name).write_text(f"#!/bin/sh\n{command}\n")
        (bin_directory / name).chmod(0o755)
    (tmp_path / "scontrol.log").touch()
    return {key: value for key, value in os.environ.items() if not key.startswith("SLURM_")} | {
        "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY_DIRECTORY),
        "STATE_DIRECTORY": str(tmp_path),
        "SLURM_JOB_ID": "42",
    }


def run_job(arguments, environment):
    command = ["bash", SLURM_SCRIPT, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


@contextmanager
def start_training_job(arguments, environment, run, state_directory):
    """Yield the batch script's process and the pid of `itm`, once `run` has logged a new line of metrics."""
    line_count, deadline = len(run.read_metrics()), time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(["bash", SLURM_SCRIPT, *arguments], env=environment) as job:
        try:
            while len(run.read_metrics()) <= line_count:
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield job, int((state_directory / "itm.pid").read_text())
        finally:
            job.terminate()


def is_running(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def test_sweep_trains_all_runs_and_compares_methods(environment, tiny_dataset, tmp_path):
    output_directory = tmp_path / "sweep output"
    result = run_job([SWEEP_SCRIPT, tiny_dataset.store, output_directory, *SMALL_MODEL_FLAGS], environment)
    assert result.returncode == 0, result.stderr
    configs = [Run(path).read_config() for path in sorted(output_directory.glob("*/seed-*"))]
    actual = [(config.members[0].training.learning_rate, config.seed) for config in configs]
    assert actual == [(learning_rate, seed) for learning_rate in (3e-3, 1e-3) for seed in (0, 1, 2)]
    assert (output_directory / "val.md").read_text() == result.stdout
    rows = [line for line in result.stdout.splitlines() if line.startswith("| saf")]
    assert [row.split()[1] for row in rows[:2]] == ["saf", "saf-lr"] and "±" in rows[0]


def test_array_task_resumes_to_same_weights(environment, tiny_dataset, run_cli_json, tmp_path):
    flags, run = [*SMALL_MODEL_FLAGS, "--set", "epochs=40"], Run(tmp_path / "sweep" / "saf" / "seed-1")
    arguments = [SWEEP_SCRIPT, tiny_dataset.store, tmp_path / "sweep", *flags]
    environment |= {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "1"}
    for signal_number in (signal.SIGUSR1, signal.SIGTERM):  # The time limit requeues the job, and preemption does not.
        with start_training_job(arguments, environment, run, tmp_path) as (job, itm_pid):
            job.send_signal(signal_number)
            assert job.wait(TIMEOUT_SECONDS) != 0 and not is_running(itm_pid)
        assert (tmp_path / "scontrol.log").read_text() == "requeue 40_1\n"
    with start_training_job(arguments, environment, run, tmp_path) as (job, itm_pid):  # The node fails.
        job.kill()
        os.kill(itm_pid, signal.SIGKILL)
    assert run.describe_unfinished()
    assert run_job(arguments, environment).returncode == 0
    assert list((tmp_path / "sweep").glob("*/*")) == [run.path]
    method_flags = ["--model", "saf", "--recipe", "tuned", "--seed", 1]
    run_cli_json("train", tiny_dataset.store, "--out", tmp_path / "uninterrupted", *method_flags, *flags)
    assert has_equal_checkpoints(run.path, tmp_path / "uninterrupted")


def test_slurm_script_does_not_requeue_failed_command(environment, tmp_path):
    assert run_job(["sh", "-c", "exit 3"], environment).returncode == 3
    assert (tmp_path / "scontrol.log").read_text() == ""


def test_slurm_script_requeues_job_outside_array(environment, tmp_path):
    assert run_job(["sh", "-c", "kill -USR1 $PPID; exec sleep 600"], environment).returncode == 143
    assert (tmp_path / "scontrol.log").read_text() == "requeue 42\n"
