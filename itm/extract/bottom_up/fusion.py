"""Inference on detectron2's layers with fewer kernels: norms folded away, and bias, residual and ReLU fused."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fold_norms(module: nn.Module) -> None:
    """Merge each frozen batch norm in `module` into the convolution that owns it."""
    for conv in list(module.modules()):
        norm: Any = getattr(conv, "norm", None)
        if isinstance(conv, nn.Conv2d) and norm is not None:
            gain = norm.weight * (norm.running_var + norm.eps).rsqrt()  # [out]
            conv.weight = nn.Parameter(conv.weight * gain[:, None, None, None], requires_grad=False)
            conv.bias = nn.Parameter(norm.bias - norm.running_mean * gain, requires_grad=False)
            conv.norm = None  # type: ignore[assignment]


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Return `conv(x)`. The norm of `conv` must be folded."""
    return convolve_by_matmul(conv, x) if x.is_cuda else conv(x)


def convolve_by_matmul(conv: Any, x: Tensor) -> Tensor:
    """Return `conv(x)` in channels-last, as one matrix product over the unfolded windows of `x` [N, C, H, W].

    cuDNN builds a plan for each new shape, and in float32 it picks algorithms that are up to 70 times as slow.
    """
    size, stride, padding, dilation = conv.kernel_size[0], conv.stride[0], conv.padding[0], conv.dilation[0]
    x = x.permute(0, 2, 3, 1)
    x = F.pad(x, (0, 0, padding, padding, padding, padding)) if padding else x
    span = (size - 1) * dilation + 1
    windows = x.unfold(1, span, stride).unfold(2, span, stride)[..., ::dilation, ::dilation]  # [N, h, w, C, k, k]
    rows = windows.movedim(3, -1).flatten(3).flatten(0, 2)
    output = F.linear(rows, conv.weight.movedim(1, -1).flatten(1), conv.bias)
    return output.unflatten(0, windows.shape[:3]).permute(0, 3, 1, 2)


class FusedPass:
    """One forward pass of a batch through layers whose norms are folded.

    cuDNN does not promise that its fused ReLU keeps NaN, and a 0 would hide a float16 overflow. So the pass records the
    largest inputs of its convolutions, and `mark_overflows` applies that record to the result.
    """

    def __init__(self) -> None:
        self.input_maxima: list[Tensor] = []  # each [N]

    def convolve_relu(
        self, conv: nn.Conv2d, x: Tensor, residual: Tensor | None = None, record_input: bool = True
    ) -> Tensor:
        """Return `relu(conv(x) + residual)`, as one kernel under cuDNN in half precision."""
        if x.dtype == torch.float16 and record_input:
            self.input_maxima.append(x.amax((1, 2, 3)))
        if x.dtype == torch.float32 or not torch.backends.cudnn.is_acceptable(x):
            return (convolve(conv, x) if residual is None else convolve(conv, x).add_(residual)).relu_()
        parameters: tuple[Any, ...] = conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups
        if residual is None:
            return torch.cudnn_convolution_relu(x, conv.weight, *parameters)
        return torch.cudnn_convolution_add_relu(x, conv.weight, residual, 1, *parameters)

    def run_bottlenecks(self, blocks: Iterable[Any], x: Tensor) -> Tensor:
        """Return `x` after each of `blocks`, which are detectron2's `BottleneckBlock`s."""
        for block in blocks:
            residual = x if block.shortcut is None else convolve(block.shortcut, x)
            # An identity shortcut carries an infinite input onward, so that large tensor needs no record.
            x = self.convolve_relu(block.conv1, x, record_input=block.shortcut is not None)
            x = self.convolve_relu(block.conv2, x)
            x = self.convolve_relu(block.conv3, x, residual)
        return x

    def mark_overflows(self, output: Tensor) -> Tensor:
        """Fill with NaN each row of `output` [N, ...] whose activations were not all finite, and return it."""
        if not self.input_maxima:
            return output
        has_overflowed = ~torch.stack(self.input_maxima).amax(0).isfinite()
        return output.masked_fill_(has_overflowed.view(-1, *[1] * (output.ndim - 1)), torch.nan)
