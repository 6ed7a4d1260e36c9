import pytest
import torch

from itm.distributed import ProcessGroup
from itm.evaluation.relevance import Relevance
from itm.evaluation.rescoring import estimate_rounding_error, rescore_close_pairs
from itm.evaluation.shortlist import select_shortlisted_pairs


def list_table_metrics(scores, folds):
    fold_metrics = [fold.relevance.compute_metrics(fold.select_scores(scores)) for fold in folds]
    return [
        metrics[direction][key]
        for metrics in fold_metrics
        for direction in ("i2t", "t2i")
        for key in ("r1", "r5", "r10", "median_rank")
    ]


@pytest.mark.parametrize(
    ("fold_count", "margin", "unique_caption_count"), [(1, 0.5, 900), (3, 0.5, 900), (1, 0.1, 900), (3, 0.5, 700)]
)
def test_rescoring_few_pairs_gives_the_recalls_and_medians_of_float32(fold_count, margin, unique_caption_count):
    torch.manual_seed(0)
    image_indices, pair_counts = torch.arange(900) // 3, []
    relevance = Relevance(
        image_indices,
        captions=[column % unique_caption_count for column in range(900)],
        images=[row % 290 for row in range(300)],
    )
    exact_scores = relevance.tie_duplicates(
        (0.3 * torch.randn(300, 900) + margin * (torch.arange(300)[:, None] == image_indices)).sigmoid()
    )
    approximate_scores, folds = exact_scores.bfloat16().float(), relevance.build_folds(fold_count)
    assert list_table_metrics(approximate_scores, folds) != list_table_metrics(exact_scores, folds)
    rescore_close_pairs(
        approximate_scores,
        relevance,
        folds,
        lambda *pairs: pair_counts.append(len(pairs[0])) or exact_scores[pairs],
        0,
        ProcessGroup(),
    )
    assert (
        list_table_metrics(approximate_scores, folds) == list_table_metrics(exact_scores, folds)
        and sum(pair_counts) < exact_scores.numel() / 20
    )


def test_rescoring_tolerance_includes_the_initial_error():
    exact_scores, relevance = 0.5 * torch.eye(20), Relevance(torch.arange(20))
    exact_scores[0, 1] = 0.6
    approximate_scores = exact_scores.clone()
    approximate_scores[0, 1] = 0.48  # The positive pairs are exact, so they reveal no error.
    arguments = approximate_scores, relevance, relevance.build_folds(1), lambda *pairs: exact_scores[pairs]
    assert rescore_close_pairs(*arguments, 0, ProcessGroup()) == 0
    assert rescore_close_pairs(*arguments, 0.01, ProcessGroup()) == pytest.approx(0.12)
    assert torch.equal(approximate_scores, exact_scores)


def test_rounding_error_is_none_when_half_precision_cannot_separate_pairs():
    torch.manual_seed(0)
    trained, untrained = 0.1 * torch.randn(32, 32) + 0.4 * torch.eye(32), 0.5 + 1e-3 * torch.randn(32, 32)
    assert 0 < estimate_rounding_error(trained.bfloat16().float(), trained) < 0.004
    assert estimate_rounding_error(untrained.bfloat16().float(), untrained) is None
    assert estimate_rounding_error(torch.full_like(trained, torch.nan), trained) is None


def test_shortlist_contains_the_best_pairs_of_each_query_within_its_fold():
    scores = torch.tensor([[1.0, 2, 9, 9], [3, 4, 9, 9], [9, 9, 6, 5], [9, 9, 1, 0]])
    relevance = Relevance(torch.arange(4))
    rows, columns = select_shortlisted_pairs(scores, relevance, relevance.build_folds(2), 1)
    assert list(zip(rows.tolist(), columns.tolist(), strict=True)) == [(0, 1), (1, 0), (1, 1), (2, 2), (2, 3), (3, 2)]
