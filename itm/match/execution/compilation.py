"""Runs a pair scorer at a GPU's speed: on aligned shapes, and compiled once it has matched the plain module."""

import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.device import is_out_of_memory
from itm.match import functional
from itm.match.batches import Encoded
from itm.match.composition import ComposableScorer
from itm.match.execution.blocks import cast_for_autocast
from itm.match.execution.overrides import override_method, preserve_state
from itm.match.matcher import PairOutput

ALIGNMENT = 8  # Tensor cores need matrix dimensions that are multiples of this.
MIN_COMPILED_ROWS = 2  # A dimension of size 1 would trigger another compilation.
MAX_RELATIVE_ERROR = 0.2  # Between compiled and plain results, which round differently in half precision.
INDUCTOR_OPTIONS = {
    "fallback_random": True,  # Dropout then matches the plain module's.
    "triton.coalesce_tiling_analysis": False,  # It fails an assertion on dynamic shapes in torch 2.11.
}

warnings.filterwarnings("ignore", r"\s*Online softmax is disabled", UserWarning)  # Inductor reports its own choice.

type ScorerFunction = Callable[[Any, Encoded, Encoded], PairOutput]


def align_length(length: int, is_query: bool) -> int:
    """Round `length` up to a multiple of `ALIGNMENT`, less one for queries, which a global node will join."""
    return -(-(length + is_query) // ALIGNMENT) * ALIGNMENT - is_query


def compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Compute the norm of the difference of all tensors, relative to the norm of `expected`."""
    differences = [a.float() - e.float() for a, e in zip(actual, expected, strict=True)]
    expected_norm = torch.nn.utils.get_total_norm([tensor.float() for tensor in expected])
    return float(torch.nn.utils.get_total_norm(differences) / (expected_norm + 1e-12))


class ScorerAccelerator:
    """Replaces the `forward` of every composable scorer in `model` while `activate` is in effect."""

    def __init__(self, model: nn.Module, compiles: bool, backend: str = "inductor") -> None:
        scorers = [module for module in model.modules() if isinstance(module, ComposableScorer)]
        self.forwards = {scorer: _AcceleratedForward(scorer, backend if compiles else None) for scorer in scorers}

    def activate(self) -> AbstractContextManager[None]:
        return override_method("forward", self.forwards)


class _AcceleratedForward:
    def __init__(self, scorer: ComposableScorer, backend: str | None) -> None:
        self.scorer, self.plain_forward = scorer, type(scorer).forward
        self.compiled_forward: ScorerFunction | None = None
        self.verified_modes: set[tuple[bool, bool, int]] = set()
        if backend:
            _substitute_fusible_sums()
            options: Any = INDUCTOR_OPTIONS if backend == "inductor" else None
            self.compiled_forward = torch.compile(self.plain_forward, fullgraph=True, backend=backend, options=options)

    def __call__(self, images: Encoded, captions: Encoded) -> PairOutput:
        regions_are_queries = self.scorer.regions_are_queries
        images, captions = _align_parts(images, regions_are_queries), _align_parts(captions, not regions_are_queries)
        if self.compiled_forward and min(x.whole.shape[:-1].numel() for x in (images, captions)) >= MIN_COMPILED_ROWS:
            try:
                self._verify_once(self.compiled_forward, images, captions)
                return self.compiled_forward(self.scorer, *_mark_dynamic_dims(images, captions))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.compiled_forward = None
                reason = str(error).strip().partition("\n")[0]
                name = type(self.scorer).__name__
                logging.getLogger("itm").warning(f"{name} runs without compilation, which failed: {reason}")
        return self.plain_forward(self.scorer, images, captions)

    def _verify_once(self, compiled_forward: ScorerFunction, images: Encoded, captions: Encoded) -> None:
        mode = torch.is_grad_enabled(), self.scorer.training, images.parts.ndim
        if mode in self.verified_modes:
            return
        actual, expected = (self._run_trial(f, images, captions) for f in (compiled_forward, self.plain_forward))
        for name, tensors in expected.items():
            if not (error := compute_relative_error(actual[name], tensors)) <= MAX_RELATIVE_ERROR:
                raise ArithmeticError(f"its {name} differ from the plain module's by {error:.2g} of their norm")
        self.verified_modes.add(mode)

    def _run_trial(self, forward: ScorerFunction, images: Encoded, captions: Encoded) -> dict[str, list[Tensor]]:
        images, captions = (
            encoded.map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad)) for encoded in (images, captions)
        )
        with preserve_state(self.scorer, images.whole.device):
            logits = forward(self.scorer, *_mark_dynamic_dims(images, captions)).logits
            if not logits.requires_grad:
                return {"logits": [logits]}
            leaves = [x for x in (images.parts, captions.parts, *self.scorer.parameters()) if x.requires_grad]
            gradients = torch.autograd.grad(logits.mean(), leaves, materialize_grads=True)
        return {"logits": [logits.detach()], "gradients": list(gradients)}


def _align_parts(encoded: Encoded, is_query: bool) -> Encoded:
    """Return new tensors for the fields that a scorer reads, with the parts padded to an aligned length."""
    length = encoded.parts.shape[-2]
    padding = (0, align_length(length, is_query) - length)
    return Encoded(
        F.pad(cast_for_autocast(encoded).parts, (0, 0, *padding)).contiguous(),
        encoded.whole.clone(memory_format=torch.contiguous_format),
        mask=F.pad(encoded.get_mask(), padding).contiguous(),
        weights=None if encoded.weights is None else F.pad(encoded.weights, padding).contiguous(),
    )


def _mark_dynamic_dims(images: Encoded, captions: Encoded) -> tuple[Encoded, Encoded]:
    """Mark the numbers of rows and of tokens, so that one compilation serves every block."""
    batch_ndim = images.whole.ndim - 1
    for encoded in (images, captions):
        for name, tensor in encoded.get_tensors().items():
            for dim in range(batch_ndim + (encoded is captions and name != "whole")):
                if tensor.shape[dim] > 1:
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return images, captions


@cache
def _substitute_fusible_sums() -> None:
    """Compile thin matrix products as multiply-adds, which fuse with their neighbors. cuBLAS is slow on them."""

    @torch.compiler.substitute_in_graph(functional.compute_weighted_sum)
    def compute_weighted_sum(weights: Tensor, x: Tensor) -> Tensor:
        return (weights[..., None] * x).sum(-2).to(x.dtype)

    @torch.compiler.substitute_in_graph(functional.mix_tensors)
    def mix_tensors(weights: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        mixtures = []
        for column in weights[..., None, None].unbind(-3):
            mixture = column[..., 0, :, :] * tensors[0]
            for index in range(1, len(tensors)):
                mixture = mixture + column[..., index, :, :] * tensors[index]
            mixtures.append(mixture.to(tensors[0].dtype))
        return mixtures
