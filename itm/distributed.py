"""Communication between the processes of a `torchrun` job. Without `torchrun`, the group has one process."""

import atexit
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from itm.device import DeviceConfig, is_out_of_memory
from itm.errors import ItmError
from itm.files.locking import lock_directory
from itm.progress import log

TIMEOUT = timedelta(hours=2)  # One process may hash an entire store while the others wait.


@contextmanager
def _report_peer_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise ItmError(
            "Another process of this torchrun job has died or stopped responding, and its log gives the cause. "
            f"Finished work is saved. Run the same command again. ({str(error).splitlines()[0]})"
        ) from error


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


@contextmanager
def _use_idle_cores() -> Iterator[None]:
    """Increase the thread count to use the cores of this machine's other processes, which are waiting."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(
        max(thread_count, min(thread_count * int(os.environ.get("LOCAL_WORLD_SIZE", 1)), os.cpu_count() or 1))
    )
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    device: torch.device | None = None  # The device on which tensors are exchanged.

    @classmethod
    def join(cls, hardware: DeviceConfig) -> "ProcessGroup":
        """Join the process group of `torchrun` with the backend for `hardware`, or return a group of one process."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        is_cuda = hardware.device.type == "cuda"
        if not dist.is_initialized():
            # If an optimizer imported this later, its default arguments would keep the group alive forever.
            importlib.import_module("torch.distributed.nn")
            with _redirect_stdout_to_stderr():  # Gloo prints to standard output, which is reserved for results.
                dist.init_process_group("nccl" if is_cuda else "gloo", timeout=TIMEOUT)
            if not is_cuda:  # A Gloo thread that frees a tensor during interpreter shutdown aborts the process.
                atexit.register(_destroy_process_group)
        if dist.get_rank() > 0:
            log.setLevel(logging.ERROR)
        device = hardware.device if is_cuda else torch.device("cpu")  # Gloo does not support mps tensors.
        return cls(dist.get_rank(), dist.get_world_size(), device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def lock(self, directory: Path) -> AbstractContextManager[None]:
        return lock_directory(directory) if self.is_main else nullcontext()

    def all_gather[T](self, value: T) -> list[T]:
        """Return the `value` of every process, in order of rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with _report_peer_failure():
            dist.all_gather_object(values, value)
        return values

    def all_gather_rows(self, local_rows: Tensor, row_counts: Sequence[int]) -> Tensor:
        """Concatenate the `local_rows` of every process by rank, without gradients. `row_counts` are their lengths."""
        padded = local_rows.new_empty(max(row_counts), *local_rows.shape[1:], device=self.device)
        padded[: len(local_rows)] = local_rows
        buffers = [torch.empty_like(padded) for _ in row_counts]
        with _report_peer_failure():
            dist.all_gather(buffers, padded)
        return torch.cat([buffer[:count] for buffer, count in zip(buffers, row_counts, strict=True)]).to(
            local_rows.device
        )

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` in the main process while the others wait, and return its result in every process."""
        if self.world_size == 1:
            return function()
        result: Any = None
        if self.is_main:
            with _use_idle_cores():
                result = function()
        return self.all_gather(result)[0]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all processes, without gradients. `tensor` may be overwritten."""
        if self.world_size == 1:
            return tensor
        total = tensor.to(self.device).contiguous()  # NCCL requires contiguous tensors.
        with _report_peer_failure():
            dist.all_reduce(total)
        return total.to(tensor.device)
