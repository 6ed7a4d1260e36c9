"""The terms on a dual encoder's output: the unit vectors x of an image, r of a region and t of a text."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.match.batches import Encoded, FeatureBatch, ImageBatch
from itm.match.functional import compute_dot_product, l2_normalize, upcast
from itm.match.score.terms import ResizableModule, Term


def normalize_pooled(batch: FeatureBatch) -> Tensor:
    """Return x or t, [n, E]."""
    assert batch.pooled is not None
    return l2_normalize(upcast(batch.pooled))


def compute_adapter_input(batch: FeatureBatch) -> Tensor:
    """Concatenate x or t with the mean of the regions or of the token states, which gives [n, E + F]."""
    x = normalize_pooled(batch)
    if isinstance(batch, ImageBatch):
        return torch.cat([x, batch.features.mean(1, dtype=x.dtype)], dim=-1)
    token_indices = torch.arange(len(batch.tokens), device=x.device)
    mean_tokens = F.embedding_bag(token_indices, batch.tokens.to(x.dtype), batch.get_start_indices(), mode="mean")
    return torch.cat([x, mean_tokens], dim=-1)


class Adapter(ResizableModule):
    """Computes x + (z − mean) W, where z starts with x. Before training, W is empty and the result is x."""

    mean: Tensor
    weight: Tensor

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(0))
        self.register_buffer("weight", torch.zeros(0, embed_dim))

    @property
    def is_trained(self) -> bool:
        return len(self.weight) > 0

    def forward(self, z: Tensor) -> Tensor:
        x = z[:, : self.weight.shape[1]]
        return x + upcast((z - self.mean) @ self.weight) if self.is_trained else x


def compute_rbf_kernel(t: Tensor, keywords: Tensor, bandwidth: Tensor) -> Tensor:
    """Compute exp((t·k − 1) / bandwidth) [n, K] for `t` [n, E] and `keywords` [K, E]."""
    return ((compute_dot_product(t[:, None], keywords) - 1) / bandwidth).exp()


class QueryAdapter(ResizableModule):
    """Computes t + Σ rbf(t, k) w_k over its keywords k, so a text that is far from all of them is unchanged."""

    keywords: Tensor  # [K, E]
    bandwidth: Tensor  # [K]
    weight: Tensor  # [K, E]

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.register_buffer("keywords", torch.zeros(0, embed_dim))
        self.register_buffer("bandwidth", torch.zeros(0))
        self.register_buffer("weight", torch.zeros(0, embed_dim))

    @property
    def is_trained(self) -> bool:
        return len(self.weight) > 0

    def forward(self, t: Tensor) -> Tensor:
        return t + upcast(compute_rbf_kernel(t, self.keywords, self.bandwidth) @ self.weight) if self.is_trained else t


class ZeroShotCosine(Term):
    """x·t."""

    label, space = "zero-shot cosine", "pooled"

    def compute_vector(self, batch: FeatureBatch, towers: Encoded | None) -> Tensor:
        return normalize_pooled(batch)


class AdaptedCosine(Term):
    """The cosine of the outputs of an image adapter and a caption adapter."""

    label, space = "adapted cosine", "adapted"

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.images, self.captions = Adapter(embed_dim), Adapter(embed_dim)

    def compute_vector(self, batch: FeatureBatch, towers: Encoded | None) -> Tensor:
        adapter = self.images if isinstance(batch, ImageBatch) else self.captions
        return l2_normalize(adapter(compute_adapter_input(batch)))


class KeywordCosine(Term):
    """x·q, where the query q is the output of an adapter on t."""

    label, space, for_keywords = "keyword cosine", "pooled", True

    def __init__(self, embed_dim: int, weight: float) -> None:
        super().__init__(weight)
        self.query = QueryAdapter(embed_dim)

    def compute_vector(self, batch: FeatureBatch, towers: Encoded | None) -> Tensor:
        return normalize_pooled(batch) if isinstance(batch, ImageBatch) else self.query(normalize_pooled(batch))


class BestRegion(KeywordCosine):
    """The largest r·q. The coarse score approximates it with x·q, so `score_pairs` returns the difference."""

    label, is_pairwise = "best region", True

    def encode(self, batch: FeatureBatch, towers: Encoded | None) -> Encoded:
        vector = self.compute_vector(batch, towers)
        if not isinstance(batch, ImageBatch):
            return Encoded(vector[:, None, :0], vector)
        regions = batch.features[..., : vector.shape[1]]  # These stay in half precision, and are not normalized.
        inverse_norms = 1 / (torch.linalg.vector_norm(regions, dim=-1, dtype=vector.dtype) + 1e-8)
        return Encoded(regions, vector, weights=inverse_norms)

    def compute_region_cosines(self, images: Encoded, caption: Encoded) -> Tensor:
        assert images.weights is not None
        return images.weights * compute_dot_product(images.parts.to(caption.whole.dtype), caption.whole[..., None, :])

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        best_cosine = self.compute_region_cosines(images, captions).amax(-1)
        return best_cosine - compute_dot_product(images.whole, captions.whole)

    def strip_for_cache(self, encoded: Encoded) -> Encoded | None:
        return None if encoded.parts.numel() else encoded  # An image's regions are already in the store.

    def restore_from_cache(self, cached: Encoded | None, read_features: Callable[[], FeatureBatch]) -> Encoded:
        return self.encode(read_features(), None) if cached is None else cached


class KeywordOffset(Term):
    """A constant that calibrates the scores of keywords to those of sentences, for when both are ranked together."""

    label, space, for_keywords, is_correction = "keyword offset", "constant", True, True

    def compute_vector(self, batch: FeatureBatch, towers: Encoded | None) -> Tensor:
        return torch.ones_like(normalize_pooled(batch)[:, :1])
