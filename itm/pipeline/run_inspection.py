"""The `info` command for a run."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from itm.device import select_device
from itm.errors import ItmError
from itm.runs.model import Model, is_training_store
from itm.runs.run import Run


def describe_run(path: Path) -> dict[str, Any]:
    run = Run(path)
    config, lines = run.read_config(), run.read_metrics()
    members, model = [], None
    with suppress(ItmError):  # It may have no weights yet, or its matcher may not be installed.
        model = Model(path, select_device("cpu"))
    for member in config.members:
        member_lines = [line for line in lines if line["model"] == member.name]
        best = max((line["val"]["rsum"] for line in member_lines if "val" in line), default=None)
        progress = {"epoch": member_lines[-1]["epoch"] if member_lines else 0, "best_rsum": best}
        title, weights = (model.titles[member.name], model.weights[member.name]) if model else (member.name, {})
        settings = {key: value for key, value in member.to_flat_dict().items() if value is not None}
        members.append({"model": title, **progress, "weights": weights, "settings": settings})
    hints = config.store.list_candidates(path) if config.store else ()
    store = next(
        (hint for hint in hints if is_training_store(run, config, hint)), config.store and config.store.absolute
    )
    return {
        "type": "run",
        "model": model.name if model else config.model,
        "recipe": config.recipe,
        "seed": config.seed,
        "features": str(config.images),
        "text": str(config.text or "bigru"),
        "store": store and str(store),
        "members": members,
    }
