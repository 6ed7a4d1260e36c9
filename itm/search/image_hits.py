"""Conversion of a ranking of images to hits, with their confidences, boxes and matched negative texts."""

from collections.abc import Mapping, Sequence
from itertools import batched

import torch

from itm.match import Encoded, ImageBatch
from itm.search.confidence import MATCH_CONFIDENCE
from itm.search.filtered_collection import FilteredCollection
from itm.search.gallery import SCORE_BATCH_SIZE, Ranking
from itm.search.hits import ImageHit
from itm.search.localization import select_regions
from itm.search.score_fusion import QueryPart

BoxAndSize = tuple[list[float] | None, list[int] | None]


def build_image_hits(
    collection: FilteredCollection,
    ranking: Ranking,
    query: QueryPart,
    negatives: Mapping[str, QueryPart],
    min_confidence: float,
    is_truncated: bool = False,
) -> list[ImageHit]:
    """Return the hits of `ranking` that have at least `min_confidence`. `negatives` are the parts by their texts."""
    confidences = {row: query.scale(score) for row, score in ranking}
    ranking = [(row, score) for row, score in ranking if confidences[row] >= min_confidence]
    match_rows = sorted(row for row, _ in ranking if confidences[row] >= MATCH_CONFIDENCE)
    boxes = {} if query.uses_cosine else _find_boxes(collection, query.encoded, match_rows)
    # An image that matches a negative text is never a match of the query.
    negatives_by_row = _find_negatives(
        collection, negatives, sorted({row for row, _ in ranking}.difference(match_rows))
    )
    hits = []
    for row, score in ranking:
        name, (box, size) = collection.image_gallery.names[row], boxes.get(row, (None, None))
        hits.append(
            ImageHit(
                image=name,
                score=score,
                confidence=confidences[row],
                path=collection.get_absolute_path(name),
                cut=is_truncated,
                box=box,
                size=size,
                unwanted=negatives_by_row.get(row, []),
            )
        )
    return hits


def _find_negatives(
    collection: FilteredCollection, negatives: Mapping[str, QueryPart], rows: Sequence[int]
) -> dict[int, list[str]]:
    """Return the texts of `negatives` that each of `rows` matches."""
    texts_by_row: dict[int, list[str]] = {}
    for text, part in negatives.items() if rows else ():
        for row, score in zip(rows, collection.image_gallery.compute_scores(part.encoded, rows).tolist(), strict=True):
            if part.scale(score) > MATCH_CONFIDENCE:
                texts_by_row.setdefault(row, []).append(text)
    return texts_by_row


@torch.inference_mode()
def _find_boxes(collection: FilteredCollection, text: Encoded, rows: Sequence[int]) -> dict[int, BoxAndSize]:
    """Return the box that shows `text` and the image size, for those of `rows` that have a reliable box."""
    boxes_by_row: dict[int, BoxAndSize] = {}
    if text.keyword_share is None or not text.keyword_share.any() or not collection.dataset.images.has_boxes:
        return boxes_by_row
    for batch_rows in batched(rows, SCORE_BATCH_SIZE):
        cosines = collection.scorer.model.compute_region_cosines(
            collection.image_gallery.read_encodings(batch_rows), text
        )
        if cosines is None:
            break
        images = collection.image_gallery.read_features([collection.image_gallery.names[row] for row in batch_rows])
        assert isinstance(images, ImageBatch) and images.boxes is not None and images.sizes is not None
        indices = select_regions(cosines, images.features, collection.model.config.inputs.pooled_width or 0)
        for row, index, boxes, size in zip(batch_rows, indices, images.boxes, images.sizes, strict=True):
            if index is not None:
                boxes_by_row[row] = boxes[index].tolist(), size.tolist()
    return boxes_by_row
