"""Runs `itm` with this process's arguments, and then prints the pairs per second of each chunk that it scored."""

import json
import runpy
import time
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from itm.runs.scorer import Scorer


def run_with_timer() -> None:
    rates, score_all_pairs = [], Scorer.score_all_pairs

    def score_and_record(scorer: Scorer, *args: Any, **kwargs: Any) -> Tensor:
        if scorer.hardware.device.type != "cpu":
            torch.accelerator.synchronize()  # The chunk's encoding may still be queued.
        start = time.perf_counter()
        scores = score_all_pairs(scorer, *args, **kwargs)  # On the host, so the device has finished.
        rates.append(scores.numel() / (time.perf_counter() - start))
        return scores

    try:
        with patch.object(Scorer, "score_all_pairs", score_and_record):
            runpy.run_module("itm", run_name="__main__")
    finally:
        print(json.dumps(rates))


if __name__ == "__main__":
    run_with_timer()
