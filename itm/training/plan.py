"""The data and the inputs of a training command, and whether it continues the run that already exists."""

from collections.abc import Collection, Iterator, Set
from dataclasses import replace
from itertools import count
from typing import Any

from itm.errors import ItmError, format_count, format_list
from itm.extract.vocabulary import Vocabulary
from itm.match import InputSpec
from itm.progress import log
from itm.runs.config import ADAPTERS, MemberConfig, RunConfig
from itm.runs.model import get_dual_extractor
from itm.runs.run import Run
from itm.runs.training_data import MAX_VALIDATION_IMAGES, exclude_seen_images, subsample_uniformly
from itm.store.dataset import Dataset, Split
from itm.training.configuration import expand_warmup_key
from itm.training.positive_pairs import PositivePairs


class RunMismatchError(ItmError):
    """The command does not continue the run in its output directory."""


def read_training_splits(dataset: Dataset, allow_missing: bool) -> tuple[Split, Split | None]:
    train = dataset.split("train")
    if train.missing > len(train.images) and not allow_missing:
        raise ItmError(
            f"{dataset.path} is missing {train.missing:,} of the {train.missing + len(train.images):,} images "
            "of train. Extract them, or pass --allow-missing to train on the rest."
        )
    if len(train.images) < 2:
        raise ItmError(f"The train split of {dataset.path} has 1 image. At least 2 are required to sample negatives.")
    if "val" not in dataset.table.splits:
        log.warning(f"{dataset.path} has no val split, so the run keeps its last weights.")
        return train, None
    val = dataset.split("val", allow_missing)
    if not _has_negatives(dataset, val):
        raise ItmError(
            f"The val split of {dataset.path} has only one image, group or class, so it has no negatives and cannot "
            "compare models. Add others with `extract-text --split val=LIST`."
        )
    for name in ("val", "test"):
        for kind, image_count in dataset.count_leaks(name).items() if name in dataset.table.splits else ():
            log.warning(
                f"In {name}, {format_count(image_count, 'image')} with a {kind} in train: its metrics will be too high."
            )
    return train, val


def _has_negatives(dataset: Dataset, split: Split) -> bool:
    return len(split.images) > 1 and len(set(PositivePairs(split, dataset).group.tolist())) > 1


def sample_validation_split(dataset: Dataset, val: Split | None, parent_digests: Set[str]) -> Split | None:
    """Return a uniform sample of `val`, without the images that the parent run was trained on."""
    if val is None:
        return None
    unseen = exclude_seen_images(dataset, val, parent_digests)
    if excluded_count := len(val.images) - len(unseen.images):
        is_usable = _has_negatives(dataset, unseen)
        result = f"uses the other {len(unseen.images):,}" if is_usable else "is skipped, and the last weights are kept"
        log.warning(
            f"--init was trained on {excluded_count:,} of the {len(val.images):,} images of val. Validation {result}."
        )
        if not is_usable:
            return None
    return subsample_uniformly(unseen, MAX_VALIDATION_IMAGES)


def get_input_spec(
    dataset: Dataset, vocabulary: Vocabulary | None, members: list[MemberConfig], parent: RunConfig | None
) -> InputSpec:
    if parent and parent.model != ADAPTERS:
        return parent.inputs
    region_count, feature_dim = dataset.images.index.shape
    box_readers = [member.name for member in members if member.wants_boxes()]
    if box_readers and not dataset.images.has_boxes:
        log.warning(f"{dataset.path} has no boxes, so {format_list(box_readers)} trains with no box encoding.")
    has_boxes = bool(box_readers) and dataset.images.has_boxes
    if vocabulary:
        return InputSpec(region_count, feature_dim, has_boxes, vocabulary=len(vocabulary.words))
    pooled_dim = dataset.images.pooled_width if get_dual_extractor(dataset) else 0
    return InputSpec(region_count, feature_dim, has_boxes, dataset.text.index.shape[0], pooled_width=pooled_dim)


def resume_config(run: Run, stored: RunConfig, requested: RunConfig, requested_keys: Collection[str]) -> RunConfig:
    """Return the `stored` configuration, with more epochs if `requested` has them. Raise if it differs otherwise.

    Only the settings that either command changed are compared, so a recipe's defaults may change between releases.
    """
    if stored.data and (stored.data, stored.images) != (requested.data, requested.images):
        raise RunMismatchError(
            f"The training or validation data differ from those that {run.path} began with, so it cannot resume. "
            f"Train into a new --out, or pass --keep-existing. --init {run.path} starts from its weights."
        )
    if differences := list(dict.fromkeys(_list_differences(stored, requested, requested_keys))):
        raise RunMismatchError(
            f"{run.path} already contains a run with other settings: {format_list(differences)}. "
            "Repeat its settings to "
            f"resume it, or choose a new --out. --init {run.path} starts from its weights."
        )
    members, departures = [], stored.departures
    for member, requested_member in zip(stored.members, requested.members, strict=True):
        training, requested_training = member.training, requested_member.training
        if training and requested_training and _is_compared("epochs", stored, requested_keys):
            member = replace(member, training=replace(training, epochs=requested_training.epochs))
            if departures is not None and requested_training.epochs > training.epochs:
                departures = {"extended_from": training.epochs} | departures | {"epochs": requested_training.epochs}
        members.append(member)
    return replace(stored, members=members, departures=departures, store=requested.store, store_id=requested.store_id)


def _is_compared(key: str, stored: RunConfig, requested_keys: Collection[str]) -> bool:
    return any(key.rpartition(".")[2] in other.split(".") for other in (*requested_keys, *(stored.departures or ())))


def _list_differences(stored: RunConfig, requested: RunConfig, requested_keys: Collection[str]) -> Iterator[str]:
    def compare_values(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
        return (
            f"{key} is {value}, not {after[key]}" for key, value in before.items() if after.get(key, value) != value
        )

    names = ("model", "recipe", "seed", "init", "precision", "text", "inputs", "data")
    yield from compare_values(*({name: getattr(config, name) for name in names} for config in (stored, requested)))
    for member, requested_member in zip(stored.members, requested.members, strict=False):
        keys = expand_warmup_key(dict.fromkeys([*requested_keys, *(stored.departures or ())]), member.miner)
        before, after = (_list_settings_by_section(config) for config in (member, requested_member))
        before = {key: value for key, value in before.items() if _is_compared(key, stored, keys)}
        if before.get("training.epochs", 0) < after.get("training.epochs", 0):
            before.pop("training.epochs", None)
        yield from (difference.split(".", 1)[1] for difference in compare_values(before, after))


def _list_settings_by_section(member: MemberConfig) -> dict[str, Any]:
    flat = member.to_flat_dict()
    sections = {
        "choices": {key: flat[key] for key in ("loss", "miner", "towers") if key in flat}
    } | member.get_sections()
    return {f"{section}.{key}": value for section, settings in sections.items() for key, value in settings.items()}


def archive_run(run: Run) -> None:
    """Rename the directory of `run` to the first of RUN.1, RUN.2 and so on that does not exist."""
    path = run.path.resolve()
    archive_path = next(candidate for n in count(1) if not (candidate := path.with_name(f"{path.name}.{n}")).exists())
    path.rename(archive_path)
    path.mkdir()  # `run.path` may be a symbolic link to it.
    log.warning(f"{run.path} contained a run on other data or settings. It is now at {archive_path}.")
