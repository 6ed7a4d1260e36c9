from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from itm.evaluation.pair_metrics import compute_auc, compute_kendall_tau_c, compute_metrics
from itm.manifests import Row


def measure_rows(rows, scores, confidences=None):
    return compute_metrics(rows, scores, confidences or {}, cross_negatives=True)


@given(st.lists(st.tuples(st.integers(-9, 9).map(lambda n: n / 4), st.integers(0, 20)), min_size=1, max_size=40))
def test_tau_c_equals_the_count_over_all_pairs(items):
    x, y = zip(*items, strict=True)
    concordance = sum(np.sign(a[0] - b[0]) * np.sign(a[1] - b[1]) for a, b in combinations(items, 2))
    m = min(len(set(x)), len(set(y)))
    assert compute_kendall_tau_c(x, y) == pytest.approx(2 * concordance / (len(x) ** 2 * (m - 1) / m) if m > 1 else 0)


def test_tau_c_skips_rows_without_a_grade_or_score():
    rows = [Row("", [image], ["x"], grade=grade) for image, grade in zip("abcdef", (1, 1, 2, 2, None, 9), strict=True)]
    metrics = measure_rows(rows, {(image, "x"): n for n, image in enumerate("abcde")})
    assert (metrics["kendall_tau_c"], metrics["judged"]) == (100, {"kendall_tau_c": 4})


def test_accuracy_requires_the_positive_to_outscore_every_negative():
    rows = [
        Row("won", ["a"], ["dog"], ["horse"]),
        Row("tied", ["b"], ["dog"], ["cat"]),
        Row("beats one of two", ["c"], ["horse"], ["cat", "dog"]),
        Row("no image", ["d"], ["dog"], ["cat"]),
        Row("no other caption", ["a"], ["dog"], ["dog"]),
    ]
    scores = {("a", "dog"): 2, ("a", "horse"): 1, ("b", "dog"): 1, ("b", "cat"): 1}
    metrics = measure_rows(rows, scores | {("c", "horse"): 2, ("c", "cat"): 1, ("c", "dog"): 3})
    assert (metrics["accuracy"], metrics["shorter_caption"]) == pytest.approx((100 / 3, 50))
    assert (metrics["chance"]["accuracy"], metrics["judged"]["accuracy"]) == pytest.approx((400 / 9, 3))


def build_labeled_rows(*items):
    rows = [Row("", [image], [text], label=label) for image, text, label, _ in items]
    return rows, {(image, text): value for image, text, _, value in items}


def test_accuracy_compares_the_labeled_rows_of_each_image():
    metrics = measure_rows(
        *build_labeled_rows(("a", "x", True, 4), ("b", "x", False, 2), ("a", "y", False, 3), ("b", "y", True, 1))
    )
    assert (metrics["accuracy"], metrics["auc"], metrics["chance"]) == (50, 50, {"accuracy": 50, "auc": 50})
    assert "threshold" not in metrics


def test_accuracy_thresholds_the_confidence_when_images_have_one_row():
    rows, values = build_labeled_rows(
        ("a", "x", True, 0.9), ("b", "x", True, 0.4), ("c", "x", True, 0.6), ("d", "xx", False, 0.1)
    )
    metrics = measure_rows(rows, values, values)
    assert (metrics["accuracy"], metrics["chance"]["accuracy"], metrics["shorter_caption"]) == (75, 75, 100)
    assert (metrics["auc"], metrics["threshold"]) == (100, 0.5)
    assert measure_rows(rows[:3], values, values) == {"chance": {}, "judged": {}}


@pytest.mark.parametrize(
    ("by_image", "expected"),
    [((9, 1, 2, 8), (100, 100, 100)), ((9, 8, 1, 2), (100, 0, 0)), ((9, 1, 8, 2), (0, 100, 0)), ((1,) * 4, (0, 0, 0))],
)
def test_paired_rows_give_winoground_scores(by_image, expected):
    rows = [Row("", ["a", "b"], ["x", "y"], paired=True)]
    scores = dict(zip([("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")], by_image, strict=True))
    metrics = measure_rows(rows, scores)
    assert (metrics["text"], metrics["image"], metrics["group"]) == expected
    assert "group" not in compute_metrics(rows, scores, {}, cross_negatives=False)


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=10)] * 2)
def test_auc_counts_a_tie_as_one_half(positives, negatives):
    expected = np.mean([(np.sign(positive - negative) + 1) / 2 for positive in positives for negative in negatives])
    assert compute_auc(positives, negatives) == pytest.approx(expected)


def test_accuracy_requires_every_positive_of_a_row_to_win():
    rows = [Row("", [image], ["xx", "y"], ["zz"]) for image in "ab"]
    scores = {("a", "xx"): 3, ("a", "y"): 2, ("a", "zz"): 1, ("b", "xx"): 3, ("b", "y"): 1, ("b", "zz"): 2}
    metrics = measure_rows(rows, scores)
    assert (metrics["accuracy"], metrics["judged"]["accuracy"], metrics["shorter_caption"]) == (50, 2, 50)
    assert metrics["chance"]["accuracy"] == pytest.approx(100 / 3)


def test_accuracy_reads_each_score_a_constant_number_of_times():
    class CountingScores(dict):
        read_count = 0

        def __getitem__(self, pair):
            self.read_count += 1
            return super().__getitem__(pair)

    rows, scores = build_labeled_rows(*(("a", str(index), index >= 500, index) for index in range(1000)))
    scores = CountingScores(scores)
    assert measure_rows(rows, scores)["accuracy"] == 100
    assert scores.read_count <= 2 * len(rows)
