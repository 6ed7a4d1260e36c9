"""ECCV Caption and CxC, which label more positives in COCO's 5K test split.

The `eccv-caption` package has the labels and computes the metrics. It takes each query's ranking as a list of COCO ids.
"""

import io
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itm.errors import ItmError, format_count
from itm.evaluation.ranks import CUTOFFS
from itm.evaluation.relevance import Metrics, Relevance
from itm.progress import log
from itm.store.dataset import Dataset, Split

QUERY_CHUNK_SIZE = 256
DIRECTIONS = ("i2t", "t2i")
PACKAGE_KEYS = {"map_at_r": "eccv_map_at_r", "r_precision": "eccv_rprecision", "r1": "eccv_r1"}


@cache
def load_evaluator() -> Any:
    """Load the package's `Metrics` object, which contains the labels."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "failed to import `ujson`")
        import eccv_caption

    return eccv_caption.Metrics()


@dataclass(frozen=True)
class EccvBenchmark:
    split: Split  # It has only the benchmark's 25,000 captions.
    columns: Tensor  # [C]: their indices in the store's split.
    image_ids: Tensor  # [I]: the COCO id of each row.
    caption_ids: Tensor  # [C]

    @classmethod
    def from_split(cls, dataset: Dataset, split: Split) -> "EccvBenchmark":
        """Select the benchmark's captions from `split`, and raise an error unless it is COCO's 5K test split."""
        labels, stored_ids = load_evaluator().coco_gts, dataset.find_caption_ids(split)
        subject = f"the {split.name} split of {dataset.path}"
        if len(split.images) != len(labels["i2t"]):
            raise ItmError(
                f"--benchmark eccv requires COCO's 5K test split, which has {len(labels['i2t']):,} images, and "
                f"{subject} has {len(split.images):,}. Use the test split of Karpathy's dataset_coco.json."
            )
        if not any(stored_ids):
            raise ItmError(
                f"--benchmark eccv requires COCO's caption ids, and {subject} has none. To add them, run "
                f"`itm extract-text dataset_coco.json --out {dataset.path}`. Stored captions are not encoded again."
            )
        columns_by_id = {caption_id: column for column, caption_id in enumerate(stored_ids)}
        if missing_ids := [caption_id for caption_id in labels["t2i"] if str(caption_id) not in columns_by_id]:
            raise ItmError(
                f"--benchmark eccv requires COCO's 5K test split, and {subject} is missing {len(missing_ids):,} of its "
                f"{len(labels['t2i']):,} caption ids, such as {missing_ids[0]}. Use Karpathy's dataset_coco.json."
            )
        columns = np.sort([columns_by_id[str(caption_id)] for caption_id in labels["t2i"]])
        caption_ids = [int(stored_ids[column]) for column in columns]
        rows = split.caption_image_indices[columns]
        row_ids = sorted({(row, labels["t2i"][id_][0]) for row, id_ in zip(rows.tolist(), caption_ids, strict=True)})
        if [row for row, _ in row_ids] != list(range(len(split.images))):
            raise ItmError(
                f"In {subject}, the caption ids belong to other images than in COCO. "
                "Run extract-text on an unmodified dataset_coco.json."
            )
        if extra_count := len(split.captions) - len(columns):
            log.info(f"Omitting {format_count(extra_count, 'caption')}: the benchmark has five for each image.")
        shared = None if split.shared is None else split.shared[columns]
        split = replace(
            split, captions=[split.captions[column] for column in columns], caption_image_indices=rows, shared=shared
        )
        image_ids = torch.tensor([image_id for _, image_id in row_ids])
        return cls(split, torch.from_numpy(columns), image_ids, torch.tensor(caption_ids))

    def compute_metrics(self, scores: Tensor, relevance: Relevance) -> Metrics:
        """Compute the `eccv` and `cxc` metrics of `scores` [I, C] in percent. `relevance` identifies the duplicates."""
        evaluator = load_evaluator()
        eccv_depth = max(len(ids) for labels in evaluator.eccv_gts.values() for ids in labels.values())
        eccv_rankings = self._rank_both_directions(scores, relevance, evaluator.eccv_gts, eccv_depth)
        cxc_rankings = self._rank_both_directions(scores, relevance, evaluator.cxc_gts, max(CUTOFFS))
        with redirect_stderr(io.StringIO()):  # The package has no option that disables this progress bar.
            package_metrics = evaluator.eccv_metrics(eccv_rankings, "all")
        fractions = {
            "eccv": {key: package_metrics[package_key] for key, package_key in PACKAGE_KEYS.items()},
            "cxc": {f"r{k}": evaluator.cxc_recalls(cxc_rankings, "all", K=k) for k in CUTOFFS},
        }
        return {
            name: {
                direction: {key: 100 * float(values[direction]) for key, values in metrics.items()}
                for direction in DIRECTIONS
            }
            for name, metrics in fractions.items()
        }

    def _rank_both_directions(
        self, scores: Tensor, relevance: Relevance, labels: Mapping[str, Mapping[int, Sequence[int]]], depth: int
    ) -> dict[str, dict[int, list[int]]]:
        image_ids, caption_ids = self.image_ids, self.caption_ids
        return {
            "i2t": rank_gallery(scores, image_ids, caption_ids, relevance.first_caption_indices, labels["i2t"], depth),
            "t2i": rank_gallery(scores.T, caption_ids, image_ids, relevance.first_image_indices, labels["t2i"], depth),
        }


def rank_gallery(
    scores: Tensor,
    query_ids: Tensor,
    gallery_ids: Tensor,
    first_duplicates: Tensor,
    positive_ids: Mapping[int, Sequence[int]],
    depth: int,
) -> dict[int, list[int]]:
    """Return the ids of the `depth` best items by `scores` [Q, G], for each query id in `positive_ids`.

    Within a tie, negatives come first. The positives and their duplicates follow in the order of their ids.
    `first_duplicates` [G] has the index of each item's first duplicate.
    """
    gallery_size = len(gallery_ids)
    row_by_id = {query_id: row for row, query_id in enumerate(query_ids.tolist())}
    first_duplicate_by_id = dict(zip(gallery_ids.tolist(), first_duplicates.tolist(), strict=True))
    positive_pairs = torch.tensor(
        [
            row_by_id[query_id] * gallery_size + first_duplicate_by_id[item_id]
            for query_id, item_ids in positive_ids.items()
            for item_id in item_ids
            if item_id in first_duplicate_by_id  # ECCV Caption lists two captions that are not in the gallery.
        ]
    ).unique()
    duplicate_counts = first_duplicates.bincount()[positive_pairs % gallery_size]
    max_positive_count = int((positive_pairs // gallery_size).bincount(duplicate_counts).max())
    # This many candidates include `depth` negatives, so it does not matter which items of a tie `topk` omits.
    candidate_count = min(depth + max_positive_count, gallery_size)
    rankings: dict[int, list[int]] = {}
    for rows in torch.tensor(sorted(row_by_id[query_id] for query_id in positive_ids)).split(QUERY_CHUNK_SIZE):
        top_scores, items = _select_top_items(scores, rows, candidate_count)
        pairs, item_ids = rows[:, None] * gallery_size + first_duplicates[items], gallery_ids[items]
        is_positive = positive_pairs[torch.searchsorted(positive_pairs, pairs) % len(positive_pairs)] == pairs
        order = np.lexsort((item_ids.numpy(), is_positive.numpy(), -top_scores.numpy()))[:, :depth]
        rankings.update(
            zip(query_ids[rows].tolist(), item_ids.gather(1, torch.from_numpy(order)).tolist(), strict=True)
        )
    return rankings


def _select_top_items(scores: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `scores[rows].topk(count)`, reading `scores` in memory order, which is faster if it is transposed."""
    if scores.stride(0) >= scores.stride(1):
        return scores[rows].topk(count)
    top_scores, items = scores.T.index_select(1, rows).topk(count, dim=0)
    return top_scores.T, items.T.contiguous()
