"""Trains adapters on a dual encoder's embeddings, including those of the adapted cosine.

The embeddings are small, so this takes seconds with batches of a thousand images.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from itm.match import Loss
from itm.match.execution.cpu import compute_linear
from itm.match.functional import l2_normalize
from itm.match.score.dual import AdaptedCosine, Adapter, compute_adapter_input
from itm.runs.features import FeatureReader
from itm.store.dataset import Split
from itm.training.objective import compute_matrix_loss
from itm.training.positive_pairs import PositivePairs
from itm.training.weight_selection import Candidates

MAX_COVARIANCE_ROWS, RIDGE = 16_384, 0.3
BATCH_SIZE = 2048  # In captions.
UPDATE_NORM = 0.43  # The norm of one Adam step, whatever the dimension of the adapter.
MAX_STEPS, VALIDATION_INTERVAL_STEPS, MAX_STALLED_VALIDATIONS = 1000, 10, 2
MIN_DELTA = 0.1  # The smallest decrease in the summed validation loss that resets early stopping.


class Update(Protocol):
    """A trainable change to an adapter."""

    learned: Tensor
    rate: float

    def apply(self, learned: Tensor) -> None: ...


class AdapterUpdate:
    """An adapter in training, as W = W₀ + P V. P whitens its inputs, and V starts at zero.

    All directions then have the same learning rate. Otherwise the largest would overfit before the others changed.
    """

    def __init__(self, adapter: Adapter, training: Tensor) -> None:
        self.adapter, embed_dim = adapter, adapter.weight.shape[1]
        self.mean = adapter.mean if adapter.is_trained else training.mean(0)
        z = training[:: math.ceil(len(training) / MAX_COVARIANCE_ROWS)] - self.mean
        # The pooled embedding and the rest of z get equal norms, and z P gets the norm of the pooled embedding.
        pooled_norm, rest_norm = (
            part.square().sum(1).mean().sqrt() + 1e-8 for part in (z[:, :embed_dim], z[:, embed_dim:])
        )
        scale = torch.cat([pooled_norm.expand(embed_dim), rest_norm.expand(z.shape[1] - embed_dim)])
        self.whitener = pooled_norm / scale[:, None] * compute_whitening_matrix(z / scale, RIDGE)
        self.learned = training.new_zeros(training.shape[1], embed_dim).requires_grad_()
        self.rate = UPDATE_NORM / self.learned.numel() ** 0.5

    @torch.no_grad()
    def prepare(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the adapter's outputs for `z` and the whitened `z`, which are constant during training."""
        return self.adapter(z).contiguous(), compute_linear(z - self.mean, self.whitener.T)

    def __call__(self, prepared: tuple[Tensor, Tensor], rows: np.ndarray | Tensor | slice = slice(None)) -> Tensor:
        initial_outputs, whitened = prepared
        return initial_outputs[rows] + whitened[rows] @ self.learned

    def apply(self, learned: Tensor) -> None:
        change = self.whitener @ learned
        self.adapter.mean, self.adapter.weight = (
            self.mean,
            self.adapter.weight + change if self.adapter.is_trained else change,
        )


@torch.no_grad()
def compute_whitening_matrix(z: Tensor, ridge: float) -> Tensor:
    """Return P such that `z` P has a mean squared norm of 1. `ridge` x the mean variance is added to each one."""
    variances, axes = torch.linalg.eigh(compute_linear(z.T, z.T).cpu() / len(z))
    gains = (variances.clamp_min(0) + ridge * variances.mean() + 1e-12).rsqrt()
    gains = gains / ((variances.clamp_min(0) * gains.square()).sum().sqrt() + 1e-8)
    return compute_linear(axes * gains, axes).to(z.device)


def train_updates(
    updates: Sequence[Update],
    compute_batch_loss: Callable[[], Tensor],
    compute_val_loss: Callable[[], float],
    loss_parameters: Iterable[Tensor] = (),
) -> int:
    """Train `updates` with early stopping, apply those of the best step, and return that step."""
    with torch.no_grad():
        best_loss, best_step, best_parameters = compute_val_loss(), 0, []
    groups: list[dict[str, Any]] = [{"params": [update.learned], "lr": update.rate} for update in updates]
    optimizer = torch.optim.Adam([*groups, {"params": list(loss_parameters)}])
    for step in range(1, MAX_STEPS + 1):
        compute_batch_loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % VALIDATION_INTERVAL_STEPS == 0:
            with torch.no_grad():
                loss = compute_val_loss()
            if loss < best_loss - MIN_DELTA:
                best_loss, best_step, best_parameters = (
                    loss,
                    step,
                    [update.learned.detach().clone() for update in updates],
                )
            elif step >= best_step + MAX_STALLED_VALIDATIONS * VALIDATION_INTERVAL_STEPS:
                break
    for update, learned in zip(updates, best_parameters, strict=False):
        update.apply(learned)
    return best_step


def read_adapter_inputs(reader: FeatureReader, split: Split, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the adapters' inputs for the images of `split`, and for its positive and then negative captions."""
    texts = split.captions + split.wrong_captions
    batch_iterators = reader.iterate_image_batches(split.images, device), reader.iterate_caption_batches(texts, device)
    images, captions = (torch.cat(list(map(compute_adapter_input, batches))) for batches in batch_iterators)
    return images, captions


def train_adapted_cosine(
    term: AdaptedCosine,
    loss: Loss,
    inputs: Sequence[Tensor],
    positive_pairs: PositivePairs,
    val_inputs: Sequence[Tensor],
    val_positive_pairs: PositivePairs,
    sample_ids: tuple[Tensor, Tensor],
) -> int:
    """Train `term` on the adapter `inputs`. Return the step at which it improves the zero-shot cosine most."""
    images, captions = updates = list(map(AdapterUpdate, (term.images, term.captions), inputs))
    training, val_prepared = (
        [update.prepare(z) for update, z in zip(updates, split_inputs, strict=True)]
        for split_inputs in (inputs, val_inputs)
    )
    embed_dim, caption_count = term.images.weight.shape[1], len(positive_pairs.caption_image_indices)
    zero_shot, random = (
        (val_inputs[0][:, :embed_dim] @ val_inputs[1][:, :embed_dim].T).cpu(),
        np.random.default_rng(torch.initial_seed()),
    )

    def compute_batch_loss() -> Tensor:
        rows, columns, targets = positive_pairs.build_targets(
            random.permutation(caption_count)[:BATCH_SIZE], random, epoch=0
        )
        caption_ids = torch.cat([sample_ids[1], torch.full((len(positive_pairs.wrong_caption_image_indices),), -1)])[
            columns
        ]
        targets = replace(targets, image_ids=sample_ids[0][rows], caption_ids=caption_ids)
        texts = captions(training[1], columns)
        return compute_matrix_loss(
            loss, l2_normalize(images(training[0], rows)) @ l2_normalize(texts).T, targets.to(texts.device)
        )

    def compute_val_loss() -> float:
        adapted = compute_linear(l2_normalize(images(val_prepared[0])), l2_normalize(captions(val_prepared[1]))).cpu()
        if not adapted.isfinite().all():
            return math.inf
        candidates = Candidates(zero_shot + adapted, val_positive_pairs)
        terms = {"zero_shot": candidates.select_scores(zero_shot), "adapter": candidates.select_scores(adapted)}
        return float(candidates.fit(terms, dict.fromkeys(terms, 1.0), ["adapter"]).losses.sum())

    return train_updates(updates, compute_batch_loss, compute_val_loss, loss.parameters())
