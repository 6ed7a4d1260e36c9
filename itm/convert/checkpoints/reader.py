"""Read and validate an authors' checkpoint and its vocabulary."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from itm.convert.checkpoints.codebases import CODEBASES, Codebase
from itm.convert.text import read_json, reject_lfs_pointer
from itm.errors import ItmError, format_list
from itm.unpickle import load_torch

# The order of the state dicts in a model that was saved as a list.
_SUBMODULE_NAMES = ("img_enc", "txt_enc", "sim_enc")
_SPECIAL_TOKENS = ("<start>", "<end>", "<unk>")


@dataclass(frozen=True)
class Checkpoint:
    model: str
    weights: dict[str, np.ndarray]
    architecture: dict[str, Any]
    regions: int | None  # The region count, if the weights depend on it.
    region_width: int
    vocabulary: int
    data: str  # The name of the training dataset, such as "f30k_precomp".


def read_checkpoint(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        reject_lfs_pointer(file.read(64), path)
    options, tensors = _unpack_checkpoint(load_torch(path), path)
    codebase = _identify_codebase(options, path)
    weights = _convert_weights(tensors, codebase, path)

    def get_shape(name: str, dimension_count: int = 2) -> tuple[int, ...]:
        if name not in weights or weights[name].ndim != dimension_count or not weights[name].size:
            raise _build_unsupported_error(path, f"the weights for {name} are missing or have an invalid shape")
        return weights[name].shape

    embedding_count, word_dim = get_shape("encoder.words.embed.weight")
    architecture = {"width": get_shape("encoder.words.gru.weight_hh_l0")[1], "word_width": word_dim}
    architecture |= {setting: get_shape(f"{layer}.weight")[0] for setting, layer in codebase.dimension_layers.items()}
    try:
        architecture |= codebase.convert_settings(options)
    except KeyError as error:
        raise _build_unsupported_error(path, f"it has a missing or invalid option {str(error)[:40]}") from error
    region_norm_key = "encoder.image_pool.part_norm.weight"
    return Checkpoint(
        codebase.model,
        weights,
        architecture,
        get_shape(region_norm_key, 1)[0] if region_norm_key in weights else None,
        get_shape("encoder.regions.project.weight")[1],
        embedding_count - codebase.extra_token_count,
        str(options.get("data_name", "")),
    )


def _build_unsupported_error(path: Path, cause: str) -> ItmError:
    return ItmError(
        f"{path} is not a checkpoint of SGRAF, SCAN, VSE∞ or RCAR: {cause}. "
        "Give a file that their authors' train.py saved, of a model on regions and a BiGRU."
    )


def _unpack_checkpoint(checkpoint: Any, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options of `checkpoint`, and its tensors keyed by names such as img_enc.fc.weight."""
    model, options = (checkpoint.get(key) if isinstance(checkpoint, dict) else None for key in ("model", "opt"))
    options = vars(options) if isinstance(options, argparse.Namespace) else options
    state_dicts: dict[str, Any] = {"": model}
    if isinstance(model, list | tuple) and len(model) <= len(_SUBMODULE_NAMES):
        state_dicts = {f"{name}.": state_dict for name, state_dict in zip(_SUBMODULE_NAMES, model, strict=False)}
    if not isinstance(options, dict) or not all(isinstance(state_dict, dict) for state_dict in state_dicts.values()):
        raise _build_unsupported_error(path, "it must contain `opt`, and state dicts under `model`")
    return (
        {key: value.item() if isinstance(value, np.generic) else value for key, value in options.items()},
        {
            prefix + str(key).removeprefix("module."): x
            for prefix, state_dict in state_dicts.items()
            for key, x in state_dict.items()
        },
    )


def _identify_codebase(options: Mapping[str, Any], path: Path) -> Codebase:
    codebase = next((codebase for codebase in CODEBASES if codebase.matches_options(options)), None)
    if codebase is None:
        cause = f"its module_name is {str(options['module_name'])[:40]}" if "module_name" in options else None
        raise _build_unsupported_error(path, cause or "its options are those of another model")
    for key, (expected, meaning) in codebase.required_options.items():
        value = options.get(key, expected)
        if not (isinstance(value, int | str) and value == expected):
            raise ItmError(
                f"{path} was trained with {key}={str(value)[:40]}, which means {meaning}. itm's {codebase.model} has "
                f"only {key}={expected}, and would give incorrect scores. "
                "Use a checkpoint with the authors' published options."
            )
    return codebase


def _convert_weights(tensors: Mapping[str, Any], codebase: Codebase, path: Path) -> dict[str, np.ndarray]:
    import torch

    names, unknown_keys = {}, []
    for key, value in tensors.items():
        try:
            name = codebase.map_parameter_name(key)
        except KeyError:
            unknown_keys.append(key)
            continue
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
            unknown_keys.append(key)
        elif name:
            names[key] = name
    if unknown_keys:
        raise _build_unsupported_error(
            path, f"it has layers that are not in {codebase.model} ({format_list(unknown_keys, 3)})"
        )
    weights = {name: tensors[key].detach().float().numpy() for key, name in names.items()}
    if non_finite_keys := [key for key, name in names.items() if not np.isfinite(weights[name]).all()]:
        raise ItmError(
            f"{path} has weights that are not finite, in {format_list(non_finite_keys, 3)}. Use an earlier checkpoint."
        )
    return weights


def read_vocabulary(path: Path) -> list[str]:
    """Return the words of the vocabulary file at `path`, ordered by id."""
    content = read_json(path)
    ids = content.get("word2idx") if isinstance(content, dict) else None
    if not isinstance(ids, dict):
        cause = "it has no word2idx"
    elif not all(type(token_id) is int for token_id in ids.values()) or sorted(ids.values()) != list(range(len(ids))):
        cause = f"its ids are not the numbers 0 to {len(ids) - 1:,}, each once"
    elif missing_tokens := [word for word in _SPECIAL_TOKENS if word not in ids]:
        cause = f"it is missing {format_list(missing_tokens)}"
    else:
        return sorted(ids, key=ids.__getitem__)
    raise ItmError(
        f"{path} is not a vocabulary in SCAN's format: {cause}. Give a file such as f30k_precomp_vocab.json."
    )
