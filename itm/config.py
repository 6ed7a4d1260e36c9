"""Typed settings: each component's defaults, then `--config`, then `--set`."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from itm.errors import ItmError
from itm.text_files import decode_text

Overrides = Mapping[str, Any]

MAX_CONFIG_BYTES = 1_000_000


def read_overrides(config: Path | None, assignments: Iterable[str]) -> dict[str, Any]:
    """Merge the TOML file `config` and the `key=value` strings in `assignments` into one flat mapping."""
    values = flatten_sections(_read_toml(config)) if config else {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ItmError(f"--set {assignment} has no value. Write --set {key}=VALUE.")
        values[key.strip()] = text.strip()
    return values


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise ItmError(f"{path} exceeds the limit of {MAX_CONFIG_BYTES:,} bytes for --config. Pass a file of settings.")
    try:
        return tomllib.loads(decode_text(content, path))
    except (ValueError, RecursionError) as error:
        raise ItmError(f"{path} is not valid TOML: {error}. Write one `key = value` on each line.") from error


def flatten_sections(values: Overrides) -> dict[str, Any]:
    """Convert each nested mapping in `values` to dotted keys, such as "encoder.dropout"."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, Mapping) else {key: value}
    return flat


def check_keys(overrides: Overrides, *components: Any) -> None:
    """Raise unless every key of `overrides` is a field of one of the settings classes `components`."""
    valid_keys = {field.name for component in components for field in dataclasses.fields(component)}
    for key in overrides:
        if key not in valid_keys:
            raise build_unknown_key_error(key, valid_keys)


def build_unknown_key_error(key: str, valid_keys: Iterable[str]) -> ItmError:
    choices = sorted(valid_keys)
    close_matches = difflib.get_close_matches(key, choices, n=1, cutoff=0.4)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return ItmError(f"Unknown setting {key!r}.{hint} The settings here are: {', '.join(choices) or 'none'}.")


def build_settings[T](component: type[T], *layers: Overrides) -> T:
    """Build the settings dataclass `component` from its keys in `layers`. A later layer takes precedence."""
    values = {}
    for field in dataclasses.fields(component):  # type: ignore[arg-type]
        for layer in layers:
            if field.name in layer:
                value = layer[field.name]
                # On the command line, a tuple is written as 8,10,12 or [8, 10, 12].
                if isinstance(field.default, tuple) and isinstance(value, str):
                    value = [item.strip(" '\"") for item in value.strip("[]()").split(",") if item.strip()]
                values[field.name] = value
    try:
        return TypeAdapter(component).validate_python(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        subject = f"{first_error['loc'][0]}={first_error['input']}" if first_error["loc"] else "value"
        raise ItmError(f"Bad setting {subject}: {first_error['msg'].removeprefix('Value error, ')}.") from error


def to_json_dict(settings: Any) -> dict[str, Any]:
    """Convert the dataclass `settings` to a dictionary of JSON values."""
    values: dict[str, Any] = TypeAdapter(type(settings)).dump_python(settings, mode="json")
    return values
