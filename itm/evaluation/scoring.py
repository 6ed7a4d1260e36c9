"""Compute the score matrix of a split, for one model or an ensemble, on all pairs or on shortlists."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.evaluation.relevance import Fold, Relevance
from itm.evaluation.rescoring import estimate_rounding_error, rescore_close_pairs
from itm.evaluation.shortlist import select_shortlisted_pairs
from itm.match import CaptionBatch, Encoded
from itm.match.execution.blocks import cast_for_autocast
from itm.match.score.query_length import MAX_KEYWORD_WORDS
from itm.match.score.weighted_sum import WeightedSum
from itm.prefetch import prefetch
from itm.progress import create_progress_bar
from itm.runs.features import ENCODE_BATCH_SIZE, FeatureReader
from itm.runs.scorer import Scorer, require_finite
from itm.store.dataset import Split

MIN_HALF_PRECISION_PAIRS = 100_000  # With fewer, the trial and the second pass cost more than half precision saves.
MIN_HALF_PRECISION_DIM = 256  # Converting shorter vectors costs as much as half precision saves.
TRIAL_IMAGE_COUNT = 32  # Half precision is tried on this many images, with one caption each.
MIN_COMPILED_PAIRS = 40_000_000  # Compiling takes about as long as it saves on this many pairs.
MAX_CACHED_ENCODINGS = 20_000  # The limit on 3 × images + captions, summed over the members of an ensemble.


class SplitScorer:
    """Scores one split with one model. The encoded images stay in memory, and the captions are streamed by length."""

    def __init__(
        self,
        model: WeightedSum,
        reader: FeatureReader,
        split: Split,
        device_config: DeviceConfig,
        process_group: ProcessGroup,
        needs_exact_ranking: bool = False,
    ) -> None:
        """Prepare to score `split`. With `needs_exact_ranking`, no first pass runs in half precision."""
        self.model, self.reader, self.split = model, reader, split
        self.device_config, self.process_group = device_config, process_group
        self.needs_exact_ranking = needs_exact_ranking or split.has_groups  # mAP depends on every positive's rank.
        self.pair_count = len(split.images) * len(split.captions)
        self.scorer = Scorer(model, device_config, process_group, self.pair_count >= MIN_COMPILED_PAIRS)
        lengths = torch.tensor([reader.get_token_count(text) for text in split.captions])
        self.column_chunks = lengths.argsort(stable=True).split(ENCODE_BATCH_SIZE)
        self.caches_encodings = False
        self._images: Encoded | None = None
        self._captions: list[Encoded] | None = None

    def encode_images(self) -> Encoded:
        names, images = self.split.images, self._images
        if images is None:
            name_chunks = (
                names[start : start + ENCODE_BATCH_SIZE] for start in range(0, len(names), ENCODE_BATCH_SIZE)
            )
            images = self.scorer.encode_all(prefetch(self.reader.read_images, name_chunks, 1, 1), len(names))
            self._images = images if self.caches_encodings else None
        return images

    def iter_caption_chunks(self) -> Iterator[tuple[Tensor, Encoded]]:
        """Yield the columns and the encoded captions of each chunk."""
        if self._captions is None:
            texts = ([self.split.captions[column] for column in columns.tolist()] for columns in self.column_chunks)
            batches = prefetch(self.reader.read_captions, texts, 1, 1)
            if self.split.has_classes:  # Class names of all lengths compete, so all are scored as keywords.
                batches = (batch.with_word_count(MAX_KEYWORD_WORDS) for batch in batches)
            captions = map(self.scorer.encode, batches)
            if not self.caches_encodings:
                return zip(self.column_chunks, captions, strict=True)
            self._captions = list(captions)
        return zip(self.column_chunks, self._captions, strict=True)

    def has_coarse_score(self) -> bool:
        """Return whether the model has a coarse score, which a shortlist requires."""
        return self.scorer.encode(self.reader.read_images(self.split.images[:1])).coarse is not None

    @cached_property
    def rounding_error(self) -> float | None:
        """The error of a first pass in half precision, or None if that pass is not allowed or saves no time."""
        is_cheap = self.model.coarse_is_score or self.pair_count <= MIN_HALF_PRECISION_PAIRS
        is_allowed = self.device_config.is_mixed_precision and self.device_config.is_automatic
        if is_cheap or self.needs_exact_ranking or not is_allowed:
            return None
        return self.process_group.run_on_main_process(self._measure_rounding_error)

    @torch.inference_mode()
    def _measure_rounding_error(self) -> float | None:
        split, scorer = self.split, Scorer(self.model, self.device_config)
        rows = np.linspace(0, len(split.images) - 1, min(TRIAL_IMAGE_COUNT, len(split.images)), dtype=int)
        columns = np.unique(split.caption_image_indices, return_index=True)[1][rows]
        images = scorer.encode(self.reader.read_images([split.images[row] for row in rows]))
        if images.max_part_dim < MIN_HALF_PRECISION_DIM:
            return None
        captions = scorer.encode(self.reader.read_captions([split.captions[column] for column in columns]))
        exact_scores = scorer.score_all_pairs(images, captions)
        if estimate_rounding_error(exact_scores.to(self.device_config.dtype).float(), exact_scores) is None:
            return None  # Rounding the output alone is already too coarse.
        return estimate_rounding_error(scorer.score_all_pairs(images, captions, half=True), exact_scores)

    def add_coarse_scores(self, total: Tensor) -> Tensor:
        """Add the coarse scores to `total` [I, C], in place."""
        images = self.encode_images()
        for columns, captions in self.iter_caption_chunks():
            total.index_add_(1, columns, self.scorer.compute_coarse_scores(images, captions))
        return total

    def score_all_pairs(self, half: bool = False) -> Tensor:
        """Compute the scores [I, C]. With `half`, use half precision even if it was not requested."""
        scores, images = torch.empty(len(self.split.images), len(self.split.captions)), self.encode_images()
        with (self.device_config if half else self.device_config.with_evaluation_precision()).autocast():
            images = cast_for_autocast(images)
        with create_progress_bar("Scoring", scores.numel(), "pairs") as bar:
            for columns, captions in self.iter_caption_chunks():
                scores[:, columns] = self.scorer.score_all_pairs(images, captions, half)
                bar.update(len(images) * len(columns))
        return scores

    def score_listed_pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Compute the scores [P] of the pairs at `rows` [P] and `columns` [P]."""
        scores, images = torch.empty(len(rows)), self.encode_images()
        chunk_indices = torch.empty(len(self.split.captions), dtype=torch.long)
        with create_progress_bar("Scoring", len(rows), "pairs") as bar:
            for chunk, captions in self.iter_caption_chunks():
                chunk_indices.fill_(-1)[chunk] = torch.arange(len(chunk))
                if len(pairs := (chunk_indices[columns] >= 0).nonzero()[:, 0]):
                    caption_indices = chunk_indices[columns[pairs]]
                    scores[pairs] = self.scorer.score_listed_pairs(images, captions, rows[pairs], caption_indices)
                    bar.update(len(pairs))
        return scores

    def score_texts(self, texts: CaptionBatch) -> Tensor:
        """Compute the scores [I, K] of the split's images with `texts`, which need not be its captions."""
        return require_finite(self.scorer.score_all_pairs(self.encode_images(), self.scorer.encode(texts)))


class ScoreMatrix:
    """The mean of the scores of `members`, for recalls within `folds`, or by default within the full split.

    Unlike in a `WeightedSum`, the members may read different features, and each one's matrix is measured too.
    Under torchrun, the processes' sums may differ by rounding, so the main process selects the pairs to score.
    """

    def __init__(
        self,
        members: Sequence[SplitScorer],
        relevance: Relevance,
        folds: Sequence[Fold] = (),
        caches_encodings: bool = True,
    ) -> None:
        self.members, self.relevance, self.folds = members, relevance, folds or relevance.build_folds(1)
        self.split, self.process_group = members[0].split, members[0].process_group
        encoding_count = len(members) * (3 * len(self.split.images) + len(self.split.captions))
        for member in members:
            member.caches_encodings = caches_encodings and encoding_count <= MAX_CACHED_ENCODINGS

    @torch.inference_mode()
    def compute_scores(
        self, shortlist: int | None = None, callback: Callable[[Tensor], object] | None = None
    ) -> Tensor:
        """Compute the scores [I, C]. If there are several members, `callback` receives the matrix of each."""
        callback = callback if len(self.members) > 1 else None
        if not shortlist or all(member.model.coarse_is_score for member in self.members):
            return self.relevance.tie_duplicates(self._score_all_pairs(callback))
        if callback:
            for member in self.members:  # Each selects its own shortlist.
                callback(
                    ScoreMatrix([member], self.relevance, self.folds, member.caches_encodings).compute_scores(shortlist)
                )
        return self.relevance.tie_duplicates(self._score_shortlists(shortlist))

    def _score_all_pairs(self, callback: Callable[[Tensor], object] | None) -> Tensor:
        total, errors = None, []
        for member in self.members:
            scores = member.score_all_pairs(half=member.rounding_error is not None)
            if member.rounding_error is not None:
                errors.append(self._rescore_close_pairs(scores, member.score_listed_pairs, member.rounding_error))
            if callback:
                callback(self.relevance.tie_duplicates(scores))
            total = scores if total is None else total.add_(scores)
            del scores
        assert total is not None
        if len(self.members) > 1:
            total /= len(self.members)
            if errors:
                mean_error = sum(errors) / len(self.members)
                self._rescore_close_pairs(total, lambda *pairs: self._score_by_member(*pairs).mean(0), mean_error)
        return total

    def _rescore_close_pairs(
        self, scores: Tensor, score_exactly: Callable[[Tensor, Tensor], Tensor], error: float
    ) -> float:
        return rescore_close_pairs(scores, self.relevance, self.folds, score_exactly, error, self.process_group)

    def _score_by_member(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Compute the scores [members, P] of the pairs at `rows` [P] and `columns` [P]."""
        return torch.stack([member.score_listed_pairs(rows, columns) for member in self.members])

    def _score_shortlists(self, length: int) -> Tensor:
        """Score each query's `length` best pairs. The other pairs rank below them, in their coarse order."""
        scores = torch.zeros(len(self.split.images), len(self.split.captions))
        for member in self.members:
            member.add_coarse_scores(scores)
        rows, columns = self.process_group.run_on_main_process(
            lambda: select_shortlisted_pairs(scores, self.relevance, self.folds, length)
        )
        member_scores = self._score_by_member(rows, columns)
        scores += member_scores.min() - 1 - scores.max()
        return scores.index_put_((rows, columns), member_scores.mean(0))
