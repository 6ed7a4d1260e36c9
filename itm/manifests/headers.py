"""The column roles that header names suggest."""

import re
from collections.abc import Sequence

from itm.manifests.source import NO_COLUMN, OPTIONAL_ROLES, Source

_STANDARD_HEADERS = {  # Normalized names, the most likely first.
    "image": "filepath imagepath imgpath path filename imagefilename imagefile imagename imgname image img images "
    "file photo picture imageid imgid photoid cocoid imageurl url filepaths imagepaths filenames photos imageids "
    "name id key",
    "caption": "caption captions comment comments raw sentence sentences sentencesraw text texts txt imagecaption "
    "captiontext truecaption positivecaption poscaption correctcaption captionoptions captionchoices description "
    "descriptions alttext title prompt chosen positive",
    "split": "split splits subset set partition",
}
ROLES = ("image", "caption", "wrong", "label", "grade", "split", "group", "box")
STANDARD_HEADERS = {
    role: _STANDARD_HEADERS.get(role, "").split() for role in ROLES
}  # Other roles use flags or patterns.
AMBIGUOUS_IMAGE_HEADERS = ("name", "id", "key")  # These identify a row or a product as often as an image.
DIRECTORY_HEADERS = ("filepath", "folder", "directory")
_NEGATIVE = (
    "(?:hard)?(?:neg|negative|foil|foiled|wrong|false|falsified|incorrect|mismatch|mismatched|distractor|rejected)s?"
)


def normalize_header(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def get_header_stem(name: str) -> str:
    """Normalize `name` and drop its trailing number: 'Caption 1' and 'caption_2' both give 'caption'."""
    return normalize_header(name).rstrip("0123456789")


def is_negative_caption_header(name: str) -> bool:
    """Match a `name` such as `negative_caption`, `caption_neg`, `foil` or `hard_negs`."""
    pattern = f"(caption|text|sentence)?{_NEGATIVE}((caption|text|sentence)s?)?"
    return re.fullmatch(pattern, get_header_stem(name)) is not None


def is_negative_header(name: str) -> bool:
    """Match a negative caption header, or a `name` such as `is_foil` or `neg_image`."""
    pattern = f"(is)?{_NEGATIVE}(image|img)?s?"
    return is_negative_caption_header(name) or re.fullmatch(pattern, get_header_stem(name)) is not None


def is_standard_header(name: str) -> bool:
    return any(normalize_header(name) in names for names in STANDARD_HEADERS.values())


def has_numeric_flag(source: Source, role: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", source.columns.get(role, "")) is not None


def find_candidates(source: Source, header: Sequence[str], role: str) -> list[int]:
    """Return the indices in `header` that the flag of `role` names or, without a flag, that have a standard name."""
    if flag := source.columns.get(role):
        if flag == NO_COLUMN and role in OPTIONAL_ROLES:
            return []
        if has_numeric_flag(source, role):
            return [int(flag) - 1] if 1 <= int(flag) <= len(header) else []
        exact = [index for index, name in enumerate(header) if name == flag]
        return exact or [
            i for i, name in enumerate(header) if name and normalize_header(name) == normalize_header(flag)
        ]
    names = [get_header_stem(name) if role == "caption" else normalize_header(name) for name in header]
    return [index for standard in STANDARD_HEADERS[role] for index, name in enumerate(names) if name == standard]
