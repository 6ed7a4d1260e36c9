import numpy as np
import pytest
import torch
from scipy import stats

from itm.evaluation.relevance import Relevance
from itm.evaluation.statistics import RunSample, bootstrap_recalls, compute_intervals, estimate_difference

HALF_CORRECT_SCORES = torch.diag(torch.tensor([1.0, -1.0]).repeat_interleave(200))


def test_folds_are_consecutive_images_with_their_captions():
    folds = Relevance(torch.tensor([0, 1, 3, 2, 1, 3])).build_folds(2)
    assert [(fold.rows.tolist(), fold.columns.tolist()) for fold in folds] == [([0, 1], [0, 1, 4]), ([2, 3], [2, 3, 5])]


@pytest.mark.parametrize(("group_size", "half_width"), [(1, 4.9), (4, 9.8)])
def test_interval_has_the_binomial_width_over_groups(group_size, half_width):
    group_ids = torch.arange(400) // group_size
    scores = (group_ids[:, None] == group_ids) * HALF_CORRECT_SCORES.diagonal()
    bounds = compute_intervals(bootstrap_recalls(scores, Relevance(torch.arange(400), groups=group_ids.tolist())))
    assert bounds["i2t"]["r1"] == pytest.approx([50 - half_width, 50 + half_width], abs=0.2 * half_width)


def test_paired_interval_detects_a_gain_when_the_separate_intervals_overlap():
    relevance, improved_scores = Relevance(torch.arange(400)), HALF_CORRECT_SCORES.clone()
    improved_scores.diagonal()[-8:] = 1
    before, after = bootstrap_recalls(HALF_CORRECT_SCORES, relevance), bootstrap_recalls(improved_scores, relevance)
    assert compute_intervals(after)["rsum"][0] < compute_intervals(before)["rsum"][1]
    low, high = compute_intervals(after - before)["rsum"]
    assert 0 < low < 12 < high < 24


def test_difference_interval_is_welchs_when_the_images_do_not_vary():
    values, baseline_values = [410.0, 414.0, 419.0], [401.0, 402.5]
    runs, baseline_runs = (
        [RunSample(value, torch.full((10,), value)) for value in method] for method in (values, baseline_values)
    )
    expected = stats.ttest_ind(values, baseline_values, equal_var=False).confidence_interval()
    assert estimate_difference(runs, baseline_runs)[1] == pytest.approx(list(expected))


def simulate_coverage(seed_counts, seed_std, image_std, trial_count=400, image_count=200):
    """Return the fraction of simulated comparisons whose interval contains the true difference in recall.

    An image is a hit if a sum of normal effects is positive: of the method, the image, the image under that method
    (`image_std`), the seed (`seed_std`), and the image under that seed.
    """
    generator, method_effects, covered_count = np.random.default_rng(0), (0.5, 0.2), 0
    weights = generator.multinomial(image_count, [1 / image_count] * image_count, 300) / image_count
    true_recalls = stats.norm.cdf(method_effects, scale=np.linalg.norm([1, image_std, seed_std, 0.5]))
    for _ in range(trial_count):
        image_effects, methods = generator.normal(size=image_count), []
        for method_effect, seed_count in zip(method_effects, seed_counts, strict=True):
            margins = method_effect + image_effects + generator.normal(0, image_std, image_count)
            margins = margins + generator.normal(0, seed_std, (seed_count, 1))
            hits = margins + generator.normal(0, 0.5, margins.shape) > 0
            methods.append([RunSample(row.mean(), torch.from_numpy(weights @ row)) for row in hits])
        low, high = estimate_difference(*methods)[1]
        covered_count += low <= true_recalls[0] - true_recalls[1] <= high
    return covered_count / trial_count


@pytest.mark.parametrize("seed_counts", [(2, 2), (3, 3), (5, 3)])
@pytest.mark.parametrize(("seed_std", "image_std"), [(0.4, 0), (0, 1), (0.15, 0.5)])
def test_difference_interval_covers_seeds_and_images(seed_counts, seed_std, image_std):
    assert 0.92 <= simulate_coverage(seed_counts, seed_std, image_std) < 1


def test_difference_interval_of_single_seeds_covers_only_the_images():
    assert simulate_coverage((1, 1), seed_std=0, image_std=1) == pytest.approx(0.95, abs=0.03)
    assert simulate_coverage((1, 1), seed_std=0.4, image_std=0) < 0.6


def test_difference_interval_covers_the_images_when_a_sample_has_no_caption_query():
    # Each of two captions is shared by 20 images, and only samples with the first of those contain it as a query.
    relevance = Relevance(torch.arange(40), shared=[index % 2 for index in range(40)])
    generator = torch.Generator().manual_seed(0)
    recalls = [bootstrap_recalls(torch.rand(40, 2, generator=generator).repeat(1, 20), relevance) for _ in range(2)]
    assert recalls[0].isnan().any()
    low, high = estimate_difference(*([RunSample(0.0, values.sum((1, 2)))] for values in recalls))[1]
    assert low < -10 and high > 10
