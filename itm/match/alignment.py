"""The alignment of a pair: each word's cosine with its best region, summed with the words' weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.match.functional import upcast


def compute_alignment(cosines: Tensor, word_weights: Tensor) -> Tensor:
    """Reduce `cosines` [..., T, R] with `word_weights` [..., T] to [...]."""
    return (upcast(cosines.amax(-1)) * word_weights).sum(-1)


def compute_all_alignments(regions: Tensor, words: Tensor, word_weights: Tensor) -> Tensor:
    """Compute the alignments [I, C] of `regions` [I, R, D] and `words` [C, T, D]."""
    max_cosines = compute_max_cosines(words.flatten(0, 1), regions).unflatten(0, words.shape[:2])
    return (max_cosines * word_weights[..., None]).sum(1).T


def compute_max_cosines(words: Tensor, regions: Tensor) -> Tensor:
    """Compute the largest cosine [W, I] of each of `words` [W, D] in each image of `regions` [I, R, D]."""
    return _MaxCosines.apply(words, regions)  # type: ignore[no-untyped-call]


class _MaxCosines(torch.autograd.Function):
    """A maximum with a sparse backward pass: only one region in R has a gradient."""

    @staticmethod
    def forward(ctx: Any, words: Tensor, regions: Tensor) -> Tensor:
        flat_regions = regions.flatten(0, 1)
        cosines, indices = (words @ flat_regions.T).unflatten(1, regions.shape[:2]).max(-1)
        offsets = regions.shape[1] * torch.arange(len(regions), device=regions.device)
        ctx.save_for_backward(words, flat_regions, indices + offsets)
        return cosines.to(words.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None]:
        words, flat_regions, indices = ctx.saved_tensors
        image_count, grad_output = indices.shape[1], grad_output.contiguous()
        grad_words = F.embedding_bag(indices, flat_regions, per_sample_weights=grad_output, mode="sum")
        if not ctx.needs_input_grad[1]:
            return grad_words, None
        sorted_indices, order = indices.flatten().sort(stable=True)
        starts = torch.searchsorted(sorted_indices, torch.arange(len(flat_regions), device=words.device))
        weights = grad_output.flatten()[order]
        grad_regions = F.embedding_bag(order // image_count, words, starts, per_sample_weights=weights, mode="sum")
        return grad_words, grad_regions.unflatten(0, (image_count, -1))
