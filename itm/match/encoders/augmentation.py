"""The training-time augmentation of VSE∞ and RCAR."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from itm.match.batches import CaptionBatch

MASKED_FRACTION, REPLACED_FRACTION = 0.5, 0.1  # Of the selected words. The others are deleted.


class WordNoise(nn.Module):
    """Selects each word with `probability`, and masks it, replaces it with a random word or deletes it.

    The id of the mask word is `vocabulary_size`. Token states can only be deleted. Every caption keeps a word.
    """

    def __init__(self, probability: float, vocabulary_size: int, keeps_markers: bool) -> None:
        super().__init__()
        self.probability, self.mask_id, self.keeps_markers = probability, vocabulary_size, keeps_markers

    def forward(self, captions: CaptionBatch) -> CaptionBatch:
        if not (self.training and self.probability):
            return captions
        tokens, mask = captions.tokens, captions.mask()
        positions = torch.arange(mask.shape[1], device=mask.device)
        draws = torch.rand(mask.shape, device=mask.device) / self.probability  # Below 1 at the selected words.
        if self.keeps_markers:
            draws = draws.masked_fill((positions == 0) | (positions == mask.sum(1, keepdim=True) - 1), 1)
        is_changed = draws < MASKED_FRACTION + REPLACED_FRACTION
        if self.mask_id:
            substitutes = torch.randint_like(draws, self.mask_id, dtype=tokens.dtype)
            substitutes = substitutes.masked_fill(draws < MASKED_FRACTION, self.mask_id)
            tokens = torch.where(captions.unpad(is_changed), captions.unpad(substitutes), tokens)
        is_retained = mask & (is_changed | (draws >= 1))
        is_retained = is_retained | ((positions == 0) & ~is_retained.any(1, keepdim=True))
        retained_first = captions.unpad(~is_retained).byte().argsort(stable=True)
        valid_mask = positions < is_retained.sum(1, keepdim=True)
        return replace(captions, tokens=tokens.index_select(0, retained_first), valid_mask=valid_mask)


def sample_region_mask(regions: Tensor, drop_probability: float) -> Tensor:
    """Return a mask [I, R] that drops each of `regions` with `drop_probability`, and keeps at least one per image."""
    if not drop_probability:
        return regions.new_ones(regions.shape[:2], dtype=torch.bool)
    draws = torch.rand(regions.shape[:2], device=regions.device)
    return draws >= draws.amax(1, keepdim=True).clamp_max(drop_probability)
