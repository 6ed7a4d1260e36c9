"""SGR (Diao, Zhang, Ma and Lu, AAAI 2021). The words are the queries, and the regions are the context."""

from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor, nn

from itm.match.functional import Affinity, build_linear, compute_softmax, project_to_scalar, to_key_mask
from itm.match.matcher import MIN_COCO_IMAGE_COUNT, InputSpec
from itm.match.reasoner import Reasoner, ReasonerSettings, initialize_from_first_channel

STEP_COUNT = 3


def get_sgraf_schedule(training_images: int, flickr_epochs: int) -> dict[str, Any]:
    epochs = 20 if training_images > MIN_COCO_IMAGE_COUNT else flickr_epochs
    return {"epochs": epochs, "decay_every": epochs - 10}


class GraphStep(nn.Module):
    """Computes X ← ReLU(W (E X)), where E is the row-wise softmax of (Q X)(K X)ᵀ."""

    def __init__(self, node_dim: int) -> None:
        super().__init__()
        self.affinity = Affinity(node_dim)
        self.update = build_linear(node_dim, node_dim)

    def forward(self, rows: Tensor, nodes: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the new values of `rows` [..., M, d], a subset of `nodes` [..., N, d], and their edges [..., M, N]."""
        edges = compute_softmax(self.affinity(rows, nodes), to_key_mask(mask))
        return self.update(edges @ nodes).relu(), edges


class Sgr(Reasoner):
    """Similarity graph reasoning: three steps over the nodes, after which the global node gives the logit."""

    def __init__(self, settings: ReasonerSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.steps = nn.ModuleList(GraphStep(settings.node_width) for _ in range(STEP_COUNT))
        self.out = build_linear(settings.node_width, 1)

    @classmethod
    def paper_recipe(cls, training_images: int) -> dict[str, Any]:
        return get_sgraf_schedule(training_images, 40)

    def start_as_sum(self) -> None:
        for step in cast(Iterable[GraphStep], self.steps):
            nn.init.zeros_(step.affinity.query.weight)  # All edges are equal.
            nn.init.eye_(step.update.weight)
        initialize_from_first_channel(self.out, 2)

    def run_steps(self, nodes: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """Return the final global node [..., d], and each step's edges [..., N] into the global node."""
        global_edges = []
        for index, step in enumerate(self.steps, 1):
            rows = nodes if index < STEP_COUNT else nodes[..., :1, :]  # The final local nodes are never read.
            nodes, edges = step(rows, nodes, mask)
            global_edges.append(edges[..., 0, :])
        return nodes[..., 0, :], global_edges

    def reason(self, nodes: Tensor, mask: Tensor | None) -> Tensor:
        return project_to_scalar(self.out, self.run_steps(nodes, mask)[0])

    def reasons(self, nodes: Tensor) -> dict[str, Any]:
        edges = self.run_steps(nodes, None)[1]
        return {"weights": {f"edge into the global node, step {index}": row for index, row in enumerate(edges, 1)}}
