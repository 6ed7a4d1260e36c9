"""Normalize captions for tokenizers, and map character spans back to the original caption.

Unicode encodes é or 한 as one code point (NFC) or as several (NFD). macOS produces NFD, and models are trained on NFC.
"""

import unicodedata
from collections.abc import Iterable, Iterator

import numpy as np

Span = tuple[int, int]  # A character range, or (0, 0) for a token that covers no character.


def normalize_caption(caption: str, lower: bool = False) -> str:
    composed = unicodedata.normalize("NFC", caption)
    return composed.lower() if lower else composed


def map_spans_to_original(caption: str, spans: Iterable[Span], lower: bool = False) -> np.ndarray:
    """Map `spans` of the normalized `caption` to spans [T, 2] of the original `caption`."""
    if caption.isascii():
        return np.array(list(spans), np.int32).reshape(-1, 2)
    source_spans = [
        (start, stop)
        for start, stop in _iter_segment_spans(caption)
        for _ in normalize_caption(caption[start:stop], lower)
    ]
    mapped_spans = [
        (source_spans[start][0], source_spans[stop - 1][1]) if stop > start else (0, 0) for start, stop in spans
    ]
    return np.array(mapped_spans, np.int32).reshape(-1, 2)


def _iter_segment_spans(caption: str) -> Iterator[Span]:
    """Split `caption` at each boundary that NFC does not merge, so that each segment normalizes independently."""
    start = 0
    for index, character in enumerate(caption[1:], 1):
        # A combining mark stays with its base character.
        if unicodedata.combining(unicodedata.normalize("NFD", character)[0]):
            continue
        segment = caption[start:index]
        if normalize_caption(segment + character) == normalize_caption(segment) + normalize_caption(character):
            yield start, index
            start = index
    yield start, len(caption)
