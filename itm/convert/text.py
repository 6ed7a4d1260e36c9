"""The text files that accompany features and checkpoints."""

import json
from pathlib import Path
from typing import Any

from itm.convert import limits
from itm.errors import ItmError
from itm.text_files import read_text


def reject_lfs_pointer(head: bytes, location: object) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ItmError(f"{location} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")


def _read_nonempty_text(path: Path) -> str:
    text = read_text(path, limits.MAX_TEXT_BYTES)
    reject_lfs_pointer(text[:64].encode(), path)
    if not text.strip():
        raise ItmError(f"{path} is empty. Download it again, or remove it.")
    return text


def read_lines(path: Path) -> list[str]:
    """Read the stripped lines of `path`. They are paired by index, so empty lines are allowed only at the end."""
    lines = [line.strip() for line in _read_nonempty_text(path).rstrip().split("\n")]
    for line_number, line in enumerate(lines, 1):
        if not line:
            problem = "the line is empty, and lines are paired with features by index. Fill it in or delete it."
        elif len(line) > limits.MAX_LINE_CHARACTERS:
            problem = f"the line is over the limit of {limits.MAX_LINE_CHARACTERS:,} characters. Shorten it."
        else:
            continue
        raise ItmError(f"{path}, line {line_number}: {problem}")
    return lines


def read_json(path: Path) -> Any:
    try:
        return json.loads(_read_nonempty_text(path))
    except (ValueError, RecursionError) as error:
        raise ItmError(f"{path} is not valid JSON ({error}). Correct it, or download it again.") from None
