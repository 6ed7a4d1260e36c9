"""Faster matrix products on a CPU."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
# MKL, which torch uses for float32, does not use AVX-512 on AMD processors. oneDNN does, at over twice the speed.
# Those are the processors that have AVX-512 with bfloat16 but lack Intel's AMX.
ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and HAS_BFLOAT16 and not torch.cpu._is_amx_tile_supported()
MIN_ONEDNN_ROWS = 128  # With fewer rows, oneDNN's setup costs more than it saves.
MAX_THIN_ROWS = 4

# oneDNN and torch each cache a kernel for the last 1,024 shapes. Every batch of captions brings new shapes, whose
# kernels fragment the heap. Rebuilding a kernel takes a fraction of a millisecond.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, with oneDNN where that is faster. That operator has no gradient."""
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_large = weight.ndim == 2 and x.shape[:-1].numel() >= MIN_ONEDNN_ROWS
    if not (ONEDNN_IS_FASTER and x.is_cpu and is_float32 and is_large) or torch.is_grad_enabled():
        return F.linear(x, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x.reshape(-1, x.shape[-1]), weight, bias, "none", [], "")
    return output.view(*x.shape[:-1], len(weight))


def compute_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute `torch.matmul`. In bfloat16, a thin `a` runs as an embedding bag, which does not repack `b`."""
    is_thin = 1 < a.ndim <= b.ndim and a.shape[-2] <= MAX_THIN_ROWS and b.ndim > 2 and b.is_contiguous()
    if not (is_thin and b.is_cpu and a.dtype == b.dtype == torch.bfloat16) or torch.is_grad_enabled():
        return torch.matmul(a, b)
    indices, weights = torch.broadcast_tensors(torch.arange(b.shape[:-1].numel()).view(*b.shape[:-2], 1, -1), a)
    sums = F.embedding_bag(
        indices.flatten(0, -2), b.flatten(0, -2), per_sample_weights=weights.flatten(0, -2), mode="sum"
    )
    return sums.view(*indices.shape[:-1], -1)


class _FastProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs:
            return compute_linear(*args)
        if function is torch.matmul and not kwargs:
            return compute_matmul(*args)
        return function(*args, **(kwargs or {}))


def use_fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which this thread's matrix products without gradients take the faster path."""
    return _FastProducts() if HAS_BFLOAT16 and device.type == "cpu" and not torch.is_grad_enabled() else nullcontext()
