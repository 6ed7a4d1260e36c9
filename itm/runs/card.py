"""A pack's model card: the run's configuration, its metrics, and what it reveals of its training data."""

import json
import re
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from itm import __version__
from itm.errors import format_count
from itm.match.score.dual import QueryAdapter
from itm.match.score.hubness import Bank
from itm.runs.model import Model
from itm.runs.packing import UNLOCATED, to_portable_config


@dataclass(frozen=True)
class CardMetrics:
    summary: dict[str, Any]  # The output of `evaluate --json`. The card omits its paths.
    table: str  # Markdown


def render_model_card(
    model: Model, name: str, metrics: list[dict[str, Any]], unfinished: str | None, measured: CardMetrics | None
) -> str:
    """Return the card of `model` as Markdown. Its commands refer to the run as `name`."""
    environment = Environment(
        loader=PackageLoader("itm.runs", "."), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"code": _format_code_span, "format_count": format_count}
    validated = sorted((line for line in metrics if "val" in line), key=lambda line: line["val"]["rsum"])
    parts = list(model.scorer.model.modules())
    banks = [part for part in parts if isinstance(part, Bank)]
    return environment.get_template("card.md.jinja").render(
        name=name,
        version=__version__,
        title=model.name,
        titles=model.titles,
        weights=model.weights,
        record=to_portable_config(model.config),
        unlocated=UNLOCATED,
        unfinished=unfinished,
        measured=measured,
        best={line["model"]: line for line in validated},  # The latest of equal ones, as in training.
        encodings=any(bank.vectors.any() for bank in banks),
        keywords=any(len(part.keywords) for part in parts if isinstance(part, QueryAdapter)),
        hashes=any(bank.keys.any() for bank in banks),
        seen=len(model.read_seen_digests()),
        words=len(model.vocabulary.words) if model.vocabulary else 0,
    )


def _format_code_span(value: object) -> str:
    """Format `value` as a Markdown code span, so that it cannot inject markup."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
