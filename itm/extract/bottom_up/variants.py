"""The two variants of the published weights, which have the same convolutions but different surrounding steps."""

import math
from enum import Enum

import torch
from torch import Tensor

CLASS_COUNT = 1600  # Visual Genome's objects, without the background
ANCHORS_PER_CELL = 12
STRIDE = 16  # input pixels per cell of res4

_ANCHOR_SIZES = (64, 128, 256, 512)
_ASPECT_RATIOS = (0.5, 1, 2)  # height / width


class CheckpointVariant(Enum):
    AIRSPLAY = "airsplay"  # py-bottom-up-attention and unc-nlp/frcnn-vg-finetuned
    CAFFE = "Caffe"  # MILVLG's conversion, which preserves the original's arithmetic

    @property
    def objectness_row_count(self) -> int:
        """The number of objectness logits: one per anchor, or all background logits followed by all object logits."""
        return 2 * ANCHORS_PER_CELL if self is CheckpointVariant.CAFFE else ANCHORS_PER_CELL

    @property
    def object_rows(self) -> slice:
        """The classifier's rows, excluding the background's."""
        return slice(1, None) if self is CheckpointVariant.CAFFE else slice(CLASS_COUNT)

    def build_default_anchors(self) -> Tensor:
        """Return the default anchors [12, 4] as corners, for a file that contains none."""
        if self is CheckpointVariant.AIRSPLAY:
            anchor_sizes = torch.tensor(
                [(s / math.sqrt(r), s * math.sqrt(r)) for s in _ANCHOR_SIZES for r in _ASPECT_RATIOS]
            )
            return torch.cat([-anchor_sizes / 2, anchor_sizes / 2], 1)
        # Caffe rounds one cell's size to integer pixels for each ratio, scales it, and uses inclusive coordinates.
        base_sizes = [(width := round(STRIDE / math.sqrt(r)), round(width * r)) for r in _ASPECT_RATIOS]
        anchor_sizes = torch.tensor([(w * s / STRIDE, h * s / STRIDE) for w, h in base_sizes for s in _ANCHOR_SIZES])
        return (STRIDE - 1) / 2 + torch.cat([(1 - anchor_sizes) / 2, (anchor_sizes - 1) / 2], 1)
