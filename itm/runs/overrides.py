"""The settings that `--set` can change in a trained model: its terms' weights, and those of its networks."""

from collections.abc import Sequence
from dataclasses import fields, replace

from itm.config import Overrides, build_settings, build_unknown_key_error, to_json_dict
from itm.match import get_scorer_class
from itm.match.score.factory import TermWeights
from itm.runs.config import MemberConfig, get_encoder_class, select_section


def _get_settings_classes(member: MemberConfig) -> dict[str, type]:
    """Return the settings class of each network of `member`, by section name."""
    if member.scorer is None:
        return {}
    scorer_class = get_scorer_class(member.name)
    encoder = {"encoder": get_encoder_class(member.encoder.name, scorer_class).Settings} if member.encoder else {}
    return encoder | {"scorer": scorer_class.Settings}


def check_override_keys(overrides: Overrides, members: Sequence[MemberConfig]) -> None:
    """Raise an error unless each key of `overrides` belongs to a term or a network of one of `members`."""
    if not overrides:
        return
    keys = {field.name for member in members if member.terms for field in fields(TermWeights)}
    for member in members:
        for section, settings_class in _get_settings_classes(member).items():
            keys |= {key for field in fields(settings_class) for key in (field.name, f"{section}.{field.name}")}
    for key in overrides.keys() - keys:
        raise build_unknown_key_error(key, (valid_key for valid_key in keys if "." not in valid_key))


def apply_overrides(member: MemberConfig, overrides: Overrides) -> MemberConfig:
    """Return `member` with the encoder and scorer settings in `overrides`, whose keys may be flat or dotted."""
    for section, settings_class in _get_settings_classes(member).items() if overrides else ():
        [layer], stored = select_section([overrides], section), member.get_sections().get(section, {})
        resolved = to_json_dict(build_settings(settings_class, stored, layer))
        settings = stored | {key: value for key, value in resolved.items() if key in layer}
        if section == "scorer":
            member = replace(member, scorer=settings)
        elif member.encoder:
            member = replace(member, encoder=replace(member.encoder, settings=settings))
    return member
