"""A test set with its protocol, and the evaluation of models or of a score matrix on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from itm.distributed import ProcessGroup
from itm.errors import ItmError, format_count
from itm.evaluation import tables
from itm.evaluation.eccv import EccvBenchmark
from itm.evaluation.keywords import Keywords, select_frequent_keywords
from itm.evaluation.protocol import describe_external_scores, describe_models, describe_test_set
from itm.evaluation.relevance import Fold, Metrics, Relevance
from itm.evaluation.score_files import ScoreFile, write_score_file
from itm.evaluation.scoring import ScoreMatrix, SplitScorer
from itm.evaluation.statistics import aggregate_metrics, bootstrap_recalls, compute_intervals
from itm.match import CaptionBatch
from itm.match.score.query_length import MAX_KEYWORD_WORDS
from itm.progress import log
from itm.runs.model import Model
from itm.store.dataset import Dataset, Split

if TYPE_CHECKING:
    from pandas import DataFrame

KEYWORD_COUNT = 100
MAX_PAIRS = 2_500_000_000  # This is a matrix of 10 GB. COCO 5K has 125 million pairs.


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a model, with the scores and the data that they were computed from."""

    summary: dict[str, Any]  # What `--json` prints.
    scores: Tensor  # [I, C]
    resampled_recalls: Tensor  # The result of `bootstrap_recalls`.
    split: Split
    folds: list[Fold]  # The metrics are means over these.
    dataset: Dataset
    models: Sequence[Model]  # This is empty if the scores were computed elsewhere.

    def table(self) -> "DataFrame":
        """Return the printed table, with a row for each score."""
        return tables.table(self.summary)

    def save_scores(self, path: str | Path) -> None:
        write_score_file(Path(path), self.scores, self.split)


@dataclass(frozen=True)
class _KeywordTest:
    keywords: Keywords
    batches: list[CaptionBatch]  # The keywords as the input of each model.

    def compute_map(self, models: Sequence[Model], scorers: Sequence[SplitScorer]) -> float:
        """Compute the keyword mAP of the ensemble of `models`. `scorers` has an item for each of their members."""
        batches = [batch for model, batch in zip(models, self.batches, strict=True) for _ in model.members]
        scores = [scorer.score_texts(batch) for scorer, batch in zip(scorers, batches, strict=True)]
        return self.keywords.compute_map(torch.stack(scores).mean(0))


@dataclass(frozen=True)
class Benchmark:
    dataset: Dataset
    split: Split
    fold_count: int
    shortlist: int | None
    process_group: ProcessGroup
    eccv: EccvBenchmark | None = None  # With it, `split` is `eccv.split`.

    def __post_init__(self) -> None:
        name, image_count, caption_count = self.split.name, len(self.split.images), len(self.split.captions)
        if not 1 <= self.fold_count <= image_count:
            raise ItmError(
                f"--folds {self.fold_count} must be in [1, {image_count}], since {name} has "
                f"{format_count(image_count, 'image')}."
            )
        if self.shortlist is not None and self.shortlist < 1:
            raise ItmError(f"--shortlist must be at least 1, got {self.shortlist}.")
        if self.eccv and self.shortlist and self.fold_count > 1:
            raise ItmError(
                f"--benchmark eccv ranks the full split, and with --folds {self.fold_count} a shortlist covers only "
                "one fold. Omit --folds or --shortlist."
            )
        if image_count * caption_count > MAX_PAIRS:
            raise ItmError(
                f"{name} has {image_count:,} images and {caption_count:,} captions, and the limit is {MAX_PAIRS:,} "
                "pairs. Evaluate on a smaller split."
            )

    def evaluate(self, models: Sequence[Model]) -> Evaluation:
        """Evaluate the ensemble of `models`, each of its members, and the base scores that it builds on."""
        scorers = self._build_scorers(models)
        relevance = Relevance.from_split(self.split, *(scorer.reader for scorer in scorers))
        folds, shortlist = relevance.build_folds(self.fold_count), self._resolve_shortlist(scorers)
        ranks_full_split = self.fold_count > 1 and not shortlist
        scored_folds = folds + (relevance.build_folds(1) if ranks_full_split else [])

        def compute_metrics(scores: Tensor) -> Metrics:
            return self._compute_metrics(scores, relevance, folds, ranks_full_split)

        protocol = describe_test_set(self.dataset, self.split, self.fold_count, models) | describe_models(models)
        protocol |= {"shortlist": shortlist, **self._describe_precision(scorers, shortlist)}
        keyword_test, bases, base_map = self._build_keyword_test(models), [], None
        for label, base_models in self._find_base_models(models).items():
            base_scorers = self._build_scorers(base_models)
            base_metrics = compute_metrics(ScoreMatrix(base_scorers, relevance, scored_folds).compute_scores(shortlist))
            bases.append({"label": label, **base_metrics})
            base_map = keyword_test and (base_map or keyword_test.compute_map(base_models, base_scorers))
        member_metrics: list[Metrics] = []
        scores = ScoreMatrix(scorers, relevance, scored_folds).compute_scores(
            shortlist, lambda member_scores: member_metrics.append(compute_metrics(member_scores))
        )
        metrics = compute_metrics(scores) | {"bases": bases, "base": next(iter(bases), None), "protocol": protocol}
        metrics["keywords"] = keyword_test and {
            "map": keyword_test.compute_map(models, scorers),
            "base": base_map,
            "queries": len(keyword_test.keywords.texts),
        }
        if member_metrics:
            labels = [{"run": str(model.path), "model": title} for model in models for title in model.titles.values()]
            metrics["members"] = [label | values for label, values in zip(labels, member_metrics, strict=True)]
        return self._build_evaluation(scores, metrics, relevance, folds, models)

    def evaluate_scores(self, scores: Tensor, name: str) -> Evaluation:
        """Evaluate `scores` [I, C] in the order of the split. The outputs call them `name`."""
        relevance = Relevance.from_scores(self.split, self.dataset, scores)
        folds = relevance.build_folds(self.fold_count)
        protocol = describe_test_set(self.dataset, self.split, self.fold_count, []) | describe_external_scores(name)
        metrics = self._compute_metrics(scores, relevance, folds, ranks_full_split=True)
        metrics |= {"bases": [], "base": None, "protocol": protocol, "keywords": None}
        return self._build_evaluation(scores, metrics, relevance, folds, [])

    def evaluate_file(self, file: ScoreFile) -> Evaluation:
        scores = file.read_scores(self.dataset, self.split, allows_extra_captions=self.eccv is not None)
        return self.evaluate_scores(scores, str(file.path))

    def _compute_metrics(
        self, scores: Tensor, relevance: Relevance, folds: Sequence[Fold], ranks_full_split: bool
    ) -> Metrics:
        """Compute the mean over `folds`. With several and `ranks_full_split`, add the metrics of the full split."""
        fold_metrics = [fold.relevance.compute_metrics(fold.select_scores(scores)) for fold in folds]
        if self.split.has_classes:  # Each class is one caption.
            fold_metrics = [metrics | {"accuracy": metrics["i2t"]["r1"]} for metrics in fold_metrics]
        eccv_metrics = self.eccv.compute_metrics(scores, relevance) if self.eccv else {}
        if len(folds) == 1:
            return fold_metrics[0] | eccv_metrics
        full_metrics = {"whole": relevance.compute_metrics(scores)} if ranks_full_split else {}
        return {**aggregate_metrics(fold_metrics), "folds": fold_metrics} | full_metrics | eccv_metrics

    def _build_evaluation(
        self, scores: Tensor, metrics: Metrics, relevance: Relevance, folds: list[Fold], models: Sequence[Model]
    ) -> Evaluation:
        resampled_recalls = bootstrap_recalls(scores, relevance, folds)
        summary = {"images": len(self.split.images), "captions": len(relevance.t2i.queries), **metrics}
        summary["intervals"] = compute_intervals(resampled_recalls)
        summary["chance"] = aggregate_metrics([fold.relevance.compute_chance_metrics() for fold in folds])
        return Evaluation(summary, scores, resampled_recalls, self.split, folds, self.dataset, models)

    def _build_scorers(self, models: Sequence[Model]) -> list[SplitScorer]:
        readers = [model.open_reader(self.dataset) for model in models]
        if any(model.config.text for model in models):
            self.dataset.require_token_states(self.split.captions)
        return [
            SplitScorer(member, reader, self.split, model.hardware, self.process_group, self.eccv is not None)
            for model, reader in zip(models, readers, strict=True)
            for member in model.members.values()
        ]

    def _build_keyword_test(self, models: Sequence[Model]) -> _KeywordTest | None:
        """Return None if the captions yield no keywords, or if the text encoder of one of `models` is unavailable."""
        keywords = select_frequent_keywords(self.split, KEYWORD_COUNT)
        if not keywords.texts:
            return None

        def encode_keywords() -> list[CaptionBatch] | None:
            try:
                batches = (
                    model.encoders.encode_keywords(keywords.texts, model.open_reader(self.dataset)) for model in models
                )
                return [batch.with_word_count(MAX_KEYWORD_WORDS) for batch in batches]
            except ItmError as error:
                log.warning(f"There is no keyword mAP, since that needs the text encoder. {error}")
                return None

        batches = self.process_group.run_on_main_process(encode_keywords)
        return None if batches is None else _KeywordTest(keywords, batches)

    def _find_base_models(self, models: Sequence[Model]) -> dict[str, list[Model]]:
        """Return the base of each of `models`, by label, for the labels that all of them have."""
        model_bases = [model.load_baselines(self.dataset.path) for model in models]
        labels = [label for label in model_bases[0] if all(label in bases for bases in model_bases)]
        return {label: [bases[label] for bases in model_bases] for label in labels}

    def _resolve_shortlist(self, scorers: Sequence[SplitScorer]) -> int | None:
        """Return the shortlist's length, or None if every pair is to be scored."""
        if all(scorer.model.coarse_is_score for scorer in scorers):
            return None
        if self.shortlist and not all(scorer.has_coarse_score() for scorer in scorers):
            log.warning("A shortlist needs a trained coarse score, and a model here has none, so every pair is scored.")
            return None
        return self.shortlist

    def _describe_precision(self, scorers: Sequence[SplitScorer], shortlist: int | None) -> dict[str, str | None]:
        """Log the size and the precision of the scoring, and return the protocol's keys for that precision."""
        first_config = scorers[0].device_config
        final_config = first_config.with_evaluation_precision()
        has_two_passes = not shortlist and any(scorer.rounding_error is not None for scorer in scorers)
        log.info(
            f"Scoring {format_count(len(self.split.images), 'image')} and "
            f"{format_count(len(self.split.captions), 'caption')} on "
            + (f"{first_config}, and close pairs in float32" if has_two_passes else str(final_config))
        )
        first_dtype, final_dtype = (str(config.dtype).removeprefix("torch.") for config in (first_config, final_config))
        return {"precision": final_dtype, "first_pass": first_dtype if has_two_passes else None}
