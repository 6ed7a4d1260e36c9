"""Estimate the extraction time on a CPU from the network's operation count and a short throughput measurement."""

import math
import timeit

import torch
import torch.nn.functional as F

# Floating-point operations, a multiply-add counting as two.
_FLOPS_PER_PIXEL = 3.1e5  # backbone and proposal head
_FLOPS_PER_PROPOSAL = 5.1e9
_RECOMPUTED_PROPOSAL_COUNT = 50  # Recomputed in float32 after screening in half precision.
_THROUGHPUT_FRACTION = 0.9  # The network's throughput relative to that of a single convolution.


def estimate_seconds_per_image(pixel_count: int, proposal_count: int, dtype: torch.dtype) -> float:
    float32_count = proposal_count if dtype == torch.float32 else min(proposal_count, _RECOMPUTED_PROPOSAL_COUNT)
    seconds = (pixel_count * _FLOPS_PER_PIXEL + float32_count * _FLOPS_PER_PROPOSAL) / _measure_flops_per_second(
        torch.float32
    )
    if dtype != torch.float32:
        seconds += proposal_count * _FLOPS_PER_PROPOSAL / _measure_flops_per_second(dtype)
    return seconds / _THROUGHPUT_FRACTION


def format_duration(seconds: float) -> str:
    """Format `seconds` as, for example, '40 seconds', '3 minutes', '26 hours' or '5 days'."""
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{math.ceil(seconds)} seconds" if seconds > 1 else "a second"


def _measure_flops_per_second(dtype: torch.dtype) -> float:
    feature_maps = torch.ones(16, 14, 14, 2048, dtype=dtype).permute(0, 3, 1, 2)
    weight = torch.ones(512, 2048, 1, 1, dtype=dtype)
    seconds = min(timeit.repeat(lambda: F.conv2d(feature_maps, weight), number=1, repeat=3))
    return 2 * feature_maps.numel() * len(weight) / seconds
