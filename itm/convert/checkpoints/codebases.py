"""The layer and option names of each authors' codebase. To support another codebase, add it to `CODEBASES`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Codebase:
    model: str  # The name of itm's model.
    # Whether a checkpoint with these options is from this codebase.
    matches_options: Callable[[Mapping[str, Any]], bool]
    # Maps a pattern of the source layer's name to itm's name, or to None for an unused layer.
    layer_mapping: Mapping[str, str | None]
    # For each option, the only supported value and a description of what any other value means.
    required_options: dict[str, tuple[object, str]]
    # Maps the source options to itm's settings.
    convert_settings: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {}
    # Maps a setting to the layer whose output dimension is its value.
    dimension_layers: dict[str, str] = field(default_factory=dict)
    extra_token_count: int = 0  # The embedding rows that are not in the vocabulary file, such as <mask>.

    def map_parameter_name(self, key: str) -> str | None:
        """Return itm's name for the parameter `key`, or None if it is unused. Raise KeyError for an unknown layer."""
        layer, _, parameter = key.rpartition(".")
        for pattern, replacement in self.layer_mapping.items():
            if match := re.fullmatch(rf"(?:\w+_enc\.)?{pattern}", layer):
                return replacement and f"{match.expand(replacement)}.{parameter}"
        raise KeyError(key)


_ENCODERS = {"fc": "encoder.regions.project", "embed": "encoder.words.embed", "(?:cap_)?rnn": "encoder.words.gru"}
_REGION_MLP = {
    r"mlp\.layers\.0": "encoder.regions.mlp.0",
    r"mlp\.bns\.0": "encoder.regions.mlp.1",
    r"mlp\.layers\.1": "encoder.regions.mlp.3",
    r"mlp\.bns\.1": None,
}
_SGRAF = _ENCODERS | {
    r"v_global_w\.embedding_local\.0": "encoder.image_pool.part",
    r"v_global_w\.embedding_local\.1": "encoder.image_pool.part_norm",
    r"v_global_w\.embedding_global\.0": "encoder.image_pool.context",
    r"v_global_w\.embedding_global\.1": "encoder.image_pool.context_norm",
    r"v_global_w\.embedding_common\.0": "encoder.image_pool.weigh",
    r"t_global_w\.embedding_local\.0": "encoder.caption_pool.part",
    r"t_global_w\.embedding_global\.0": "encoder.caption_pool.context",
    r"t_global_w\.embedding_common\.0": "encoder.caption_pool.weigh",
    r"sim_tranloc_w": "scorer.nodes.local_projection",
    r"sim_tranglo_w": "scorer.nodes.global_projection",
    r"sim_eval_w": "scorer.out",
}
_SGR = {
    r"SGR_module\.(\d+)\.graph_(query|key)_w": r"scorer.steps.\1.affinity.\2",
    r"SGR_module\.(\d+)\.sim_graph_w": r"scorer.steps.\1.update",
}
_SAF = {r"SAF_module\.attn_sim_w": "scorer.gate", r"SAF_module\.bn": "scorer.norm"}
_RCAR = {
    r"alv_modules\.(\d+)\.sim_transform_w": r"scorer.align.\1",
    r"rcr_modules\.(\d+)\.rcr_matrix_w\.(\d)": r"scorer.regulate.\1.channels.\2",
    r"rcr_modules\.(\d+)\.rcr_smooth_w\.(\d)": r"scorer.regulate.\1.sharpness.\2",
    r"rar_modules\.(\d+)\.rar_q_w\.0": r"scorer.aggregate.\1.query",
    r"rar_modules\.(\d+)\.rar_k_w\.0": r"scorer.aggregate.\1.key",
    r"rar_modules\.(\d+)\.rar_v_w\.0": r"scorer.aggregate.\1.weigh",
    r"sim_eval_w": "scorer.out",
}
_GPO = {
    r"img_enc\.gpool\.gru": "encoder.pool_regions.gru",
    r"img_enc\.gpool\.linear": "encoder.pool_regions.weigh",
    r"txt_enc\.gpool\.gru": "encoder.pool_words.gru",
    r"txt_enc\.gpool\.linear": "encoder.pool_words.weigh",
}

_REQUIRED_OPTIONS: dict[str, tuple[object, str]] = {
    "no_imgnorm": (False, "region vectors that are not normalized"),
    "no_txtnorm": (False, "word vectors that are not normalized"),
    "bi_gru": (True, "a unidirectional GRU"),
    "use_bi_gru": (True, "a unidirectional GRU"),
    "num_layers": (1, "a GRU of several layers"),
    "precomp_enc_type": ("basic", "another image encoder"),
}
_QUERIES_BY_DIRECTION = {"t2i": "words", "i2t": "regions"}


def _convert_scan_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "queries": _QUERIES_BY_DIRECTION[str(options["cross_attn"])],
        "pooling": str(options["agg_func"]).lower(),
        "sharpness": options["lambda_softmax"],
        "pooling_sharpness": options["lambda_lse"],
    }


def _convert_rcar_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    direction = str(options["attn_type"])
    return {
        "queries": _QUERIES_BY_DIRECTION[direction],
        "sharpness": options[f"{direction}_smooth"],
        "steps": options["rcar_step"],
    }


CODEBASES = (
    Codebase(
        "sgr",
        lambda options: str(options.get("module_name")) == "SGR",
        _SGRAF | _SGR,
        _REQUIRED_OPTIONS | {"sgr_step": (3, "other than three reasoning steps")},
        dimension_layers={"node_width": "scorer.nodes.local_projection"},
    ),
    Codebase(
        "saf",
        lambda options: str(options.get("module_name")) == "SAF",
        _SGRAF | _SAF,
        _REQUIRED_OPTIONS,
        dimension_layers={"node_width": "scorer.nodes.local_projection"},
    ),
    Codebase(
        "rcar",
        lambda options: "self_regulator" in options,
        _ENCODERS | _REGION_MLP | _RCAR,
        _REQUIRED_OPTIONS | {"self_regulator": ("coop_rcar", "one regulator without the other")},
        _convert_rcar_settings,
        dimension_layers={"node_width": "scorer.align.0"},
        extra_token_count=1,
    ),
    Codebase(
        "scan",
        lambda options: "cross_attn" in options,
        _ENCODERS,
        _REQUIRED_OPTIONS | {"raw_feature_norm": ("clipped_l2norm", "another normalization of the attention")},
        _convert_scan_settings,
    ),
    Codebase(
        "vse",
        lambda options: "vse_mean_warmup_epochs" in options,  # RCAR also has this option, so it is listed earlier.
        _ENCODERS | _REGION_MLP | _GPO,
        _REQUIRED_OPTIONS,
        extra_token_count=1,
    ),
)
