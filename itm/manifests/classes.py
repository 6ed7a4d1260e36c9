"""Classes, from a list of their names or from the subdirectories of an image directory."""

import re
import unicodedata
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from itm.errors import format_count, format_list
from itm.manifests import limits
from itm.manifests.cells import CSV_QUOTED
from itm.manifests.name_matching import is_id, is_image_name
from itm.manifests.rows import Row, format_quoted
from itm.manifests.source import Source
from itm.manifests.splits import get_directory_splits
from itm.manifests.table import ParsedFile

_HEADER = re.compile(r"(labels?|class(es)?|categor(y|ies))([ _]names?)?|names?", re.IGNORECASE)
_ID_PREFIX = re.compile(r"\d+\s*[,;:]\s*[^\d\s]|n\d{8}\W")  # A class index or a WordNet id before the name.


def normalize_class_name(name: str) -> str:
    """Return the text that a model is given for the class `name`."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def read_labels(labels: str | PathLike[str] | Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the unique classes in `labels`, and messages for the user.

    `labels` is a list, a text file with one class per line, or a JSON file.
    """
    messages: list[str] = []
    if isinstance(labels, str | PathLike):
        source = Source(Path(labels))
        if not source.path.is_file():
            raise source.build_error("", "this is not a file. Give a text file with one class per line.")
        entries = _read_json_entries(source) if source.documents else _read_text_entries(source, messages)
    else:
        source, entries = Source(Path("The labels")), [(f"item {index}", name) for index, name in enumerate(labels)]
    classes: dict[str, str] = {}
    for location, name in entries:
        if not isinstance(name, str) or not normalize_class_name(name):
            raise source.build_error(location, f"{format_quoted(name)} is not a class name. Give one or more words.")
        if "\t" in name:
            raise source.build_error(location, f"{format_quoted(name)} has several columns. Keep only the class names.")
        classes.setdefault(normalize_class_name(name).lower(), name)
    if duplicate_count := len(entries) - len(classes):
        messages.append(f"{format_count(duplicate_count, 'duplicate label')} skipped.")
    if not 2 <= len(classes) <= limits.MAX_CLASSES:
        raise source.build_error(
            "",
            f"found {format_count(len(classes), 'label')}. Give from 2 to {limits.MAX_CLASSES:,} classes, "
            "one per line.",
        )
    return list(classes.values()), messages


def _read_text_entries(source: Source, messages: list[str]) -> list[tuple[str, Any]]:
    entries = [(f"line {number}", _strip_csv_syntax(line)) for number, line in enumerate(source.lines, 1)]
    entries = [(location, name) for location, name in entries if normalize_class_name(name)]
    if entries and _HEADER.fullmatch(normalize_class_name(entries[0][1])):
        location, name = entries.pop(0)
        messages.append(f"{location}, {format_quoted(name)}, is read as a header. If it is a class, move it down.")
    if entries and entries[0][1][0] + entries[-1][1][-1] in ("{}", "[]"):
        raise source.build_error("", "this resembles JSON, but is not valid JSON. Give JSON, or one class per line.")
    if len(entries) > 1 and all(_ID_PREFIX.match(name) for _, name in entries[1:]):
        location, name = entries[1]
        raise source.build_error(location, f"{format_quoted(name)} has several columns. Keep only the class names.")
    return entries


def _strip_csv_syntax(line: str) -> str:
    """Remove the quotes and empty cells that a spreadsheet adds to `line`."""
    name = line.strip(",; \t\xa0")
    return match[1].replace('""', '"').strip() if (match := CSV_QUOTED.fullmatch(name)) else name


def _read_json_entries(source: Source) -> list[tuple[str, Any]]:
    """Read a JSON list of classes or a mapping between ids and classes, at the root or under a key like `id2label`."""
    root: Any = [value for _, value in source.documents] if len(source.documents) > 1 else source.documents[0][1]
    if isinstance(root, dict):
        children = (value for key, value in root.items() if key == "id2label" or _HEADER.fullmatch(key))
        root = next((value for value in children if isinstance(value, dict | list)), root)
    if isinstance(root, dict):
        if all(map(is_id, root)):
            root = root.values()
        elif not all(isinstance(value, str) and is_id(value) for value in root.values()):
            raise source.build_error(
                "", "this JSON object does not map ids to class names. Give a JSON list, or one class per line."
            )
    return [(f"JSON item {number}", _get_class_name(item)) for number, item in enumerate(root, 1)]


def _get_class_name(item: object) -> object:
    """Return the name in an `item` such as {"id": 1, "name": "cat"} or ["n02123045", "tabby_cat"], or else `item`."""
    if isinstance(item, dict):
        keys = [key for key in item if _HEADER.fullmatch(key) and not is_id(str(item[key]))]
        return item[keys[0]] if len(keys) == 1 else item
    if isinstance(item, list) and len(item) == 2 and all(isinstance(part, str) for part in item) and is_id(item[0]):
        return normalize_class_name(item[1])  # WordNet writes spaces as underscores.
    return item


def read_class_directories(source: Source) -> ParsedFile:
    """Caption each image under `source` with the name of its directory."""
    if not source.path.is_dir():
        raise source.build_error("", "--from-folders takes a directory with a subdirectory of images for each class.")
    if source.columns or source.names_path:
        raise source.build_error("", "--from-folders reads no table. Omit --names and the column flags.")
    images = list(filter(is_image_name, source.files))
    rows, unclassified = [], []
    for image, split in zip(images, get_directory_splits(images), strict=True):
        directories = image.split("/")[:-1]
        if split:
            directories.remove(split)
        if directories:
            rows.append(Row(image, [image], [normalize_class_name(directories[-1])], split=split))
        else:
            unclassified.append(image)
    classes = dict.fromkeys(row.captions[0] for row in rows)
    if len(classes) < 2:
        problem = (
            f"all its images are of the class {format_list(classes)}" if classes else "no subdirectory has an image"
        )
        raise source.build_error("", f"{problem}. Give a directory with a subdirectory of images for each class.")
    messages = [f"{len(classes):,} classes: {format_list(classes)}."]
    if unclassified:
        messages.append(
            f"{format_count(len(unclassified), 'image')} in no class directory, skipped: {format_list(unclassified)}."
        )
    return ParsedFile("directory with a subdirectory for each class", rows, messages)
