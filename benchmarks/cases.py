"""The table of benchmarks."""

import time

from benchmarks import (
    checks,
    commands,
    common,
    extraction,
    extraction_host,
    finetuning,
    image_commands,
    matching,
    stages,
    training,
)
from benchmarks.common import MODELS
from itm.device import select_device

CASES = {
    "check": (checks.check_device, [*MODELS, "paper", "fast", "tuned", "bottom-up"]),
    "scoring": (matching.measure_scoring, MODELS),
    "step": (matching.measure_step, MODELS),
    "train": (training.measure_training, [""]),
    "finetune": (finetuning.measure_finetuning, [""]),
    "evaluate-half": (commands.measure_half_evaluation, [""]),
    "bottom-up": (extraction.measure_bottom_up, [""]),
    "extract-images": (image_commands.measure_extraction, [""]),
    "extract-host": (extraction_host.measure_host_time, [""]),
    "evaluate": (commands.measure_evaluation, ["400"]),
    "processes": (commands.measure_torchrun, [""]),
    "reading": (stages.measure_reading, [""]),
    "shortlist": (stages.measure_shortlist, ["1000", "5000"]),
    "scale": (stages.measure_scaling, ["8000", "80000"]),
    "grid": (extraction.measure_grid, [""]),  # Only these three cases need models from the Hub.
    "siglip": (extraction.measure_siglip, [""]),
    "text": (extraction.measure_text, [""]),
}
DEFAULT_CUDA_CASES = ("train", "evaluate-half", "extract-images")  # Whole commands that download nothing.


def run_case(case: str, argument: str, device: str | None, cpu_time: bool) -> None:
    if cpu_time:
        common.CLOCK = time.process_time
    for label, result in CASES[case][0](select_device(device), argument):
        print(f"| {label} | {result} |", flush=True)
