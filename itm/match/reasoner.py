"""The similarity nodes that SGR, SAF and DMRSN share. Each of these scorers reasons over the nodes differently."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from itm.match.attention import CrossAttentionScorer, apply_attention, compute_attention, compute_cosines
from itm.match.batches import Encoded
from itm.match.composition import ScorerSettings
from itm.match.encoders.base import Dimension, Probability
from itm.match.encoders.paper import SgrafEncoder
from itm.match.functional import build_linear, compute_squared_difference, l2_normalize
from itm.match.matcher import Explanation, InputSpec, PairOutput, SampleBatches


@dataclass(frozen=True)
class ReasonerSettings(ScorerSettings):
    node_width: Dimension = 256  # d
    sharpness: Annotated[float, Field(ge=0, le=100)] = 9.0  # λ, the inverse temperature of the attention.
    dropout: Probability = 0.4  # The default of the encoder's dropout.
    cosine_start: bool = False  # Initialize the logit as the global cosine plus the mean cosine of the queries.


class SimilarityNodes(nn.Module):
    """Computes s(x, y; W) = unit(W (x − y)²) for the global embeddings, and for each query and its attended vector."""

    def __init__(self, embed_dim: int, node_dim: int, inverse_temperature: float) -> None:
        super().__init__()
        self.global_projection = build_linear(embed_dim, node_dim)
        self.local_projection = build_linear(embed_dim, node_dim)
        self.inverse_temperature = inverse_temperature

    @torch.no_grad()
    def initialize_as_cosines(self) -> None:
        """Make channel 0 equal cos(x, y) = 1 − ½ Σ (x − y)², and channel 1 equal 1, before the normalization.

        Without that constant, the normalization would divide out the distance between x and y.
        """
        for layer in (self.global_projection, self.local_projection):
            layer.weight[0], layer.weight[1], layer.bias[:2] = -0.5, 0, 1

    def compute_attention(self, queries: Encoded, context: Encoded) -> Tensor:
        """Compute each query's weights [..., J, L] over the context."""
        return compute_attention(compute_cosines(queries.parts, context.parts), context.mask, self.inverse_temperature)

    def compute_local_nodes(self, attention: Tensor, queries: Tensor, context: Tensor) -> Tensor:
        """Compute the local nodes [..., J, d] before their normalization."""
        return self.local_projection(compute_squared_difference(queries, apply_attention(attention, context)))

    def forward(self, queries: Encoded, context: Encoded) -> Tensor:
        """Compute the nodes [..., 1 + J, d], with the global node first."""
        local_nodes = self.compute_local_nodes(self.compute_attention(queries, context), queries.parts, context.parts)
        global_node = self.global_projection((queries.whole - context.whole).square())
        return l2_normalize(torch.cat([global_node[..., None, :], local_nodes], dim=-2))


class Reasoner(CrossAttentionScorer):
    """A pair scorer over similarity nodes. A subclass implements `reason`."""

    Settings: ClassVar[type] = ReasonerSettings
    settings: ReasonerSettings
    paper_encoder = SgrafEncoder
    applies_sigmoid = True

    def __init__(self, settings: ReasonerSettings, inputs: InputSpec) -> None:
        super().__init__(settings, inputs)
        self.nodes = SimilarityNodes(settings.width, settings.node_width, settings.sharpness)

    @abstractmethod
    def reason(self, nodes: Tensor, mask: Tensor | None) -> Tensor | PairOutput:
        """Map `nodes` [..., N, d] to the logits [...], optionally with auxiliary outputs."""

    def reasons(self, nodes: Tensor) -> dict[str, Any]:
        """Map one pair's `nodes` [N, d] to additional fields of its `Explanation`."""
        return {}

    def start_as_sum(self) -> None:
        """Initialize `reason` to approximate channel 0 of the global node plus its mean over the local nodes."""

    def compute_node_weights(self, word_weights: Tensor, word_count: Tensor) -> Tensor:
        """Convert `word_weights` [..., T] of `word_count` [..., 1] words to the scales [..., 1 + T] of the nodes.

        In a mean over the nodes, the global node then has the same weight as all words together.
        """
        return F.pad(word_weights, (1, 0), value=1) * (word_count + 1) / 2

    @torch.no_grad()
    def prime(self, batches: SampleBatches) -> None:
        if self.settings.cosine_start:
            self.nodes.initialize_as_cosines()
            self.start_as_sum()

    def compute_nodes(self, images: Encoded, captions: Encoded) -> tuple[Tensor, Tensor | None]:
        """Compute the nodes [..., N, d] and their mask. They are unit vectors unless the encoder weights the words."""
        queries, context = self.assign_roles(images, captions)
        nodes = self.nodes(queries, context)
        if queries.weights is not None:
            node_weights = self.compute_node_weights(queries.weights, queries.get_mask().sum(-1, keepdim=True))
            nodes = nodes * node_weights.to(nodes.dtype)[..., None]
        return nodes, None if queries.mask is None else F.pad(queries.mask, (1, 0), value=True)

    def forward(self, images: Encoded, captions: Encoded) -> PairOutput:
        output = self.reason(*self.compute_nodes(images, captions))
        return PairOutput(output) if isinstance(output, Tensor) else output

    def explain(self, image: Encoded, caption: Encoded) -> Explanation:
        fields = self.reasons(self.compute_nodes(image, caption)[0][0])
        if caption.weights is not None:
            fields["weights"] = self.to_word_weights({"word weight": caption.weights[0]}) | fields.get("weights", {})
        return self.build_explanation(self.nodes.compute_attention(*self.assign_roles(image, caption))[0], **fields)


def initialize_from_first_channel(layer: nn.Linear, scale: float, vector_count: int = 1) -> None:
    """Make `layer` return `scale` times the mean of channel 0 over the `vector_count` vectors of its input."""
    nn.init.zeros_(layer.weight).view(vector_count, -1)[:, 0] = scale / vector_count
