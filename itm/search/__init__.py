"""Scores, search, confidences and explanations from a loaded model."""

from itm.search.collection import cache_caption_encodings
from itm.search.explanation import PairExplanation
from itm.search.hits import CaptionHit, HitLists, Hits, ImageHit
from itm.search.image_files import ImageFiles
from itm.search.queries import QueryImage
from itm.search.searcher import Searcher

__all__ = [
    "CaptionHit",
    "HitLists",
    "Hits",
    "ImageFiles",
    "ImageHit",
    "PairExplanation",
    "QueryImage",
    "Searcher",
    "cache_caption_encodings",
]
