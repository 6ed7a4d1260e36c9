"""A run's metrics: `metrics.jsonl`, and the same metrics for TensorBoard."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from itm.device import select_device
from itm.files.writing import append_bytes, write_bytes
from itm.runs.model import Model
from itm.runs.run import Run

Callback = Callable[[dict[str, Any]], object]  # is handed each record as it is logged


class MetricsLog:
    """Starts from the member's first `lines` lines: what a killed job wrote after its last save is done again."""

    def __init__(self, run: Run, member: str, lines: int, callback: Callback | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self.path, self.member, self.callback = run.path / "metrics.jsonl", member, callback
        written = run.read_metrics()
        undone = [line for line in written if line["model"] == member][lines:]
        write_bytes(self.path, b"".join(_encode_line(line) for line in written if line not in undone))
        self.events = SummaryWriter(run.path / "tensorboard" / member, purge_step=undone[0]["step"] if undone else None)

    def write(self, metrics: Mapping[str, Any]) -> None:
        append_bytes(self.path, line := _encode_line({"model": self.member, **metrics}))
        for tag, value in _iterate_scalars(metrics):
            self.events.add_scalar(tag, value, metrics["step"])
        self.events.flush()
        if self.callback:
            self.callback(json.loads(line))

    def close(self) -> None:
        self.events.close()


def build_validation_record(
    metrics: Mapping[str, Any], weights: Mapping[str, float], start: Mapping[str, Any] | None
) -> dict[str, Any]:
    return {key: value for key, value in {"val": metrics, "weights": weights, "start": start}.items() if value}


def summarize_training(run: Run, progress: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """What `train --json` prints: each member's `progress`, its metrics on `val`, and those that it started from."""
    model, lines, members = Model(run.path, select_device("cpu")), run.read_metrics(), []
    for member in progress:
        name = member["model"]
        validated = [line for line in lines if line["model"] == name and "val" in line]
        best = next((line["val"] for line in validated if line["epoch"] == member["best_epoch"]), None)
        start = next(
            (line.get("start", line["val"]) for line in validated if "start" in line or not line["step"]), None
        )
        members.append(
            {**member, "model": model.titles[name], "weights": model.weights[name], "val": best, "start": start}
        )
    origin = model.config.parent or ("zero-shot" if model.config.inputs.pooled_width else "its start")
    return {"run": str(run.path), "model": model.name, "started_from": origin, "members": members}


def _encode_line(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _iterate_scalars(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _iterate_scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "step":
            yield prefix + key, value
