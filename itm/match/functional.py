"""Operations and layers that the models share. A mask is True at valid rows, and None means that all are valid."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def upcast(x: Tensor) -> Tensor:
    """Convert half precision to float32, and leave float64 unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Return a context that disables autocast on the device of `x`."""
    device_type = x.device.type
    return torch.autocast(device_type, enabled=False) if torch.amp.is_autocast_available(device_type) else nullcontext()


def compute_dot_product(x: Tensor, y: Tensor) -> Tensor:
    """Compute the dot products [...] of `x` and `y` [..., K], never in half precision."""
    with disable_autocast(x):
        return torch.einsum("...k,...k->...", x, y)


def compute_l2_norm(x: Tensor, dim: int = -1) -> Tensor:
    """Compute the L2 norm along `dim`, plus an epsilon that the dtype of `x` can represent."""
    return torch.linalg.vector_norm(x, dim=dim, keepdim=True).to(x.dtype) + max(1e-8, torch.finfo(x.dtype).tiny)


def l2_normalize(x: Tensor, dim: int = -1) -> Tensor:
    return x / compute_l2_norm(x, dim)


def compute_squared_difference(q: Tensor, a: Tensor) -> Tensor:
    """Compute (q − a / ‖a‖)²."""
    difference = torch.addcmul(q.to(a.dtype), a, -1 / compute_l2_norm(a)).to(a.dtype)
    return difference * difference  # `square` would run in float32 under CUDA's autocast.


def compute_softmax(x: Tensor, mask: Tensor | None) -> Tensor:
    """Compute the softmax over the valid entries of the last dimension."""
    return (x if mask is None else x.masked_fill(~mask, -torch.inf)).softmax(-1)


def compute_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Compute the mean [..., D] of the valid rows of `x` [..., L, D]."""
    return x.mean(-2) if mask is None else (x * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True)


def compute_max(x: Tensor, mask: Tensor | None) -> Tensor:
    """Compute the maximum [..., D] of the valid rows of `x` [..., L, D]."""
    return (x if mask is None else x.masked_fill(~mask[..., None], -torch.inf)).amax(-2)


def compute_weighted_sum(weights: Tensor, x: Tensor) -> Tensor:
    """Sum the rows of `x` [..., L, D] with `weights` [..., L]."""
    return torch.matmul(weights[..., None, :].to(x.dtype), x).squeeze(-2)


def mix_tensors(weights: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Compute M weighted sums of K `tensors` [..., N, d], with `weights` [..., K, M]."""
    stacked = torch.stack(tensors, dim=-3)
    mixed = torch.matmul(weights.mT.to(stacked.dtype), stacked.flatten(-2))
    return list(mixed.unflatten(-1, stacked.shape[-2:]).unbind(-3))


def to_key_mask(mask: Tensor | None) -> Tensor | None:
    """Reshape `mask` [..., L] to [..., 1, L], so that it applies to every row of an attention matrix."""
    return None if mask is None else mask[..., None, :]


def build_linear(input_dim: int, output_dim: int) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(build_linear(input_dim, hidden_dim), nn.ReLU(), build_linear(hidden_dim, output_dim))


def project_to_scalar(layer: nn.Linear, x: Tensor) -> Tensor:
    """Apply a `layer` with one output to `x` [..., d] in float32, since scores would tie in half precision."""
    return (upcast(x) * layer.weight[0]).sum(-1) + layer.bias[0]


class BatchNorm(nn.BatchNorm1d):
    """A batch norm that accepts a batch of one row. Under `torchrun`, the trainer synchronizes `normalize_batch`."""

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize_batch(x)

    def normalize_batch(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class Affinity(nn.Module):
    """Computes scale · (Q x_p)·(K x_q) for a softmax over q.

    The bias of K adds a constant to each row, which the softmax ignores. So this is x_q·Kᵀ(Q x_p + b), one projection.
    """

    def __init__(self, node_dim: int, scale: float = 1) -> None:
        super().__init__()
        self.query, self.key, self.scale = build_linear(node_dim, node_dim), build_linear(node_dim, node_dim), scale

    def forward(self, rows: Tensor, nodes: Tensor) -> Tensor:
        """Map `rows` [..., M, d] and `nodes` [..., N, d] to [..., M, N]."""
        key_weight = self.scale * self.key.weight.T
        return F.linear(rows, key_weight @ self.query.weight, key_weight @ self.query.bias) @ nodes.mT
