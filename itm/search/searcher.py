"""The `Searcher`, which the commands, the search page and `itm.load` use to query a model and a store."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import numpy as np
import torch

from itm.errors import ItmError
from itm.manifests.name_matching import is_image_name
from itm.match import Encoded
from itm.patterns import Patterns
from itm.progress import create_progress_bar
from itm.runs.model import Model
from itm.runs.scorer import require_finite
from itm.search.cache import EncodingCache
from itm.search.calibration import REFERENCE_IMAGE_COUNT, measure_calibration
from itm.search.confidence import Calibration
from itm.search.explanation import PairExplanation, explain_pair
from itm.search.filtered_collection import FilteredCollection
from itm.search.gallery import CACHE_CHUNK_SIZE, SCORE_BATCH_SIZE, get_retrieval_vectors
from itm.search.hits import CaptionHit, HitLists, Hits, ImageHit
from itm.search.image_hits import build_image_hits
from itm.search.name_filter import NO_FILTER, NameFilter
from itm.search.queries import ImageLike, QueryReader, QueryText, to_caption_batch
from itm.search.score_fusion import QueryPart


class SearchOptions(TypedDict, total=False):
    like: ImageLike | None  # An image that the hits should also resemble.
    unwanted: str | Iterable[str]  # Negative texts. An image that matches one gets a low confidence.
    within: Patterns  # Only the images whose names match one of these patterns are returned.
    exclude: Patterns  # The images whose names match one of these patterns are never returned.
    offset: int  # The number of hits to skip, for pagination.


class Searcher:
    """Scores, searches and explains, in one thread at a time. Each result reflects the current state of the store.

    `update_store` is called before each query, and may write the store. With `force=True` it must not defer its work.
    The images that `name_filter` rejects are never returned.
    """

    def __init__(
        self,
        model: Model,
        store: str | Path | None = None,
        image_directory: str | Path | None = None,
        update_store: Callable[..., object] = lambda force=False: None,
        name_filter: NameFilter = NO_FILTER,
    ) -> None:
        self.model, self.scorer, self.update_store = model, model.scorer, update_store
        self.hardware = model.hardware.with_evaluation_precision()
        if store is None:
            with suppress(ItmError):  # Only a search requires a store.
                store = model.find_training_store()
        self._cache, self._image_directory, self._storeless_reader = (
            EncodingCache(model),
            image_directory,
            QueryReader(model, None),
        )
        self._name_filter = name_filter
        self._collection = (
            None if store is None else FilteredCollection(self._cache, store, image_directory, name_filter)
        )

    @property
    def collection(self) -> FilteredCollection:
        if self._collection is None or self._collection.dataset.has_changed():
            # `find_training_store` raises an error that explains why the model has no store.
            store = self._collection.dataset.path if self._collection else self.model.find_training_store()
            self._collection = FilteredCollection(self._cache, store, self._image_directory, self._name_filter)
        return self._collection

    @property
    def queries(self) -> QueryReader:
        return self.collection.queries if self._collection else self._storeless_reader

    @overload
    def search(
        self,
        text: ImageLike,
        top: int = ...,
        shortlist: int | None = ...,
        min_confidence: float = ...,
        **options: Unpack[SearchOptions],
    ) -> Hits[ImageHit]: ...

    @overload
    def search(
        self,
        text: list[Any] | tuple[Any, ...],
        top: int = ...,
        shortlist: int | None = ...,
        min_confidence: float = ...,
        **options: Unpack[SearchOptions],
    ) -> HitLists: ...

    def search(
        self, text: Any, top: int = 10, shortlist: int | None = None, min_confidence: float = 0, **options: Any
    ) -> Hits[ImageHit] | HitLists:
        """Return the `top` stored images for `text`, which is a text or an image, in descending order of score.

        A list of queries returns a list of results. `SearchOptions` describes `options`.
        """
        queries, like = _to_query_list(text), options.pop("like", None)
        texts = [query for query in queries if _is_text_query(query)]
        if like is not None and len(texts) < len(queries):
            raise ItmError(
                "`like` is given, so each query must be a text, but one is an image. Give a text, or omit `like`."
            )
        text_hits = iter(self.search_texts(texts, top, shortlist, min_confidence, like=like, **options))
        hit_lists = [
            next(text_hits)
            if _is_text_query(query)
            else self.search_like(query, top, min_confidence, shortlist=shortlist, **options)
            for query in queries
        ]
        return hit_lists[0] if isinstance(text, ImageLike) else HitLists(hit_lists)

    def search_texts(
        self,
        texts: Sequence[str],
        top: int = 10,
        shortlist: int | None = None,
        min_confidence: float = 0,
        *,
        like: ImageLike | None = None,
        unwanted: str | Iterable[str] = (),
        within: Patterns = (),
        exclude: Patterns = (),
        offset: int = 0,
    ) -> list[Hits[ImageHit]]:
        """Return the hits of each of `texts`. Unlike `search`, this never interprets a text as a file name."""
        _check_limits(top, shortlist, min_confidence, offset)
        name_filter, unwanted = NameFilter.from_patterns(within, exclude), _to_query_list(unwanted)

        def iter_hits(collection: FilteredCollection) -> Iterator[Hits[ImageHit]]:
            like_image = None if like is None else collection.queries.read_image(like)
            allowed_mask, negatives = (
                collection.get_image_mask(name_filter, like_image),
                self._build_negative_parts(collection, unwanted),
            )
            other_parts = [
                *negatives.values(),
                *([QueryPart(self.scorer.encode(like_image.features), uses_cosine=True)] if like_image else []),
            ]
            with create_progress_bar("Queries", len(texts), "queries") as bar:
                for start in range(0, len(texts), SCORE_BATCH_SIZE):
                    for query_text in collection.queries.read_user_texts(texts[start : start + SCORE_BATCH_SIZE]):
                        query = self._build_text_part(query_text, collection.calibration)
                        ranking = collection.image_gallery.rank_rows(
                            [query, *other_parts], top, shortlist, allowed_mask, offset
                        )
                        hits = build_image_hits(
                            collection, ranking, query, negatives, min_confidence, query_text.is_truncated
                        )
                        yield Hits(hits, query_text.text, query_text.is_truncated)
                        bar.update()

        return self._search_images(lambda collection: list(iter_hits(collection))) if texts else []

    def search_like(
        self,
        photo: ImageLike,
        top: int = 10,
        min_confidence: float = 0,
        *,
        shortlist: int | None = None,
        unwanted: str | Iterable[str] = (),
        within: Patterns = (),
        exclude: Patterns = (),
        offset: int = 0,
    ) -> Hits[ImageHit]:
        """Return the other stored images that are similar to `photo`. A score is the cosine of two images' vectors."""
        _check_limits(top, shortlist, min_confidence, offset)
        name_filter, unwanted = NameFilter.from_patterns(within, exclude), _to_query_list(unwanted)

        def find_hits(collection: FilteredCollection) -> list[Hits[ImageHit]]:
            image, negatives = collection.queries.read_image(photo), self._build_negative_parts(collection, unwanted)
            allowed_mask = collection.get_image_mask(name_filter, image)
            query = QueryPart(
                self.scorer.encode(image.features), collection.calibration.similarity_scale, uses_cosine=True
            )
            ranking = collection.image_gallery.rank_rows(
                [query, *negatives.values()], top, shortlist, allowed_mask, offset
            )
            return [Hits(build_image_hits(collection, ranking, query, negatives, min_confidence), image.label or "")]

        return self._search_images(find_hits)[0]

    def search_captions(
        self,
        photo: ImageLike,
        top: int = 10,
        shortlist: int | None = None,
        min_confidence: float = 0,
        *,
        within: Patterns = (),
        exclude: Patterns = (),
        offset: int = 0,
    ) -> Hits[CaptionHit]:
        """Return the `top` stored captions for the image `photo`. A caption of several images is listed once."""
        _check_limits(top, shortlist, min_confidence, offset)
        name_filter = NameFilter.from_patterns(within, exclude)

        def find_hits(collection: FilteredCollection) -> Hits[CaptionHit]:
            image, gallery = collection.queries.read_image(photo), collection.caption_gallery
            allowed_mask = collection.get_caption_mask(name_filter)
            query = self.scorer.encode(image.features)
            hits = Hits[CaptionHit](query=image.label or "", hit_type=CaptionHit)
            ranking = gallery.rank_rows([QueryPart(query)], top, shortlist, allowed_mask, offset)
            # All hits use the scale of the best caption, so that the confidence decreases with the rank.
            first_page = gallery.rank_rows([QueryPart(query)], top, shortlist, allowed_mask) if offset else ranking
            best_row, _ = first_page[0]
            [best_caption] = collection.queries.read_texts([gallery.names[best_row]])
            scale = self._build_text_part(best_caption, self.get_calibration(query)).scale
            for row, score in ranking:
                if (confidence := scale(score)) >= min_confidence:
                    images = collection.list_described_images(text := gallery.names[row], name_filter)
                    path = collection.get_absolute_path(images[0]) if collection.queries.has_images else None
                    hits.append(
                        CaptionHit(caption=text, score=score, confidence=confidence, describes=images, path=path)
                    )
            return hits

        return self._run_on_current_store(find_hits)

    def get_calibration(self, images: Encoded) -> Calibration:
        """Return the calibration of the confidence. Without a store of images, `images` are the reference images."""
        if self.queries.has_images:
            return self.collection.calibration
        return measure_calibration(self.model, self.queries.read_caption_batch, images[:REFERENCE_IMAGE_COUNT])

    def _build_text_part(self, query_text: QueryText, calibration: Calibration, is_negative: bool = False) -> QueryPart:
        encoded = self.scorer.encode(features := to_caption_batch([query_text]))
        scale = calibration.compute_scale(self.scorer, features, encoded)
        return QueryPart(encoded, scale.to_negative() if is_negative else scale, is_negative=is_negative)

    def _build_negative_parts(self, collection: FilteredCollection, texts: Sequence[str]) -> dict[str, QueryPart]:
        query_texts = collection.queries.read_user_texts(list(dict.fromkeys(texts))) if texts else []
        return {
            query.text: self._build_text_part(query, collection.calibration, is_negative=True) for query in query_texts
        }

    def _search_images(self, search: Callable[[FilteredCollection], list[Hits[ImageHit]]]) -> list[Hits[ImageHit]]:
        """Run `search`. If the file of a hit was deleted or changed since a throttled update, update and repeat it."""
        hit_lists = self._run_on_current_store(search)
        if self._collection and any(hit["path"] is None for hits in hit_lists for hit in hits):
            self.update_store(force=True)
            if self._collection.dataset.has_changed():
                return self._run_on_current_store(search)
        return hit_lists

    @torch.inference_mode()
    def score(self, photos: ImageLike | Iterable[ImageLike], sentences: str | Iterable[str]) -> np.ndarray:
        """Return the scores [len(photos), len(sentences)] of every image in `photos` with every text in `sentences`."""
        sources, texts = _to_query_list(photos), _to_query_list(sentences)
        scores, chunks = torch.zeros(len(sources), len(texts)), list(self._iter_encoded_texts(texts))
        for score_rows, images in zip(scores.split(SCORE_BATCH_SIZE), self._iter_encoded_images(sources), strict=False):
            for block, captions in zip(score_rows.split(CACHE_CHUNK_SIZE, dim=1), chunks, strict=False):
                block.copy_(self.scorer.score_all_pairs(images, captions))
        return require_finite(scores).numpy()

    def explain(self, photo: ImageLike, caption: str) -> PairExplanation:
        """Explain the score of `photo` with `caption`: each word's attention, and each matcher's weights and paths."""
        self.update_store()
        return explain_pair(self.queries, self.queries.read_image(photo), caption, self.get_calibration)

    @property
    def images(self) -> list[str]:
        """The names of the stored images, in the order of `embed_images()`."""
        return self._run_on_current_store(
            lambda collection: list(filter(collection.image_files.is_selected, collection.image_gallery.names))
        )

    def embed_images(self, photos: ImageLike | Iterable[ImageLike] | None = None) -> np.ndarray:
        """Return the vectors [N, K] of `photos`, by default of all stored images.

        Their dot products with the vectors of `embed_texts` select the shortlists.
        """
        if photos is None:
            return np.concatenate([vectors for _, vectors in self.iter_stored_embeddings()])
        return self._concatenate_embeddings(self._iter_encoded_images(_to_query_list(photos)))

    def embed_texts(self, texts: str | Iterable[str]) -> np.ndarray:
        """Return the vectors [N, K] of `texts`."""
        return self._concatenate_embeddings(self._iter_encoded_texts(_to_query_list(texts)))

    def iter_stored_embeddings(self) -> Iterator[tuple[Sequence[str], np.ndarray]]:
        """Yield the names and the vectors of the stored images, one cache chunk at a time."""
        # This raises if the model has no vectors.
        self.embed_images(
            self._run_on_current_store(
                lambda collection: collection.queries.read_stored_image(collection.image_files.names[0])
            )
        )
        collection = self.collection
        gallery = collection.image_gallery
        for chunk in gallery.chunks:
            if rows := [
                row for row, name in enumerate(chunk.names, chunk.start) if collection.image_files.is_selected(name)
            ]:
                yield [gallery.names[row] for row in rows], gallery.read_exact_vectors(rows).numpy()

    def _concatenate_embeddings(self, batches: Iterable[Encoded]) -> np.ndarray:
        vectors = []
        for encoded in batches:
            if encoded.coarse is None:
                raise ItmError(
                    f"{self.model.path} scores an image and a text only jointly, so it has no vectors. "
                    "Use a matcher that returns `Encoded.coarse`, any `fast` run, or a dual encoder's store."
                )
            vectors.append(get_retrieval_vectors(encoded).numpy())
        if not vectors:
            raise ItmError("The list to embed is empty. Give at least one text or image.")
        return np.concatenate(vectors)

    def _iter_encoded_texts(self, texts: Sequence[str]) -> Iterator[Encoded]:
        for start in range(0, len(texts), CACHE_CHUNK_SIZE):
            query_texts = self.queries.read_user_texts(texts[start : start + CACHE_CHUNK_SIZE])
            yield self.scorer.encode(to_caption_batch(query_texts))

    def _iter_encoded_images(self, sources: Sequence[ImageLike]) -> Iterator[Encoded]:
        self.update_store()
        for start in range(0, len(sources), SCORE_BATCH_SIZE):
            batch = sources[start : start + SCORE_BATCH_SIZE]
            yield self.scorer.encode_all((self.queries.read_image(source).features for source in batch), len(batch))

    def _run_on_current_store[T](self, function: Callable[[FilteredCollection], T]) -> T:
        """Call `function` with the current collection.

        If it fails after a concurrent write to the store, which may have deleted a file, retry it once.
        """
        self.update_store()
        collection = self.collection
        try:
            return function(collection)
        except ItmError:
            if not collection.dataset.has_changed():
                raise
            return function(self.collection)


def _to_query_list(value: Any) -> list[Any]:
    queries = [value] if isinstance(value, ImageLike) or not isinstance(value, Iterable) else list(value)
    for query in queries:
        if not isinstance(query, ImageLike):
            raise ItmError(f"A query must be a string, a path, bytes or a Pillow image, got {query!r:.40}.")
    return queries


def _is_text_query(query: ImageLike) -> bool:
    return isinstance(query, str) and not is_image_name(query)


def _check_limits(top: int, shortlist: int | None, min_confidence: float, offset: int) -> None:
    for name, value, minimum in (("top", top, 1), ("shortlist", shortlist or 0, 0), ("offset", offset, 0)):
        if value < minimum:
            raise ItmError(f"{name} must be at least {minimum}, got {value}.")
    if not 0 <= min_confidence <= 1:
        raise ItmError(f"min_confidence must be in [0, 1], got {min_confidence}.")
