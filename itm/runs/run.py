"""A run's directory: its configuration, weights and metrics. `docs/formats.md` describes the files."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from itm.config import to_json_dict
from itm.errors import ItmError
from itm.files.reading import read_json
from itm.files.writing import write_bytes, write_json
from itm.match.score.terms import ResizableModule
from itm.runs.config import FORMAT, MemberConfig, RunConfig
from itm.runs.migrations import migrate_config, migrate_tensors

# The prefixes of the tensors in a checkpoint that are not the model's.
OPTIMIZER_PREFIX, LOSS_PREFIX, FINETUNED_PREFIX = "optimiser/", "loss/", "finetuned/"


class Weights(NamedTuple):
    model: dict[str, Tensor]
    finetuned: dict[str, Tensor]  # The trained layers of the backbones, by `MODALITY.LAYER_INDEX.NAME`.
    step: int | None  # The training step, if it is known.


@dataclass(frozen=True)
class Run:
    path: Path

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def read_config(self) -> RunConfig:
        path = self.path / "run.json"
        if not self.exists():
            raise ItmError(f"{self.path} is not a run: it has no run.json. Make one with `itm train`.")
        data = read_json(path)
        version = data.get("format") if isinstance(data, dict) else None
        if version not in range(1, FORMAT + 1):
            raise ItmError(f"{path} has format {version}, and this itm reads up to {FORMAT}. Upgrade itm.")
        try:
            return TypeAdapter(RunConfig).validate_python(migrate_config(data, self.path), extra="forbid")
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
            raise ItmError(f"{path} is corrupt, or from a later itm ({cause}). Restore it from a copy.") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise ItmError(f"{path} is corrupt (it has no {error}). Restore it from a copy.") from error

    def write_config(self, config: RunConfig, words: list[str] | None) -> None:
        write_json(self.path / "run.json", to_json_dict(config))  # First, since it marks the directory as a run.
        if words:
            write_json(self.path / "vocabulary.json", {"format": FORMAT, "words": words})

    def read_vocabulary(self) -> list[str]:
        words: list[str] = read_json(self.path / "vocabulary.json")["words"]
        return words

    def get_best_path(self, member_name: str) -> Path:
        return self.path / member_name / "best.safetensors"

    def get_last_path(self, member_name: str) -> Path:
        return self.path / member_name / "last.safetensors"

    def find_weights_path(self, member_name: str) -> Path:
        """Return the path of the best weights, or of the latest if there has been no validation."""
        for path in (self.get_best_path(member_name), self.get_last_path(member_name)):
            if path.is_file():
                return path
        raise ItmError(f"{self.path} has no weights for {member_name} yet. Repeat its `itm train` command to continue.")

    def read_weights(self, member: MemberConfig) -> Weights:
        """Read the weights from `find_weights_path`."""
        tensors, metadata = read_checkpoint(self.find_weights_path(member.name), member)
        return Weights(select_model_tensors(tensors), select_by_prefix(tensors, FINETUNED_PREFIX), metadata.get("step"))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`, except any that a kill or a full disk truncated."""
        path, lines = self.path / "metrics.jsonl", []
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def describe_unfinished(self) -> str | None:
        """Describe the progress of training, or return None if it has finished."""
        lines = self.read_metrics()
        for member in self.read_config().members:
            epoch = max((line["epoch"] for line in lines if line["model"] == member.name), default=0)
            if member.training and epoch < member.training.epochs:
                return f"{member.name} is paused after {epoch:g} of {member.training.epochs} epochs"
        return None

    def write_seen_digests(self, digests: Iterable[str]) -> None:
        write_json(self.path / "seen.json", {"format": FORMAT, "digests": sorted(set(digests))})

    def read_seen_digests(self) -> set[str]:
        """Return the digests of the images that this run, or a run that initialized it, was trained on."""
        path = self.path / "seen.json"
        return set(read_json(path)["digests"]) if path.is_file() else set()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(copies, {"itm": json.dumps({"format": FORMAT, **metadata})}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata of a checkpoint, as they are stored."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(file.metadata()["itm"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ItmError(f"{path} is corrupt ({error}). Restore it from a copy.") from error


def read_checkpoint(path: Path, member: MemberConfig) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata of a checkpoint of `member`, with the keys of the current format."""
    tensors, metadata = read_tensors(path)
    try:
        return migrate_tensors(tensors, metadata["format"], member), metadata
    except (KeyError, TypeError, ValueError) as error:
        raise ItmError(f"{path} is corrupt ({error}). Restore it from a copy.") from error


def select_model_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    other_prefixes = OPTIMIZER_PREFIX, LOSS_PREFIX, FINETUNED_PREFIX
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(other_prefixes)}


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the `tensors` whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load `weights` strictly, after resizing the data-dependent buffers. `source` names them in an error."""
    for prefix, submodule in module.named_modules():
        for name, buffer in list(submodule.named_buffers(recurse=False)):
            stored = weights.get(f"{prefix}.{name}".removeprefix("."))
            if isinstance(submodule, ResizableModule) and stored is not None:
                setattr(submodule, name, torch.empty_like(stored, device=buffer.device))
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise ItmError(f"The weights of {source} do not fit its settings: {reason}") from error
