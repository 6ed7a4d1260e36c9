"""The square grid of cells that replaces detected regions."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CELLS = 6  # per side


def build_pooling_matrix(patches: int, cells: int = CELLS) -> Tensor:
    """Return the matrix [cells², patches²] of each cell's mean. mps cannot pool to a size that is not a divisor."""
    along = F.adaptive_avg_pool1d(torch.eye(patches), cells).T.contiguous()
    return torch.kron(along, along)


def compute_cell_boxes(left: float, top: float, right: float, bottom: float, cells: int = CELLS) -> np.ndarray:
    """Return the boxes [cells², 4] that tile the given rectangle, row by row."""
    corners = _get_cell_corners(cells)
    return (corners * ([right - left, bottom - top] * 2) / cells + [left, top] * 2).astype(np.float32)


@cache
def _get_cell_corners(cells: int) -> np.ndarray:
    return np.array([(x, y, x + 1, y + 1) for y in range(cells) for x in range(cells)])
