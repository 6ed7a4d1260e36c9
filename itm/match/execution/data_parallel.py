"""Data parallelism: the processes of a `torchrun` job divide a batch, and compute the gradient of a single process.

Every process computes the same loss, and the trainer averages the gradients. `itm.distributed` communicates.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.batches import PADDED_FIELDS, Encoded, copy_to_device
from itm.match.execution.overrides import override_method
from itm.match.functional import BatchNorm


class Communicator(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def all_reduce(self, tensor: Tensor) -> Tensor: ...

    def all_gather[T](self, value: T) -> list[T]: ...

    def all_gather_rows(self, local_rows: Tensor, row_counts: Sequence[int]) -> Tensor: ...


@dataclass(frozen=True)
class _SingleProcess:
    rank: int = 0
    world_size: int = 1

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather[T](self, value: T) -> list[T]:
        return [value]

    def all_gather_rows(self, local_rows: Tensor, row_counts: Sequence[int]) -> Tensor:
        return local_rows


SINGLE_PROCESS: Communicator = _SingleProcess()


def get_partition(row_count: int, process_group: Communicator) -> slice:
    """Return this process's partition of `row_count` rows."""
    rank, world_size = process_group.rank, process_group.world_size
    return slice(row_count * rank // world_size, row_count * (rank + 1) // world_size)


def gather_rows(local_rows: Tensor, indices: Tensor, row_count: int, process_group: Communicator) -> Tensor:
    """Return the rows of all processes. This process's `local_rows` go to `indices`, and keep their gradient."""
    rows = local_rows.new_zeros(row_count, *local_rows.shape[1:])
    rows = rows.index_copy(0, copy_to_device(indices, rows.device), local_rows)
    if process_group.world_size == 1:
        return rows
    # The gradients of the processes are averaged later, hence the factor.
    return process_group.all_reduce(rows.detach().clone()) + process_group.world_size * (rows - rows.detach())


def synchronize_batch_norms(model: nn.Module, process_group: Communicator) -> AbstractContextManager[None]:
    """Return a context in which each `BatchNorm` in `model` trains on the rows of all processes."""
    layers = (
        [layer for layer in model.modules() if isinstance(layer, BatchNorm)] if process_group.world_size > 1 else []
    )
    replacements = {layer: partial(_normalize_across_processes, layer, process_group) for layer in layers}
    return override_method("normalize_batch", replacements)


def _normalize_across_processes(layer: BatchNorm, process_group: Communicator, x: Tensor) -> Tensor:
    """Apply `layer` to `x` [n, channels, ...]. torch's `SyncBatchNorm` requires a GPU."""
    assert layer.running_mean is not None and layer.running_var is not None and layer.momentum is not None
    assert layer.num_batches_tracked is not None

    def sum_across_processes(tensor: Tensor) -> Tensor:
        return _AllReduce.apply(tensor, process_group)  # type: ignore[no-untyped-call]

    rows = x.to(layer.weight.dtype).movedim(1, -1)
    batch_dims = list(range(rows.ndim - 1))
    count = sum_across_processes(rows.new_full((), rows.shape[:-1].numel()))
    mean = sum_across_processes(rows.sum(batch_dims)) / count
    rows = rows - mean
    variance = sum_across_processes(rows.square().sum(batch_dims)) / count
    with torch.no_grad():
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * count / (count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    return torch.addcmul(layer.bias, rows, layer.weight * (variance + layer.eps).rsqrt()).movedim(-1, 1).to(x.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, process_group: Communicator) -> Tensor:
        ctx.process_group = process_group
        return process_group.all_reduce(x.clone())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.process_group.all_reduce(grad_output.clone()), None


class EncodingGatherer:
    """Gathers the encodings of all processes, and returns their gradients to the encoders.

    The gradients are exchanged between two backward passes instead of inside one. So every process makes the same
    collective calls, even if its pairs left a tensor without a gradient.
    """

    def __init__(self, process_group: Communicator) -> None:
        self.process_group = process_group
        self._links: list[tuple[Tensor, Tensor, int]] = []  # The local rows, all rows, and the first local index.

    def gather_encoding(self, local: Encoded) -> Encoded:
        group = self.process_group
        layouts = group.all_gather((*local.parts.shape[:2], local.mask is not None, local.lengths))
        row_counts, part_counts, has_masks, lengths = zip(*layouts, strict=True)
        tensors = {}
        for name, tensor in replace(local, mask=local.get_mask(), lengths=None).get_tensors().items():
            if name in PADDED_FIELDS:
                tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, max(part_counts) - tensor.shape[1]))
            tensors[name] = group.all_gather_rows(tensor.detach(), row_counts).requires_grad_(tensor.requires_grad)
            if tensor.requires_grad:
                self._links.append((tensor, tensors[name], sum(row_counts[: group.rank])))
        terms = {name: self.gather_encoding(term) for name, term in local.terms.items()}
        gathered = Encoded(**tensors, lengths=None if local.lengths is None else torch.cat(lengths), terms=terms)
        return gathered if any(has_masks) or len(set(part_counts)) > 1 else replace(gathered, mask=None)

    def propagate_gradients(self) -> None:
        """Continue the backward pass into the encoders, with the sum of all processes' gradients."""
        gradients = []
        for local, gathered, start in self._links:
            gradient = torch.zeros_like(gathered) if gathered.grad is None else gathered.grad
            gradients.append(self.process_group.all_reduce(gradient)[start : start + len(local)])
        if gradients:
            torch.autograd.backward([local for local, _, _ in self._links], gradients)
