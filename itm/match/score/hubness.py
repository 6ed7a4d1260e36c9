"""The correction for hubness: some images and captions score well with every query, and displace true matches.

A candidate's hubness is its mean score with its nearest training queries. Its positives are excluded, so a training
image is treated like a new one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.match.alignment import compute_alignment
from itm.match.batches import Encoded, FeatureBatch, ImageBatch
from itm.match.functional import upcast
from itm.match.score.terms import ResizableModule, Term

MIN_EXCLUDED_QUERIES = 8  # In a small bank, this many queries are never among a candidate's neighbors.
STORED_PART_COUNT = 18  # The regions or words that a bank stores per query.
CANDIDATE_BATCH_SIZE = 32


@dataclass(frozen=True)
class BankPositives:
    """A query is a positive of the candidates in its group."""

    groups: Tensor  # [N]: the group of each query.
    keys: Tensor  # [M]: the sorted keys of the training candidates.
    key_groups: Tensor  # [M]


class Bank(ResizableModule):
    """The vectors of training queries of one modality. It starts with one zero vector, so every hubness is zero."""

    vectors: Tensor  # [N, K]
    groups: Tensor
    keys: Tensor
    key_groups: Tensor

    def __init__(self, vector_dim: int, neighbor_count: int) -> None:
        super().__init__()
        self.neighbor_count = neighbor_count
        self.register_buffer("vectors", torch.zeros(1, vector_dim))
        for name in ("groups", "keys", "key_groups"):
            self.register_buffer(name, torch.zeros(1, dtype=torch.long))

    def set_queries(self, vectors: Tensor, positives: BankPositives) -> None:
        for name, tensor in {"vectors": vectors, **vars(positives)}.items():
            setattr(self, name, tensor.to(self.vectors.device))

    def find_neighbors(self, candidates: Tensor, keys: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
        """Return the dot products and the indices [n, count] of each candidate's nearest queries, best first."""
        products = upcast(F.linear(candidates, self.vectors[:, : candidates.shape[1]].to(candidates.dtype)))
        if keys is not None:
            indices = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
            groups = self.key_groups[indices].where(self.keys[indices] == keys, -1)
            products = products.where(groups[:, None] != self.groups, products.amin(1, keepdim=True))
        return products.topk(max(1, min(count, len(self.vectors) - MIN_EXCLUDED_QUERIES)))

    def forward(self, candidates: Tensor, keys: Tensor | None) -> Tensor:
        """Compute the hubness [n] of `candidates` [n, K]."""
        return self.find_neighbors(candidates, keys, self.neighbor_count)[0].mean(-1)


class TowerBank(ResizableModule):
    """A bank that also stores each caption's highest-weighted words, or a uniform sample of each image's regions."""

    parts: Tensor  # [N, STORED_PART_COUNT, D]
    weights: Tensor  # [N, STORED_PART_COUNT]: the weights of the words.

    def __init__(self, embed_dim: int, neighbor_count: int) -> None:
        super().__init__()
        self.coarse = Bank(embed_dim, neighbor_count)
        self.register_buffer("parts", torch.zeros(1, STORED_PART_COUNT, embed_dim, dtype=torch.float16))
        self.register_buffer("weights", torch.zeros(1, STORED_PART_COUNT))

    def set_queries(self, batches: Iterable[Encoded], positives: BankPositives) -> None:
        vectors, self.parts, self.weights = map(torch.cat, zip(*map(_select_stored_parts, batches), strict=True))
        self.coarse.set_queries(vectors, positives)

    def forward(self, candidates: Encoded, keys: Tensor | None, global_weight: float, word_weight: float) -> Tensor:
        """Compute the hubness [2, n] under the global cosine, and under that plus the alignment."""
        neighbor_count = self.coarse.neighbor_count
        cosines, indices = self.coarse.find_neighbors(candidates.whole, keys, 2 * neighbor_count)
        coarse_scores = full_scores = global_weight * cosines
        if word_weight:
            index_batches = indices.split(CANDIDATE_BATCH_SIZE)
            batches = candidates.split(list(map(len, index_batches)))
            alignments = torch.cat(list(map(self._compute_alignments, batches, index_batches)))
            full_scores = (coarse_scores + word_weight * alignments).sort(descending=True).values
        return torch.stack([coarse_scores, full_scores])[..., :neighbor_count].mean(-1)

    def _compute_alignments(self, candidates: Encoded, indices: Tensor) -> Tensor:
        """Compute each candidate's alignments [n, k] with the queries at its `indices` [n, k]."""
        parts = self.parts[indices].to(candidates.parts.dtype).flatten(1, 2)
        cosines = (parts @ candidates.parts.mT).unflatten(1, (-1, STORED_PART_COUNT))  # [n, k, stored parts, L]
        if candidates.weights is None:
            return compute_alignment(cosines, self.weights[indices])
        return compute_alignment(cosines.mT, candidates.weights[:, None])


class HubnessCorrection(Term):
    """Subtracts the hubness of the image and of the caption, under the other sentence terms except the head."""

    label, is_correction = "hub correction", True

    def __init__(self, banks: Mapping[str, nn.Module], weight: float) -> None:
        super().__init__(weight)
        self.banks = nn.ModuleDict(banks)

    def compute_hubness(
        self, batch: FeatureBatch, pooled: Tensor | None, towers: Encoded | None, term_weights: Mapping[str, float]
    ) -> Tensor:
        """Compute the hubness [2, n] under the coarse score and the full score. `pooled` is already weighted."""
        bank_name, summands = "captions" if isinstance(batch, ImageBatch) else "photos", []
        if pooled is not None:
            summands.append(self.banks[bank_name](pooled, batch.keys).expand(2, -1))
        if towers is not None and f"tower_{bank_name}" in self.banks:
            tower_weights = term_weights.get("global", 0.0), term_weights.get("word", 0.0)
            summands.append(self.banks[f"tower_{bank_name}"](towers, batch.keys, *tower_weights))
        return torch.stack(summands).sum(0)


def build_banks(pooled_dim: int, tower_dim: int) -> dict[str, nn.Module]:
    """Build the banks for a dual encoder's pooled and adapted vectors, and for the towers. 0 omits either pair."""
    banks: dict[str, nn.Module] = {}
    if pooled_dim:
        banks |= {"photos": Bank(2 * pooled_dim, 12), "captions": Bank(2 * pooled_dim, 24)}
    if tower_dim:
        banks |= {"tower_photos": TowerBank(tower_dim, 8), "tower_captions": TowerBank(tower_dim, 16)}
    return banks


def _select_stored_parts(queries: Encoded) -> tuple[Tensor, Tensor, Tensor]:
    part_count, weights = queries.parts.shape[1], queries.whole.new_zeros(len(queries), STORED_PART_COUNT)
    if queries.weights is None:
        indices = torch.arange(STORED_PART_COUNT, device=weights.device) * part_count // STORED_PART_COUNT
        indices = indices.expand(len(queries), -1)
    else:
        weights, indices = F.pad(queries.weights, (0, STORED_PART_COUNT)).topk(STORED_PART_COUNT)
        weights = weights / weights.sum(-1, keepdim=True)
    parts = queries.parts.take_along_dim(indices.clamp_max(part_count - 1)[..., None], dim=1)
    return queries.whole, parts.half(), weights
