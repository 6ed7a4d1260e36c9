"""Time complete commands as users call them, each in a new process."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import MODELS, Row, get_resident_gb, write_run, write_store
from itm.device import DeviceConfig
from itm.evaluation.scoring import MIN_COMPILED_PAIRS
from itm.runs.run import Run

ITM = ["-m", "itm"]
STEPS = 60
# The command prints warnings and progress to one stream, with no level.
PROGRESS_LINE = re.compile(rf"Training \w+ by the |Loading |Scoring[: ]|({'|'.join(MODELS)}): ")


class CommandResult(NamedTuple):
    stdout: str
    warnings: list[str]
    seconds: float
    peak_gb: float


def run_python(*arguments: object, **environment: str) -> CommandResult:
    """Run Python with `arguments` and the additional `environment`. Exit with its error output if it fails."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as child:
            stdout = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        stderr = log.read()
    if status:
        raise SystemExit(f"{' '.join(command)} failed:\n{stderr}")
    warnings = [line for line in stderr.splitlines() if line.strip() and not PROGRESS_LINE.match(line)]
    return CommandResult(stdout, list(dict.fromkeys(warnings)), seconds, get_resident_gb(usage))


def list_warning_rows(name: str, result: CommandResult) -> list[Row]:
    return [(f"Warning, {name}", line.replace("|", r"\|")) for line in result.warnings]


def measure_half_evaluation(hardware: DeviceConfig, only_model: str) -> Iterator[Row]:
    """Evaluate each untrained model, or `only_model`, in bfloat16. On CUDA the split is large enough to compile."""
    is_cuda = hardware.device.type == "cuda"
    image_count = 3000 if is_cuda else 4
    assert not is_cuda or 5 * image_count**2 >= MIN_COMPILED_PAIRS
    with tempfile.TemporaryDirectory() as directory:
        write_store(store := Path(directory, "store"), {"test": image_count}, token_dim=768)
        for name in [only_model] if only_model else MODELS:
            write_run(run := Path(directory, name), store, name)
            flags = ["--precision", "bfloat16", "--device", hardware.device]
            result = run_python("-m", "benchmarks.scoring_timer", "evaluate", run, *flags)
            # The chunks are sorted by caption length, so the median chunk has captions of the median length.
            rate = statistics.median(json.loads(result.stdout.splitlines()[-1]))
            yield (
                f"`evaluate --precision bfloat16`, {name}, {image_count:,} x {5 * image_count:,}",
                f"{rate / 1e6:.3g} million pairs a second in the median chunk; {result.seconds:.0f} s in all",
            )
            yield from list_warning_rows(name, result)


def measure_evaluation(hardware: DeviceConfig, image_count: str) -> Iterator[Row]:
    """Evaluate an untrained SGR of the paper's size. Its scores are nearly equal, the worst case for rounding."""
    with tempfile.TemporaryDirectory() as directory:
        write_store(store := Path(directory, "store"), {"test": int(image_count)})
        write_run(run := Path(directory, "run"), store)
        for precision in ("auto", "float32"):
            options = ["--precision", precision, "--device", hardware.device, "--json"]
            result = run_python(*ITM, "evaluate", run, *options)
            description = (
                f"{result.seconds:.0f} s and {result.peak_gb:.2f} GB; rSum {json.loads(result.stdout)['rsum']:.2f}"
            )
            yield f"`evaluate --precision {precision}`, {image_count} x {5 * int(image_count)}", description


def measure_torchrun(hardware: DeviceConfig, _: str) -> Iterator[Row]:
    """Time `fast` steps on features of SigLIP 2's size. Each process has one thread, or one GPU."""
    with tempfile.TemporaryDirectory() as directory:
        write_store(store := Path(directory, "store"), {"train": 5000}, shape=(36, 1536), token_dim=768)
        times = []
        for count in (1, 2):
            run, torchrun = Path(directory, f"run-{count}"), ["-m", "torch.distributed.run", "--nproc-per-node", count]
            options = ["--recipe", "fast", "--max-steps", STEPS, "--device", hardware.device.type]
            run_python(*torchrun, *ITM, "train", store, "--out", run, *options, OMP_NUM_THREADS="1")
            records = Run(run).read_metrics()
            times.append((records[-1]["seconds"] - records[0]["seconds"]) / (records[-1]["step"] - records[0]["step"]))
        yield "`fast` on two processes", f"{times[1]:.2f} s a step against {times[0]:.2f}: {times[0] / times[1]:.2f} x"
