"""Every model is a weighted sum of terms. With k a text's `keyword_share`:

score = (1 − k) Σ sentence terms + k Σ keyword terms

k is 0 if no keyword term is active. A paper's model is a sum of one term, and an ensemble has equal weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from itm.errors import ItmError
from itm.match.batches import CaptionBatch, Encoded, FeatureBatch, ImageBatch
from itm.match.encoders.towers import Towers
from itm.match.functional import compute_dot_product
from itm.match.matcher import Explanation, Matcher, explain_by_cosines
from itm.match.score.dual import Adapter, QueryAdapter
from itm.match.score.hubness import HubnessCorrection, TowerBank
from itm.match.score.query_length import compute_keyword_share
from itm.match.score.terms import Head, HeadMatcher, Term

ZERO_SHOT = "zero-shot"
MATCHER = "matcher"  # The name of the only term of a paper's model.


class ModelTerm(Term):
    """The score of a complete model. Its retrieval embeddings only approximate it, and so are not a summand."""

    def __init__(self, model: "Matcher | WeightedSum", weight: float) -> None:
        super().__init__(weight)
        self.model: Any = model
        self.is_pairwise, self.regions_are_queries = not model.coarse_is_score, model.regions_are_queries

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        scores: Tensor = self.model.score_pairs(images, captions)
        return scores


class MatcherTerm(ModelTerm):
    def encode(self, batch: FeatureBatch, towers: Encoded | None) -> Encoded:
        return self.model.encode_images(batch) if isinstance(batch, ImageBatch) else self.model.encode_captions(batch)

    def strip_for_cache(self, encoded: Encoded) -> Encoded:
        return encoded if self.is_pairwise else _keep_only_vectors(encoded)


class MemberTerm(ModelTerm):
    """One member of an ensemble, which is itself a weighted sum."""

    def encode(self, batch: FeatureBatch, towers: Encoded | None) -> Encoded:
        return self.model.encode(batch)

    def needs_pair_scores(self, captions: Encoded) -> Tensor:
        return self.model.needs_pair_scores(captions)

    def compute_region_cosines(self, images: Encoded, caption: Encoded) -> Tensor | None:
        return self.model.compute_region_cosines(images, caption)

    def strip_for_cache(self, encoded: Encoded) -> Encoded:
        return self.model.strip_for_cache(encoded)

    def restore_from_cache(self, cached: Encoded | None, read_features: Callable[[], FeatureBatch]) -> Encoded:
        return self.model.restore_from_cache(cached, read_features)


class WeightedSum(nn.Module):
    """An encoding's `coarse` concatenates the vectors of all terms, and its `terms` contain their other inputs."""

    couples_pairs = False

    def __init__(self, terms: Mapping[str, Term], towers: Towers | None = None) -> None:
        super().__init__()
        self.towers = towers
        self.terms: Any = nn.ModuleDict(terms)
        self.sums_models = all(isinstance(term, ModelTerm) for term in terms.values())

    @classmethod
    def from_matcher(cls, matcher: Matcher) -> "WeightedSum":
        return cls({MATCHER: MatcherTerm(matcher, 1.0)})

    @classmethod
    def from_members(cls, members: Mapping[str, "WeightedSum"]) -> "WeightedSum":
        return cls({name: MemberTerm(member, 1 / len(members)) for name, member in members.items()}).eval()

    @property
    def stored_module(self) -> nn.Module:
        """The module whose state a checkpoint contains."""
        return self.terms[MATCHER].model if MATCHER in self.terms else self

    def get_trainable_matcher(self) -> Matcher:
        """Return the part that gradient descent trains. It shares its parameters with this sum."""
        return HeadMatcher(self.towers, self.terms["head"]) if self.towers else self.terms[MATCHER].model

    @property
    def weights(self) -> dict[str, float]:
        return {name: term.weight for name, term in self.terms.items()}

    @property
    def active_terms(self) -> dict[str, Any]:
        """The terms that contribute to the score."""
        terms = {name: term for name, term in self.terms.items() if term.weight}
        scored_kinds = {term.for_keywords for term in terms.values() if not term.is_correction}
        return {name: term for name, term in terms.items() if term.for_keywords in scored_kinds}

    @property
    def coarse_is_score(self) -> bool:
        """Whether the coarse score of a sentence is its full score."""
        return not any(term.is_pairwise and not term.for_keywords for term in self.active_terms.values())

    @property
    def regions_are_queries(self) -> bool:
        return any(term.regions_are_queries for term in self.active_terms.values())

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """Set the weight of each term that `weights` names. Other names are ignored."""
        for name, term in self.terms.items():
            term.weight = weights.get(name, term.weight)

    def override_weights(self, weights: Mapping[str, float]) -> None:
        """Set the `weights` that a user requested, and raise if the result cannot score."""
        if missing := [name for name, weight in weights.items() if weight and name not in self.terms]:
            raise ItmError(f"This model does not contain the term of {missing[0]}_weight. Remove that setting.")
        self.set_weights(weights)
        if all(term.for_keywords for term in self.active_terms.values()):
            raise ItmError("With these weights no term is left to score by. Keep at least one of them above 0.")

    def get_weight_settings(self) -> dict[str, float]:
        """Return the weights of the active terms by their keys for `--set`. The keyword offset cannot be set."""
        terms = {} if self.sums_models else self.active_terms
        keys = {name: "keyword_offset" if name == "offset" else f"{name}_weight" for name in terms}
        return {keys[name]: term.weight for name, term in terms.items() if name != "zero_shot"}

    def prune_inactive_terms(self) -> "WeightedSum":
        """Return a sum that shares the active terms, and the towers and the banks that they read."""
        terms = self.active_terms
        if "hub" in terms and not terms.keys() & {"global", "word"}:
            hub = terms.pop("hub")
            if banks := {name: bank for name, bank in hub.banks.items() if not isinstance(bank, TowerBank)}:
                terms["hub"] = HubnessCorrection(banks, hub.weight)
        towers = self.towers if any(term.reads_towers for term in terms.values()) else None
        return WeightedSum(terms, towers).eval()

    def get_title(self, model_name: str) -> str:
        """Return the display name, which is `model_name` only if that model contributes to the score."""
        terms = self.active_terms.values()
        if any(isinstance(term, Head | ModelTerm) for term in terms):
            return model_name
        if any(term.reads_towers for term in terms):
            return "towers"
        modules = (module for term in terms for module in term.modules())
        if any(module.is_trained for module in modules if isinstance(module, Adapter | QueryAdapter)):
            return "adapters"
        return f"{ZERO_SHOT} with the hub correction" if "hub" in self.active_terms else ZERO_SHOT

    def encode(self, batch: FeatureBatch) -> Encoded:
        terms, towers = self.active_terms, self.towers(batch) if self.towers else None
        encodings = {name: x for name, term in terms.items() if (x := term.encode(batch, towers)) is not None}
        if self.sums_models:
            return _join_model_encodings(batch, encodings, self.weights)
        keyword_share, offset = None, None
        word_counts = batch.word_counts if isinstance(batch, CaptionBatch) else None
        if word_counts is not None and any(term.for_keywords for term in terms.values()):
            keyword_share = compute_keyword_share(word_counts)
        vectors = {name: term.compute_vector(batch, towers) for name, term in terms.items() if term.space}
        blocks = self._merge_spaces(batch, vectors, keyword_share)
        if "hub" in terms:
            coarse_penalty, full_penalty = -terms["hub"].weight * self.compute_hubness(batch, towers, vectors)
            # The dot product [−h_v, 1]·[1, −h_t] subtracts both penalties.
            block = torch.stack([coarse_penalty, torch.ones_like(coarse_penalty)], dim=-1)
            share = _get_share(terms["hub"], keyword_share, as_column=True)
            blocks.append(block if isinstance(batch, ImageBatch) else share * block.flip(-1))
            offset = None if towers is None else full_penalty - coarse_penalty
        coarse = torch.cat(blocks, dim=-1) if blocks else None
        base = _build_empty_encoding(batch, blocks[0]) if towers is None else towers
        return replace(base, coarse=coarse, offset=offset, keyword_share=keyword_share, terms=encodings)

    def _merge_spaces(
        self, batch: FeatureBatch, vectors: Mapping[str, Tensor], keyword_share: Tensor | None
    ) -> list[Tensor]:
        """Return one vector per space. An image's has the root of the space's first weight, and a text's the rest."""
        roots: dict[str, float] = {}
        merged: dict[str, Any] = {}
        for name, vector in vectors.items():
            term = self.terms[name]
            root = roots.setdefault(term.space, abs(term.weight) ** 0.5)
            if isinstance(batch, ImageBatch):
                merged[term.space] = root * vector
            else:
                share = _get_share(term, keyword_share, as_column=True)
                merged[term.space] = merged.get(term.space, 0) + term.weight / root * share * vector
        return list(merged.values())

    def compute_hubness(self, batch: FeatureBatch, towers: Encoded | None, vectors: Mapping[str, Tensor]) -> Tensor:
        """Compute the hubness [2, n] under the coarse score and the full score. `vectors` are those of the terms."""
        weights = self.weights
        pooled = [weights[name] * vectors[name] for name in ("zero_shot", "adapter") if weights.get(name)]
        return self.terms["hub"].compute_hubness(batch, torch.cat(pooled, dim=1) if pooled else None, towers, weights)

    def score_term(self, name: str, images: Encoded, captions: Encoded) -> Tensor:
        """Compute the unweighted `score_pairs` of the term `name`."""
        return self.terms[name].score_pairs(images.terms.get(name, images), captions.terms.get(name, captions))

    def score_pairs(self, images: Encoded, captions: Encoded) -> Tensor:
        """Compute the scores of pairs whose leading dimensions broadcast."""
        scores: Any = 0
        if not self.sums_models and images.coarse is not None and captions.coarse is not None:
            scores = compute_dot_product(images.coarse, captions.coarse)
        if images.offset is not None and captions.offset is not None:
            scores = scores + _get_share(self.terms["hub"], captions.keyword_share) * (images.offset + captions.offset)
        for name, term in self.active_terms.items():
            if term.is_pairwise or self.sums_models:
                weight = term.weight * _get_share(term, captions.keyword_share)
                scores = scores + weight * self.score_term(name, images, captions)
        return scores

    def needs_pair_scores(self, captions: Encoded) -> Tensor:
        """Return a host mask [C] of the `captions` whose full score differs from their coarse score."""
        mask = torch.zeros(len(captions), dtype=torch.bool)
        for name, term in self.active_terms.items():
            if (term_mask := term.needs_pair_scores(captions.terms.get(name, captions))) is not False:
                mask |= (torch.as_tensor(_get_share(term, captions.keyword_share)).cpu() > 0) & term_mask
        return mask

    def get_hubness_penalties(self, captions: Encoded) -> Tensor:
        """Return what the hubness correction subtracts from every score of each of `captions`, [C]."""
        penalties = captions.whole.new_zeros(len(captions))
        for name, term in self.active_terms.items():
            if isinstance(term, MemberTerm):
                penalties += term.weight * term.model.get_hubness_penalties(captions.terms[name])
            elif isinstance(term, HubnessCorrection) and captions.coarse is not None:
                offset = 0 if captions.offset is None else _get_share(term, captions.keyword_share) * captions.offset
                penalties -= captions.coarse[:, -1] + offset
        return penalties

    def compute_region_cosines(self, images: Encoded, caption: Encoded) -> Tensor | None:
        """Compute each region's cosine [I, R] with `caption`, if the largest of them contributes to its score."""
        by_term = [
            term.compute_region_cosines(images.terms[name], caption.terms[name])
            for name, term in self.active_terms.items()
            if name in caption.terms and torch.as_tensor(_get_share(term, caption.keyword_share)).any()
        ]
        cosines = [term_cosines for term_cosines in by_term if term_cosines is not None]
        return torch.stack(cosines).mean(0) if cosines else None

    def compute_contributions(self, image: ImageBatch, caption: CaptionBatch) -> dict[str, float]:
        """Compute what each term adds to the score of one pair, by label. A paper's model has no such terms."""
        contributions: dict[str, float] = {}
        if self.sums_models:
            for member in (term for term in self.terms.values() if isinstance(term, MemberTerm)):
                for label, value in member.model.compute_contributions(image, caption).items():
                    contributions[label] = contributions.get(label, 0) + member.weight * value
            return contributions
        encoded_image, encoded_caption = self.encode(image), self.encode(caption)
        for name, term in self.active_terms.items():
            value = self.score_term(name, encoded_image, encoded_caption)[0] if term.is_pairwise else 0
            if term.space:
                value += term.compute_vector(image, encoded_image)[0] @ term.compute_vector(caption, encoded_caption)[0]
            if share := float(_get_share(term, encoded_caption.keyword_share)):
                contributions[term.label] = term.weight * share * float(value)
        if HubnessCorrection.label in contributions:
            score = float(self.score_pairs(encoded_image, encoded_caption))
            contributions[HubnessCorrection.label] = score - sum(contributions.values())
        return contributions

    def explain(self, image: Encoded, caption: Encoded) -> Explanation | None:
        """Return the explanation of the matcher or the head. Without those, towers alone show their cosines."""
        terms = self.active_terms
        if MATCHER in terms:
            return terms[MATCHER].model.explain(image.terms[MATCHER], caption.terms[MATCHER])
        if "head" in terms and float(_get_share(terms["head"], caption.keyword_share)):
            return terms["head"].explain(image.terms.get("head", image), caption.terms.get("head", caption))
        if "zero_shot" in terms:
            return None
        return replace(explain_by_cosines(image, caption), label="similarity", counts="word" in terms)

    def strip_for_cache(self, encoded: Encoded) -> Encoded:
        """Remove what scoring does not read, and what is faster to recompute from the stored features."""
        stripped = {name: self.terms[name].strip_for_cache(x) for name, x in encoded.terms.items()}
        terms = {name: x for name, x in stripped.items() if x is not None}
        return replace(_keep_only_vectors(encoded) if self.coarse_is_score else encoded, terms=terms)

    def restore_from_cache(self, cached: Encoded, read_features: Callable[[], FeatureBatch]) -> Encoded:
        """Invert `strip_for_cache`. `read_features` returns the features of the same rows."""
        read_once = cache(lambda: read_features().to(cached.whole.device))
        terms = self.active_terms
        restored = {name: term.restore_from_cache(cached.terms.get(name), read_once) for name, term in terms.items()}
        return replace(cached, terms={name: x for name, x in restored.items() if x is not None})


def _get_share(term: Term, keyword_share: Tensor | None, as_column: bool = False) -> Tensor | float:
    """Return the weight of the kind of text that `term` scores. A model does this weighting itself."""
    if keyword_share is None or isinstance(term, ModelTerm):
        return float(not term.for_keywords)
    share = keyword_share if term.for_keywords else 1 - keyword_share
    return share[:, None] if as_column else share


def _build_empty_encoding(batch: FeatureBatch, like: Tensor) -> Encoded:
    """Return an encoding of `batch` without parts, with the dtype and device of `like` [n, K]."""
    return Encoded(like[:, None, :0], like[:, :0], lengths=batch.lengths if isinstance(batch, CaptionBatch) else None)


def _keep_only_vectors(encoded: Encoded) -> Encoded:
    return Encoded(encoded.whole[:, None, :0], encoded.whole, encoded.coarse, keyword_share=encoded.keyword_share)


def _join_model_encodings(batch: FeatureBatch, terms: dict[str, Encoded], weights: Mapping[str, float]) -> Encoded:
    """Concatenate the retrieval embeddings. If a model has none, the global embeddings serve to compare images."""
    encodings = list(terms.values())
    joined = replace(_build_empty_encoding(batch, encodings[0].whole), terms=terms)
    scales = weights if isinstance(batch, CaptionBatch) else dict.fromkeys(weights, 1.0)
    vectors = [scales[name] * encoded.coarse for name, encoded in terms.items() if encoded.coarse is not None]
    if len(vectors) < len(terms):
        return replace(joined, whole=torch.cat([encoded.whole for encoded in encodings], dim=1))
    keyword_share = next((encoded.keyword_share for encoded in encodings if encoded.keyword_share is not None), None)
    return replace(joined, coarse=torch.cat(vectors, dim=1), keyword_share=keyword_share)
