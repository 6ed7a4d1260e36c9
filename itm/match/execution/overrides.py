"""Temporary changes to a module, applied from outside."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def override_method(name: str, replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replace the method `name` of each module in `replacements`, until the context exits."""
    for module, function in replacements.items():
        vars(module)[name] = function
    try:
        yield
    finally:
        for module in replacements:
            del vars(module)[name]


@contextmanager
def preserve_state(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the buffers of `module` and the random state on exit, so that a trial computation has no effect."""
    saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            for buffer, saved in saved_buffers:
                buffer.data.copy_(saved)
