"""The metrics of a model on `val`, as training logs them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.evaluation.relevance import Relevance
from itm.evaluation.scoring import ScoreMatrix, SplitScorer
from itm.match.score.weighted_sum import WeightedSum
from itm.runs.features import DeviceCacheReader, FeatureReader
from itm.store.dataset import Split
from itm.training.keywords import KeywordTask

SHORTLIST_LENGTH = 16


@dataclass(frozen=True)
class Validation:
    split: Split
    reader: FeatureReader
    hardware: DeviceConfig
    keywords: KeywordTask | None = None

    @cached_property
    def relevance(self) -> Relevance:
        return Relevance.from_split(self.split, self.reader)

    @cached_property
    def _cached_reader(self) -> FeatureReader:
        """On a GPU, reading the features again would take longer than scoring them."""
        reader, device = self.reader, self.hardware.device
        is_cached = device.type == "cuda" and reader.is_constant
        return DeviceCacheReader(reader.dataset, reader.vocabulary, device) if is_cached else reader

    def build_scorer(self, model: WeightedSum, process_group: ProcessGroup | None = None) -> SplitScorer:
        pruned = model.prune_inactive_terms()
        return SplitScorer(pruned, self._cached_reader, self.split, self.hardware, process_group or ProcessGroup())

    def compute_metrics(
        self, model: WeightedSum, max_pairs: float, process_group: ProcessGroup | None = None
    ) -> dict[str, Any]:
        """Evaluate `model`. If the split has more than `max_pairs` pairs, score only a shortlist where possible."""
        split, scorer = self.split, self.build_scorer(model, process_group)
        is_expensive = len(split.images) * len(split.captions) > max_pairs and not scorer.model.coarse_is_score
        shortlist = SHORTLIST_LENGTH if is_expensive and scorer.has_coarse_score() else None
        metrics = self.relevance.compute_metrics(ScoreMatrix([scorer], self.relevance).compute_scores(shortlist))
        metrics |= {"shortlist": shortlist, "chance": self.relevance.compute_chance_metrics()["rsum"]}
        if split.has_classes:
            metrics["accuracy"] = metrics["i2t"]["r1"]
        if task := self.keywords:
            metrics["keyword_map"] = task.keywords.compute_map(scorer.score_texts(task.texts))
        return metrics
