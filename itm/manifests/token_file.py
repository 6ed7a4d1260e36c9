"""Flickr's token files, whose lines are 'name#0' or 'name#lang#0', white space, and the caption."""

import re
from itertools import islice

from itm.manifests.cells import CSV_QUOTED
from itm.manifests.name_matching import is_image_cell, is_image_name
from itm.manifests.rows import Row, format_quoted
from itm.manifests.source import Source
from itm.manifests.table import HEAD_ROW_COUNT, ParsedFile

_TOKEN_LINE = re.compile(r"([^\t]+?)(?:#[A-Za-z_-]{2,8})?#\d+(?:\s+(.*))?")


def _find_start(source: Source) -> int | None:
    """Return the index of the first token line, if only a title or a header precedes it."""
    lines = ((index, line.strip()) for index, line in enumerate(source.lines) if line.strip())
    for preceding_count, (index, line) in enumerate(islice(lines, HEAD_ROW_COUNT)):
        match = _TOKEN_LINE.fullmatch(line)
        if match and "\t" in (match[2] or ""):
            break  # A file with more columns is a table.
        # "7,player #9 runs" also matches, so the name must be an image name or, on the first line, a single word.
        if match and re.fullmatch(r"[^,;|]+", match[1]) and is_image_name(match[1]):
            return index
        if match and preceding_count == 0 and re.fullmatch(r"[^\s,;|]+", match[1]):
            return index
        if any(map(is_image_cell, re.split(r'[\s,;|"]', line))):
            break
    return None


def recognises(source: Source) -> bool:
    return not source.flagged_roles and _find_start(source) is not None


def read(source: Source) -> ParsedFile:
    start, entries, messages = _find_start(source) or 0, [], []
    for index, line in enumerate(map(str.strip, source.lines)):
        location = f"line {index + 1}"
        if line and index < start:
            messages.append(f"{location} is above the captions and is not read: {format_quoted(line)}.")
        elif match := _TOKEN_LINE.fullmatch(line):
            entries.append((location, match[1], match[2] or ""))
        elif line:
            raise source.build_error(
                location, f"{format_quoted(line)} is not 'name#number', a tab and a caption. Correct or delete it."
            )
    quoted_texts = [text for _, _, text in entries if '"' in text]
    if has_csv_quoting := quoted_texts and all(map(CSV_QUOTED.fullmatch, quoted_texts)):
        messages.append("The double quotes around captions are read as CSV quoting, and removed.")
    rows = [
        Row(location, [name], [text[1:-1].replace('""', '"') if has_csv_quoting and '"' in text else text])
        for location, name, text in entries
    ]
    return ParsedFile("token file (name#number, caption)", rows, messages)
