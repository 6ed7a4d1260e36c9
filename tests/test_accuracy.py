import pytest

from benchmarks.accuracy.measures import format_gain, measure_term_gains


def test_term_gain_equals_the_rsum_lost_with_a_zero_weight(run_cli_json, train_run):
    command = ["evaluate", train_run(), "--split", "val"]
    term = measure_term_gains(train_run())["word_weight"]
    assert term["gain"] == pytest.approx(
        run_cli_json(*command)["rsum"] - run_cli_json(*command, "--set", "word_weight=0")["rsum"]
    )
    assert term["interval"][0] <= term["gain"] <= term["interval"][1]


def test_format_gain_is_bold_only_when_the_interval_excludes_zero():
    assert format_gain({"gain": 4, "interval": [2.9, 5.1]}) == "**+4.0 (+2.9 to +5.1)**"
    assert format_gain({"gain": -1, "interval": [-3, 1]}) == "−1.0 (−3.0 to +1.0)"
