"""Measure the mAP of short queries, each of which has a regular expression that matches its positive captions."""

import csv
import re
from pathlib import Path

import torch

from itm import load
from itm.evaluation.keywords import MIN_POSITIVE_IMAGES, Keywords, select_frequent_keywords
from itm.training.keywords import select_training_keywords

MAX_UNSEEN_WORDS = 200


def measure_short_queries(run: Path, store: Path, query_file: Path) -> dict[str, dict[str, float]]:
    """Return the test mAP of the queries in `query_file`, and of frequent test words that no training keyword has."""
    searchers = {"zero_shot": load(store), "trained": load(run), "pooled": load(store, settings={"region_weight": 0})}
    dataset = searchers["trained"].collection.dataset
    test, captions = dataset.split("test"), {}
    for row, caption in zip(test.caption_image_indices.tolist(), test.captions, strict=True):
        captions.setdefault(row, []).append(caption.lower())
    with query_file.open(encoding="utf-8") as file:
        patterns = {row["query"]: re.compile(row["pattern"]) for row in csv.DictReader(file, delimiter="\t")}
    positive_mask = torch.tensor(
        [[any(map(p.search, captions[row])) for p in patterns.values()] for row in sorted(captions)]
    )
    (_, train_keywords), test_keywords = (
        select_training_keywords(dataset.split("train")),
        select_frequent_keywords(test, 10_000),
    )
    unseen = test_keywords.find_unseen_words(train_keywords)
    keywords_by_kind = {
        "listed": Keywords(list(patterns), positive_mask).take(
            (positive_mask.sum(0) >= MIN_POSITIVE_IMAGES).nonzero()[:, 0].tolist()
        ),
        "unseen": test_keywords.take(unseen[:MAX_UNSEEN_WORDS]),
    }
    metrics: dict[str, dict[str, float]] = {
        kind: {"queries": len(keywords.texts)} for kind, keywords in keywords_by_kind.items()
    }
    for name, searcher in searchers.items():
        model, reader = searcher.model, searcher.model.open_reader(dataset)
        images = model.scorer.encode_all(
            reader.iterate_image_batches(test.images, model.hardware.device), len(test.images)
        )
        for kind, keywords in keywords_by_kind.items():
            texts = model.scorer.encode(model.encoders.keywords(keywords.texts, reader))
            metrics[kind][name] = keywords.compute_map(model.scorer.score_all_pairs(images, texts))
    return metrics
