"""The loss of one encoded batch. The batch has C positive captions, followed by W that the source marks as wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from itm.match import Encoded, Loss, LossContext, Matcher
from itm.match.batches import TensorRecord
from itm.match.execution.blocks import Blocks
from itm.match.functional import upcast
from itm.match.losses import InfoNce, InfoNceSettings
from itm.match.miners import Miner, Negatives

DIRECT_SCORE_LOSS = InfoNce(InfoNceSettings())  # Trains the direct scores if the miner does not use them.

# Maps image indices and caption indices [P] to [P, 1 + K]: each pair's score, followed by its auxiliary outputs.
type PairLookup = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Targets(TensorRecord):
    image_indices: Tensor  # [C]: the index of each positive caption's image.
    positive_mask: Tensor  # [I, C]: True at the pairs that must not be negatives.
    paired_positive_indices: Tensor | None = None  # [W]: for each wrong caption, a positive caption of its image.
    image_ids: Tensor | None = None  # [I]. This and the next two fields are only for a loss that needs a context.
    caption_ids: Tensor | None = None  # [C + W]
    epoch: Tensor | None = None

    def select_positives(self, captions: Encoded) -> Encoded:
        return captions if self.paired_positive_indices is None else captions[: len(self.image_indices)]

    def build_context(self, image_indices: Tensor, caption_indices: Tensor, images_are_queries: bool) -> LossContext:
        assert self.image_ids is not None and self.caption_ids is not None and self.epoch is not None
        image_ids, caption_ids = torch.broadcast_tensors(
            self.image_ids[image_indices], self.caption_ids[caption_indices]
        )
        return LossContext(image_ids, caption_ids, images_are_queries, self.epoch)


class BatchLoss(NamedTuple):
    ranking: Tensor
    extra: Tensor


@dataclass(frozen=True)
class Objective:
    loss: Loss
    miner: Miner

    def compute_loss(
        self, matcher: Matcher, images: Encoded, captions: Encoded, targets: Targets, blocks: Blocks, warm_up: bool
    ) -> BatchLoss:
        positives, zero = targets.select_positives(captions), images.whole.new_zeros((), dtype=torch.float32)
        ranking, extra = zero, zero + matcher.extra_loss(images, positives, targets.image_indices)
        direct_scores: list[Tensor] = []
        if self.miner.uses_direct_scores:
            direct_scores = compute_direct_scores(matcher, images, captions, blocks)
            ranking = ranking + sum(compute_matrix_loss(self.loss, scores, targets) for scores in direct_scores)
        elif matcher.trains_direct_scores:
            positive_targets = replace(targets, paired_positive_indices=None)
            for scores in compute_direct_scores(matcher, images, positives, blocks):
                extra = extra + compute_matrix_loss(DIRECT_SCORE_LOSS, scores, positive_targets)
        if self.miner.trains_scorer:
            loss, auxiliary = self._compute_scorer_loss(
                matcher, images, captions, targets, blocks, direct_scores, warm_up
            )
            ranking = ranking + loss
            if auxiliary.shape[1]:
                extra = extra + matcher.compute_auxiliary_loss(auxiliary, images, positives, targets.image_indices)
        return BatchLoss(ranking, extra)

    def _compute_scorer_loss(
        self,
        matcher: Matcher,
        images: Encoded,
        captions: Encoded,
        targets: Targets,
        blocks: Blocks,
        direct_scores: list[Tensor],
        warm_up: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the loss on the pair scorer's output, and the auxiliary outputs [C, K] of the positive pairs."""
        run_scorer, positive_count = partial(self._run_scorer, matcher), len(targets.image_indices)
        uses_all_pairs = not self.miner.selects_negatives or (
            matcher.couples_pairs and not self.miner.uses_direct_scores
        )
        if uses_all_pairs:
            all_outputs = blocks.score_all_pairs(matcher, images, captions, run_scorer)
            lookup: PairLookup = partial(_select_pairs, all_outputs)
            if not self.miner.selects_negatives:
                caption_indices = torch.arange(positive_count, device=all_outputs.device)
                auxiliary = lookup(targets.image_indices, caption_indices)[:, 1:]
                return compute_matrix_loss(self.loss, all_outputs[..., 0], targets), auxiliary
            mining_scores = all_outputs[..., 0]
        else:
            lookup = partial(blocks.score_listed_pairs, matcher, images, captions, function=run_scorer)
            if direct_scores:
                mining_scores = torch.stack(direct_scores).sum(0)
            else:
                mining_scores = _score_without_gradients(matcher, images, targets.select_positives(captions), blocks)
        negatives = self.miner.select_negatives(
            mining_scores.detach()[:, :positive_count], targets.positive_mask, targets.image_indices, warm_up
        )
        if (
            group := blocks.process_group
        ).world_size > 1:  # Rounding may differ, and all processes must score the same pairs.
            negatives = Negatives(*(group.all_reduce(indices * (group.rank == 0)) for indices in negatives))
        loss, auxiliary = compute_listed_loss(self.loss, lookup, targets, negatives)
        if auxiliary.shape[1] and not uses_all_pairs:
            matcher.update_statistics(auxiliary.detach())
        return loss, auxiliary[:positive_count]

    def _run_scorer(self, matcher: Matcher, images: Encoded, captions: Encoded) -> Tensor:
        """Return [..., 1 + K]: the scores that the loss takes, followed by the auxiliary outputs."""
        logits, auxiliary = matcher(images, captions)
        scores = (logits.sigmoid() if matcher.applies_sigmoid and not self.loss.on_logits else logits)[..., None]
        return scores if auxiliary is None else torch.cat([scores, auxiliary], dim=-1)


def compute_direct_scores(matcher: Matcher, images: Encoded, captions: Encoded, blocks: Blocks) -> list[Tensor]:
    """Return the direct scores [I, C] of `matcher`, computed on groups of captions of similar length."""

    def score_group(group: Encoded) -> Tensor:
        scores = matcher.compute_direct_scores(images, group)
        return torch.stack(scores).movedim(2, 0) if scores else group.whole.new_zeros(len(group), 0, len(images))

    return list(blocks.map_caption_groups(score_group, captions).permute(1, 2, 0))


@torch.no_grad()
def _score_without_gradients(matcher: Matcher, images: Encoded, captions: Encoded, blocks: Blocks) -> Tensor:
    """Score all pairs in evaluation mode, since dropout on several threads would draw in no fixed order."""
    modes = {module: module.training for module in matcher.modules()}
    try:
        return blocks.score_all_pairs(matcher.eval(), images, captions)
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def compute_matrix_loss(loss: Loss, scores: Tensor, targets: Targets) -> Tensor:
    """Compute `loss` on the `scores` [I, C + W] of all pairs. The positive images of a caption share its weight."""
    mask, scores = targets.positive_mask, upcast(scores)
    weights, matrix = mask / mask.sum(0).to(scores.dtype), scores[:, : mask.shape[1]]
    image_indices, caption_indices = (torch.arange(count, device=scores.device) for count in mask.shape)
    return (
        apply_loss(loss, matrix, weights, ~mask, targets, (image_indices[:, None], caption_indices, True))
        + apply_loss(loss, matrix.T, weights.T, ~mask.T, targets, (image_indices, caption_indices[:, None], False))
        + _compute_wrong_caption_loss(loss, partial(_select_pairs, scores[..., None]), targets)
    )


def compute_listed_loss(
    loss: Loss, lookup: PairLookup, targets: Targets, negatives: Negatives
) -> tuple[Tensor, Tensor]:
    """Compute `loss` for each positive pair against the `negatives` of its image and of its caption.

    Also return the auxiliary outputs [P, K] of all scored pairs, with the positive pairs first.
    """
    mask, own_images = targets.positive_mask, targets.image_indices
    all_images, all_captions = (torch.arange(count, device=mask.device) for count in mask.shape)
    pairs = [
        (own_images, all_captions),
        torch.broadcast_tensors(all_images[:, None], negatives.caption_indices),
        torch.broadcast_tensors(negatives.image_indices, all_captions[:, None]),
    ]
    outputs = lookup(*(torch.cat([pair[side].flatten() for pair in pairs]) for side in (0, 1)))
    positive_scores, by_image, by_caption = outputs[:, 0].split([pair[0].numel() for pair in pairs])
    image_loss = _compute_listwise_loss(
        loss,
        positive_scores,
        by_image.view(negatives.caption_indices.shape).index_select(0, own_images),
        ~mask.gather(1, negatives.caption_indices)[own_images],
        targets,
        (own_images[:, None], torch.cat([all_captions[:, None], negatives.caption_indices[own_images]], 1), True),
    )
    caption_loss = _compute_listwise_loss(
        loss,
        positive_scores,
        by_caption.view(negatives.image_indices.shape),
        ~mask.T.gather(1, negatives.image_indices),
        targets,
        (torch.cat([own_images[:, None], negatives.image_indices], 1), all_captions[:, None], False),
    )
    return image_loss + caption_loss + _compute_wrong_caption_loss(loss, lookup, targets), outputs[:, 1:]


def apply_loss(
    loss: Loss,
    scores: Tensor,
    positive_weights: Tensor,
    negative_mask: Tensor,
    targets: Targets,
    pairs: tuple[Tensor, Tensor, bool],
) -> Tensor:
    """Call `loss` on `scores` [Q, K]. `pairs` are the arguments of `targets.build_context`."""
    context = [targets.build_context(*pairs)] if loss.needs_context else []
    total: Tensor = loss(scores, positive_weights, negative_mask, *context)
    return total


def _select_pairs(outputs: Tensor, image_indices: Tensor, caption_indices: Tensor) -> Tensor:
    return outputs.flatten(0, 1).index_select(0, image_indices * outputs.shape[1] + caption_indices)


def _compute_listwise_loss(
    loss: Loss,
    positive_scores: Tensor,
    negative_scores: Tensor,
    negative_mask: Tensor,
    targets: Targets,
    pairs: tuple[Tensor, Tensor, bool],
) -> Tensor:
    """Compute `loss` for `positive_scores` [Q] against `negative_scores` [Q, k] where `negative_mask` is True."""
    scores = torch.cat([positive_scores[:, None], negative_scores], dim=1)
    is_positive = (torch.arange(scores.shape[1], device=scores.device) == 0).expand_as(scores)
    negative_mask = torch.cat([~is_positive[:, :1], negative_mask], dim=1)
    return apply_loss(loss, scores, is_positive.to(scores.dtype), negative_mask, targets, pairs)


def _compute_wrong_caption_loss(loss: Loss, lookup: PairLookup, targets: Targets) -> Tensor | float:
    """A wrong caption is a negative only of its own image, since it may be true of another."""
    if (positive_indices := targets.paired_positive_indices) is None:
        return 0.0
    image_indices = targets.image_indices[positive_indices]
    wrong_indices = len(targets.image_indices) + torch.arange(len(positive_indices), device=positive_indices.device)
    outputs = lookup(image_indices.repeat(2), torch.cat([positive_indices, wrong_indices]))
    positive_scores, negative_scores = outputs[:, :1].chunk(2)
    pairs = image_indices[:, None], torch.stack([positive_indices, wrong_indices], dim=1), True
    negative_mask = torch.ones_like(negative_scores, dtype=torch.bool)
    return _compute_listwise_loss(loss, positive_scores[:, 0], negative_scores, negative_mask, targets, pairs)
