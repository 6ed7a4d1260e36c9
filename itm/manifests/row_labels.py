"""The labels with which a file marks a row, or an object nested in one, as rejected or as a negative.

A rejected caption is spam or unvalidated, and says nothing about its image. A negative caption is false of its image.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

from itm.manifests import cells, json_paths
from itm.manifests.headers import find_candidates, is_negative_header, normalize_header
from itm.manifests.source import NO_COLUMN
from itm.manifests.table import Table, sample_records

_TRUE = frozenset({"true", "1", "1.0", "yes", "y", "x"})
_FALSE = frozenset({"false", "0", "0.0", "no", "n"})
_REJECTING_VALUES_BY_KEY = {
    r"(is|was)?(reject(ed)?|precanned|cancell?ed|excluded?)": _TRUE,
    r"(is|was)?(approved|accepted)": _FALSE,
    r".*(status|review|decision|verdict)": frozenset({"reject", "rejected"}),
}
_LABEL_KEY = re.compile(
    r"(is|itm|match|gold)?(labels?|match(e[sd]|ing)?|correct|aligned|positive|relevant|target|verdict)"
)
_POSITIVE = _TRUE | {"+1", "right", "correct", "match", "matched", "positive", "pos", "entailment"}
_NEGATIVE = _FALSE | {"-1", "-1.0", "wrong", "incorrect", "mismatch", "mismatched", "no match", "negative", "neg"}
_NEGATIVE |= {"foil", "contradiction"}
_VOTE_KEY = re.compile(r"(mturk|amt|(?:[a-z]+_)?votes?|agreement)(?:[._ ](.+))?", re.IGNORECASE)


def normalize_label(value: object) -> str:
    return "" if value is None else str(value).strip().casefold()


@lru_cache(maxsize=4096)
def _get_rejecting_values(key: str) -> frozenset[str]:
    patterns = _REJECTING_VALUES_BY_KEY.items()
    return next((values for pattern, values in patterns if re.fullmatch(pattern, normalize_header(key))), frozenset())


def _find_rejecting_key(fields: Mapping[str, object]) -> str:
    """Return the key of `fields` that marks them as rejected, or an empty string."""
    for key, value in fields.items():
        if (values := _get_rejecting_values(key)) and normalize_label(value) in values:
            return key
    return ""


@lru_cache(maxsize=4096)
def is_label_header(name: str) -> bool:
    is_negative_flag = is_negative_header(name) and not _get_rejecting_values(name)
    return is_negative_flag or _LABEL_KEY.fullmatch(normalize_header(name)) is not None


def is_binary_label_column(values: Iterable[object]) -> bool:
    """Return whether most `values` mean positive or negative. A number such as 2 implies classes or grades."""
    counts = Counter(filter(None, map(normalize_label, values)))
    unknown = counts.keys() - _POSITIVE - _NEGATIVE
    has_numbers = any(re.fullmatch(r"-?[\d.,]+", value) for value in unknown)
    return not has_numbers and 2 * sum(counts[value] for value in unknown) < counts.total()


def get_label_meanings(name: str) -> dict[str, bool]:
    """Map each label value to whether it marks a positive. A column `name` such as `is_foil` inverts booleans."""
    meanings = dict.fromkeys(_POSITIVE, True) | dict.fromkeys(_NEGATIVE, False)
    if is_negative_header(name):
        meanings |= dict.fromkeys(_TRUE, False) | dict.fromkeys(_FALSE, True)
    return meanings


def _remove_objects(value: object, predicate: Callable[[dict[str, Any]], object], removed: list[Any]) -> object:
    """Return `value` without the nested objects that satisfy `predicate`, and append those to `removed`."""
    if isinstance(value, list):
        return [child for item in value if (child := _remove_objects(item, predicate, removed)) is not None]
    if not isinstance(value, dict):
        return value
    if predicate(value):
        removed.append(value)
        return None
    return {key: _remove_objects(child, predicate, removed) for key, child in value.items()}


def _find_object_columns(table: Table) -> list[int]:
    sample = [record for _, record in sample_records(table.records)]
    return [i for i in range(len(table.header)) if any(json_paths.contains_objects(record[i]) for record in sample)]


def apply_rejections(table: Table) -> dict[str, list[str]]:
    """Return the keys that reject each record of `table`, or objects nested in it, by the record's location.

    Unless the source keeps all rows, those records and objects are removed.
    """
    source = table.source
    flagged = {index for role in ("label", "grade") for index in find_candidates(source, table.header, role)}
    columns = {name: index for index, name in enumerate(table.header) if index not in flagged}
    rejections = _find_outvoted_records(table, columns)
    if marker_columns := {name: index for name, index in columns.items() if _get_rejecting_values(name)}:
        for location, record in table.records:
            if key := _find_rejecting_key({name: record[index] for name, index in marker_columns.items()}):
                rejections[location] = [key]
    if not source.keep_all_rows:
        object_columns = _find_object_columns(table)
        table.records = [(location, record) for location, record in table.records if location not in rejections]
        for location, record in table.records if object_columns else ():
            removed: list[dict[str, Any]] = []
            for index in object_columns:
                record[index] = _remove_objects(record[index], _find_rejecting_key, removed)
            if removed:
                rejections[location] = list(map(_find_rejecting_key, removed))
    return rejections


def _find_outvoted_records(table: Table, columns: Mapping[str, int]) -> dict[str, list[str]]:
    """Find the records whose caption has no majority in vote counts such as {"caption": 1, "foil": 2}.

    The counts are an object or flattened columns, and one is named after the caption column. Other votes are reported
    as unused.
    """
    vote_groups: dict[str, dict[str, int]] = defaultdict(dict)
    for name, index in columns.items():
        if match := _VOTE_KEY.fullmatch(name):
            vote_groups[match[1]][match[2] or ""] = index
    caption_name = next((table.header[index] for index in find_candidates(table.source, table.header, "caption")), "")
    rejections = {}
    for group_name, indices in vote_groups.items():
        is_used = False
        for location, record in table.records:
            votes = record[indices[""]] if "" in indices else {key: record[index] for key, index in indices.items()}
            if isinstance(votes, dict) and caption_name in votes and len(votes) > 1:
                texts = {key: str(count).removesuffix(".0") for key, count in votes.items()}
                counts = {key: float(text) for key, text in texts.items() if text.isdecimal()}
                is_used |= caption_name in counts
                if any(counts.values()) and 2 * counts.get(caption_name, float("inf")) <= sum(counts.values()):
                    rejections[location] = [group_name]
        if not is_used:
            table.messages.append(
                f"{group_name!r} seems to contain votes, which are not used. To exclude invalid rows, mark them in a "
                "column named 'excluded'."
            )
    return rejections


def extract_nested_negatives(table: Table) -> None:
    """Move nested objects such as {"text": "A cat", "label": 0} to a new column of `table`."""
    if table.source.columns.get("label") == NO_COLUMN or not (object_columns := _find_object_columns(table)):
        return

    def get_label_keys(fields: dict[str, Any]) -> list[str]:
        return list(filter(is_label_header, fields)) if isinstance(cells.unwrap_caption(fields), str) else []

    labeled: list[dict[str, Any]] = []
    for _, record in table.records:
        _remove_objects([record[index] for index in object_columns], get_label_keys, labeled)
    keys = {key for fields in labeled for key in get_label_keys(fields)}
    keys = {key for key in keys if is_binary_label_column(fields.get(key) for fields in labeled)}
    get_meanings = cache(get_label_meanings)

    def is_negative(fields: dict[str, Any]) -> bool:
        label_keys = keys.intersection(get_label_keys(fields))
        return any(get_meanings(key).get(normalize_label(fields[key])) is False for key in label_keys)

    if keys:
        table.header.append("wrong captions")
        for _, record in table.records:
            negatives: list[dict[str, Any]] = []
            for index in object_columns:
                record[index] = _remove_objects(record[index], is_negative, negatives)
            record.append(list(map(cells.unwrap_caption, negatives)))
