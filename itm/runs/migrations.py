"""Reads runs of formats 1 to 3 as the current format. Their files change only when training writes them again.

Format 1 stored a `fast` model inside SGR, SAF or DMRSN, behind the setting `blend`.
Format 2 stored every term regardless of its weight, and had no keyword terms.
Format 3 stored the encoder inside the pair scorer, three flat groups of settings, and optimizer state by position.
"""

import re
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from itm.config import build_settings, to_json_dict
from itm.errors import ItmError
from itm.match import InputSpec, get_loss_class, get_scorer_class
from itm.match.composition import ComposableScorer
from itm.match.registry import get_miner_class
from itm.match.score.factory import TermWeights
from itm.runs.config import FORMAT, MemberConfig, TrainSettings, resolve_architecture

_FORMAT_1_WEIGHT_KEYS = ("word_weight", "head_weight", "hub_weight")
_FORMAT_1_TOWER_KEYS = ("width", "word_width", "phrase_share", "dropout")
_FORMAT_1_NON_HEAD_PREFIXES = ("image_tower.", "caption_tower.", "image_bank.", "caption_bank.", "optimiser/")
_FORMAT_2_TERMS = ("adapter", "global", "word", "head", "hub")  # In the order of their stored weights.
_FORMAT_2_PREFIXES = {
    "image_tower.": "towers.images.",
    "caption_tower.": "towers.captions.",
    "head.": "terms.head.matcher.",
    "image_adapter.": "terms.adapter.images.",
    "caption_adapter.": "terms.adapter.captions.",
    "pooled_image_bank.": "terms.hub.banks.photos.",
    "pooled_caption_bank.": "terms.hub.banks.captions.",
    "image_bank.vectors.": "terms.hub.banks.tower_photos.coarse.",
    "caption_bank.vectors.": "terms.hub.banks.tower_captions.coarse.",
    "image_bank.": "terms.hub.banks.tower_photos.",
    "caption_bank.": "terms.hub.banks.tower_captions.",
}
_FORMAT_3_TOWER_DROPOUT = 0.15
# Regular expressions and their replacements, applied in order. The first group is for a composed matcher only.
_FORMAT_3_COMPOSED_KEYS = {
    r"^(?!(regions|words|whole_image|whole_caption|side|towers|region_scale|token_scale)\.)": "scorer.",
    r"^towers\.": "encoder.",
    r"^whole_(image|caption)\.": r"encoder.\1_pool.",
    r"^side\.(image|caption)\.": r"encoder.\1_retrieval.",
    r"^(regions|words|region_scale|token_scale)\.": r"encoder.\1.",
}
_FORMAT_3_KEYS = {
    r"^terms\.head\.matcher\.": "terms.head.scorer.",
    r"^((towers|encoder)\.(images|captions))\.standardise\.": r"\1.standardize.",
    r"^((towers|encoder)\.(\w+\.standardize|\w+_scale))\.centre$": r"\1.mean",
    r"^(terms\.\w+\.query)\.reach$": r"\1.bandwidth",
}
_FORMAT_3_SCORER_KEYS = {
    r"\b(scorer\.(nodes|layers\.\d\.cells\.ggc))\.whole\.": r"\1.global_projection.",
    r"\b(scorer\.(nodes|layers\.\d\.cells\.ggc))\.local\.": r"\1.local_projection.",
}


def migrate_config(data: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Convert `data`, the content of the `run.json` in `run_directory`, to the current format."""
    if data["format"] == FORMAT:
        return data
    members, departures = data["members"], data.get("departures", {})
    if data["format"] == 1:
        members, departures = list(map(_split_format_1_member, members)), {} if data["recipe"] == "imported" else None
    inputs = build_settings(InputSpec, data["inputs"])
    members = [_recover_tower_settings(member, run_directory, departures or {}) for member in members]
    members = [_nest_member_settings(member, inputs) for member in members]
    return data | {"members": members, "departures": departures, "format": FORMAT}


def _split_format_1_member(member: dict[str, Any]) -> dict[str, Any]:
    settings = member["architecture"]
    if "blend" not in settings:
        return member
    fast = {key: settings[key] for key in (*_FORMAT_1_TOWER_KEYS, *_FORMAT_1_WEIGHT_KEYS)}
    architecture = {key: value for key, value in settings.items() if key not in ("blend", *_FORMAT_1_WEIGHT_KEYS)}
    return member | {"fast": fast if settings["blend"] else None, "architecture": architecture}


def _recover_tower_settings(member: dict[str, Any], run_directory: Path, departures: dict[str, Any]) -> dict[str, Any]:
    """Repeating a `fast` command of format 3 could store the head's settings as the towers'. Their weights show it."""
    fast, shapes = member.get("fast") or {}, dict[str, list[int]]()
    is_safe_name = re.fullmatch(r"[\w-]+", member["name"])
    for path in (run_directory / member["name"]).glob("*.safetensors") if "width" in fast and is_safe_name else ():
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
            shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    if not (project_shape := shapes.get("towers.images.project.weight")):
        return member
    recovered: dict[str, Any] = {"width": project_shape[0] // 2}
    if embed_shape := shapes.get("towers.captions.words.embed.weight"):
        recovered["word_width"] = embed_shape[1]
    convolution_shape = shapes.get("towers.captions.words.convolutions.0.weight")
    if convolution_shape and convolution_shape[0] != round(fast["phrase_share"] * recovered["width"]):
        recovered["phrase_share"] = convolution_shape[0] / recovered["width"]
    if fast | recovered == fast:
        return member
    return member | {"fast": fast | recovered | {"dropout": departures.get("dropout", _FORMAT_3_TOWER_DROPOUT)}}


def _nest_member_settings(member: dict[str, Any], inputs: InputSpec) -> dict[str, Any]:
    """Split the flat groups into sections. The sections of a plug-in that is not installed stay as they are."""
    name, architecture = member["name"], member["architecture"]
    training, fast = member.get("training") or {}, member.get("fast")
    nested: dict[str, Any] = {"name": name, "scorer": architecture}
    if fast is not None:
        nested["terms"] = to_json_dict(build_settings(TermWeights, fast))
    if architecture is not None and (fast is not None or _is_composable(name)) and _is_installed(name):
        towers = {f"encoder.{key}": value for key, value in (fast or {}).items()}
        encoder_name = "towers" if towers or architecture.get("towers") else "paper"
        layers = [
            {"standardise": False},
            architecture,
            {"encoder.box_spread": 0, "encoder.shortlists": True} if towers else {},
            towers,
        ]
        encoder, scorer = resolve_architecture(name, encoder_name, fast is not None, inputs, layers)
        nested |= {"encoder": to_json_dict(encoder), "scorer": scorer}
    if training:
        nested |= _nest_training_settings(training, is_fast=fast is not None, has_scorer=architecture is not None)
    return nested


def _nest_training_settings(training: dict[str, Any], is_fast: bool, has_scorer: bool) -> dict[str, Any]:
    loss_name, other_keys = (
        training["loss"],
        {"loss", "warmup_epochs", "negatives", *(f.name for f in fields(TrainSettings))},
    )
    loss_settings, on_logits = {key: value for key, value in training.items() if key not in other_keys}, False
    with suppress(ItmError):
        loss_class = get_loss_class(loss_name)
        loss_settings, on_logits = to_json_dict(build_settings(loss_class.Settings, training)), loss_class.on_logits
    sections = {"loss": {"name": loss_name, "settings": loss_settings}}
    if not has_scorer:
        return sections
    miner_name = "coarse" if is_fast or on_logits else "hardest" if loss_name == "hinge" else "all"
    lr_warmup = {"lr_warmup_epochs": 0 if loss_name == "hinge" else training["warmup_epochs"]}
    miner = {"name": miner_name, "settings": to_json_dict(build_settings(get_miner_class(miner_name), training))}
    return sections | {"miner": miner, "training": to_json_dict(build_settings(TrainSettings, training, lr_warmup))}


def _is_installed(model_name: str) -> bool:
    with suppress(ItmError):
        return bool(get_scorer_class(model_name))
    return False


def _is_composable(model_name: str) -> bool:
    return _is_installed(model_name) and issubclass(get_scorer_class(model_name), ComposableScorer)


def migrate_tensors(tensors: dict[str, Tensor], version: int, member: MemberConfig) -> dict[str, Tensor]:
    """Rename the `tensors` of a checkpoint of `member` from format `version` to the current format."""
    if version == 1 and "image_bank.written" in tensors:
        tensors = _migrate_format_1_tensors(tensors)
    if version <= 2 and "image_bank.parts" in tensors:
        tensors = _migrate_format_2_tensors(tensors)
    return _migrate_format_3_tensors(tensors, member) if version <= 3 else tensors


def _migrate_format_1_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    migrated = {key if key.startswith(_FORMAT_1_NON_HEAD_PREFIXES) else f"head.{key}": x for key, x in tensors.items()}
    for bank in ("image_bank", "caption_bank"):  # These banks did not record the positives of their queries.
        del migrated[f"{bank}.written"]
        vectors = migrated[f"{bank}.vectors.coarse"] = migrated.pop(f"{bank}.coarse")
        migrated[f"{bank}.vectors.answers"] = torch.zeros(len(vectors), 1, dtype=torch.long)
    return migrated | {
        "_extra_state": torch.tensor([1, 1, 0.3, 0.7], dtype=torch.float64)
    }  # Its settings override these.


def _migrate_format_2_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    migrated = {}
    for key, tensor in tensors.items():
        prefix = next((prefix for prefix in _FORMAT_2_PREFIXES if key.startswith(prefix)), "")
        migrated[_FORMAT_2_PREFIXES.get(prefix, "") + key.removeprefix(prefix)] = tensor
    weights = migrated.pop("_extra_state")
    term_names = _FORMAT_2_TERMS[-len(weights) :]
    migrated |= {f"terms.{name}._extra_state": weight for name, weight in zip(term_names, weights, strict=True)}
    if len(weights) == len(_FORMAT_2_TERMS):
        migrated["terms.zero_shot._extra_state"] = torch.ones((), dtype=torch.float64)
    for bank in [key.removesuffix("answers") for key in migrated if key.endswith(".answers")]:
        positives = migrated.pop(f"{bank}answers")  # [N, any]: the keys of each query's positives, padded with zeros.
        groups = positives.amax(1)  # A key belongs to one image, so any of them identifies that image's group.
        keys, order = positives.flatten().sort()
        migrated[f"{bank}vectors"] = migrated.pop(f"{bank}coarse")
        migrated |= {f"{bank}groups": groups, f"{bank}keys": keys}
        migrated[f"{bank}key_groups"] = groups[order // positives.shape[1]]
    return migrated


def _migrate_format_3_tensors(tensors: dict[str, Tensor], member: MemberConfig) -> dict[str, Tensor]:
    if member.encoder is None and member.terms is None:  # A `Matcher` keeps its own keys.
        return tensors
    rules = ({} if member.terms else _FORMAT_3_COMPOSED_KEYS) | _FORMAT_3_KEYS
    rules |= _FORMAT_3_SCORER_KEYS if member.scorer is not None and _is_composable(member.name) else {}

    def rename_key(key: str) -> str:
        for pattern, replacement in () if key.startswith("optimiser/") else rules.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename_key(key): tensor for key, tensor in tensors.items()}


def list_format_3_parameter_order(groups: list[list[str]], is_composed: bool) -> list[str]:
    """Return the parameter names in the optimizer's `groups`, in the order by which formats 1 to 3 numbered them.

    A scorer was then the root module, so its own parameters came first. A `Reasoner` registered its retrieval
    projections after its similarity nodes.
    """

    def get_rank(name: str) -> int:
        if name.startswith("scorer."):
            return -1 if name.count(".") == 1 else 1 if name.startswith("scorer.nodes.") else 3
        return 2 if re.match(r"encoder\.\w+_retrieval\.", name) else 0

    return [name for group in groups for name in (sorted(group, key=get_rank) if is_composed else group)]
