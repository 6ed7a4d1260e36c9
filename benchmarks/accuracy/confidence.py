"""Measure the confidence, negative queries and boxes of zero-shot SigLIP 2, or fit its calibration preset.

python -m benchmarks.accuracy.confidence FLICKR8K WORK [--fit]

The preset is fitted on the first half of Flickr8k's val split. The metrics are from the other half, with other queries.
An image is a positive for a query if one of its captions contains the query, so these labels miss many positives.
"""

import argparse
import json
import random
import re
import shutil
import string
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from itm import load, pipeline
from itm.match import CaptionBatch
from itm.match.score.query_length import MAX_KEYWORD_WORDS, MIN_SENTENCE_WORDS
from itm.runs.features import FeatureReader
from itm.search import calibration
from itm.search.confidence import MATCH_CONFIDENCE, compute_confidences
from itm.store import ImageReader

HALF_SIZE = 500
DIRECTORY_SIZES, DIRECTORY_COUNT = (3, 10, 22, 90, HALF_SIZE), 40
IRREGULAR_PLURALS = {"man": "men", "woman": "women", "child": "children", "person": "people"}

# The preset's direction is a weighted sum of three directions, with weights chosen on the tuning half.
RARE_WEIGHT, BASELINE_WEIGHT, NONSENSE_WEIGHT = 1.0, 1.1, 0.04
BASELINE_QUANTILE, BASELINE_RIDGE, NONSENSE_RIDGE = 0.25, 0.3, 0.1
RANDOM_TEXT_COUNT = 80
ABSENT_MATCH_FRACTION = 0.15  # The fraction of the absent queries that match in the full tuning half.

NEGATIVE_PAIRS = [("dog", "water"), ("dog", "snow"), ("dog", "grass"), ("dog", "ball"), ("child", "water")]
NEGATIVE_PAIRS += [("man", "bike"), ("girl", "pool"), ("people", "dog"), ("boy", "ball"), ("woman", "street")]
DETR_IMAGE_COUNT, DETR_MIN_CONFIDENCE = 200, 0.8
COCO_CLASSES = {"dog": 18, "puppy": 18, "bike": 2, "bicycle": 2, "car": 3, "boat": 9, "bench": 15, "horse": 19}
COCO_CLASSES |= {"ball": 37, "skateboard": 41} | dict.fromkeys(("man", "woman", "child", "boy", "girl", "person"), 1)


def to_plural(noun: str) -> str:
    regular = noun + "es" if noun.endswith(("s", "ch")) else re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"
    return IRREGULAR_PLURALS.get(noun, regular)


def add_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" and not noun.startswith("uni") else f"a {noun}"


class ValHalf:
    """One half of the val split, with its store under `work_directory` and its queries."""

    def __init__(self, flickr8k: Path, work_directory: Path, half: str) -> None:
        index = ("tuning", "report").index(half)
        listed_names = (flickr8k / "Flickr_8k.devImages.txt").read_text().split()[index * HALF_SIZE :][:HALF_SIZE]
        self.flickr8k, self.directory, self.listed_names = flickr8k, work_directory / half, listed_names
        self.searcher = load(self.extract_images(listed_names, "", detector="siglip"))
        self.names, self.captions = self.searcher.images, defaultdict[str, list[str]](list)
        for line in (flickr8k / "Flickr8k.token.txt").read_text().splitlines():
            key, caption = line.split("\t")
            self.captions[key.partition("#")[0]].append(caption.lower())
        lists = tomllib.loads(Path(__file__).with_name("confidence_queries.toml").read_text())[half]
        self.queries = {kind: re.split(r",\s", text) for kind, text in lists.items()}
        self.keyword_patterns = dict(
            line.split("\t") for line in (flickr8k / "keywords.tsv").read_text().splitlines()[1 + index :: 2]
        )
        absent = [query for query in self.queries["absent"] if not self.find_positives(query).any()]
        self.absent = absent + list(map(add_article, absent[::2]))
        self.base_queries = {query: query for query in self.queries["nouns"] + self.queries["other"]}
        self.base_queries |= {form(noun): noun for noun in self.queries["nouns"] for form in (add_article, to_plural)}
        self.reader = FeatureReader(self.searcher.collection.dataset)
        self.images = self.searcher.scorer.encode(self.reader.read_images(self.names))

    def extract_images(self, names: Sequence[str], prefix: str, **options: object) -> Path:
        """Extract `names` into a store whose directory name starts with `prefix`, unless that store exists."""
        image_directory, store = self.directory / f"{prefix}images", self.directory / f"{prefix}store"
        if not image_directory.exists():
            image_directory.mkdir(parents=True)
            for name in names:
                shutil.copy(self.flickr8k / "images" / name, image_directory)
        pipeline.extract_images(image_directory, store, **options)
        return store

    def find_positives(self, query: str) -> np.ndarray:
        """Return the mask [images] of the images with a caption that contains `query`."""
        pattern = re.compile(self.keyword_patterns.get(query, rf"\b({query}|{to_plural(query)})\b"))
        return np.array([any(map(pattern.search, self.captions[name])) for name in self.names])

    def read_texts(self, texts: Sequence[str]) -> CaptionBatch:
        return self.searcher.model.encoders.keywords(texts, self.reader)

    def compute_scores(self, texts: Sequence[str]) -> torch.Tensor:
        """Return the scores [images, texts]."""
        return self.searcher.scorer.score_all_pairs(self.images, self.searcher.scorer.encode(self.read_texts(texts)))

    def compute_confidences(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the confidences [images] of each of `texts`."""
        scorer, features = self.searcher.scorer, self.read_texts(texts)
        scales = self.searcher.collection.calibration.compute_scales(scorer, features, scorer.encode(features))
        return dict(zip(texts, compute_confidences(self.compute_scores(texts), scales).T.numpy(), strict=True))


def generate_random_texts(count: int) -> list[str]:
    """Return `count` texts of one to three random strings of letters or digits."""
    generator = random.Random(0)
    alphabets = generator.choices([string.ascii_lowercase, "asdfghjkl", string.digits], [6, 2, 1], k=count)
    return [
        " ".join(
            "".join(generator.choices(alphabet, k=generator.randint(3, 8))) for _ in range(generator.randint(1, 3))
        )
        for alphabet in alphabets
    ]


def fit_ridge(vectors: torch.Tensor, targets: torch.Tensor, ridge: float) -> torch.Tensor:
    """Return the weights [E] that predict `targets` [n] from `vectors` [n, E], up to a constant."""
    centered = vectors - vectors.mean(0)
    gram = centered @ centered.T + ridge * torch.eye(len(vectors))
    return centered.T @ torch.linalg.solve(gram, targets - targets.mean())


def fit_preset(half: ValHalf) -> calibration.Preset:
    """Fit the margin of a keyword as a linear function of its vector.

    A keyword needs a higher score if it is nearer to the rare probes than to the generic ones, if it has a high
    baseline score with images that do not show it, and if it resembles random characters.
    """

    def embed_texts(texts: Sequence[str]) -> torch.Tensor:
        return F.normalize(half.read_texts(texts).pooled.double())

    model, probes = half.searcher.model, half.read_texts(calibration.RARE_QUERIES)
    keyword_noise = calibration.measure_noise(model, half.images, probes.with_word_count(MAX_KEYWORD_WORDS))
    words = list(dict.fromkeys([*half.base_queries, *half.keyword_patterns, *half.absent, *calibration.RARE_QUERIES]))
    texts = [*words, *calibration.NONSENSE_QUERIES, *generate_random_texts(RANDOM_TEXT_COUNT)]
    features = half.reader.read_images(half.names)
    regions = F.normalize(features.features[..., : features.pooled.shape[1]].float(), dim=-1)
    mean_image = (F.normalize(features.pooled).mean(0) + regions.mean((0, 1))).double() / 2
    # The mean image alone would penalize what is frequent in Flickr8k. Ridge regression corrects it to a low quantile.
    vectors = embed_texts(texts)
    residuals = half.compute_scores(texts).double().quantile(BASELINE_QUANTILE, dim=0) - vectors @ mean_image
    baseline = mean_image + fit_ridge(vectors, residuals, BASELINE_RIDGE)
    nonsense = fit_ridge(vectors, (torch.arange(len(texts)) >= len(words)).double(), NONSENSE_RIDGE)
    rare = embed_texts(calibration.RARE_QUERIES).mean(0) - embed_texts(calibration.GENERIC_QUERIES).mean(0)
    direction = RARE_WEIGHT * rare + BASELINE_WEIGHT * baseline + NONSENSE_WEIGHT * nonsense
    absent_scores = half.compute_scores(half.absent).amax(0) - embed_texts(half.absent) @ direction
    midpoint = float(absent_scores.quantile(1 - ABSENT_MATCH_FRACTION))
    return calibration.Preset(
        fingerprint=model.config.text.fingerprint,
        mean_cosine=calibration.measure_mean_cosine(half.images),
        sentence_noise=calibration.measure_noise(model, half.images, probes.with_word_count(MIN_SENTENCE_WORDS)),
        keyword_noise=keyword_noise,
        keyword_margin=(midpoint - keyword_noise.mean) / keyword_noise.std,
        keyword_direction=(direction / keyword_noise.std).round(decimals=4).tolist(),
    )


def format_fraction(flags: Sequence[bool] | np.ndarray) -> str:
    return f"{100 * np.mean(flags):.0f} % of {len(flags):,}" if len(flags) else "none"


def measure_confidence(half: ValHalf) -> dict[str, object]:
    """Measure how often the first hit is a match, in random directories of each size."""
    captions = {half.captions[name][0]: row for row, name in list(enumerate(half.names))[::10]}
    absent_kinds = {"absent things": half.absent, "nonsense": half.queries["nonsense"]}
    absent_kinds["absent sentences"] = half.queries["absent_sentences"]
    examples = ["shirt", "a shirt", "shoes", "dress", "hand"]
    texts = [*half.base_queries, *half.keyword_patterns, *captions, *examples, *sum(absent_kinds.values(), [])]  # noqa: RUF017
    confidences = half.compute_confidences(list(dict.fromkeys(texts)))
    positives_by_query = {query: half.find_positives(base) for query, base in half.base_queries.items()}
    positives_by_query |= {query: half.find_positives(query) for query in half.keyword_patterns}
    generator, metrics = np.random.default_rng(0), dict[str, object]()
    for size in DIRECTORY_SIZES:
        matches = defaultdict[str, list[bool]](list)
        for _ in range(DIRECTORY_COUNT if size < HALF_SIZE else 1):
            rows = generator.choice(len(half.names), size, replace=False)
            is_match = {text: values[rows].max() >= MATCH_CONFIDENCE for text, values in confidences.items()}
            for query, mask in positives_by_query.items():
                ranked = mask[rows[np.argsort(-confidences[query][rows])]]
                if ranked[0]:
                    matches["first hit correct"].append(is_match[query])
                if ranked[:10].sum() > 5:
                    matches["most of ten hits correct"].append(is_match[query])
                if query in half.keyword_patterns and not ranked.any():
                    matches["everyday things that no caption names"].append(is_match[query])
            for kind, queries in (absent_kinds | {query: [query] for query in examples}).items():
                matches[kind] += [is_match[query] for query in queries]
        metrics[f"{size} images"] = {kind: format_fraction(flags) for kind, flags in matches.items()}
    metrics["captions with their image"] = format_fraction(
        [confidences[caption][row] >= MATCH_CONFIDENCE for caption, row in captions.items()]
    )
    changes = [
        np.abs(confidences[form(noun)] - confidences[noun])[np.argsort(-confidences[noun])[:10]].mean()
        for noun in half.queries["nouns"]
        for form in (add_article, to_plural)
    ]
    metrics["change of ten hits with an article or a plural"] = {"mean": np.mean(changes), "max": np.max(changes)}
    return metrics


def measure_negatives(half: ValHalf) -> dict[str, str]:
    """Measure how many hits have a caption that names the negative query."""
    flags = defaultdict[str, list[bool]](list)
    for text, negative in NEGATIVE_PAIRS:
        names = np.array(half.names)
        positives, negatives = (set(names[half.find_positives(query)]) for query in (text, negative))
        hits = half.searcher.search(text, HALF_SIZE, unwanted=negative)
        for kind, values in {
            "ten hits without --not": [hit["image"] in negatives for hit in half.searcher.search(text)],
            "ten hits with --not": [hit["image"] in negatives for hit in hits[:10]],
            "images of both that match": [
                hit["confidence"] >= MATCH_CONFIDENCE for hit in hits if hit["image"] in positives & negatives
            ],
        }.items():
            flags[kind] += values
            flags[f"{kind}: dog, not water"] += values if (text, negative) == NEGATIVE_PAIRS[0] else []
    return {kind: format_fraction(values) for kind, values in flags.items()}


def measure_boxes(half: ValHalf) -> dict[str, str]:
    """Measure how often a correct hit's box and one of DETR's boxes of that class overlap by half of the smaller."""
    names = half.listed_names[:DETR_IMAGE_COUNT]
    detected = ImageReader(half.extract_images(names, "detr-", detector="detr", settings={"short_side": 448})).read(
        names, ("features", "boxes", "classes", "confidences")
    )
    flags = defaultdict[str, list[bool]](list)
    for query, coco_class in COCO_CLASSES.items():
        positive_names = set(np.array(half.names)[half.find_positives(query)]).intersection(names)
        for hit in half.searcher.search(query, HALF_SIZE, min_confidence=MATCH_CONFIDENCE):
            if hit["image"] not in positive_names:
                continue
            row = names.index(hit["image"])
            is_reference = (detected.classes[row] == coco_class) & (detected.confidences[row] > DETR_MIN_CONFIDENCE)
            if not len(references := detected.boxes[row][is_reference]):
                continue
            group = {18: "dogs", 1: "people"}.get(coco_class, "other things")
            flags["has a box"].append(hit["box"] is not None)
            if hit["box"]:
                box = np.array(hit["box"])
                intersection_sizes = np.minimum(box[2:], references[:, 2:]) - np.maximum(box[:2], references[:, :2])
                areas = np.minimum((box[2:] - box[:2]).prod(), (references[:, 2:] - references[:, :2]).prod(1))
                for kind in ("box on the thing", f"box on the thing: {group}"):
                    flags[kind].append((intersection_sizes.clip(0).prod(1) / areas).max() >= 0.5)
    return {kind: format_fraction(values) for kind, values in flags.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr8k", type=Path, help="the directory with images/, the captions and the split lists")
    parser.add_argument("work_directory", type=Path, help="the directory for the stores")
    parser.add_argument("--fit", action="store_true", help="write the preset instead of measuring it")
    options = parser.parse_args()
    half = ValHalf(options.flickr8k, options.work_directory, "tuning" if options.fit else "report")
    if options.fit:
        calibration.PRESET_PATH.write_text(fit_preset(half).model_dump_json() + "\n")
        return
    for measure in (measure_confidence, measure_negatives, measure_boxes):
        print(json.dumps(measure(half), indent=1), flush=True)


if __name__ == "__main__":
    main()
