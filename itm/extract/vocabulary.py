"""The BiGRU's tokenizer and vocabulary, which match SGRAF's."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any

from itm.extract.text_normalization import Span, map_spans_to_original, normalize_caption

SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unk>")
MIN_WORD_COUNT = 4
MAX_WORDS = 254


@cache
def _load_tokenizer() -> Any:
    from nltk.tokenize import NLTKWordTokenizer  # Slow to import, and not needed for BERT.

    return NLTKWordTokenizer()


@lru_cache(maxsize=1 << 16)
def split_words(caption: str) -> tuple[str, ...]:
    """Tokenize the lowercased `caption` like NLTK's `word_tokenize(preserve_line=True)`, which downloads no data."""
    return tuple(_load_tokenizer().tokenize(normalize_caption(caption, lower=True)))


def compute_word_spans(caption: str) -> list[Span]:
    """Return the span in `caption` of each token of `Vocabulary.encode`. NLTK rewrites double quotes as `` and ''."""
    text, spans, cursor = normalize_caption(caption, lower=True), [], 0
    for word in split_words(caption)[:MAX_WORDS]:
        match = re.compile("\"|``|''" if word in ("``", "''") else re.escape(word)).search(text, cursor)
        spans.append(match.span() if match else (0, 0))
        cursor = match.end() if match else cursor
    return [
        (0, 0),
        *((start, stop) for start, stop in map_spans_to_original(caption, spans, lower=True).tolist()),
        (0, 0),
    ]


class Vocabulary:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        # A vocabulary of run format 1 or 2 may contain a word in decomposed form, or in both forms.
        self._ids = {normalize_caption(word): index for index, word in enumerate(words)}
        self._ids |= {word: index for index, word in enumerate(words)}

    def __contains__(self, word: str) -> bool:
        return word in self._ids

    @classmethod
    def from_captions(cls, captions: Iterable[str]) -> "Vocabulary":
        counts = Counter(word for caption in captions for word in split_words(caption))
        return cls([*SPECIAL_TOKENS, *sorted(word for word, count in counts.items() if count >= MIN_WORD_COUNT)])

    def encode(self, caption: str) -> list[int]:
        words = ("<start>", *split_words(caption)[:MAX_WORDS], "<end>")
        return [self._ids.get(word, self._ids["<unk>"]) for word in words]
