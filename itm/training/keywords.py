"""Trains the keyword terms on the words and word pairs of the captions.

Only the query is adapted. Search can therefore read the images' embeddings and regions from the store.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from itm.errors import ItmError
from itm.evaluation.keywords import Keywords, select_frequent_keywords
from itm.match import CaptionBatch, Encoded, Loss, LossContext
from itm.match.alignment import compute_max_cosines
from itm.match.functional import l2_normalize
from itm.match.losses import MASK_VALUE
from itm.match.score.dual import QueryAdapter, compute_rbf_kernel, normalize_pooled
from itm.match.score.query_length import MAX_KEYWORD_WORDS
from itm.match.score.weighted_sum import WeightedSum
from itm.progress import log
from itm.runs.encoders import Encoders
from itm.runs.features import FeatureReader
from itm.runs.training_data import subsample_uniformly
from itm.store.dataset import Split
from itm.training.adapters import compute_whitening_matrix, train_updates
from itm.training.positive_pairs import find_sample_ids, select_sentences

TRAINING_KEYWORD_COUNT, VAL_KEYWORD_COUNT = 1000, 256
MAX_TRAINING_IMAGES = 8192
BATCH_IMAGE_COUNT, BATCH_KEYWORD_COUNT = 256, 400
BANDWIDTH_FRACTION = 0.2  # Of the median squared distance between two keywords.
UPDATE_NORM, RIDGE = 0.012, 0.01  # UPDATE_NORM is the norm of one Adam step on one keyword.


@dataclass(frozen=True)
class KeywordTask:
    split: Split
    keywords: Keywords
    texts: CaptionBatch  # The keywords' features.

    def compute_losses(self, scores: Tensor) -> Tensor:
        """Map `scores` [I, K] to each image's cross-entropy [I] against negative images, at the best logit scale."""
        positive_mask, centered = self.keywords.positive_mask, scores - scores.mean(0)
        standardized = centered / (centered.std() + 1e-12)
        (rows, columns), negative_scores = (
            positive_mask.nonzero(as_tuple=True),
            standardized.masked_fill(positive_mask, MASK_VALUE),
        )

        def compute_at_scale(logit_scale: float) -> Tensor:
            negative_logsumexp = (logit_scale * negative_scores).logsumexp(0)[columns]
            pair_losses = (
                F.softplus(negative_logsumexp - logit_scale * standardized[rows, columns]) / columns.bincount()[columns]
            )
            return torch.zeros(len(positive_mask)).index_add(0, rows, pair_losses)

        return min((compute_at_scale(2 ** (n / 4)) for n in range(-2, 13)), key=lambda losses: float(losses.sum()))


KeywordTasks = tuple[KeywordTask | None, KeywordTask | None]  # Of `train` and of `val`.


def select_training_keywords(training: Split) -> tuple[Split, Keywords]:
    split = subsample_uniformly(training, MAX_TRAINING_IMAGES)
    return split, select_frequent_keywords(split, TRAINING_KEYWORD_COUNT, min_image_count=2)


def build_keyword_tasks(training: Split, val: Split, encoders: Encoders, reader: FeatureReader) -> KeywordTasks:
    """Build the tasks of `training` and `val`. Up to half of the latter's keywords are unseen, as queries can be."""
    split, learned = select_training_keywords(training)
    val_keywords = select_frequent_keywords(val, 100 * VAL_KEYWORD_COUNT, min_image_count=1)
    unseen = val_keywords.find_unseen_words(learned)[: VAL_KEYWORD_COUNT // 2]
    frequent_texts = select_frequent_keywords(val, VAL_KEYWORD_COUNT // 2, min_image_count=1).texts
    selected = val_keywords.take(
        sorted({*unseen, *(n for n, text in enumerate(val_keywords.texts) if text in frequent_texts)})
    )
    return _build_task(split, learned, encoders, reader), _build_task(val, selected, encoders, reader)


def _build_task(split: Split, keywords: Keywords, encoders: Encoders, reader: FeatureReader) -> KeywordTask | None:
    """Return None if there are fewer than two `keywords`, or the text encoder is unavailable."""
    if len(keywords.texts) < 2:
        return None
    try:
        return KeywordTask(
            split, keywords, encoders.encode_keywords(keywords.texts, reader).with_word_count(MAX_KEYWORD_WORDS)
        )
    except ItmError as error:
        log.warning(f"Keywords cannot be trained without the text encoder. {error}")
        return None


class _QueryUpdate:
    """New keywords of a query adapter. Their weights are P V, where P whitens the keywords' RBF kernel matrix.

    They are orthogonal to the unit vector `fixed_direction`, if it is given.
    """

    def __init__(self, adapter: QueryAdapter, keywords: Tensor, fixed_direction: Tensor | None) -> None:
        self.adapter, self.keywords, self.fixed_direction = adapter, keywords, fixed_direction
        distance = (torch.pdist(keywords.cpu()).square().median() / 2).clamp_min(1e-6).item()
        self.bandwidth = keywords.new_full((len(keywords),), BANDWIDTH_FRACTION * distance)
        self.whitener = compute_whitening_matrix(compute_rbf_kernel(keywords, keywords, self.bandwidth), RIDGE)
        self.learned, self.rate = torch.zeros_like(keywords).requires_grad_(), UPDATE_NORM / keywords.shape[1] ** 0.5

    @torch.no_grad()
    def prepare(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return self.adapter(t), compute_rbf_kernel(t, self.keywords, self.bandwidth) @ self.whitener

    def __call__(self, prepared: tuple[Tensor, Tensor], rows: Tensor | slice) -> Tensor:
        initial_outputs, whitened = prepared
        return initial_outputs[rows] + self._project_out(whitened[rows] @ self.learned)

    def _project_out(self, change: Tensor) -> Tensor:
        return (
            change
            if self.fixed_direction is None
            else change - (change @ self.fixed_direction)[:, None] * self.fixed_direction
        )

    def apply(self, learned: Tensor) -> None:
        new = {
            "keywords": self.keywords,
            "bandwidth": self.bandwidth,
            "weight": self._project_out(self.whitener @ learned),
        }
        for name, tensor in new.items():
            setattr(self.adapter, name, torch.cat([getattr(self.adapter, name), tensor]))


def train_keyword_terms(
    score: WeightedSum,
    loss: Loss,
    reader: FeatureReader,
    training: KeywordTask,
    val: KeywordTask,
    device: torch.device,
    train_split: Split,
) -> int:
    """Train the keyword terms of `score` on `training`, and return the step that was best on `val`.

    Class labels are mutually exclusive, so they are trained in both directions. Words of sentences only rank images.
    They keep their score with the mean image, which is the reference for confidences.
    """
    terms, positive_mask = (score.terms["keyword"], score.terms["region"]), training.keywords.positive_mask
    are_labels = training.split.has_classes or not select_sentences(training.split).captions

    def encode_split(split: Split) -> Encoded:
        batches = reader.iterate_image_batches(split.images, device)
        return Encoded.concatenate((terms[1].encode(batch, None) for batch in batches), len(split.images))

    images, val_images = encode_split(training.split), encode_split(val.split)
    sample = images[:: math.ceil(len(images) / BATCH_IMAGE_COUNT)]
    means = l2_normalize(sample.whole.mean(0)), l2_normalize(_get_unit_regions(sample).mean((0, 1)))
    texts, val_texts = (normalize_pooled(task.texts.to(device)) for task in (training, val))
    updates = [_QueryUpdate(term.query, texts, None if are_labels else x) for term, x in zip(terms, means, strict=True)]
    queries, val_queries = ([update.prepare(t) for update in updates] for t in (texts, val_texts))

    def compute_scores(images: Encoded, prepared: list[tuple[Tensor, Tensor]], columns: Tensor | slice) -> Tensor:
        global_queries, region_queries = (
            update(inputs, columns) for update, inputs in zip(updates, prepared, strict=True)
        )
        return (images.whole @ global_queries.T + compute_max_cosines(region_queries, _get_unit_regions(images)).T) / 2

    image_ids = find_sample_ids(training.split, train_split)[0]

    def apply_loss(scores: Tensor, weights: Tensor, mask: Tensor, ids: Tensor, images_are_queries: bool) -> Tensor:
        context = LossContext(ids, torch.full_like(ids, -1), images_are_queries, ids.new_zeros(()))
        return loss(scores, weights, mask, *([context] if loss.needs_context else []))

    def compute_batch_loss() -> Tensor:
        rows = torch.randperm(len(images))[:BATCH_IMAGE_COUNT]
        has_positive = positive_mask[rows].any(0)
        # The keywords that have a positive image in the batch come first.
        columns = (torch.rand(len(has_positive)) - has_positive.float()).argsort()[:BATCH_KEYWORD_COUNT]
        batch_scores, batch_mask = (
            compute_scores(images[rows], queries, columns.to(device)),
            positive_mask[rows][:, columns].to(device),
        )
        weights = batch_mask / batch_mask.sum(0).clamp_min(1)
        ids = image_ids[rows].to(device)[:, None].expand_as(batch_scores)
        total = apply_loss(batch_scores.T, weights.T, ~batch_mask.T, ids.T, images_are_queries=False)
        return total + (
            apply_loss(batch_scores, weights, ~batch_mask, ids, images_are_queries=True) if are_labels else 0
        )

    def compute_val_loss() -> float:
        chunks = (
            val_images[start : start + BATCH_IMAGE_COUNT] for start in range(0, len(val_images), BATCH_IMAGE_COUNT)
        )
        batch_scores = torch.cat([compute_scores(chunk, val_queries, slice(None)).cpu() for chunk in chunks])
        return float(val.compute_losses(batch_scores).sum()) if batch_scores.isfinite().all() else math.inf

    return train_updates(updates, compute_batch_loss, compute_val_loss, loss.parameters())


def _get_unit_regions(images: Encoded) -> Tensor:
    """Return the L2-normalized regions [I, R, E] of `images`."""
    assert images.weights is not None
    return images.parts * images.weights[..., None]
