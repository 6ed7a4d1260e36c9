"""The `label` command: the best of a list of classes for each image of a store or a directory."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor

from itm.errors import ItmError
from itm.manifests import normalize_class_name, read_labels
from itm.manifests.formula_escaping import escape_formulas
from itm.match import Encoded
from itm.match.score.query_length import MAX_KEYWORD_WORDS
from itm.pipeline.csv_output import check_csv_path, write_csv
from itm.pipeline.searching import load
from itm.progress import create_progress_bar, log
from itm.runs.features import ENCODE_BATCH_SIZE, FeatureReader
from itm.runs.scorer import Scorer, require_finite
from itm.search.calibration import EMPTY_QUERIES
from itm.search.queries import to_caption_batch
from itm.store.dataset import Dataset

MIN_CALIBRATION_IMAGES, MAX_CALIBRATION_IMAGES = 16, 512
DEFAULT_TEMPERATURE_SCALE = 0.8  # It multiplies the standard deviation of an image's scores for empty queries.


def label(
    model: str | Path, labels: str | Path | Iterable[str], *, out: str | Path | None = None, **options: Any
) -> DataFrame:
    """Return each `image` with its best `label` and its `confidence`, the softmax probability of that class.

    `labels` is a list of class names or a file of them. `options` are passed to `load`.
    """
    if out:
        check_csv_path(Path(out), [labels])
    classes, messages = read_labels(labels)
    for message in messages:
        log.warning(message)
    searcher = load(model, **options)
    collection = searcher.collection  # Another command may update the store, so it is opened once.
    dataset, scorer, texts = collection.dataset, searcher.scorer, list(map(normalize_class_name, classes))
    names, reader = collection.image_files.names, searcher.model.build_reader(dataset, collection.find_unfiltered_file)
    # Keywords and sentences use different terms. Every class is scored as a keyword, so that length has no effect.
    batches = (
        to_caption_batch(searcher.queries.read_user_texts(batch)).with_word_count(MAX_KEYWORD_WORDS)
        for batch in batched(texts, ENCODE_BATCH_SIZE)
    )
    encoded_classes = scorer.encode_all(batches, len(texts))

    probes = scorer.encode(
        searcher.model.encoders.encode_keywords(EMPTY_QUERIES, reader).with_word_count(MAX_KEYWORD_WORDS)
    )
    probe_scores = torch.cat(
        list(_iter_scores(scorer, reader, _subsample_names(dataset.images.names, ENCODE_BATCH_SIZE), probes))
    )
    temperature = DEFAULT_TEMPERATURE_SCALE * float(probe_scores.std(1).mean().clamp_min(1e-6))
    if len(targets := _get_validation_targets(dataset, texts)) >= MIN_CALIBRATION_IMAGES:
        log.info("Calibrating the confidence on val")
        validation_names = _subsample_names(list(targets), MAX_CALIBRATION_IMAGES)
        scores = torch.cat(list(_iter_scores(scorer, reader, validation_names, encoded_classes)))
        temperature = _fit_temperature(temperature, scores, torch.tensor([targets[name] for name in validation_names]))

    predictions: list[str] = []
    confidences: list[float] = []
    with create_progress_bar("Labeling", len(names), "images") as bar:
        for scores in _iter_scores(scorer, reader, names, encoded_classes):
            predictions += [classes[index] for index in scores.argmax(1).tolist()]
            confidences += _compute_max_probabilities(scores, temperature).tolist()
            bar.update(len(scores))
    table = DataFrame({"image": names, "label": predictions, "confidence": confidences})
    if out:
        write_csv(Path(out), table.assign(image=list(map(_to_safe_path, names))))
    return table


def _to_safe_path(name: str) -> str:
    """Write a `name` that starts like a formula as `./name`, which needs no apostrophe and is still a valid path."""
    return name if escape_formulas(name[:1]) == name[:1] else f"./{name}"


def _subsample_names(names: Sequence[str], max_count: int) -> Sequence[str]:
    """Return at most `max_count` of `names`, uniformly spaced."""
    return names if len(names) <= max_count else [names[step * len(names) // max_count] for step in range(max_count)]


def _iter_scores(scorer: Scorer, reader: FeatureReader, names: Sequence[str], texts: Encoded) -> Iterator[Tensor]:
    """Yield the scores [images, texts] of each batch of `names`."""
    return (
        require_finite(scorer.score_all_pairs(scorer.encode(reader.read_images(batch)), texts))
        for batch in batched(names, ENCODE_BATCH_SIZE)
    )


def _compute_max_probabilities(scores: Tensor, temperature: float) -> Tensor:
    return (scores / temperature).softmax(1).amax(1)


def _get_validation_targets(dataset: Dataset, texts: Sequence[str]) -> dict[str, int]:
    """Map each `val` image to the index of its class in `texts`, if `dataset` has at least two of those classes."""
    if not dataset.table.has_classes:
        return {}
    try:
        split = dataset.split("val", allow_missing=True)
    except ItmError:
        return {}
    class_indices = {text.lower(): index for index, text in enumerate(texts)}
    rows = zip(split.caption_image_indices.tolist(), map(str.lower, split.captions), strict=True)
    targets = {split.images[image_index]: class_indices[text] for image_index, text in rows if text in class_indices}
    return targets if len(set(targets.values())) > 1 else {}


def _fit_temperature(initial_temperature: float, scores: Tensor, targets: Tensor) -> float:
    """Find the temperature at which the mean confidence equals the Laplace-smoothed accuracy of `scores`."""
    accuracy = (int((scores.argmax(1) == targets).sum()) + 1) / (len(targets) + 2)
    candidates = (initial_temperature * 2 ** (step / 8) for step in range(-64, 65))
    return min(candidates, key=lambda value: abs(float(_compute_max_probabilities(scores, value).mean()) - accuracy))
