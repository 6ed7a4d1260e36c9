"""SAF (Diao, Zhang, Ma and Lu, AAAI 2021). The words are the queries, and the regions are the context."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from itm.match.functional import build_linear, compute_weighted_sum, l2_normalize, project_to_scalar, upcast
from itm.match.matcher import InputSpec, PairOutput
from itm.match.models.sgr import get_sgraf_schedule
from itm.match.reasoner import Reasoner, ReasonerSettings, initialize_from_first_channel


class CaptionNorm(nn.BatchNorm1d):
    """SAF's one-channel batch norm. It trains as if it were called once per caption, on all images and all nodes."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize all pairs [I, C, N]. A list of pairs [P, N] is normalized with the running statistics."""
        mean, variance = self.running_mean, self.running_var
        if self.training and x.ndim == 3:
            valid = torch.ones_like(x) if mask is None else mask.expand_as(x).to(x.dtype)
            count = valid.sum((0, 2), keepdim=True)
            mean = (x * valid).sum((0, 2), keepdim=True) / count  # [1, C, 1]
            variance = ((x - mean).square() * valid).sum((0, 2), keepdim=True) / count
            self.update_running_statistics(mean.flatten(), (variance * count / (count - 1)).flatten())
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias

    @torch.no_grad()
    def update_running_statistics(self, means: Tensor, variances: Tensor) -> None:
        """Apply one update of the running averages for each of `means` and `variances` [n], in closed form."""
        ages = torch.arange(means.shape[0], device=means.device, dtype=means.dtype).flip(0)
        weights = self.momentum * (math.log(1 - self.momentum) * ages).exp()
        for running, values in ((self.running_mean, means), (self.running_var, variances)):
            running.add_((weights * (values - running)).sum())


class Saf(Reasoner):
    """Similarity attention filtration: z = unit(Σ g_p x_p), with gates g_p ∝ sigmoid(BN(w·x_p))."""

    couples_pairs = True

    def __init__(self, settings: ReasonerSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.gate = build_linear(settings.node_width, 1)
        self.norm = CaptionNorm(1)
        self.out = build_linear(settings.node_width, 1)

    @classmethod
    def paper_recipe(cls, training_images: int) -> dict[str, Any]:
        return get_sgraf_schedule(training_images, 30)

    def start_as_sum(self) -> None:
        initialize_from_first_channel(self.out, 2)

    def compute_gates(self, gate_logits: Tensor, mask: Tensor | None) -> Tensor:
        gates = self.norm(gate_logits, mask).sigmoid()
        gates = gates if mask is None else gates * mask
        return gates / (gates.sum(-1, keepdim=True) + 1e-8)

    def reason(self, nodes: Tensor, mask: Tensor | None) -> PairOutput:
        """The auxiliary outputs are the count, the sum and the sum of squares of the pair's gate logits."""
        gate_logits = upcast(self.gate(nodes)[..., 0])  # [..., N]
        z = l2_normalize(upcast(compute_weighted_sum(self.compute_gates(gate_logits, mask), nodes)))
        powers = torch.stack([torch.ones_like(gate_logits), gate_logits, gate_logits.square()], dim=-1).detach()
        return PairOutput(
            project_to_scalar(self.out, z), (powers if mask is None else powers * mask[..., None]).sum(-2)
        )

    def update_statistics(self, auxiliary: Tensor) -> None:
        count, total, total_of_squares = auxiliary.sum(0, keepdim=True).unbind(1)
        mean = total / count
        self.norm.update_running_statistics(mean, (total_of_squares / count - mean.square()).clamp_min(0))

    def reasons(self, nodes: Tensor) -> dict[str, Any]:
        return {"weights": {"filter weight": self.compute_gates(upcast(self.gate(nodes)[..., 0]), None)}}
