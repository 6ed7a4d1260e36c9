"""Means over folds or seeds, and confidence intervals."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import torch
from torch import Tensor

from itm.evaluation.ranks import CUTOFFS
from itm.evaluation.relevance import Fold, Metrics, Relevance

BOOTSTRAP_SAMPLE_COUNT = 1000
QUANTILES = (0.025, 0.975)


class RunSample(NamedTuple):
    """One metric of one run."""

    value: float  # On the test split.
    resampled_values: Tensor  # [B]: on each bootstrap sample of its images. All runs share those samples.


def aggregate_metrics(results: Sequence[Metrics], reduce: Callable[[Tensor], Tensor] = torch.mean) -> Metrics:
    """Apply `reduce` to the values of each metric that all of `results` contain."""
    return {
        key: aggregate_metrics([result[key] for result in results], reduce)
        if isinstance(value, dict)
        else float(reduce(torch.tensor([result[key] for result in results], dtype=torch.float64)))
        for key, value in results[0].items()
        if all(key in result for result in results)
    }


def bootstrap_recalls(scores: Tensor, relevance: Relevance, folds: Sequence[Fold] = ()) -> Tensor:
    """Compute the recalls [sample, direction, cutoff] of `scores` for resampled queries and a fixed gallery.

    An image is sampled together with its captions and its group. The samples depend only on `relevance`, so those of
    two models are paired.
    """
    groups, group_indices = relevance.group_ids.unique(return_inverse=True)
    totals = torch.zeros(len(groups), 2, len(CUTOFFS) + 1, dtype=torch.float64)  # The hits, then the query count.
    for fold in folds or relevance.build_folds(1):
        query_rows = fold.rows, fold.rows[fold.relevance.caption_image_index[fold.relevance.t2i.queries]]
        fold_ranks = fold.relevance.compute_ranks(fold.select_scores(scores))
        for direction, (rows, ranks) in enumerate(zip(query_rows, fold_ranks, strict=True)):
            counts = torch.cat([ranks.compute_hit_probabilities(), torch.ones(len(rows), 1)], dim=1)
            totals[:, direction].index_add_(0, group_indices[rows], counts / len(rows))  # Folds have equal weights.
    generator = torch.Generator().manual_seed(0)
    samples = (torch.randint(len(groups), groups.shape, generator=generator) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    sample_totals = torch.stack([totals.index_select(0, sample).sum(0) for sample in samples])
    return 100 * sample_totals[..., :-1] / sample_totals[..., -1:]


def compute_intervals(recalls: Tensor) -> Metrics:
    """Compute 95 % intervals from the `recalls` of `bootstrap_recalls`, or from the difference of two such tensors."""

    def compute_bounds(values: Tensor) -> list[float]:
        return values.nanquantile(values.new_tensor(QUANTILES)).tolist()

    directions = {
        name: {f"r{k}": compute_bounds(recalls[:, direction, index]) for index, k in enumerate(CUTOFFS)}
        for direction, name in enumerate(("i2t", "t2i"))
    }
    return {**directions, "rsum": compute_bounds(recalls.sum((1, 2)))}


def estimate_difference(runs: Sequence[RunSample], baseline_runs: Sequence[RunSample]) -> tuple[float, list[float]]:
    """Return the mean of `runs` minus the mean of `baseline_runs`, and a 95 % interval over seeds and test images.

    The half-width is the root of the summed squares of two half-widths: that of Welch's t interval over the seeds, and
    that of a normal interval from the paired bootstrap. A method with one run contributes nothing to the first.
    """
    means, resampled_means, seed_variances, interaction_variance = [], [], [], 0.0
    # With shared captions, a sample may contain no text query, and its value is then NaN.
    is_valid = torch.stack([run.resampled_values for run in (*runs, *baseline_runs)]).isfinite().all(0)
    for method_runs in (runs, baseline_runs):
        values, run_count = [run.value for run in method_runs], len(method_runs)
        resampled_values = torch.stack([run.resampled_values[is_valid] for run in method_runs])
        means.append(fmean(values))
        resampled_means.append(resampled_values.mean(0))
        if run_count > 1:
            seed_variances.append((variance(values) / run_count, run_count - 1))
            residuals = resampled_values - resampled_means[-1]
            interaction_variance += float(residuals.var(1).sum()) / (run_count * (run_count - 1))
    # Seeds fail on different images. Both variances contain that interaction, so it is removed from one of them.
    image_variance = max(0.0, float((resampled_means[0] - resampled_means[1]).var()) - interaction_variance)
    image_half_width = NormalDist().inv_cdf(QUANTILES[1]) * math.sqrt(image_variance)
    difference, half_width = (
        means[0] - means[1],
        math.hypot(image_half_width, _compute_welch_half_width(seed_variances)),
    )
    return difference, [difference - half_width, difference + half_width]


def _compute_welch_half_width(variances: Sequence[tuple[float, int]]) -> float:
    """Compute the 95 % half-width of a sum of means. `variances` has each one's variance and degrees of freedom."""
    if not (total_variance := sum(value for value, _ in variances)):
        return 0.0
    from scipy.special import stdtrit  # This import is slow, and most evaluations do not need it.

    degrees_of_freedom = 1 / sum((value / total_variance) ** 2 / degrees for value, degrees in variances)
    return float(stdtrit(degrees_of_freedom, QUANTILES[1])) * math.sqrt(total_variance)
