"""The search and the explanation that end the demo. Both use a held-out caption."""

import shlex
from pathlib import Path

from itm.pipeline.evaluation import Evaluation
from itm.search import Searcher
from itm.views import results
from itm.views.explanation_plot import draw


def run_sample_search(evaluation: Evaluation, top: int = 5) -> str:
    """Return a command that searches for the first caption of `evaluation`, followed by its `top` hits."""
    model, split = evaluation.models[0], evaluation.split
    hits = Searcher(model, evaluation.dataset.path).search(split.captions[0], top)
    command = shlex.join(["itm", "search", str(model.path), split.captions[0], "--top", str(top)])
    image_name = split.images[split.caption_image_indices[0]]
    return f"{command}\n{results.format_hits(hits)}\nThat caption was written for {image_name}."


def draw_sample_explanation(evaluation: Evaluation, path: Path) -> str:
    """Plot the explanation of the first pair of `evaluation` to `path`, and return the equivalent command."""
    model, split = evaluation.models[0], evaluation.split
    searcher, name, caption = (
        Searcher(model, evaluation.dataset.path),
        split.images[split.caption_image_indices[0]],
        split.captions[0],
    )
    draw(searcher.explain(searcher.queries.read_stored_image(name), caption), path)
    return shlex.join(["itm", "explain", str(model.path), name, caption, "--out", str(path)]) + f"\nDrew {path}"
