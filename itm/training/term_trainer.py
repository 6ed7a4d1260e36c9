"""Trains a weighted sum, except for the epochs of its towers and head.

Sentences and keywords are validated separately. Each keeps its initial score, the zero-shot one or the parent's,
unless `val` shows a significant improvement.
"""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from itm.errors import format_count
from itm.match import Loss
from itm.match.score.factory import KEYWORD_WEIGHTS
from itm.match.score.query_length import MAX_KEYWORD_WORDS, MIN_SENTENCE_WORDS
from itm.match.score.weighted_sum import WeightedSum
from itm.progress import log
from itm.runs.features import FeatureReader
from itm.runs.run import load_weights
from itm.runs.scorer import Scorer
from itm.runs.training_data import subsample_uniformly
from itm.store.dataset import Split
from itm.training.adapters import read_adapter_inputs, train_adapted_cosine
from itm.training.keywords import KeywordTask, train_keyword_terms
from itm.training.loop import Initialization
from itm.training.positive_pairs import PositivePairs, find_sample_ids, select_sentences
from itm.training.term_fitting import fill_pooled_banks, fill_tower_banks, fit_weights
from itm.training.validation import Validation
from itm.training.weight_selection import MIN_GROUP_COUNT, Candidates, is_significant_improvement

MAX_TRAINING_IMAGES = 16_384  # For the adapted cosine.
CALIBRATION_SAMPLE_SIZE = 256  # The texts and images on which keyword scores are calibrated.


@dataclass
class TermTrainer:
    score: WeightedSum
    overrides: Mapping[str, float]  # The term weights that the user set.
    reader: FeatureReader
    training: Split
    validation: Validation | None
    device: torch.device

    def __post_init__(self) -> None:
        self.score.override_weights(self.overrides)
        self.is_dual = "zero_shot" in self.score.terms

    def start(self, parent: Mapping[str, Tensor], loss: Loss, keywords: KeywordTask | None) -> Initialization:
        """Initialize the terms from the weights `parent`, which may be empty, and train the adapters."""
        score, initial_metrics = self.score, None
        if parent:  # The terms that it lacks keep their initialization, with a weight of 0.
            score.set_weights(dict.fromkeys(score.terms, 0.0))
            load_weights(score, {**score.state_dict(), **parent}, "the parent")
        epoch_weights = score.to(self.device).weights
        # Untrained terms get no weight. Without a dual encoder, the towers' initialization is already useful.
        untrained = [
            name for name, term in score.terms.items() if term.reads_towers and (self.is_dual or name == "head")
        ]
        untrained = [name for name in untrained if not (parent and score.weights[name])]
        if self.is_dual and self.validation:
            if not parent:
                score.set_weights(dict.fromkeys(score.terms, 0.0) | {"zero_shot": 1.0} | KEYWORD_WEIGHTS)
            initial_score, initial_metrics = (
                deepcopy(score.prune_inactive_terms()),
                self.validation.compute_metrics(score, 0),
            )
            score.set_weights({name: weight for name, weight in self.overrides.items() if name not in untrained})
            changed = self._train_for_sentences(loss, initial_score if parent else None)
            if self._train_for_keywords(loss, keywords, initial_score) or changed:
                self._calibrate_keywords()
            epoch_weights = score.weights
        else:
            score.set_weights({**self.overrides, **dict.fromkeys(untrained, 0.0)})
            if not parent:
                fill_tower_banks(score, self.reader, self.training, self.device)
                self._fit(score.terms.keys() - untrained)
        is_candidate = not any(map(self.overrides.get, untrained))
        return Initialization(
            is_candidate,
            is_candidate and bool(initial_metrics) and self._sentences is None,
            epoch_weights,
            initial_metrics,
        )

    def refit(self, weights: Mapping[str, float]) -> None:
        """Refill the banks and fit the term weights after an epoch, starting from `weights`."""
        self.score.set_weights({**weights, **self.overrides})
        fill_tower_banks(self.score, self.reader, self.training, self.device)
        self._fit(self.score.terms)
        if self.score.weights != weights:
            self._calibrate_keywords()

    @cached_property
    def _sentences(self) -> Split | None:
        """The sentences of `val`. On a dual encoder, it is None if too few of them are absent from `train`."""
        if self.validation is None or not self.is_dual:
            return self.validation.split if self.validation else None
        sentences, training_captions = (
            select_sentences(self.validation.split),
            set(map(str.lower, self.training.captions)),
        )
        new = [caption.lower() not in training_captions for caption in sentences.captions]
        return (
            sentences
            if len(set(sentences.groups[sentences.caption_image_indices[new]].tolist())) >= MIN_GROUP_COUNT
            else None
        )

    def _fit(self, names: Collection[str]) -> None:
        """Fit the weights of `names`. The zero-shot cosine, or else the global cosine, is fixed to set the scale."""
        fixed = {"zero_shot" if self.is_dual else "global", *self.overrides}
        free = [name for name, term in self.score.terms.items() if name in names and not term.for_keywords]
        if self._sentences and (free := [name for name in free if name not in fixed]):
            fit_weights(self.score, free, self.reader, self._sentences, self.device)

    def _train_for_sentences(self, loss: Loss, parent: WeightedSum | None) -> bool:
        """Train the adapted cosine, and return whether the score differs from the dual encoder's or `parent`'s."""
        score, val, training = (
            self.score,
            self._sentences,
            subsample_uniformly(select_sentences(self.training), MAX_TRAINING_IMAGES),
        )
        needs_banks = bool(self.overrides.get("hub")) and not (parent and "hub" in parent.terms)
        if len(training.images) < 2 or not (val or needs_banks):
            log.info(
                f"No adapter is trained for sentences: that needs {MIN_GROUP_COUNT} val images or groups "
                "with a caption that is not in train"
            )
            return bool(self.overrides)
        inputs = read_adapter_inputs(self.reader, training, self.device)
        if needs_banks:
            fill_pooled_banks(score, self.reader, training, inputs)
        if val is None:
            return True
        initial_state, positive_pairs = (
            deepcopy(score.state_dict()),
            [PositivePairs(split, self.reader.dataset) for split in (training, val)],
        )
        val_inputs = read_adapter_inputs(self.reader, val, self.device)
        steps = train_adapted_cosine(
            score.terms["adapter"],
            loss,
            inputs,
            positive_pairs[0],
            val_inputs,
            positive_pairs[1],
            find_sample_ids(training, self.training),
        )
        log.info(f"For sentences, the adapters are best after {format_count(steps, 'step')}")
        fill_pooled_banks(score, self.reader, training, inputs)
        self._fit(("adapter", "hub") if score.terms["adapter"].images.is_trained else ("hub",))
        if parent and not self._is_better_for_sentences(val, parent):
            load_weights(score, initial_state, "the parent")
            log.info("Sentences keep the parent's score: val shows no sure gain")
            return bool(self.overrides)
        return any(score.weights[name] for name in ("adapter", "hub"))

    def _is_better_for_sentences(self, val: Split, other: WeightedSum) -> bool:
        assert self.validation is not None
        val = replace(val, wrong_captions=[], wrong_caption_image_indices=val.wrong_caption_image_indices[:0])
        scorers = [replace(self.validation, split=val).build_scorer(score) for score in (self.score, other)]
        coarse = [scorer.add_coarse_scores(torch.zeros(len(val.images), len(val.captions))) for scorer in scorers]
        candidates = Candidates(
            torch.stack([x / (x.std() + 1e-8) for x in coarse]).sum(0), PositivePairs(val, self.reader.dataset)
        )
        current, baseline = (
            candidates.fit({"all": scorer.score_listed_pairs(candidates.rows, candidates.columns)}, {"all": 1.0})
            for scorer in scorers
        )
        return is_significant_improvement(current.losses, baseline.losses, candidates.groups)

    def _train_for_keywords(self, loss: Loss, keywords: KeywordTask | None, initial_score: WeightedSum) -> bool:
        """Train the keyword terms, and return whether they improve on `initial_score`, and so are kept."""
        score, validation = self.score, self.validation
        assert validation is not None
        val, groups = validation.keywords, torch.from_numpy(PositivePairs(validation.split, self.reader.dataset).group)
        if validation.split.has_classes:  # The images of a class are independent observations, unlike a group's.
            groups = torch.arange(len(groups))
        if val is None or len(groups.unique()) < MIN_GROUP_COUNT or keywords is None:
            log.info("No adapter is trained for keyword queries: val has too few images or frequent words")
            return False
        names = [name for name, term in score.terms.items() if term.for_keywords]
        initial_state = {name: deepcopy(score.terms[name].state_dict()) for name in names}
        steps = train_keyword_terms(score, loss, self.reader, keywords, val, self.device, self.training)
        score.set_weights({"offset": 0.0} | {name: self.overrides.get(name, x) for name, x in KEYWORD_WEIGHTS.items()})
        current, baseline = (
            val.compute_losses(validation.build_scorer(model).score_texts(val.texts))
            for model in (score, initial_score)
        )
        # Each keyword has a total weight of 1. With fewer keywords than images, each image counts as one observation.
        scale = max(1.0, len(groups) / len(val.keywords.texts))
        if is_significant_improvement(scale * current, scale * baseline, groups):
            log.info(f"For keywords, the adapters are best after {format_count(steps, 'step')}")
            return True
        for name in names:
            load_weights(score.terms[name], initial_state[name], name)
        log.info("The adapters for keyword queries are discarded: their gain on val is not significant")
        return False

    def _calibrate_keywords(self) -> None:
        """Give keyword scores the mean and standard deviation of the same texts as sentences. No rank changes."""
        score, validation = self.score, self.validation
        if validation is None or not any(term.for_keywords for term in score.active_terms.values()):
            return
        split, scorer = (
            subsample_uniformly(validation.split, CALIBRATION_SAMPLE_SIZE),
            Scorer(score.eval(), validation.hardware),
        )
        texts = (
            validation.keywords.texts
            if validation.keywords
            else self.reader.read_captions(split.captions[:CALIBRATION_SAMPLE_SIZE])
        )
        score.set_weights({"offset": 0.0})
        images = scorer.encode_all(self.reader.iterate_image_batches(split.images, self.device), len(split.images))
        as_sentences, as_keywords = (
            scorer.score_all_pairs(images, scorer.encode(texts.with_word_count(words)))
            for words in (MIN_SENTENCE_WORDS, MAX_KEYWORD_WORDS)
        )
        scale = (
            1.0
            if self.overrides.keys() & KEYWORD_WEIGHTS.keys()
            else float(as_sentences.std() / (as_keywords.std() + 1e-12))
        )
        score.set_weights({name: scale * score.weights[name] for name in KEYWORD_WEIGHTS})
        score.set_weights({"offset": float(as_sentences.mean() - scale * as_keywords.mean())})
