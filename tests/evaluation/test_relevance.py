from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from itm.errors import ItmError
from itm.evaluation import ranks
from itm.evaluation.relevance import Relevance


def test_ranks_and_metrics_of_a_small_example():
    scores = torch.tensor([[0.1, 0.8, 0.9, 0.2], [0.3, 0.8, 0.7, 0.0], [0.2, 0.1, 0.1, 0.6]])
    relevance = Relevance(torch.tensor([0, 0, 1, 2]))
    expected_ranks = [direction.compute_expected_ranks().tolist() for direction in relevance.compute_ranks(scores)]
    assert expected_ranks == [[2, 2, 1], [3, 2, 2, 1]]
    metrics = relevance.compute_metrics(scores)
    assert metrics["t2i"] == {"r1": 25, "r5": 100, "r10": 100, "median_rank": 2, "mean_rank": 2}
    assert metrics["rsum"] == pytest.approx(100 / 3 + 425)


@pytest.mark.parametrize("caption_keys", [None, [index % 20 for index in range(40)]])
def test_constant_scores_give_zero_recall_with_and_without_duplicates(caption_keys):
    assert Relevance(torch.arange(40) // 2, captions=caption_keys).compute_metrics(torch.ones(20, 40))["rsum"] == 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_score_raises(value):
    with pytest.raises(ItmError, match="not finite"):
        Relevance(torch.arange(2)).compute_metrics(torch.tensor([[1, value], [0, 1]]))


def average_over_tie_orders(scores, positive_mask, keys):
    """Return one query's R@1, R@5, R@10, rank and AP. In a tie, negatives rank first, and the rest take every order."""
    duplicate_mask, tie_orders = np.isin(keys, keys[positive_mask]), []
    for value in np.unique(scores)[::-1]:
        tie_mask = scores == value
        negatives = (False,) * (tie_mask & ~duplicate_mask).sum()
        tie_orders.append([negatives + order for order in set(permutations(positive_mask[tie_mask & duplicate_mask]))])
    metrics = []
    for order in product(*tie_orders):
        positive_ranks = 1 + np.flatnonzero(sum(order, ()))
        average_precision = np.mean(np.arange(1, len(positive_ranks) + 1) / positive_ranks)
        metrics.append([*(positive_ranks[0] <= [1, 5, 10]), positive_ranks[0], average_precision])
    return np.mean(metrics, axis=0)


@given(st.integers(0, 10_000), st.booleans())
def test_metrics_equal_the_mean_over_the_orders_of_duplicates(seed, has_groups):
    generator = np.random.default_rng(seed)
    image_indices = generator.permutation(np.r_[np.arange(6), generator.integers(6, size=3)])
    groups = generator.integers(4, size=6) if has_groups else np.arange(6)
    image_keys, caption_keys = generator.integers(5, size=6), generator.integers(6, size=9)
    scores = generator.integers(6, size=(5, 6))[image_keys][:, caption_keys]
    positive_mask = groups[:, None] == groups[image_indices]
    relevance = Relevance(torch.from_numpy(image_indices), groups=groups, images=image_keys, captions=caption_keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "CHUNK_SCORE_COUNT", 20)
        metrics = relevance.compute_metrics(torch.from_numpy(scores).float())
    directions = ("i2t", (scores, positive_mask), caption_keys), ("t2i", (scores.T, positive_mask.T), image_keys)
    for direction, queries, keys in directions:
        expected = np.mean([average_over_tie_orders(*query, keys) for query in zip(*queries, strict=True)], axis=0)
        assert [metrics[direction][key] for key in ("r1", "r5", "r10")] == pytest.approx(100 * expected[:3])
        assert metrics[direction]["mean_rank"] == pytest.approx(expected[3])
        assert metrics[direction].get("map") == (pytest.approx(100 * expected[4]) if has_groups else None)


def test_shared_caption_is_a_positive_of_each_image_and_a_duplicate_is_not():
    image_indices, texts = torch.tensor([0, 1, 2, 3, 0]), ["ball", "ball", "box", "box", "red"]
    scores = torch.tensor([[3.0, 3, 0, 0, 2], [4, 4, 0, 0, 0], [0, 0, 3, 3, 0], [0, 0, 4, 4, 0]])
    shared_relevance = Relevance(image_indices, captions=texts, shared=texts)
    assert shared_relevance.compute_metrics(scores)["rsum"] == 600 and len(shared_relevance.t2i.queries) == 3
    duplicate_metrics = Relevance(image_indices, captions=texts).compute_metrics(scores)
    assert (duplicate_metrics["i2t"]["r1"], duplicate_metrics["t2i"]["r1"]) == (50, 60)


def test_chance_equals_the_mean_of_random_scores():
    torch.manual_seed(0)
    relevance = Relevance(torch.arange(60) // 3)
    mean_rsum = torch.tensor([relevance.compute_metrics(torch.rand(20, 60))["rsum"] for _ in range(200)]).mean()
    assert relevance.compute_chance_metrics()["rsum"] == pytest.approx(float(mean_rsum), abs=5)
    assert relevance.compute_chance_metrics()["t2i"]["r5"] == pytest.approx(25)
