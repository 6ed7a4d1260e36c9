"""python -m benchmarks [--device cuda] [CASE...]. Each case runs in a new process, to measure its peak memory."""

import argparse
import multiprocessing

import torch

from benchmarks.cases import CASES, DEFAULT_CUDA_CASES, run_case
from benchmarks.common import measure_matmul_rate
from itm.device import select_device

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}, or one size such as scoring:sgr")
    parser.add_argument("--device")
    parser.add_argument("--cpu-time", action="store_true", help="for scoring and step on one thread of a busy machine")
    options = parser.parse_args()
    hardware = select_device(options.device)
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n\n| Work | Result |\n|---|---|")
    print(f"| Matrix products | {measure_matmul_rate(hardware) / 1e9:,.0f} GFLOP/s |", flush=True)
    has_failed = False
    default_cases = DEFAULT_CUDA_CASES if hardware.device.type == "cuda" else CASES
    for case, _, only_argument in (name.partition(":") for name in options.cases or default_cases):
        for argument in [only_argument] if only_argument else CASES[case][1]:
            arguments = case, argument, options.device, options.cpu_time
            child = multiprocessing.get_context("spawn").Process(target=run_case, args=arguments)
            child.start()
            child.join()
            has_failed |= child.exitcode != 0
    raise SystemExit(has_failed)
