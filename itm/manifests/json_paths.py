"""JMESPath expressions, such as `en.caption` and `answers[].text`, which select values nested in a record."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jmespath

_CHAT_ROLE_KEYS = ("from", "role")
_PROMPT_FILTER = re.compile(r"=='(human|user|system)']")


def contains_objects(cell: object) -> bool:
    return any(isinstance(item, dict) for item in flatten_lists(cell))


def flatten_lists(value: object) -> list[Any]:
    """Return the leaves of the nested lists in `value`, omitting None. Any other value is its own leaf."""
    if isinstance(value, list):
        return [leaf for item in value for leaf in flatten_lists(item)]
    return [] if value is None else [value]


def iter_nested_paths(column_name: str, cell: object) -> Iterator[str]:
    """Yield the path of each scalar in the objects of `cell`. In a chat, each role has its own path."""
    return _iter_paths(_quote_key(column_name), cell) if contains_objects(cell) else iter(())


def _iter_paths(prefix: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _iter_paths(f"{prefix}.{_quote_key(key)}", child)
    elif isinstance(value, list) and contains_objects(value):
        for item in value:
            yield from _iter_paths(f"{prefix}[{_build_role_filter(item)}]", item)
    elif flatten_lists(value):
        yield prefix


def _quote_key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else json.dumps(key, ensure_ascii=False)


def _build_role_filter(item: object) -> str:
    for key in _CHAT_ROLE_KEYS:
        if isinstance(item, dict) and isinstance(item.get(key), str) and item[key].isalnum():
            return f"?{key}=='{item[key]}'"
    return ""


def is_prompt_path(path: str) -> bool:
    """Return whether `path` selects the prompts of a chat, as opposed to the model's replies."""
    return _PROMPT_FILTER.search(path) is not None


def evaluate_path(path: str, records: Iterable[dict[str, object]]) -> list[object]:
    """Return the value of `path` in each of `records`. Raise ValueError if `path` is invalid."""
    try:
        results = map(jmespath.compile(path).search, records)
        return [flatten_lists(result) if isinstance(result, list) else result for result in results]
    except (TypeError, RecursionError) as error:  # JMESPath's own errors are ValueErrors.
        raise ValueError(str(error)) from error
