"""Measure the rSum of a run with and without each term of its score."""

from pathlib import Path

from itm import pipeline
from itm.evaluation.benchmark import Evaluation
from itm.evaluation.statistics import compute_intervals

VAL_SHORTLIST = 16
SENTENCE_TERMS = {
    "adapter_weight": "Adapted cosine",
    "global_weight": "Global cosine",
    "word_weight": "Alignment",
    "head_weight": "Head",
    "hub_weight": "Hubness correction",
}


def compute_paired_gain(full: Evaluation, ablated: Evaluation) -> dict:
    """Return the rSum of `full` minus that of `ablated`, with its paired bootstrap interval."""
    gain = full.summary["rsum"] - ablated.summary["rsum"]
    return {"gain": gain, "interval": compute_intervals(full.resampled_recalls - ablated.resampled_recalls)["rsum"]}


def format_gain(difference: dict, bold: bool = True) -> str:
    """Format the gain in `difference` with its 95 % interval, in bold if `bold` is True and it excludes zero."""
    low, high = difference["interval"]
    text = f"{difference['gain']:+.1f} ({low:+.1f} to {high:+.1f})".replace("-", "−")
    return f"**{text}**" if bold and (low > 0 or high < 0) else text


def measure_term_gains(run: Path) -> dict[str, dict]:
    """Return the weight of each sentence term of `run`, and the rSum on `val` that is lost when it is set to 0."""

    def evaluate_val(**settings: float) -> Evaluation:
        return pipeline.evaluate(run, split="val", shortlist=VAL_SHORTLIST, settings=settings)

    full, [member] = evaluate_val(), pipeline.info(run)["members"]
    weights = {name: weight for name, weight in member["weights"].items() if name in SENTENCE_TERMS}
    if "adapter_weight" not in weights:  # The global cosine then selects the shortlists, so it cannot be ablated.
        weights.pop("global_weight", None)
    return {
        name: {"weight": weight, **compute_paired_gain(full, evaluate_val(**{name: 0}))}
        for name, weight in weights.items()
    }
