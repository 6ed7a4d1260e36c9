"""Layers that map region features [I, R, F] to [I, R, D], optionally gated by their boxes."""

import torch
from torch import Tensor, nn

from itm.match.batches import ImageBatch
from itm.match.functional import BatchNorm, build_linear, upcast


def compute_box_geometry(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Map `boxes` [I, R, 4] and image `sizes` [I, 2] to [I, R, 6]: x1/W, y1/H, w/W, h/H, w/h and wh/WH."""
    corner, extent, image_size = boxes[..., :2], boxes[..., 2:] - boxes[..., :2], sizes[:, None].clamp_min(1)
    aspect_ratio = extent[..., :1] / extent[..., 1:].clamp_min(1)
    fraction = extent / image_size
    return torch.cat([corner / image_size, fraction, aspect_ratio, fraction[..., :1] * fraction[..., 1:]], dim=-1)


class BoxGate(nn.Linear):
    """Computes v ⊙ sigmoid(linear(P)), where P is the geometry of the region's box.

    With Xavier's initialization every gate starts near 0.5. A positive `spread` instead opens each channel's gate on
    one side of a random line through the center of the image.
    """

    def __init__(self, embed_dim: int, spread: float) -> None:
        super().__init__(6, embed_dim)
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)
        if spread:
            slope = spread * torch.randn(embed_dim, 2)
            self.weight.data[:, :4] = torch.cat([slope, slope / 2], dim=1)  # The center of a box is x1 + w / 2.
            self.bias.data.copy_(-slope.sum(1) / 2)

    def apply_gate(self, v: Tensor, images: ImageBatch) -> Tensor:
        assert images.boxes is not None and images.sizes is not None
        return v * self(compute_box_geometry(images.boxes, images.sizes).to(self.weight.dtype)).sigmoid()


class RegionEncoder(nn.Module):
    """Computes linear(r), gated by the box if `uses_boxes` is True."""

    def __init__(self, feature_dim: int, embed_dim: int, uses_boxes: bool, box_spread: float = 0) -> None:
        super().__init__()
        self.project = build_linear(feature_dim, embed_dim)
        self.position = BoxGate(embed_dim, box_spread) if uses_boxes else None

    def forward(self, images: ImageBatch) -> Tensor:
        v = self.project(images.features.to(self.project.weight.dtype))
        return self.position.apply_gate(v, images) if self.position else v


class ResidualRegionEncoder(nn.Module):
    """Computes linear(r) + MLP(r), as in VSE∞ and RCAR. The MLP has a batch norm over all regions of the batch."""

    def __init__(self, feature_dim: int, embed_dim: int) -> None:
        super().__init__()
        self.project, hidden_dim = build_linear(feature_dim, embed_dim), embed_dim // 2
        self.mlp = nn.Sequential(
            nn.Linear(feature_dim, hidden_dim), BatchNorm(hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, embed_dim)
        )

    def forward(self, images: ImageBatch) -> Tensor:
        r = images.features.to(self.project.weight.dtype).flatten(0, 1)
        return upcast(self.project(r) + self.mlp(r)).unflatten(0, images.features.shape[:2])
