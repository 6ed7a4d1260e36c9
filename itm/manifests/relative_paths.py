"""Image names that are relative to their caption file, as in train/metadata.jsonl and test/metadata.jsonl."""

import os
from pathlib import Path

from itm.manifests.name_matching import match_names, normalize_path
from itm.manifests.source import Source
from itm.manifests.splits import is_standard_split


def qualify_names(source: Source, images: list[str], messages: list[str]) -> dict[str, str]:
    """Prefix `images` with the caption file's directories if they are ambiguous without them.

    The result maps each changed name to its new form.
    """
    if source.frame is not None:
        return {}
    directory = source.directory
    names = [name for name in dict.fromkeys(images) if not (name.startswith(("/", "../")) or ":" in name)]
    has_local_files = any(os.path.isfile(directory / name) for name in names[:100])  # noqa: PTH113 (names may be long)

    def add_prefix(depth: int) -> dict[str, str]:
        prefix = directory.parts[len(directory.parts) - depth :]
        return {name: normalize_path("/".join((*prefix, name))) for name in names}

    def match_images(depth: int) -> set[str]:
        return set(match_names(add_prefix(depth).values(), source.available_images).values())

    best_depth = int(has_local_files and _has_namesake_in_sibling(directory, names))
    for depth in range(best_depth + 1, len(directory.parts)):
        infix = "/".join(("", *directory.parts[-depth:], ""))
        if not any(infix in f"/{image}" for image in source.available_images):
            break
        best_matches, matches = match_images(best_depth), match_images(depth)
        if len(matches) > len(best_matches) or (has_local_files and matches - best_matches):
            best_depth = depth
    if not best_depth:
        return {}
    qualified = add_prefix(best_depth)
    for name in names[:1]:
        messages.append(f"Names are relative to the caption file's directory, so {name} is {qualified[name]}.")
    return qualified


def find_sibling_splits(directory: Path) -> list[Path]:
    """If `directory` is named after a split, return its siblings that are too."""
    if not is_standard_split(directory.name):
        return []
    return [path for path in directory.parent.glob("*/") if path != directory and is_standard_split(path.name)]


def _has_namesake_in_sibling(directory: Path, names: list[str]) -> bool:
    siblings = find_sibling_splits(directory)
    return any(os.path.isfile(sibling / name) for sibling in siblings for name in names)  # noqa: PTH113
