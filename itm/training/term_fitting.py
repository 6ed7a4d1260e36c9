"""Fits the parts of a weighted sum that gradient descent does not train: its query banks and its term weights.

The pairwise terms overfit the training data, so weights that were learned there would be too large.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from itm.match import CaptionBatch, Encoded, ImageBatch
from itm.match.execution.blocks import Blocks
from itm.match.functional import l2_normalize
from itm.match.score.weighted_sum import WeightedSum
from itm.runs.features import ENCODE_BATCH_SIZE, FeatureReader
from itm.store.dataset import Split
from itm.training.positive_pairs import PositivePairs, sample_bank_queries
from itm.training.weight_selection import Candidates, select_weights

POOLED_BANK_SIZES, TOWER_BANK_SIZES = (4096, 16_384), (2048, 4096)  # In images and captions.


@torch.no_grad()
def fill_pooled_banks(
    score: WeightedSum, reader: FeatureReader, training: Split, adapter_inputs: Sequence[Tensor]
) -> None:
    adapters, queries = score.terms["adapter"], sample_bank_queries(training, reader.dataset, *POOLED_BANK_SIZES)
    modalities = zip(("photos", "captions"), (adapters.images, adapters.captions), adapter_inputs, queries, strict=True)
    for bank_name, adapter, inputs, sample in modalities:
        z = inputs[sample.indices]
        vectors = torch.cat([z[:, : adapter.weight.shape[1]], l2_normalize(adapter(z))], dim=1)
        score.terms["hub"].banks[bank_name].set_queries(vectors.half(), sample.positives)


@torch.no_grad()
def fill_tower_banks(score: WeightedSum, reader: FeatureReader, training: Split, device: torch.device) -> None:
    images, captions = sample_bank_queries(training, reader.dataset, *TOWER_BANK_SIZES)
    names, texts = [training.images[n] for n in images.indices], [training.captions[n] for n in captions.indices]
    towers, banks = score.eval().towers, score.terms["hub"].banks
    assert towers is not None
    banks["tower_photos"].set_queries(map(towers, reader.iterate_image_batches(names, device)), images.positives)
    banks["tower_captions"].set_queries(map(towers, reader.iterate_caption_batches(texts, device)), captions.positives)


@torch.no_grad()
def fit_weights(
    score: WeightedSum, free: Collection[str], reader: FeatureReader, val: Split, device: torch.device
) -> None:
    """Fit the `free` weights of `score` on `val`. Hubness depends on them, so the fit is iterated."""
    start = {name: term.weight for name, term in score.terms.items() if not term.for_keywords}
    start = {name: weight for name, weight in start.items() if weight or name in free}
    images = _EncodedModality(score.eval(), start, reader.iterate_image_batches(val.images, device))
    captions = _EncodedModality(score, start, reader.iterate_caption_batches(val.captions + val.wrong_captions, device))
    cosines = {name: (x @ captions.vectors[name].T).cpu() for name, x in images.vectors.items()}
    positive_pairs = PositivePairs(val, reader.dataset)

    def refit(candidates: Candidates, terms: Mapping[str, Tensor]) -> None:
        terms = {**{name: candidates.select_scores(x) for name, x in cosines.items()}, **terms}
        if "hub" in start:
            terms["hub"] = -images.compute_hubness()[candidates.rows] - captions.compute_hubness()[candidates.columns]
        weights = {name: start[name] for name in terms}
        score.set_weights(select_weights(candidates, terms, weights, [name for name in free if name in terms]))

    # Fit the coarse score on negatives mined by all its cosines, and then the full score on the coarse score's.
    standardized_cosines = [x / (x.std() + 1e-8) for x in cosines.values()] or [
        torch.zeros(len(val.images), captions.count)
    ]
    candidates = Candidates(torch.stack(standardized_cosines).sum(0), positive_pairs)
    if cosines:
        refit(candidates, {})
        mining_scores = torch.stack([score.weights[name] * x for name, x in cosines.items()]).sum(0)
        if hub_weight := score.weights["hub"]:
            mining_scores -= hub_weight * (images.compute_hubness()[:, None] + captions.compute_hubness())
        candidates = Candidates(mining_scores, positive_pairs)
    pairwise = {
        name: _score_candidates(score, name, images, captions, candidates)
        for name in start
        if score.terms[name].is_pairwise
    }
    for _ in range(2 if pairwise else 1):
        refit(candidates, pairwise)


def _encode_with_head(score: WeightedSum, batch: ImageBatch | CaptionBatch) -> Encoded:
    """Encode `batch` with the towers, and with the head if that has an encoder, whatever their weights are."""
    assert score.towers is not None
    towers = score.towers(batch)
    encoded = score.terms["head"].encode(batch, towers)
    return towers if encoded is None else replace(towers, terms={"head": encoded})


class _EncodedModality:
    """The images or the captions of `val`, encoded by the terms in `names`."""

    def __init__(
        self, score: WeightedSum, names: Collection[str], batches: Iterable[ImageBatch | CaptionBatch]
    ) -> None:
        self.score, self.batches = score, list(batches)
        on_towers = any(score.terms[name].reads_towers for name in names)
        self.towers = [_encode_with_head(score, batch) if on_towers else None for batch in self.batches]
        terms = {name: score.terms[name] for name in names if score.terms[name].space}
        self._batch_vectors = [
            {name: term.compute_vector(batch, towers) for name, term in terms.items()}
            for batch, towers in zip(self.batches, self.towers, strict=True)
        ]
        self.vectors = {name: torch.cat([vectors[name] for vectors in self._batch_vectors]) for name in terms}
        self.count = sum(len(b.features if isinstance(b, ImageBatch) else b.lengths) for b in self.batches)
        self._hubness: dict[tuple[float, ...], Tensor] = {}

    def compute_hubness(self) -> Tensor:
        """Compute the hubness [n] under the current term weights."""
        weights = tuple(weight for name, weight in self.score.weights.items() if name not in ("hub", "head"))
        if weights not in self._hubness:
            _, full_hubness = torch.cat(
                list(map(self.score.compute_hubness, self.batches, self.towers, self._batch_vectors)), dim=1
            )
            self._hubness[weights] = full_hubness.cpu()
        return self._hubness[weights]


def _score_candidates(
    score: WeightedSum, name: str, images: _EncodedModality, captions: _EncodedModality, candidates: Candidates
) -> Tensor:
    """Compute the unweighted scores [P] of the pairwise term `name` on `candidates`."""
    rows, columns, scores = candidates.rows, candidates.columns, torch.empty(len(candidates.rows))
    encoded_images = Encoded.concatenate(filter(None, images.towers), images.count)
    blocks, term = Blocks.from_device(encoded_images.whole.device), partial(score.score_term, name)
    for chunk_index, chunk in enumerate(filter(None, captions.towers)):
        is_in_chunk = columns // ENCODE_BATCH_SIZE == chunk_index
        scores[is_in_chunk] = (
            blocks.score_listed_pairs(
                score, encoded_images, chunk, rows[is_in_chunk], columns[is_in_chunk] % ENCODE_BATCH_SIZE, term
            )
            .float()
            .cpu()
        )
    return scores
