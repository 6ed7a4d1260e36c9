"""The positive pairs of a split, and the metrics of a score matrix [I, C] with respect to them."""

import hashlib
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from itm.evaluation.ranks import CUTOFFS, Direction, Ranks
from itm.runs.features import FeatureReader
from itm.runs.scorer import require_finite
from itm.store.dataset import Dataset, Split

Metrics = dict[str, Any]
Keys = Iterable[Hashable]


class Relevance:
    """A caption is a positive of its image, and of every image in that image's group."""

    def __init__(
        self,
        caption_image_index: Tensor,
        *,
        groups: Keys | None = None,
        shared: Keys | None = None,
        images: Keys | None = None,
        captions: Keys | None = None,
    ) -> None:
        """Index the positives, given the row of each caption's image in `caption_image_index` [C].

        The other arguments have a key for each row or column. Equal keys mark one group in `groups` [I], one caption
        that the source gives to several images in `shared` [C], and duplicates in `images` [I] and `captions` [C].
        """
        self.caption_image_index = caption_image_index
        image_count, caption_count = int(caption_image_index.max()) + 1, len(caption_image_index)
        self.group_ids = get_first_occurrence_indices(groups, image_count)
        self.first_image_indices = get_first_occurrence_indices(images, image_count)
        self.shared_ids = get_first_occurrence_indices(shared, caption_count)
        self.first_caption_indices = get_first_occurrence_indices(captions, caption_count)
        self.has_groups = len(self.group_ids.unique()) < image_count
        group_sizes = self.group_ids.bincount(minlength=image_count)
        rows_by_group = self.group_ids.argsort(stable=True).split(group_sizes.tolist())
        pair_ids = (self.group_ids[caption_image_index] * caption_count + self.shared_ids).unique()
        pair_groups = pair_ids // caption_count
        rows = torch.cat([rows_by_group[group_id] for group_id in pair_groups.tolist()])
        columns = (pair_ids % caption_count).repeat_interleave(group_sizes[pair_groups])
        self.i2t = Direction(rows, columns, self.first_caption_indices, self.shared_ids == torch.arange(caption_count))
        self.t2i = Direction(columns, rows, self.first_image_indices, torch.ones(image_count))

    @classmethod
    def from_split(cls, split: Split, *readers: FeatureReader) -> "Relevance":
        """Index `split` for the models of `readers`. Captions are duplicates if every model gets equal inputs."""
        image_keys = map(readers[0].dataset.images.get_digest, split.images)
        caption_keys = (tuple(reader.get_caption_key(text) for reader in readers) for text in split.captions)
        return cls._from_keys(split, image_keys, caption_keys)

    @classmethod
    def from_scores(cls, split: Split, dataset: Dataset, scores: Tensor) -> "Relevance":
        """Index `split` for the `scores` [I, C] of an unknown model.

        Images with one content, or captions with the same words, are duplicates if their scores are equal too.
        """
        digests = list(map(dataset.images.get_digest, split.images))
        words = [tuple(re.findall(r"\w+", text.lower())) for text in split.captions]
        return cls._from_keys(split, _add_score_hashes(digests, scores), _add_score_hashes(words, scores.T))

    @classmethod
    def _from_keys(cls, split: Split, image_keys: Keys, caption_keys: Keys) -> "Relevance":
        shared_keys = None
        if split.shared is not None:
            shared_keys = [text if split.shared[column] else column for column, text in enumerate(split.captions)]
        return cls(
            torch.from_numpy(split.caption_image_indices),
            groups=split.groups.tolist(),
            shared=shared_keys,
            images=image_keys,
            captions=caption_keys,
        )

    def compute_ranks(self, scores: Tensor) -> tuple[Ranks, Ranks]:
        """Compute the image-to-text and the text-to-image ranks of `scores` [I, C]."""
        require_finite(scores)
        return self.i2t.compute_ranks(scores), self.t2i.compute_ranks(scores.T)

    def compute_metrics(self, scores: Tensor) -> Metrics:
        """Compute the recalls, the ranks and rSum of `scores` [I, C]. With groups, also compute mAP."""
        metrics = _summarize_ranks(*self.compute_ranks(scores))
        if self.has_groups:
            metrics["i2t"]["map"] = 100 * float(self.i2t.compute_average_precisions(scores).mean())
            metrics["t2i"]["map"] = 100 * float(self.t2i.compute_average_precisions(scores.T).mean())
        return metrics

    def compute_chance_metrics(self) -> Metrics:
        """Compute the expected metrics of a random ranking."""
        return _summarize_ranks(self.i2t.compute_chance_ranks(), self.t2i.compute_chance_ranks())

    def build_folds(self, fold_count: int) -> list["Fold"]:
        """Divide the images into `fold_count` consecutive folds, each with its images' captions."""
        image_count, image_indices, folds = len(self.group_ids), self.caption_image_index, []
        if fold_count == 1:
            return [Fold(torch.arange(image_count), torch.arange(len(image_indices)), self)]
        for start, stop in pairwise(image_count * index // fold_count for index in range(fold_count + 1)):
            rows = torch.arange(start, stop)
            columns = ((image_indices >= start) & (image_indices < stop)).nonzero()[:, 0]
            fold_relevance = Relevance(
                image_indices[columns] - start,
                groups=self.group_ids[rows].tolist(),
                shared=self.shared_ids[columns].tolist(),
                images=self.first_image_indices[rows].tolist(),
                captions=self.first_caption_indices[columns].tolist(),
            )
            folds.append(Fold(rows, columns, fold_relevance))
        return folds

    def tie_duplicates(self, scores: Tensor) -> Tensor:
        """Copy the `scores` of each first duplicate to the later ones, in place, since rounding varies by block."""
        for dim, first_indices in enumerate((self.first_image_indices, self.first_caption_indices)):
            later_indices = (first_indices != torch.arange(len(first_indices))).nonzero()[:, 0]
            scores.index_copy_(dim, later_indices, scores.index_select(dim, first_indices[later_indices]))
        return scores


@dataclass(frozen=True)
class Fold:
    """The rows and columns of a score matrix that are ranked only against each other. It may be the full matrix."""

    rows: Tensor
    columns: Tensor
    relevance: Relevance

    def select_scores(self, scores: Tensor) -> Tensor:
        return scores if len(self.rows) == len(scores) else scores[self.rows[:, None], self.columns]


def _add_score_hashes(keys: Sequence[Hashable], scores: Tensor) -> Keys:
    """Pair each of `keys` that is repeated with a hash of its row in `scores`."""
    counts = Counter(keys)
    return [
        (key, counts[key] > 1 and hashlib.sha256(scores[index].numpy().tobytes()).digest())
        for index, key in enumerate(keys)
    ]


def _summarize_ranks(i2t: Ranks, t2i: Ranks) -> Metrics:
    directions = {"i2t": _summarize_direction(i2t), "t2i": _summarize_direction(t2i)}
    return {**directions, "rsum": sum(metrics[f"r{k}"] for metrics in directions.values() for k in CUTOFFS)}


def _summarize_direction(ranks: Ranks) -> dict[str, float]:
    expected_ranks = ranks.compute_expected_ranks()
    recalls = 100 * ranks.compute_hit_probabilities().sum(0) / len(expected_ranks)
    return {
        **{f"r{k}": recall for k, recall in zip(CUTOFFS, recalls.tolist(), strict=True)},
        "median_rank": float(expected_ranks.quantile(0.5).floor()),  # The field's scripts round the median down.
        "mean_rank": float(expected_ranks.mean()),
    }


def get_first_occurrence_indices(keys: Keys | None, item_count: int) -> Tensor:
    """Return the index of the first occurrence of each of `keys`, or `arange(item_count)` if `keys` is None."""
    if keys is None:
        return torch.arange(item_count)
    first_indices: dict[Hashable, int] = {}
    return torch.tensor([first_indices.setdefault(key, index) for index, key in enumerate(keys)])
