"""Normalization and validation of the rows of every format."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

from itm.errors import format_count, format_list
from itm.manifests import limits
from itm.manifests.name_matching import is_id, is_image_name, normalize_path
from itm.manifests.rows import Caption, Row, format_quoted
from itm.manifests.source import Source

_FLOAT_INTEGER = re.compile(r"\A(\d+)\.0\Z")  # pandas writes 7 as 7.0 in a column with an empty cell.
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")  # JSON escapes can encode these, and HDF5 cannot store them.
_CONTROL_CHARACTER = re.compile("[\x01-\x1f\ufeff]")  # A byte order mark remains where two files were concatenated.
_PLACEHOLDERS = {"nan", "none", "null", "n/a", "na", "#n/a", "#name?", "#ref!", "#value!", "todo"}
_EMBEDDED_ROW = re.compile(r"\.(?:jpe?g|png|webp)(?:#\d+\s|[\t,;|])", re.IGNORECASE)
_MOJIBAKE = re.compile("\ufffd|Ã[\xa1-\xbf]|â€")


def normalize_rows(source: Source, rows: list[Row]) -> list[Row]:
    """Give each image name and text of `rows` one spelling, and raise for values that a store cannot contain."""
    if not rows:
        raise source.build_error("", "it contains no captions. Give an image name and a caption on each row.")
    spellings: dict[str, str] = {}

    @cache
    def normalize_name(name: str) -> str:
        path = name.strip().replace("\\", "/")
        return path and spellings.setdefault(normalize_path(path), path)

    rows = [
        Row(
            row.location,
            list(map(normalize_name, row.images)),
            list(map(_normalize_caption, row.captions)),
            list(map(_normalize_caption, row.wrong_captions)),
            row.label,
            row.grade,
            row.paired,
            row.split.strip(),
            row.group and _FLOAT_INTEGER.sub(r"\1", unicodedata.normalize("NFC", row.group)),
            *row[9:],  # The fields after `group` are unchanged.
        )
        for row in rows
    ]
    _raise_errors(source, ((row.location, error) for row in rows if (error := _find_row_error(row))))
    return rows


def check_complete(source: Source, captions: list[Caption]) -> None:
    """Raise if any of `captions` has no text or no image."""
    incomplete = (caption for caption in captions if not (caption.image and caption.text))
    _raise_errors(source, ((caption.row.location, _describe_missing_cell(caption)) for caption in incomplete))


def _raise_errors(source: Source, errors: Iterable[tuple[str, str]]) -> None:
    """Raise the first of `errors`, each a location and a message, and list the locations of the others."""
    if errors := list(errors):
        first, *others = dict.fromkeys(location for location, _ in errors)
        suffix = f" Also invalid: {format_count(len(others), 'more row')} ({format_list(others)})." if others else ""
        raise source.build_error(first, errors[0][1] + suffix)


def _normalize_caption(caption: str) -> str:
    if not caption.isprintable():
        caption = " ".join(filter(None, map(str.strip, caption.splitlines())))
    return unicodedata.normalize("NFC", caption.strip())


def _find_row_error(row: Row) -> str:
    for image in row.images:
        if len(image) > limits.MAX_NAME_CHARACTERS:
            return f"the image name is over the limit of {limits.MAX_NAME_CHARACTERS:,} characters. Give its file name."
        if _CONTROL_CHARACTER.search(image):
            return f"the image name {format_quoted(image)} contains a line break or control character. Remove it."
    if len(row.group) > limits.MAX_NAME_CHARACTERS:
        return f"the group is over the limit of {limits.MAX_NAME_CHARACTERS:,} characters. Give --group-column an id."
    for text in (*row.captions, *row.wrong_captions):
        if len(text) > (limit := limits.MAX_CAPTION_CHARACTERS):
            return f"the caption has {len(text):,} characters, over the limit of {limit:,}. Shorten it."
    if _INVALID_CHARACTER.search("".join((*row.images, *row.captions, *row.wrong_captions, row.group))):
        return "it contains a NUL or an unpaired surrogate, which is not text. Remove that character."
    if row.paired and len(row.images) != len(row.captions):
        return "its numbered images and captions do not pair up. Write one image or one caption in each cell."
    return ""


def _describe_missing_cell(caption: Caption) -> str:
    if caption.image:
        return f"{format_quoted(caption.image)} has an empty caption. Write one, or delete the row."
    if caption.text:
        return f"the caption {format_quoted(caption.text)} has no image name. Name the image on every row."
    return "the row has neither an image name nor a caption. Delete it, if it contains totals or comments."


def describe_id_captions(rows: Sequence[Row]) -> str:
    """Return a message if the captions of `rows` are identifiers and not text, else an empty string."""
    captions: dict[str, None] = {}
    for row in rows:
        for caption in filter(None, row.captions):
            if not (caption.isascii() and is_id(caption)):
                return ""
            captions[caption] = None
    if len(captions) < 3:
        return ""
    return (
        f"The captions look like ids and not like words: {format_list(map(format_quoted, captions), 3)}. "
        "Replace them with the sentences that they refer to."
    )


def list_warnings(captions: list[Caption]) -> list[str]:
    """Return a warning for each of `captions` that is valid but probably a mistake."""
    warnings = []
    first_occurrences: dict[tuple[str, str], Caption] = {}
    for caption in captions:
        first = first_occurrences.setdefault((caption.image, caption.text), caption)
        verb = "repeats" if first.is_negative == caption.is_negative else "contradicts"
        anomaly = (
            _find_anomaly(caption.text) if first is caption else f"{verb} {first.row.location}, for the same image"
        )
        if anomaly:
            warnings.append(f"{caption.row.location}: the caption {format_quoted(caption.text)} {anomaly}")
    return warnings


def _find_anomaly(caption: str) -> str:
    if not any(map(str.isalpha, caption)):
        return "has no letters"
    if len(caption.strip(" .")) == 1 and caption.isascii():
        return "is a single letter"
    if caption.lower() in _PLACEHOLDERS:
        return "looks like a missing value"
    if " " not in caption and is_image_name(caption):
        return "looks like a file name"
    if _EMBEDDED_ROW.search(caption):
        return "seems to contain another row"
    if _CONTROL_CHARACTER.search(caption):
        return "contains a tab or another control character"
    if caption.startswith(('["', "['", "[{", '{"', "{'", '("', "('")):
        return "looks like a malformed list or an object, and is read as one caption"
    if not caption.isascii() and _MOJIBAKE.search(caption):
        return "seems to have been decoded with the wrong encoding"
    return ""
