"""Resolves a recipe, a parent run and the user's settings into the configuration of each member of a run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

from pydantic import Field

from itm.config import Overrides, build_settings, build_unknown_key_error, to_json_dict
from itm.errors import ItmError, format_list
from itm.match import InputSpec, get_loss_class, get_member_names, get_scorer_class
from itm.match.composition import ComposableScorer
from itm.match.encoders.paper import PaperEncoderSettings
from itm.match.encoders.towers import TowerSettings
from itm.match.miners import MINERS
from itm.match.registry import LOSSES, MATCHERS, get_miner_class
from itm.match.score.factory import TermWeights
from itm.runs.config import (
    ADAPTERS,
    Component,
    MemberConfig,
    RunConfig,
    TrainSettings,
    resolve_architecture,
    select_section,
)
from itm.runs.model import Model
from itm.training.presets import ADAPTER_LOSS_SETTINGS, PRESETS, DataSummary

DEFAULT_MODEL = "dmrsn"
TOWER_WEIGHT_KEYS = ("global_weight", "word_weight", "head_weight")


@dataclass(frozen=True)
class JobSettings:
    """Settings that do not change the result, and so are not stored."""

    workers: Annotated[int, Field(ge=0)] = 1  # Threads that prefetch batches.
    save_minutes: float = 5.0  # The longest interval between checkpoints.
    compile: bool | None = None  # Whether to compile the pair scorer on a GPU. None compiles it for long runs.


@dataclass(frozen=True)
class _EncoderChoice:
    towers: bool = False


def has_towers(model: Model) -> bool:
    return any(key in weights for weights in model.weights.values() for key in TOWER_WEIGHT_KEYS)


def choose_model_and_recipe(
    model: str | None,
    recipe: str | None,
    is_dual: bool,
    overrides: Overrides,
    parent: Model | None,
    stored: RunConfig | None,
) -> tuple[str, str]:
    """Apply the defaults. On a dual encoder, `fast` trains a head only if it is named, stored or inherited."""
    if parent:
        recipe = recipe or (parent.config.recipe if parent.config.recipe in PRESETS else "paper")
        is_dual = is_dual and bool(parent.config.inputs.pooled_width)
    recipe = recipe or ("fast" if is_dual else "paper")
    if recipe not in PRESETS:
        raise ItmError(f"Unknown recipe {recipe!r}. Choose from {', '.join(PRESETS)}.")
    allows_adapters = is_dual and recipe == "fast"
    if model == ADAPTERS and not allows_adapters:
        raise ItmError("Adapters are trained by the fast recipe, on a dual encoder's store. Choose another --model.")
    if not model and allows_adapters and overrides.get("text") != "bigru" and not (parent and has_towers(parent)):
        model = stored.model if stored else ADAPTERS
    model = model or (parent.config.model if parent else DEFAULT_MODEL)
    if model == ADAPTERS and parent and (parent.config.recipe != "fast" or has_towers(parent)):
        raise ItmError(f"--init contains {parent.name}, which cannot initialize adapters. Omit --model and --recipe.")
    return model, recipe


def resolve_members(
    model: str, recipe: str, data: DataSummary, overrides: Overrides, parent: RunConfig | None = None
) -> tuple[list[MemberConfig], dict[str, Any]]:
    """Return the members of `model`, and the settings in which they differ from `recipe`."""
    members, departures = [], dict[str, Any]()
    for name in get_member_names(model):
        default = resolve_member(name, recipe, data)
        inherited = _get_inherited_settings(name, recipe, parent) if parent and name != ADAPTERS else {}
        parent_counts = parent.finetuned_layer_counts if parent else {}
        finetuned = {f"{modality}_finetune_layers": count for modality, count in parent_counts.items()}
        member = resolve_member(name, recipe, data, finetuned, inherited, overrides)
        for key, count in finetuned.items():
            if (requested_count := member.to_flat_dict().get(key, 0)) < count:
                raise ItmError(f"--init has {key}={count}, so this run needs at least that, got {requested_count}.")
        if inherited:
            _check_architecture_is_inherited(
                member, resolve_member(name, recipe, data, finetuned, overrides, inherited)
            )
        scorer_width = (member.scorer or {}).get("width")
        if str(overrides.get("scorer.width", scorer_width)) != str(scorer_width):
            raise ItmError(
                f"scorer.width must equal the encoder's width of {scorer_width}. Set `width` to change both."
            )
        flat, default_flat = member.to_flat_dict(), default.to_flat_dict()
        departures |= {
            key: value
            for key, value in flat.items()
            if (
                value != default_flat[key]
                if key in default_flat
                else "." in key or any(key == name.rpartition(".")[2] for name in overrides)
            )
        }
        if member.training and default.training and not {"decay_every", "training.decay_every"} & overrides.keys():
            # A shorter or longer run keeps the shape of the schedule.
            decay_every = default.training.decay_every * member.training.epochs / default.training.epochs
            member = replace(member, training=replace(member.training, decay_every=decay_every))
        members.append(member)
    return members, departures


def resolve_member(name: str, recipe: str, data: DataSummary, *overrides: Overrides) -> MemberConfig:
    """Return the configuration of the model `name`. Each layer of `overrides` wins over the previous ones."""
    if name == ADAPTERS:
        return _resolve_adapters(list(overrides))
    scorer_class, is_head = get_scorer_class(name), recipe == "fast"
    preset = PRESETS[recipe](data, issubclass(scorer_class, ComposableScorer))
    layers = [preset, scorer_class.recipe("paper" if recipe == "paper" else "fast", data.image_count), *overrides]
    loss = _resolve_loss(layers)
    loss_class = get_loss_class(loss.name)
    default_miner = loss_class.default_miner or ("coarse" if loss_class.on_logits else "all")
    miner_name = _get_choice(layers, "miner", default_miner)
    miner = Component(
        miner_name, to_json_dict(build_settings(get_miner_class(miner_name), *select_section(layers, "miner")))
    )
    layers = [expand_warmup_key(layer, miner) for layer in layers]
    training = build_settings(TrainSettings, *select_section(layers, "training"))
    inputs = InputSpec(0, 0, data.has_boxes, vocabulary=int(training.text == "bigru"))  # Only their kind matters here.
    encoder_name = "towers" if is_head or build_settings(_EncoderChoice, *layers).towers else "paper"
    encoder, scorer = resolve_architecture(name, encoder_name, is_head, inputs, layers)
    terms = build_settings(TermWeights, *select_section(layers, "terms")) if is_head else None
    return MemberConfig(name, encoder, scorer, terms, loss, miner, training)


def expand_warmup_key(settings: Overrides, miner: Component | None) -> Overrides:
    """Apply the flat key `warmup_epochs` to the learning rate, unless `miner` has a warm-up of its own."""
    if "warmup_epochs" not in settings or miner is None or "warmup_epochs" in miner.settings:
        return settings
    return {"lr_warmup_epochs": settings["warmup_epochs"], **settings}


def _resolve_adapters(overrides: list[Overrides]) -> MemberConfig:
    is_infonce = _get_choice(overrides, "loss", "infonce") == "infonce"
    loss = _resolve_loss([{"loss": "infonce"}, ADAPTER_LOSS_SETTINGS if is_infonce else {}, *overrides])
    terms = build_settings(TermWeights, *select_section(overrides, "terms"))
    if keys := [key for key in TOWER_WEIGHT_KEYS if getattr(terms, key)]:
        raise ItmError(f"{format_list(keys)} needs the towers, which are trained only with a head. Add --model dmrsn.")
    return MemberConfig(ADAPTERS, terms=terms, loss=loss)


def _resolve_loss(layers: list[Overrides]) -> Component:
    name = _get_choice(layers, "loss", "hinge")
    return Component(name, to_json_dict(build_settings(get_loss_class(name).Settings, *select_section(layers, "loss"))))


def _get_choice(layers: list[Overrides], section: str, default: str) -> str:
    """Return the last component name that `layers` give for `section`, as `loss=NAME` or `loss.name=NAME`."""
    names = (layer[key] for layer in reversed(layers) for key in (f"{section}.name", section) if key in layer)
    return str(next(names, default))


def _get_inherited_settings(name: str, recipe: str, parent: RunConfig) -> dict[str, Any]:
    """Return the settings that determine the shapes and the meaning of the weights of `parent`."""
    member = parent.find_parent_member(name)
    if member is None:
        raise ItmError(f"--init contains {parent.model}, so it cannot start {name}. Omit --model.")
    if (recipe == "fast") != (member.terms is not None):
        raise ItmError(f"--init contains a model of another shape than the {recipe} recipe's. Omit --recipe.")
    sections = member.get_sections()
    inherited = {f"{name}.{key}": x for name in ("encoder", "scorer") for key, x in sections.get(name, {}).items()}
    uses_towers = member.encoder is not None and member.encoder.name == "towers"
    return inherited | {"text": "bert" if parent.text else "bigru", "towers": uses_towers}


def _check_architecture_is_inherited(requested: MemberConfig, inherited: MemberConfig) -> None:
    inherited_flat = inherited.to_flat_dict()
    if changed := [key for key, value in requested.to_flat_dict().items() if inherited_flat.get(key) != value]:
        raise ItmError(f"--init keeps that run's architecture, so {format_list(changed)} cannot be set.")


def check_keys_are_used(keys: Collection[str], members: Sequence[MemberConfig]) -> None:
    """Raise if one of `keys` is read by no component of `members`."""
    used_keys = {field.name for field in fields(JobSettings)}
    for member in members:
        used_keys |= {*member.to_flat_dict(), "loss.name"}
        used_keys |= {"warmup_epochs", "miner.name"} if member.miner else set()
        used_keys |= {f"{section}.{key}" for section, settings in member.get_sections().items() for key in settings}
    settings_classes = [
        TrainSettings,
        TermWeights,
        TowerSettings,
        PaperEncoderSettings,
        _EncoderChoice,
        *MINERS.values(),
    ]
    settings_classes += [component.Settings for registry in (LOSSES, MATCHERS) for component in registry.values()]
    known_keys = {field.name for settings_class in settings_classes for field in fields(settings_class)}
    for key in keys:
        if key in used_keys:
            continue
        if key.rpartition(".")[2] not in known_keys:
            raise build_unknown_key_error(key, (used_key for used_key in used_keys if "." not in used_key))
        raise ItmError(f"The setting {key!r} has no effect on {_describe_components(members[0])}.")


def _describe_components(member: MemberConfig) -> str:
    if not (member.training and member.loss and member.miner):
        return "adapters, which are trained without a head. Remove it, or add --model dmrsn"
    encoder = "its own encoder" if member.encoder is None else f"the {member.encoder.name} encoder"
    role = f"{member.name} as a head" if member.terms else member.name
    return (
        f"{role} with {encoder}, text={member.training.text}, loss={member.loss.name}, miner={member.miner.name} "
        "and its other settings. Remove it, or choose a --recipe or settings that use it"
    )
