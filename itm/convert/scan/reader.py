"""Reading of a `precomp` directory as named images with their captions."""

from collections import Counter
from functools import partial
from itertools import groupby
from pathlib import Path

from itm.convert.feature_source import FeatureRow, FeatureSource
from itm.convert.scan.layout import (
    CAPTION_TABLE_SUFFIX,
    CAPTIONS_PER_IMAGE,
    CAPTIONS_SUFFIX,
    FEATURES_SUFFIX,
    ID_MAPPING_FILE,
    IDS_SUFFIX,
    SplitFiles,
    find_splits,
)
from itm.convert.text import read_json
from itm.errors import ItmError, format_count, format_list
from itm.progress import create_progress_bar


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(find_splits(path, FEATURES_SUFFIX))


def read(directory: Path) -> FeatureSource:
    messages: list[str] = []
    splits = [SplitFiles(directory, split) for split in _select_splits(directory, messages)]
    id_mapping = _read_id_mapping(directory / ID_MAPPING_FILE) if any(files.ids for files in splits) else None
    ids_by_split = [_get_row_ids(files, id_mapping) for files in splits]  # The fast checks precede the feature pass.
    first = splits[0].features
    for features in (files.features for files in splits):
        if features.header.shape[1:] != first.header.shape[1:]:
            raise ItmError(
                f"{features.path} has shape {list(features.header.shape)}, and {first.path.name} "
                f"{list(first.header.shape)}. Different features need two directories."
            )

    source = FeatureSource("SCAN precomp directory", first.header.shape[1], messages=messages)
    with create_progress_bar("Checking", sum(len(files.features) for files in splits), "rows") as bar:
        for files, ids in zip(splits, ids_by_split, strict=True):
            items = []
            for index in range(len(files.features)):
                items.append(
                    FeatureRow.from_loader(f"{files.features.path}, row {index}", partial(files.load_regions, index))
                )
                bar.update()
            _add_split(source, files, items, ids)
    return source


def _select_splits(directory: Path, messages: list[str]) -> list[str]:
    splits = find_splits(directory, FEATURES_SUFFIX)
    captioned = find_splits(directory, CAPTIONS_SUFFIX, CAPTION_TABLE_SUFFIX)
    if "testall" in splits:
        messages.append("testall is the test split. It is COCO 5K, and `itm evaluate --folds 5` gives COCO 1K.")
        if "test" in splits:
            messages.append(f"test{FEATURES_SUFFIX} is skipped: in this layout it is a subset of testall.")
        splits, captioned = ([split for split in names if split != "test"] for names in (splits, captioned))
    elif "testall" in captioned and "test" in splits:
        messages.append(
            f"Without testall{FEATURES_SUFFIX}, the test split is one fifth of COCO's, and gives neither 1K nor 5K."
        )
    for split in captioned:
        if split not in splits:
            messages.append(f"{split} is skipped: {directory} has no {split}{FEATURES_SUFFIX}.")
    for split in splits:
        if split not in captioned:
            messages.append(f"{split} has no captions: {directory} has no {split}{CAPTIONS_SUFFIX}.")
    return splits


def _read_id_mapping(path: Path) -> dict[str, str] | None:
    if not path.exists():
        return None
    mapping = read_json(path)
    if isinstance(mapping, list):
        mapping = {str(index): name for index, name in enumerate(mapping)}
    if not isinstance(mapping, dict) or not all(isinstance(name, str) for name in mapping.values()):
        raise ItmError(f'{path} does not map ids to file names, as {{"0": "a.jpg"}} does. Correct or remove it.')
    return mapping


def _get_row_ids(files: SplitFiles, id_mapping: dict[str, str] | None) -> list[str]:
    """Return the id of each feature row, translated by `id_mapping`, or an empty list if `files` have no ids."""
    entries = [files.get_id(index) for index in range(len(files.features))] if files.ids else []
    if id_mapping is None:
        return [image_id for image_id, _ in entries]
    for image_id, line_number in entries:
        if image_id not in id_mapping:
            raise ItmError(
                f"{files.paths[IDS_SUFFIX]}, line {line_number}: {image_id[:60]!r} is not in {ID_MAPPING_FILE}. "
                "Use the mapping that belongs to this dataset, or remove it."
            )
    return [id_mapping[image_id] for image_id, _ in entries]


def _assign_image_names(split: str, digests: list[str], ids: list[str], has_row_per_caption: bool) -> list[str]:
    """Return each row's image name. With `has_row_per_caption`, consecutive rows with equal `digests` share one."""
    if ids and not (has_row_per_caption and len(set(ids)) == len(ids)):
        return ids
    run_lengths = [len(list(run)) for _, run in groupby(digests)] if has_row_per_caption else []
    if run_lengths and all(length % CAPTIONS_PER_IMAGE == 0 for length in run_lengths):
        # Adjacent duplicate images remain distinct, as in the benchmark.
        run_lengths = [CAPTIONS_PER_IMAGE] * (len(digests) // CAPTIONS_PER_IMAGE)
    elif ids or not run_lengths:
        run_lengths = [1] * len(digests)
    names: list[str] = []
    for index, length in enumerate(run_lengths):
        names += [ids[len(names)] if ids else f"{split}-{index:06d}"] * length
    return names


def _add_split(source: FeatureSource, files: SplitFiles, items: list[FeatureRow], ids: list[str]) -> None:
    split = "test" if files.split == "testall" else files.split
    names = _assign_image_names(split, [item.digest for item in items], ids, files.captions_per_row <= 1)
    existing_digests = {item.digest for item in source.items.values()}
    if leaked := dict.fromkeys(
        name for name, item in zip(names, items, strict=True) if item.digest in existing_digests
    ):
        source.messages.append(
            f"{files.split} shares the features of {format_count(len(leaked), 'image')} with an earlier split, "
            f"which inflates its metrics: {format_list(leaked, 3)}."
        )
    if not source.items.keys().isdisjoint(names):
        ids_path = files.paths[IDS_SUFFIX]
        source.messages.append(f"{ids_path} reuses ids of an earlier split, so its names begin with '{split}-'.")
        names = [f"{split}-{name}" for name in names]
    for name, item in zip(names, items, strict=True):
        source.add_image(name, item)
    caption_images = [name for name in names for _ in range(files.captions_per_row)]
    source.captions += [(name, caption, split) for name, caption in zip(caption_images, files.captions, strict=True)]
    if irregular := [f"{name} ({n})" for name, n in Counter(caption_images).items() if n != CAPTIONS_PER_IMAGE]:
        source.messages.append(
            f"{files.split} has {format_count(len(irregular), 'image')} with other than five captions: "
            f"{format_list(irregular, 3)}."
        )
