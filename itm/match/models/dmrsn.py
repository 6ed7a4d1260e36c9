"""DMRSN (Zhang, 2024), reconstructed from the article's prose. `docs/papers.md` lists the choices that are ours.

Each cell maps nodes [..., N, d], with the global node first, to the same shape.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.attention import QueryModality
from itm.match.batches import Encoded
from itm.match.encoders.base import Dimension, Scale
from itm.match.functional import (
    Affinity,
    build_linear,
    build_mlp,
    compute_max,
    compute_softmax,
    compute_weighted_sum,
    l2_normalize,
    mix_tensors,
    project_to_scalar,
    to_key_mask,
    upcast,
)
from itm.match.matcher import InputSpec, PairOutput
from itm.match.reasoner import Reasoner, ReasonerSettings, initialize_from_first_channel

LAYER_COUNT = 3


@dataclass(frozen=True)
class DmrsnSettings(ReasonerSettings):
    width: Dimension = 512
    queries: QueryModality = "regions"
    cells: tuple[Literal["rrc", "src", "ggc", "lrc"], ...] = ("rrc", "src", "ggc", "lrc")
    box_encoding: bool = True
    regulariser: Scale = 0.5  # μ

    def __post_init__(self) -> None:
        if not self.cells or len(set(self.cells)) < len(self.cells):
            raise ValueError(f"cells must name one or more of rrc, src, ggc and lrc, each once, got {self.cells}")


def compute_mean_weights(mask: Tensor, local_only: bool = False) -> Tensor:
    """Return the weights [..., N] that average the valid nodes of `mask`, or only the local ones."""
    mask = F.pad(mask[..., 1:], (1, 0)) if local_only else mask
    return mask / mask.sum(-1, keepdim=True)


class Rectify(nn.Module):
    """RRC: ReLU(X), the residual path."""

    def __init__(self, node_dim: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, mask: Tensor | None, local_weights: Tensor) -> Tensor:
        return x.relu()


class SelfReason(nn.Module):
    """SRC: softmax((Q X)(K X)ᵀ / √d) X."""

    def __init__(self, node_dim: int) -> None:
        super().__init__()
        self.affinity = Affinity(node_dim, scale=node_dim**-0.5)

    def forward(self, x: Tensor, mask: Tensor | None, local_weights: Tensor) -> Tensor:
        return compute_softmax(self.affinity(x, x), to_key_mask(mask)) @ x


class GlobalGate(nn.Module):
    """GGC: x_i ⊙ sigmoid(F_g g + F_l x_i). The global node g is unchanged."""

    def __init__(self, node_dim: int) -> None:
        super().__init__()
        self.global_projection = build_linear(node_dim, node_dim)
        self.local_projection = build_linear(node_dim, node_dim)

    def forward(self, x: Tensor, mask: Tensor | None, local_weights: Tensor) -> Tensor:
        g = x[..., :1, :]
        gated = x * (self.global_projection(g) + self.local_projection(x)).sigmoid()
        return torch.cat([g, gated[..., 1:, :]], dim=-2)


class LocalRefine(nn.Module):
    """LRC: g + MLP(g ⊙ tanh(F_ω p) + F_β p), where p concatenates the maximum and the mean of the local nodes."""

    def __init__(self, node_dim: int) -> None:
        super().__init__()
        self.scale, self.shift = build_linear(2 * node_dim, node_dim), build_linear(2 * node_dim, node_dim)
        self.mlp = build_mlp(node_dim, node_dim, node_dim)

    def forward(self, x: Tensor, mask: Tensor | None, local_weights: Tensor) -> Tensor:
        g, local_nodes = x[..., :1, :], x[..., 1:, :]
        local_max = compute_max(local_nodes, None if mask is None else mask[..., 1:])
        p = torch.cat([local_max, compute_weighted_sum(local_weights, x)], dim=-1)[..., None, :]
        return torch.cat([g + self.mlp(g * self.scale(p).tanh() + self.shift(p)), local_nodes], dim=-2)


CELLS = {"rrc": Rectify, "src": SelfReason, "ggc": GlobalGate, "lrc": LocalRefine}


class Routers(nn.ModuleDict):
    """Computes each cell's routing weights, ReLU(tanh(MLP(mean of its input))), for its `path_count` paths."""

    def __init__(self, cells: tuple[str, ...], node_dim: int, path_count: int) -> None:
        super().__init__({name: build_mlp(node_dim, node_dim // 2, path_count) for name in cells})
        for router in self.values():
            nn.init.constant_(router.get_parameter("2.bias"), 1.5)  # All paths start open.

    def forward(self, means: Sequence[Tensor]) -> Tensor:
        """Map each cell's mean input [..., d] to [..., cell, path]."""
        logits = [router(mean) for router, mean in zip(self.values(), means, strict=True)]
        return upcast(torch.stack(logits, dim=-2)).tanh().relu()


class Layer(nn.Module):
    """Parallel cells, each with a router."""

    def __init__(self, cells: tuple[str, ...], node_dim: int, path_count: int) -> None:
        super().__init__()
        self.cells = nn.ModuleDict({name: CELLS[name](node_dim) for name in cells})
        self.routers = Routers(cells, node_dim, path_count)

    def forward(
        self, inputs: Sequence[Tensor], mask: Tensor | None, mean_weights: Tensor, local_weights: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Return each cell's output, and the routing weights [..., cell, path]."""
        outputs = [cell(x, mask, local_weights) for cell, x in zip(self.cells.values(), inputs, strict=True)]
        return outputs, self.routers([compute_weighted_sum(mean_weights, x) for x in inputs])


class Dmrsn(Reasoner):
    Settings = DmrsnSettings
    settings: DmrsnSettings

    def __init__(self, settings: DmrsnSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.regions_are_queries = settings.queries == "regions"
        cell_count, node_dim = len(settings.cells), settings.node_width
        path_counts = [cell_count] * (LAYER_COUNT - 1) + [1]
        self.layers = nn.ModuleList(Layer(settings.cells, node_dim, path_count) for path_count in path_counts)
        self.out = build_linear(cell_count * node_dim, 1)
        self.selection = build_linear(cell_count * sum(path_counts), node_dim)

    @classmethod
    def paper_recipe(cls, training_images: int) -> dict[str, Any]:
        return {"batch_size": 64, "epochs": 30, "decay_every": 15}

    @classmethod
    def wants_boxes(cls, settings: DmrsnSettings) -> bool:
        return settings.box_encoding

    def start_as_sum(self) -> None:
        for cell in self.modules():
            if isinstance(cell, SelfReason):
                nn.init.zeros_(cell.affinity.query.weight)  # The attention is uniform.
            if isinstance(cell, LocalRefine):
                nn.init.zeros_(cell.mlp.get_parameter("2.weight"))  # The cell is the identity.
        initialize_from_first_channel(self.out, 1.2, len(self.settings.cells))

    def compute_node_weights(self, word_weights: Tensor, word_count: Tensor) -> Tensor:
        """Leave the global node unscaled, since the readout adds it to the mean of the local nodes."""
        return F.pad(word_weights * word_count, (1, 0), value=1)

    def route_nodes(self, nodes: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Return the logits [...], and each layer's routing weights [..., cell, path]."""
        valid = torch.ones_like(nodes[..., 0]) if mask is None else mask.to(nodes.dtype)
        mean_weights, local_weights = compute_mean_weights(valid), compute_mean_weights(valid, local_only=True)
        inputs, routing_weights = [nodes] * len(self.settings.cells), []
        for index, layer in enumerate(cast(Iterable[Layer], self.layers), 1):
            outputs, layer_weights = layer(inputs, mask, mean_weights, local_weights)
            routing_weights.append(layer_weights)
            if index < LAYER_COUNT:  # A cell's input is the weighted mean of the previous outputs.
                inputs = mix_tensors(layer_weights / (layer_weights.sum(-2, keepdim=True) + 1e-8), outputs)
        readout_weights = F.pad(local_weights[..., 1:], (1, 0), value=1)  # The global node plus the local mean.
        readouts = torch.stack([compute_weighted_sum(readout_weights, x) for x in outputs], dim=-2)
        return project_to_scalar(self.out, (readouts * routing_weights[-1]).flatten(-2)), routing_weights

    def reason(self, nodes: Tensor, mask: Tensor | None) -> PairOutput:
        """The auxiliary outputs are all routing weights of the pair."""
        logits, routing_weights = self.route_nodes(nodes, mask)
        return PairOutput(logits, torch.cat([layer.flatten(-2) for layer in routing_weights], dim=-1))

    def reasons(self, nodes: Tensor) -> dict[str, Any]:
        return {"cells": tuple(name.upper() for name in self.settings.cells), "paths": self.route_nodes(nodes, None)[1]}

    def compute_auxiliary_loss(
        self, auxiliary: Tensor, images: Encoded, captions: Encoded, image_indices: Tensor
    ) -> Tensor | float:
        """Compute μ Σ_ij (u_i·u_j − A_ij)² / C, which makes similar pairs take similar paths."""
        if not self.settings.regulariser:
            return 0.0
        u = l2_normalize(upcast(self.selection(auxiliary)))  # [C, d]
        similarity = (images.whole[image_indices] @ captions.whole.T).detach()  # A. A gradient would flatten it.
        return self.settings.regulariser * upcast(u @ u.T - similarity).square().sum() / len(image_indices)
