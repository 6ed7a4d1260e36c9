"""Compute each proposal's feature by RoIPool to 14x14, res5 and a mean. This is 90 % of the detector's work."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import RoIPool

from itm.extract.bottom_up.fusion import FusedPass, convolve
from itm.extract.bottom_up.variants import STRIDE

BINS = 14
_GROUP_SIZE = 320  # The maximum number of proposals that share windows, which bounds the two tables.
_TABLE_ALIGNMENT = 256  # The tables' length is a multiple of this, since each new shape needs a new kernel.


class RegionHead:
    """Computes in the precision of `res5`, whose norms must be folded already."""

    def __init__(self, res5: nn.Sequential) -> None:
        self.blocks: list = list(res5)
        self.pool_window = RoIPool(1, spatial_scale=1.0)
        self.weight = next(res5.parameters())
        # A proposal's activations take about 5 MB in float32.
        self.chunk = 640 // self.weight.itemsize if self.weight.is_cuda else 16

    def __call__(self, feature_map: Tensor, proposals: Tensor) -> Tensor:
        """Return float32 features [N, 2048] for `proposals` [N, 4] in input pixels, on `feature_map` [1, 1024, h, w].

        RoIPool runs on the proposals' device.
        """
        feature_map = feature_map.to(proposals.device, torch.float32).contiguous()
        return torch.cat([self._compute_features(feature_map, group) for group in proposals.split(_GROUP_SIZE)])

    def _compute_features(self, feature_map: Tensor, proposals: Tensor) -> Tensor:
        # Most bins cover the same few cells as some other bin. Until the first 3x3 convolution a bin is independent
        # of its neighbors, so the pooling and the two 1x1 convolutions before it run once per distinct window.
        windows, window_indices = find_distinct_windows(proposals)  # [U, 4], [N, 14, 14]
        windows = F.pad(windows, (0, 0, 0, -len(windows) % _TABLE_ALIGNMENT))
        first, *later_blocks = self.blocks
        reduced = self.weight.new_empty(len(windows), first.conv1.out_channels)
        shortcut = self.weight.new_empty(len(windows), first.shortcut.out_channels)
        step = self.chunk * _TABLE_ALIGNMENT
        for start in range(0, len(windows), step):
            chunk_slice = slice(start, start + step)
            pooled = self.pool_window(feature_map, [windows[chunk_slice]]).to(self.weight)  # [u, 1024, 1, 1]
            pooled = pooled.view(16, -1, 1, pooled.shape[1]).permute(0, 3, 1, 2)  # as 16 maps, for oneDNN's fast path
            reduced[chunk_slice] = convolve(first.conv1, pooled).relu_().permute(0, 2, 3, 1).flatten(0, 2)
            shortcut[chunk_slice] = convolve(first.shortcut, pooled).permute(0, 2, 3, 1).flatten(0, 2)

        features = []
        for bins in window_indices.to(self.weight.device).split(self.chunk):
            fused = FusedPass()
            maps = fused.convolve_relu(first.conv2, _gather_maps(reduced, bins))
            maps = fused.convolve_relu(first.conv3, maps, _gather_maps(shortcut, bins))  # [n, 2048, 14, 14]
            maps = fused.run_bottlenecks(later_blocks, maps)
            features.append(fused.mark_overflows(maps.permute(0, 2, 3, 1).mean((1, 2), dtype=torch.float32)))
        return torch.cat(features)


def _gather_maps(table: Tensor, bins: Tensor) -> Tensor:
    """Gather the rows of `table` [U, C] at `bins` [n, 14, 14] into channels-last maps [n, C, 14, 14]."""
    return table.index_select(0, bins.flatten()).unflatten(0, bins.shape).permute(0, 3, 1, 2)


def find_distinct_windows(proposals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct windows [U, 4] of the bins of `proposals` [N, 4], and each bin's index [N, 14, 14].

    A window is its first and last cell. The arithmetic is RoIPool's, whose float32 rounding can widen the last bin.
    """
    corners = (proposals / STRIDE + 0.5).floor()  # [N, 4]
    origin = corners[:, :2, None]  # [N, 2, 1]
    extent = (corners[:, 2:, None] - origin + 1).clamp(min=1)
    bin_size = extent / torch.full_like(extent, BINS)  # CUDA would multiply by a plain number's reciprocal
    edges = bin_size * torch.arange(BINS + 1, device=proposals.device)  # [N, 2, 15]
    first, last = (origin + edges[..., :-1].floor()).long(), (origin + edges[..., 1:].ceil() - 1).long()
    bounds = (first[:, 0, None, :], first[:, 1, :, None], last[:, 0, None, :], last[:, 1, :, None])
    # Pack four 15-bit numbers into one integer, because `unique` is far slower on rows.
    packed = bounds[0] | bounds[1] << 15 | bounds[2] << 30 | bounds[3] << 45  # [N, 14, 14]
    distinct, window_indices = packed.unique(return_inverse=True)
    return torch.stack([distinct >> shift & 0x7FFF for shift in (0, 15, 30, 45)], 1).float(), window_indices
