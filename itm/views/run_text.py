"""Format a run's configuration and its training result for a terminal."""

import textwrap
from typing import Any

_METRIC_TITLES = {"accuracy": "accuracy", "rsum": "rSum", "keyword_map": "keyword mAP"}


def format_training(result: dict[str, Any]) -> str:
    """Format a line for each member of `result`, with its best validation metrics and their initial values."""
    lines = []
    for member in result["members"]:
        line, seconds = f"Run {result['run']}: {member['model']}", member["seconds"]
        if member["steps"]:
            line += f" at step {member['step']:,} of {member['steps']:,}"
        line += f" after {seconds / 60:.1f} min" if seconds > 90 else f" after {seconds:.0f} s"
        if val_metrics := member["val"]:
            baseline = member["start"] or {"rsum": val_metrics.get("chance")}
            baseline_label = result["started_from"] if member["start"] else "by chance"
            metric_texts = [
                f"{title} {val_metrics[key]:.1f}"
                + ("" if baseline.get(key) is None else f" ({baseline_label}: {baseline[key]:.1f})")
                for key, title in _METRIC_TITLES.items()
                if key in val_metrics
            ]
            line += f"; best val {', '.join(metric_texts)}"
            line += f", in epoch {member['best_epoch']}" if member["best_epoch"] else ""
        lines.append(line)
    return "\n".join(lines)


def describe_run(result: dict[str, Any]) -> dict[str, list[str]]:
    """Return the lines that `itm info` prints for the run in `result`, by label."""
    sections = {
        key.capitalize(): [str(result[key])] for key in ("model", "recipe", "seed", "features", "text", "store")
    }
    for member in result["members"]:
        settings = member["settings"]
        lines = textwrap.wrap(" ".join(f"{key}={value}".replace(" ", "") for key, value in settings.items()), 100)
        progress = [f"epoch {member['epoch']:g} of {settings['epochs']}"] if "epochs" in settings else []
        if member["best_rsum"] is not None:
            progress.append(f"best val rSum {member['best_rsum']:.1f}")
        if progress:
            lines.insert(0, "; ".join(progress))
        if weights := member["weights"]:
            lines.append("Weights: " + ", ".join(f"{key}={value:.3g}" for key, value in weights.items()))
        sections[member["model"] if member["model"] not in sections else f"{member['model']} {len(sections)}"] = lines
    return {label: lines for label, lines in sections.items() if lines != ["None"]}
