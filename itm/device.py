"""Select the device and the precision of computation."""

import logging
import os
import shutil
import subprocess
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from itm.errors import ItmError

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MPS_CACHE_FRACTION = 0.25  # The fraction of Apple's GPU memory that caches may use.
# Only CUDA's allocator raises `torch.OutOfMemoryError`. Other allocators are recognized by their messages.
_OUT_OF_MEMORY_MESSAGES = ("MPS backend out of memory", "Invalid buffer size", "CUDA error: out of memory")
_CUDA_HINT = "Install a torch build that supports the GPU and its driver, or pass --device cpu."
_thread_state = threading.local()


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype = torch.float32
    is_automatic: bool = False  # The precision was `auto`, so results must equal those of float32.

    @property
    def is_mixed_precision(self) -> bool:
        return self.dtype != torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for a forward pass in `dtype`."""
        self.trim_caches()
        if not self.is_mixed_precision:  # This also disables an enclosing autocast context.
            return torch.autocast(self.device.type, enabled=False)
        # Training must not cache cast weights: one that was cast in a pass without gradients would get none later.
        return torch.autocast(self.device.type, dtype=self.dtype, cache_enabled=not torch.is_grad_enabled())

    def use_thread_stream(self) -> AbstractContextManager[Any]:
        """Return a context that queues CUDA work on the calling thread's own stream, so that threads overlap."""
        if self.device.type != "cuda":
            return nullcontext()
        streams = vars(_thread_state)
        if str(self.device) not in streams:  # A stream is reused, because each has its own pool of cached memory.
            streams[str(self.device)] = torch.Stream(self.device)
        return streams[str(self.device)]

    def trim_caches(self) -> None:
        """Empty the cache of `mps`, which otherwise retains buffers and a compiled graph for every shape."""
        if self.device.type == "mps":
            cached = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
            if cached > _MPS_CACHE_FRACTION * torch.mps.recommended_max_memory():
                torch.mps.empty_cache()

    def with_float32(self) -> "DeviceConfig":
        return replace(self, dtype=torch.float32)

    def with_evaluation_precision(self) -> "DeviceConfig":
        """Return this configuration with float32, unless the user requested a precision."""
        return self.with_float32() if self.is_automatic else self

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{self.device}{name} in {str(self.dtype).removeprefix('torch.')}"


def select_device(device: str | None = None, precision: str = "auto") -> DeviceConfig:
    """Resolve `device`, by default CUDA, mps or the CPU. The `precision` auto is half where that is faster."""
    selected = _resolve_device(device)
    if selected.type == "cuda":
        _initialize_cuda(selected)
        torch.backends.cudnn.allow_tf32 = False  # TF32 rounds float32 convolutions and GRUs to 10 bits.
    if precision == "auto":
        return DeviceConfig(selected, _get_fastest_dtype(selected), is_automatic=True)
    if precision not in PRECISIONS:
        raise ItmError(f"Unknown precision {precision!r}. Choose from auto, {', '.join(PRECISIONS)}.")
    if selected.type == "cpu" and precision != "float32" and _get_fastest_dtype(selected) == torch.float32:
        logging.getLogger("itm").warning(f"This CPU has no instructions for {precision}, so float32 would be faster.")
    return DeviceConfig(selected, PRECISIONS[precision])


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports that a CUDA or mps device ran out of memory."""
    has_message = isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)
    return has_message or isinstance(error, torch.OutOfMemoryError)


def _resolve_device(name: str | None) -> torch.device:
    if name not in ("cpu", "mps") and not torch.cuda.is_available() and (gpu := _find_nvidia_gpu()):
        cause = f"its CUDA {torch.version.cuda} does not start" if torch.version.cuda else "it is a build for the CPU"
        raise ItmError(
            f"This machine has a GPU ({gpu}) that torch {torch.__version__} cannot use: {cause}. {_CUDA_HINT}"
        )
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available.append("mps")
    if name not in available:
        raise ItmError(f"The device {name!r} does not exist. Pass --device with one of: {', '.join(available)}.")
    return torch.device(name)


def _find_nvidia_gpu() -> str | None:
    """Return the name of a GPU that the driver exposes to this process, even if torch cannot use it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # Slurm sets the last.
    if is_hidden or not shutil.which("nvidia-smi"):
        return None
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = (line for line in listing.splitlines() if line.startswith("GPU ") or "version mismatch" in line)
    return next((line.partition(" (UUID")[0] for line in lines), None)


def _initialize_cuda(device: torch.device) -> None:
    """Run a kernel on `device`. A torch build without kernels for a GPU still reports it as available."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise ItmError(f"torch {torch.__version__} cannot use {device}: {reason}. {_CUDA_HINT}") from error


def _get_fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # oneDNN emulates bfloat16 on any AVX-512 processor, slower than float32, so check for the instructions.
    if device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return torch.bfloat16
    return torch.float32
