"""The `protocol` of a result, which names the data, the model and the settings that its metrics depend on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from itm.errors import ItmError
from itm.progress import log
from itm.runs.model import Model
from itm.store import ImageReader
from itm.store.dataset import Dataset, Split


def describe_test_set(dataset: Dataset, split: Split, fold_count: int, models: Sequence[Model]) -> dict[str, Any]:
    """Describe `split`, and warn if training may have leaked into it. `models` is empty for external scores."""
    training_digests = set().union(*(model.read_seen_digests() for model in models))
    trained_models = [model for model in models if model.run]
    leaks = {}
    if trained_models or not models:
        leaks = dataset.count_leaks(split.name, list(_iter_external_thumbnails(dataset, trained_models)))
    if leaks:
        log.warning(f"The metrics may be too high: {format_leaks(leaks, split.name)}.")
    outdated_paths = [model.path for model in trained_models if model.has_training_data_changed(dataset)]
    for path in outdated_paths:
        log.warning(
            f"The train or val split of {dataset.path} changed after {path} was trained. Train again to use it."
        )
    return {
        "store": str(dataset.path),
        "split": split.name,
        "gallery": len(split.images) // fold_count,
        "folds": fold_count,
        "groups": len(set(split.groups.tolist())) if split.has_groups else None,
        "missing": split.missing,
        "trained_on": sum(dataset.images.get_digest(name) in training_digests for name in split.images)
        if models
        else None,
        "leaks": leaks,
        "data_changed": bool(outdated_paths),
    }


def _iter_external_thumbnails(dataset: Dataset, models: Sequence[Model]) -> Iterator[np.ndarray]:
    """Yield the thumbnails of the training images of `models` outside `dataset`, from each available store."""
    covered_digests = set(map(dataset.images.get_digest, dataset.images.names))
    for model in models:
        if missing_digests := model.read_seen_digests() - covered_digests:
            with suppress(ItmError):
                digests, thumbnails = ImageReader(model.find_training_store()).read_thumbnails(sorted(missing_digests))
                covered_digests.update(digests)
                if digests:
                    yield thumbnails


def format_leaks(leaks: dict[str, int], split_name: str) -> str:
    return ", ".join(
        f"{count:,} {split_name} {'image has' if count == 1 else 'images have'} a {kind} in train"
        for kind, count in leaks.items()
    )


def describe_models(models: Sequence[Model]) -> dict[str, Any]:
    configs, departures = [model.config for model in models], [model.get_non_default_settings() for model in models]
    extractor = configs[0].images
    keys = dict.fromkeys(key for settings in departures for key in settings)
    values_by_key = {key: [settings.get(key, "default") for settings in departures] for key in keys}
    return {
        "model": " + ".join(model.name for model in models),
        "ensemble": sum(len(model.members) for model in models) > 1,
        "recipe": _join_unique(config.recipe for config in configs),
        "departures": {
            key: values[0] if len(values) == 1 else _join_unique(values) for key, values in values_by_key.items()
        },
        "unfinished": _join_unique(filter(None, (model.describe_unfinished() for model in models))) or None,
        "text": _join_unique(config.text.weights if config.text else "bigru" for config in configs),
        "features": str(extractor) if extractor.imported else f"{extractor.kind} on {extractor.weights}",
    }


def describe_external_scores(name: str) -> dict[str, Any]:
    """Return the keys that describe a model, for a matrix called `name` whose model is unknown."""
    unknown_keys = ("ensemble", "recipe", "unfinished", "text", "features", "shortlist", "precision", "first_pass")
    return {"model": name, "departures": {}, **dict.fromkeys(unknown_keys)}


def _join_unique(values: Iterable[object]) -> str:
    return " + ".join(dict.fromkeys(map(str, values)))
