"""Pads a training batch to one of a few shapes, so that a recorded sequence of kernels fits many batches."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.match import Matcher
from itm.match.execution.compilation import align_length
from itm.training.sampler import TrainingBatch

GROUP_BOUNDARY_FRACTIONS = (1 / 8, 1 / 2)  # Divide the captions, longest first, into groups that are padded alike.
MIN_GROUP_SIZE = 4


def pad_batch(batch: TrainingBatch, matcher: Matcher) -> TrainingBatch:
    """Pad each group of captions to an aligned length. The positive captions should be sorted longest first."""
    captions, positive_count = batch.captions, len(batch.targets.image_indices)
    boundaries = [int(fraction * positive_count) for fraction in GROUP_BOUNDARY_FRACTIONS]
    boundaries = [index for index in boundaries if index >= MIN_GROUP_SIZE]
    groups = [group for group in captions.lengths.tensor_split([*boundaries, positive_count]) if len(group)]
    are_queries = not matcher.regions_are_queries
    bounds = torch.cat([torch.full_like(group, align_length(int(group.max()), are_queries)) for group in groups])
    filler_count = int(bounds.sum()) - len(captions.tokens)
    tokens = F.pad(captions.tokens, (0, 0) * (captions.tokens.ndim - 1) + (0, filler_count))
    valid_mask = torch.arange(int(bounds.max())) < captions.lengths[:, None]
    return replace(batch, captions=replace(captions, tokens=tokens, lengths=bounds, valid_mask=valid_mask))


def list_device_tensors(batch: TrainingBatch) -> list[Tensor]:
    records = batch.images, batch.captions, batch.targets
    return [tensor for record in records for name, tensor in record.get_tensors().items() if name != "lengths"]


def get_shape_key(batch: TrainingBatch) -> tuple[object, ...]:
    """Return a key that is equal for padded batches on which a step runs the same kernels."""
    return *batch.captions.lengths.tolist(), *(tensor.shape for tensor in list_device_tensors(batch))
