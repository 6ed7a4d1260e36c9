"""Metrics of a table of scored image-caption pairs, in percent. A tie counts against the model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from statistics import fmean, median
from typing import Any, NamedTuple

from itm.manifests import Row

Pair = tuple[str, str]  # An image name and a caption.
Scores = Mapping[Pair, float]  # Pairs that could not be scored are absent.
WINOGROUND_CHANCE = {"text": 25.0, "image": 25.0, "group": 100 / 6}
MATCH_THRESHOLD = 0.5  # The minimum confidence at which a pair is classified as positive.


class _Comparison(NamedTuple):
    """The outcome of ranking positive captions against negative captions of one image."""

    is_correct: bool  # Every positive outscores every negative.
    chance: float  # The probability of that under a random ranking.
    length_baseline: float  # The probability of that when shorter captions rank first.


def list_pairs(row: Row) -> list[Pair]:
    """Pair each image of `row` with each of its positive and negative captions, skipping empty cells."""
    return [pair for pair in product(row.images, (*row.captions, *row.wrong_captions)) if all(pair)]


def compute_row_metrics(row: Row, scores: Scores, cross_negatives: bool) -> dict[str, float]:
    """Compute the metrics of one `row`, in [0, 1].

    With `cross_negatives`, each caption of a paired row is a negative for the row's other image.
    """
    if row.label is False or row.rejected:
        return {}
    if not row.paired:
        comparisons = _compare_row(row, scores)
        return {"accuracy": fmean(comparison.is_correct for comparison in comparisons)} if comparisons else {}
    pairs = list(product(row.images, row.captions))
    if not cross_negatives or len(pairs) != 4 or not all(pair in scores for pair in pairs):
        return {}
    i0_c0, i0_c1, i1_c0, i1_c1 = (scores[pair] for pair in pairs)
    text, image = i0_c0 > i0_c1 and i1_c1 > i1_c0, i0_c0 > i1_c0 and i1_c1 > i0_c1
    return {"text": float(text), "image": float(image), "group": float(text and image)}


def compute_metrics(rows: Sequence[Row], scores: Scores, confidences: Scores, cross_negatives: bool) -> dict[str, Any]:
    """Compute every metric that `rows` have ground truth for. Rejected rows are excluded.

    For each metric, `chance` has its value under random guessing, and `judged` its number of cases.
    """
    metrics: dict[str, Any] = {"chance": {}, "judged": {}}

    def add_metric(name: str, fraction: float, chance: float, case_count: int) -> None:
        metrics[name], metrics["chance"][name], metrics["judged"][name] = 100 * fraction, chance, case_count

    rows = [row for row in rows if not row.rejected]
    labeled = [
        (pair, row.label)
        for row in rows
        if row.label is not None and not row.paired
        for pair in product(row.images, row.captions)
        if pair in scores
    ]
    positive_count = sum(label for _, label in labeled)
    has_both_labels = 0 < positive_count < len(labeled)
    comparisons = [comparison for row in rows for comparison in _compare_row(row, scores)]
    if comparisons := comparisons or _compare_labeled_pairs(labeled, scores):
        accuracy, chance, length_baseline = map(fmean, zip(*comparisons, strict=True))
        add_metric("accuracy", accuracy, 100 * chance, len(comparisons))
        metrics["shorter_caption"] = 100 * length_baseline
    elif has_both_labels:
        accuracy = fmean((confidences[pair] >= MATCH_THRESHOLD) == label for pair, label in labeled)
        majority_count = max(positive_count, len(labeled) - positive_count)
        add_metric("accuracy", accuracy, 100 * majority_count / len(labeled), len(labeled))
        median_length = median(len(text) for (_, text), _ in labeled)
        metrics["shorter_caption"] = 100 * fmean((len(text) <= median_length) == label for (_, text), label in labeled)
        metrics["threshold"] = MATCH_THRESHOLD
    if has_both_labels:
        positive_scores = [scores[pair] for pair, label in labeled if label]
        negative_scores = [scores[pair] for pair, label in labeled if not label]
        add_metric("auc", compute_auc(positive_scores, negative_scores), 50.0, len(labeled))
    if paired_metrics := list(
        filter(None, (compute_row_metrics(r, scores, cross_negatives) for r in rows if r.paired))
    ):
        for name, chance in WINOGROUND_CHANCE.items():
            add_metric(name, fmean(row_metrics[name] for row_metrics in paired_metrics), chance, len(paired_metrics))
    if graded := _get_scores_and_grades(rows, scores):
        add_metric("kendall_tau_c", compute_kendall_tau_c(*zip(*graded, strict=True)), 0.0, len(graded))
    return metrics


def _compare_captions(
    image: str, positive_groups: Sequence[Sequence[str]], negatives: Iterable[str], scores: Scores
) -> list[_Comparison]:
    """Compare each of `positive_groups` with all `negatives`, in time linear in the number of captions.

    A negative that is also a positive is ignored. The result is empty if a caption has no score.
    """
    positives = {text for group in positive_groups for text in group}
    negatives = set(negatives) - positives - {""}
    if not positives or not negatives or not all((image, text) in scores for text in positives | negatives):
        return []
    max_negative_score = max(scores[image, text] for text in negatives)
    negative_lengths = list(map(len, negatives))
    min_negative_length = min(negative_lengths)
    shortest_count = negative_lengths.count(min_negative_length)
    comparisons = []
    for group in positive_groups:
        lengths = list(map(len, group))
        tie_count = lengths.count(min_negative_length)
        comparisons.append(
            _Comparison(
                is_correct=min(scores[image, text] for text in group) > max_negative_score,
                chance=1 / math.comb(len(group) + len(negatives), len(group)),
                length_baseline=(max(lengths) <= min_negative_length)
                / math.comb(tie_count + shortest_count, tie_count),
            )
        )
    return comparisons


def _compare_row(row: Row, scores: Scores) -> list[_Comparison]:
    """Return one comparison for each image of a `row` that has both positive and negative captions."""
    if not row.wrong_captions or row.label is False or row.paired:
        return []
    positives = list(dict.fromkeys(filter(None, row.captions)))
    return [item for image in row.images for item in _compare_captions(image, [positives], row.wrong_captions, scores)]


def _compare_labeled_pairs(labeled: Sequence[tuple[Pair, bool]], scores: Scores) -> list[_Comparison]:
    """Compare each positive pair with the negative pairs of its image, if most images have both labels."""
    captions_by_image: dict[str, dict[bool, list[str]]] = defaultdict(lambda: {True: [], False: []})
    for (image, text), label in labeled:
        captions_by_image[image][label].append(text)
    by_image = [
        _compare_captions(image, [[text] for text in captions[True]], captions[False], scores)
        for image, captions in captions_by_image.items()
    ]
    if 2 * sum(map(bool, by_image)) <= len(by_image):
        return []
    return [comparison for comparisons in by_image for comparison in comparisons]


def _get_scores_and_grades(rows: Sequence[Row], scores: Scores) -> list[tuple[float, float]]:
    """Return the score and grade of each row that has both. A row with several pairs has their mean score."""
    graded = []
    for row in rows:
        if row.grade is not None:
            pairs = zip(row.images, row.captions, strict=True) if row.paired else product(row.images, row.captions)
            if row_scores := [scores[pair] for pair in pairs if pair in scores]:
                graded.append((fmean(row_scores), row.grade))
    return graded


def compute_auc(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> float:
    """Compute the ROC AUC as the normalized Mann-Whitney statistic, in which a tie counts one half."""
    from scipy import stats  # This import is slow, and most tables do not need it.

    statistic = stats.mannwhitneyu(positive_scores, negative_scores, method="asymptotic").statistic
    return float(statistic) / (len(positive_scores) * len(negative_scores))


def compute_kendall_tau_c(scores: Sequence[float], grades: Sequence[float]) -> float:
    """Compute Kendall's τc of `scores` and `grades`, or 0 if either is constant."""
    if min(len(set(scores)), len(set(grades))) < 2:
        return 0.0
    from scipy import stats

    return float(stats.kendalltau(scores, grades, variant="c").statistic)
