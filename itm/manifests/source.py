"""A caption file with the options for reading it, and its content as text, lines or JSON."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from itm.errors import ItmError
from itm.files.walking import list_visible_files
from itm.manifests import limits
from itm.manifests.rows import format_quoted
from itm.text_files import read_text

if TYPE_CHECKING:
    from pandas import DataFrame

Captions = Union[str, PathLike[str], "DataFrame"]
GROUP_BY_DIRECTORY = "folder"  # This --group-column value groups by directory, unless a column has that name.
NO_COLUMN = "none"  # This flag value disables one of OPTIONAL_ROLES.
OPTIONAL_ROLES = ("wrong", "label", "box")

# JSON below a comment or a code fence also matches, so that it is reported as invalid JSON and not read as a table.
_JSON_START = re.compile(r"""(?:\s*+(?:```|//|/\*|#).*\n)*+\s*+(\{\s*["'}]|\[\s*[\[\]{"])""")
_NON_SPACE = re.compile(r"\S")


@dataclass
class Source:
    path: Path
    columns: Mapping[str, str] = field(default_factory=dict)  # The column flags, by role.
    names_path: Path | None = None  # The value of --names.
    available_images: Collection[str] = ()  # The image names that the caller can resolve.
    keep_all_rows: bool = False  # Keep rejected rows, and the file's order.
    frame: Any = None  # A DataFrame to read instead of `path`.

    @classmethod
    def from_arguments(
        cls,
        captions: Captions,
        columns: Mapping[str, str | None],
        names_path: str | Path | None,
        available_images: Collection[str] | None,
        keep_all_rows: bool = False,
    ) -> "Source":
        path, frame = (Path(captions), None) if isinstance(captions, str | PathLike) else (Path("DataFrame"), captions)
        flags = {role: str(name) for role, name in columns.items() if name}
        return cls(path, flags, Path(names_path) if names_path else None, available_images or (), keep_all_rows, frame)

    @property
    def flagged_roles(self) -> list[str]:
        """The roles whose flag names a column, as opposed to a special value."""
        special_values = {("group", GROUP_BY_DIRECTORY), *((role, NO_COLUMN) for role in OPTIONAL_ROLES)}
        return [role for role, flag in self.columns.items() if (role, flag) not in special_values]

    def build_error(self, location: str, message: str) -> ItmError:
        return ItmError(f"{self.path}{', ' if location else ''}{location}: {message}")

    @property
    def directory(self) -> Path:
        """The resolved `path` if it is a directory, else its parent."""
        return (self.path if self.path.is_dir() else self.path.parent).resolve()

    @cached_property
    def files(self) -> list[str]:
        """The relative names of the files under `path`, which must be a directory."""
        return sorted(
            path.relative_to(self.path).as_posix() for path in list_visible_files(self.path) if path.is_file()
        )

    @cached_property
    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(512)

    @cached_property
    def text(self) -> str:
        return read_text(self.path, limits.MAX_FILE_BYTES)

    @cached_property
    def lines(self) -> list[str]:
        lines = self.text.split("\n")  # splitlines() would also split captions at U+2028 and form feeds.
        for line_number, line in enumerate(lines, 1):
            if len(line) > limits.MAX_ROW_CHARACTERS:
                raise self.build_error(
                    f"line {line_number}",
                    f"the row is over the limit of {limits.MAX_ROW_CHARACTERS:,} characters. "
                    "Keep only image names, captions and splits in this file.",
                )
        return lines

    @cached_property
    def documents(self) -> list[tuple[str, Any]]:
        """The file's JSON values with their locations: one in JSON, many in JSON Lines, none in other text.

        Numbers are kept as strings, and NaN becomes None.
        """
        if not _JSON_START.match(self.text):
            return []
        decoder = json.JSONDecoder(
            object_pairs_hook=_build_json_object, parse_int=str, parse_float=str, parse_constant=lambda _: None
        )
        documents = []
        line_number, start, end = 1, 0, 0
        while match := _NON_SPACE.search(self.text, end):
            line_number += self.text.count("\n", start, match.start())
            start, location = match.start(), f"line {line_number}"
            try:
                value, end = decoder.raw_decode(self.text, start)
                _check_depth(value)
            except json.JSONDecodeError as error:
                context = f", in the value that starts on {location}" if error.lineno != line_number else ""
                raise self.build_error(
                    f"line {error.lineno}",
                    f"this is not valid JSON ({error.msg}: column {error.colno}{context}). "
                    "Correct the syntax or, if the file is truncated, download it again.",
                ) from None
            except RecursionError:
                raise self.build_error(
                    location, f"the JSON nests deeper than the limit of {limits.MAX_JSON_DEPTH} levels. Flatten it."
                ) from None
            except KeyError as error:
                raise self.build_error(
                    location,
                    f"an object has the key {format_quoted(error.args[0])} twice, so one value would be lost. "
                    "Give the key once, with a list of captions.",
                ) from None
            documents.append((location, value))
        return documents

    @property
    def json_object(self) -> dict[str, Any]:
        """The file's content if it is a single JSON object, else an empty dict."""
        value = self.documents[0][1] if len(self.documents) == 1 else None
        return value if isinstance(value, dict) else {}


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from `pairs`, raising KeyError for a duplicate key."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise KeyError(key)
        fields[key] = value
    if "raw" in fields:
        fields.pop("tokens", None)  # These are unused, and take most of the memory of a Karpathy file.
    return fields


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        children = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not children:
            return
        level = [item for items in children for item in items if not isinstance(item, str)]
    raise RecursionError
