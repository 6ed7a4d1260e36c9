"""Calibration of the confidence on reference images, which belong to the model and not to the searched store.

The noise of a model is the distribution of the scores of probe texts that match no image. A midpoint is a fixed number
of standard deviations above its mean. The reference images of a run are from the store that it was trained on. For the
default dual encoder the measurements are in a preset, which `benchmarks/accuracy/confidence.py` writes. Only a model
with neither is calibrated on the searched images, as is one whose fine-tuned image layers need missing files.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor

from itm.errors import ItmError
from itm.match import CaptionBatch, Encoded
from itm.match.score.query_length import MAX_KEYWORD_WORDS, MIN_SENTENCE_WORDS
from itm.progress import log
from itm.runs.features import FeatureReader
from itm.runs.finetuned_features import FileFinder
from itm.runs.model import Model
from itm.search.cache import CacheMissError, EncodingCache, read_tensors
from itm.search.confidence import Calibration, fit_scale
from itm.search.gallery import get_retrieval_vectors
from itm.store.dataset import Dataset
from itm.store.image_files import MissingImageFileError

# Probe texts. They are only scored as a group, and are never compared with the words of a query.
GENERIC_QUERIES = (
    *("a photo", "an image", "a picture of something", "something", "stuff", "object", "untitled", "and then"),
    *("it is what it is", "nothing in particular"),
)
NONSENSE_QUERIES = ("zxqv brlk", "mnbv poiuy trewq", "gfhd", "qq ww ee rr", "90817 263", "vorpal snark frabjous")
EMPTY_QUERIES = (*GENERIC_QUERIES, *NONSENSE_QUERIES)
RARE_QUERIES = (
    *("an astrolabe", "narwhal", "a zeppelin", "gargoyle", "a pangolin", "abacus", "a steamroller", "geyser"),
    *("a bassoon", "durian", "a sarcophagus", "oil rig", "a tapir", "gramophone", "a centrifuge", "stalactites"),
    *("a guillotine", "seahorse", "a sundial", "anvil", "an armadillo", "fondue", "a lunar rover", "totem pole"),
)
PRESET_PATH = Path(__file__).with_name("siglip2_calibration.json")

# In standard deviations of the noise.
KEYWORD_MARGIN, SENTENCE_MARGIN = 3.2, 3.5  # The midpoints of a dual encoder.
TRAINED_MARGIN = 2.0  # The midpoint of any other model without val captions. Its scores may be bounded by a sigmoid.
SPREAD = 0.5
MIN_STD = 1e-3

REFERENCE_IMAGE_COUNT = 256
MAX_EXHAUSTIVE_IMAGE_COUNT = 64  # A pairwise matcher scores each probe with at most this many images.
PROBE_SHORTLIST_SIZE = 16
MIN_CAPTION_COUNT, MAX_CAPTION_COUNT = 8, 32  # Of val, as positive probes.
PREFIX_WORD_COUNT = 3  # Queries are shorter than captions, so each caption's prefix is a positive probe too.

TextReader = Callable[[Sequence[str]], CaptionBatch]


class Noise(BaseModel):
    """The distribution of the scores of `RARE_QUERIES` with the reference images."""

    mean: float
    std: float

    def to_scale(self, margin: float) -> Tensor:
        """Return the midpoint that is `margin` standard deviations above the mean, and the spread."""
        return torch.tensor([self.mean + margin * self.std, SPREAD * self.std], dtype=torch.float64)


class Preset(BaseModel):
    """The measurements of one dual encoder on everyday images."""

    fingerprint: str
    mean_cosine: float
    sentence_noise: Noise
    keyword_noise: Noise
    # Keywords differ in their scores with any image. A keyword with the pooled unit vector t has the margin
    # keyword_margin + t · keyword_direction.
    keyword_margin: float
    keyword_direction: list[float]


def load_calibration(cache: EncodingCache, searched_dataset: Dataset, find_file: FileFinder) -> Calibration:
    """Return the calibration of the model of `cache`.

    `searched_dataset` is the fallback for reference images, and `find_file` locates the files of its images.
    """
    model = cache.model
    if calibration := _get_zero_shot_calibration(model):
        return calibration
    training_reader = None
    with suppress(ItmError):  # A pack has no store.
        if (store := model.find_training_store()).resolve() != searched_dataset.path.resolve():
            training_reader = model.open_reader(Dataset(store))
    if training_reader:
        try:
            return _load_or_measure_calibration(cache, training_reader)
        except MissingImageFileError as error:
            log.warning(f"The confidence is calibrated on the searched images, not on the run's store: {error}")
    return _load_or_measure_calibration(cache, model.build_reader(searched_dataset, find_file))


def _load_or_measure_calibration(cache: EncodingCache, reader: FeatureReader) -> Calibration:
    """Return the calibration on the reference images in the store of `reader`."""
    model, dataset, captions, names = cache.model, reader.dataset, list[str](), list[str]()
    with suppress(ItmError):  # The store has no val split.
        captions, names = _select_positive_probes(dataset)
    all_names = dataset.images.names
    names = list(dict.fromkeys([*names, *all_names[:: math.ceil(len(all_names) / REFERENCE_IMAGE_COUNT)]]))
    digests = list(map(dataset.images.get_digest, names))
    path = cache.get_path("calibration", EMPTY_QUERIES, RARE_QUERIES, captions, digests, PRESET_PATH.read_text())
    with suppress(CacheMissError):
        return Calibration(**read_tensors(path))
    log.info(f"Calibrating the confidence on {'val' if captions else 'the images'} of {dataset.path}")
    images = model.scorer.encode(reader.read_images(names))
    calibration = measure_calibration(model, partial(model.encoders.encode_keywords, reader=reader), images, captions)
    with cache.open_writer(dataset.path, "calibration", [path]) as save_tensors:
        save_tensors(path, {key: value for key, value in vars(calibration).items() if value is not None})
    return calibration


def measure_calibration(
    model: Model, read_texts: TextReader, images: Encoded, positive_texts: Sequence[str] = ()
) -> Calibration:
    """Calibrate `model` on the reference `images`. Each of `positive_texts` matches one of the first of them."""
    if calibration := _get_zero_shot_calibration(model):
        return calibration
    scale = None
    if positive_texts:
        texts = model.scorer.encode(read_texts([*positive_texts, *EMPTY_QUERIES]).with_word_count(MIN_SENTENCE_WORDS))
        scores = _compute_best_scores(model, images, texts)
        scale = fit_scale(scores[: len(positive_texts)], scores[len(positive_texts) :])
    probes, is_dual_encoder = cache(lambda: read_texts(RARE_QUERIES)), bool(model.config.inputs.pooled_width)
    if scale:
        sentences = torch.tensor([scale.midpoint, scale.spread], dtype=torch.float64)
    else:
        noise = measure_noise(model, images[:MAX_EXHAUSTIVE_IMAGE_COUNT], probes().with_word_count(MIN_SENTENCE_WORDS))
        sentences = noise.to_scale(SENTENCE_MARGIN if is_dual_encoder else TRAINED_MARGIN)
    keyword_noise = (
        measure_noise(model, images, probes().with_word_count(MAX_KEYWORD_WORDS)) if is_dual_encoder else None
    )
    return _build_calibration(model, sentences, keyword_noise, measure_mean_cosine(images))


def measure_noise(model: Model, images: Encoded, probes: CaptionBatch) -> Noise:
    """Return the distribution of the scores of `probes` with `images`, without the probes' hubness penalties."""
    texts = model.scorer.encode(probes)
    scores = model.scorer.score_all_pairs(images, texts) + model.scorer.model.get_hubness_penalties(texts).cpu()
    return Noise(mean=float(scores.mean()), std=max(float(scores.std()), MIN_STD))


def measure_mean_cosine(images: Encoded) -> float:
    """Return the mean cosine of the vectors of two different `images`."""
    count = len(images)
    return (float(F.normalize(get_retrieval_vectors(images).double()).sum(0).square().sum()) - count) / max(
        1, count * (count - 1)
    )


def _get_preset(model: Model) -> Preset | None:
    preset = Preset.model_validate_json(PRESET_PATH.read_bytes())
    return preset if model.config.text and model.config.text.fingerprint == preset.fingerprint else None


def _get_zero_shot_calibration(model: Model) -> Calibration | None:
    """Return the preset's calibration if `model` is that dual encoder with its default score."""
    if model.run or model.settings or not (preset := _get_preset(model)):
        return None
    sentences = preset.sentence_noise.to_scale(SENTENCE_MARGIN)
    return _build_calibration(model, sentences, preset.keyword_noise, preset.mean_cosine)


def _build_calibration(model: Model, sentences: Tensor, keyword_noise: Noise | None, mean_cosine: float) -> Calibration:
    keywords = direction = None
    if keyword_noise:
        preset = _get_preset(model)
        keywords = keyword_noise.to_scale(preset.keyword_margin if preset else KEYWORD_MARGIN)
        direction = keyword_noise.std * torch.tensor(preset.keyword_direction, dtype=torch.float64) if preset else None
    return Calibration(sentences, torch.tensor(mean_cosine, dtype=torch.float64), keywords, direction)


def _select_positive_probes(dataset: Dataset) -> tuple[list[str], list[str]]:
    """Return evenly spaced val captions of `dataset` with their prefixes, and the names of their images."""
    val = dataset.split("val", allow_missing=True)
    row_by_caption = dict(zip(val.captions, val.caption_image_indices.tolist(), strict=True))
    if len(row_by_caption) < MIN_CAPTION_COUNT:
        return [], []
    captions = list(row_by_caption)[:: math.ceil(len(row_by_caption) / MAX_CAPTION_COUNT)]
    prefixes = [" ".join(caption.split()[:PREFIX_WORD_COUNT]) for caption in captions]
    return list(dict.fromkeys(captions + prefixes)), [val.images[row_by_caption[caption]] for caption in captions]


def _compute_best_scores(model: Model, images: Encoded, texts: Encoded) -> Tensor:
    """Return the best score of each of `texts` among `images`, without the text's hubness penalty."""
    scorer = model.scorer
    if texts.coarse is None:
        scores = scorer.score_all_pairs(images[:MAX_EXHAUSTIVE_IMAGE_COUNT], texts)
    else:
        rows = scorer.compute_coarse_scores(images, texts).topk(min(PROBE_SHORTLIST_SIZE, len(images)), dim=0).indices
        columns = torch.arange(len(texts)).expand_as(rows)
        scores = scorer.score_listed_pairs(images, texts, rows.flatten(), columns.flatten()).view_as(rows)
    return scores.amax(0) + scorer.model.get_hubness_penalties(texts).cpu()
