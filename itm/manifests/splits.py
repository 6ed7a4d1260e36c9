"""Split assignment: from --split, else from the caption file, else from a hash of the image's name or group."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from itm.errors import ItmError, format_count, format_list
from itm.graph import find_connected_components
from itm.manifests.name_matching import match_names, normalize_path
from itm.manifests.rows import Caption, format_quoted
from itm.manifests.source import Source

_ALIASES = {
    "dev": "val",
    "valid": "val",
    "validation": "val",
    "restval": "train",
    "training": "train",
    "testing": "test",
}
STANDARD_SPLITS = ("train", "val", "test")
MIN_GROUPS_PER_SPLIT = 2  # A split with one group has no negatives.


def normalize_split_name(name: str) -> str:
    """Convert `name` to its standard spelling: 'Dev' to 'val', 'restval' to 'train'."""
    name = unicodedata.normalize("NFKC", name).strip().lower()
    return _ALIASES.get(name, name)


def is_standard_split(name: str) -> bool:
    return normalize_split_name(name) in STANDARD_SPLITS


def get_directory_splits(images: Sequence[str]) -> list[str]:
    """Return the directory of each of `images` that is named after a split. `train` alone does not count."""
    splits = [next(filter(is_standard_split, image.split("/")[:-1]), "") for image in images]
    return splits if set(map(normalize_split_name, set(splits))) - {"train", ""} else [""] * len(images)


def hash_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(normalize_path(name).encode(errors="surrogatepass")).digest()[:8])


def get_hashed_split(image: str) -> str:
    """Assign 80 % to train and 10 % each to val and test, by name alone, so that new images move no `image`."""
    return {8: "val", 9: "test"}.get(hash_name(image) % 10, "train")


def get_holdout_group_count(group_count: int) -> int:
    """Return how many of `group_count` groups val or test needs. With very few, every model retrieves correctly."""
    return min(max(MIN_GROUPS_PER_SPLIT, group_count // 5), 10)


class SplitAssignment(NamedTuple):
    """The split of each image. `Manifest` describes the other fields."""

    splits_by_image: dict[str, str]
    conflicts: dict[str, list[str]]
    auto_assigned_images: set[str]
    overridden_splits: dict[str, str]


def assign_splits(
    source: Source,
    captions: list[Caption],
    groups: Mapping[str, str],
    flags: Sequence[str],
    stratify: bool,
    messages: list[str],
) -> SplitAssignment:
    """Assign a split to each image of `captions`. With `stratify`, each caption is a class that is split separately."""
    images = list(dict.fromkeys(caption.image for caption in captions))
    file_splits, flag_splits = _get_file_splits(source, captions, messages), _get_flag_splits(images, flags, messages)
    overridden_splits = {image: file_splits[image][0] for image in flag_splits if image in file_splits}
    if count := sum(flag_splits[image][0] != split for image, split in overridden_splits.items()):
        messages.append(f"--split moves {format_count(count, 'image')} from the split that the file specifies.")
    explicit = file_splits | flag_splits
    splits_by_image = {image: explicit[image][0] if image in explicit else "" for image in images}
    unassigned, flagged = set(images) - explicit.keys(), {splits[0] for splits in flag_splits.values()}
    # Lists for train and for another split define a benchmark, which does not include the images that they omit.
    if unassigned and not file_splits and not ("train" in flagged and len(flagged) > 1):
        keys = _get_split_keys(captions, groups)
        splits_by_key = _split_by_class(captions) if stratify else _split_by_hash(set(keys.values()), bool(groups))
        splits_by_key = {key: "train" if split in flagged else split for key, split in splits_by_key.items()}
        splits_by_key |= {keys[image]: splits[0] for image, splits in flag_splits.items()}
        splits_by_image |= {image: splits_by_key[keys[image]] for image in unassigned}
        method = f"by a hash of their {'group' if groups else 'name'}{', within each class' if stratify else ''}"
        messages.append(f"Images with no explicit split are split {method}. Choose your own with --split.")
    splits_by_group = defaultdict(set)
    for image, group in groups.items():
        splits_by_group[group].add(splits_by_image[image])
    if leaking := [group for group, splits in splits_by_group.items() if len(splits - {""}) > 1]:
        messages.append(
            f"{format_count(len(leaking), 'group')} in several splits, which are kept: {format_list(leaking)}."
        )
    if unsplit := [image for image, split in splits_by_image.items() if not split]:
        messages.append(f"{format_count(len(unsplit), 'image')} in no split: {format_list(unsplit)}.")
    conflicts = {image: splits for image, splits in explicit.items() if len(splits) > 1}
    return SplitAssignment(splits_by_image, conflicts, unassigned, overridden_splits)


def _get_split_keys(captions: list[Caption], groups: Mapping[str, str]) -> dict[str, str]:
    """Map each image to the key to hash, which is shared within a group and among the images of one row."""
    # A tab occurs in no image name and sorts before all of them, so a group's key does not depend on its images.
    edges = [(image, f"\t{group}") for image, group in groups.items()]
    edges += [(image, next(filter(None, row.images))) for row, image, _, _ in captions if len(row.images) > 1]
    roots = find_connected_components(edges)
    return {caption.image: roots.get(caption.image, caption.image) for caption in captions}


def _split_by_hash(keys: Collection[str], has_groups: bool) -> dict[str, str]:
    splits = {key: get_hashed_split(key) for key in keys}
    counts, min_count = Counter(splits.values()), get_holdout_group_count(len(keys))
    if has_groups and min(counts[split] for split in STANDARD_SPLITS) < min_count:
        return _split_by_count(keys, min_count)
    return splits


def _split_by_class(captions: list[Caption]) -> dict[str, str]:
    images_by_class = defaultdict(list)
    for caption in captions:
        images_by_class[caption.text].append(caption.image)
    by_class = (_split_by_count(images, max(1, round(len(images) / 10))) for images in images_by_class.values())
    return {image: split for splits in by_class for image, split in splits.items()}


def _split_by_count(keys: Iterable[str], count: int) -> dict[str, str]:
    """Assign `count` of `keys` in hash order to val and then to test, while train retains at least `count`."""
    ordered = sorted(keys, key=hash_name)
    splits = [
        split for factor, split in ((2, "val"), (3, "test")) if len(ordered) >= factor * count for _ in range(count)
    ]
    return dict.fromkeys(ordered, "train") | dict(zip(ordered, splits, strict=False))


def _find_name_error(name: str) -> str:
    if name == "all":
        return "'all' stands for every split together, so no split can have that name. Use train, val or test."
    if not re.fullmatch(r"\w[\w +-]{0,63}", name):
        return f"{format_quoted(name)} is not a valid split name. Use a word such as train, val or test."
    return ""


def _get_file_splits(source: Source, captions: list[Caption], messages: list[str]) -> dict[str, list[str]]:
    splits_by_image: dict[str, list[str]] = defaultdict(list)
    first_locations: dict[str, str] = {}
    for row, image, _, _ in captions:
        if name := row.split and normalize_split_name(row.split):
            if name not in first_locations:
                if error := _find_name_error(name):
                    raise source.build_error(row.location, error)
                first_locations[name] = row.location
            if name not in splits_by_image[image]:
                splits_by_image[image].append(name)
    if custom := [f"{name!r} (from {line})" for name, line in first_locations.items() if name not in STANDARD_SPLITS]:
        messages.append(f"Splits other than train, val and test, which training does not use: {format_list(custom)}.")
    return dict(splits_by_image)


def parse_holdout_flag(flag: str) -> str:
    """Return "auto" or "none" if `flag` is `val=auto` or `val=none`, else an empty string."""
    name, _, value = flag.partition("=")
    return value if normalize_split_name(name) == "val" and value in ("auto", "none") else ""


def _get_flag_splits(images: list[str], flags: Sequence[str], messages: list[str]) -> dict[str, list[str]]:
    splits_by_image: dict[str, list[str]] = defaultdict(list)
    default = ""
    for flag in filterfalse(parse_holdout_flag, flags):
        raw_name, has_list, list_path = flag.partition("=")
        name = normalize_split_name(raw_name)
        if error := _find_name_error(name):
            raise ItmError(f"--split {flag}: {error} Give a list of image names as --split NAME=FILE.")
        if has_list:
            for image in _read_split_list(Path(list_path).expanduser(), flag, images, messages):
                if name not in splits_by_image[image]:
                    splits_by_image[image].append(name)
        elif default in ("", name):
            default = name
        else:
            raise ItmError(
                f"--split {default} and --split {name} both apply to the full file. Give a list: --split {name}=FILE."
            )
    return {image: splits_by_image.get(image, [default]) for image in images if default or image in splits_by_image}


def _read_split_list(path: Path, flag: str, images: list[str], messages: list[str]) -> list[str]:
    """Return those of `images` that the list at `path` names."""
    source = Source(path)
    try:
        names = list(dict.fromkeys(filter(None, (line.strip().strip('"') for line in source.lines))))
    except OSError as error:
        raise ItmError(
            f"--split {flag}: cannot read {path} ({error.strerror}). Give a text file with one image name per line."
        ) from error
    if not names:
        raise source.build_error("", "this split list is empty. Write one image name per line.")
    if not (matches := match_names(names, images)):
        raise source.build_error(
            "",
            f"no name in this split list has a caption: it starts with {format_quoted(names[0])}, the captions with "
            f"{format_quoted(images[0])}. Write one image name per line, as the caption file spells it.",
        )
    if unknown := [name for name in names if name not in matches]:
        messages.append(f"{path} lists {format_count(len(unknown), 'name')} without captions: {format_list(unknown)}.")
    return list(matches.values())
