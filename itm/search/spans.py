"""Grouping of a caption's tokens into words."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

Span = tuple[int, int]  # Character offsets. The span of a special token at a caption's start or end is empty.


@dataclass
class Word:
    start: int
    stop: int
    token_indices: list[int]


def group_tokens_into_words(caption: str, spans: Sequence[Span]) -> list[Word]:
    """Group the tokens of `caption`, whose offsets are `spans`, into words.

    This joins "tri" and "##angle", or "dog", "'" and "s". Each punctuation mark is a separate word.
    """
    word_spans_by_offset: dict[int, Span] = {}
    for match in re.finditer(r"w+(?:-w+)*|\S", "".join(map(_classify_character, caption))):
        word_spans_by_offset.update(dict.fromkeys(range(*match.span()), match.span()))
    words: list[Word] = []
    for token_index, span in enumerate(spans):
        if overlapping_spans := [
            word_spans_by_offset[offset] for offset in range(*span) if offset in word_spans_by_offset
        ]:
            start, stop = overlapping_spans[0][0], overlapping_spans[-1][1]
            if words and start < words[-1].stop:
                words[-1].stop = max(stop, words[-1].stop)
                words[-1].token_indices.append(token_index)
            else:
                words.append(Word(start, stop, [token_index]))
    return words


def _classify_character(character: str) -> str:
    """Return "w" if `character` is part of a word, "-" if it joins words, " " for whitespace, and otherwise "."."""
    if character.isspace():
        return " "
    if character in "-'’":
        return "-"
    is_space_delimited = not unicodedata.name(character, "").startswith("CJK")  # Chinese has no spaces between words.
    return "w" if unicodedata.category(character)[0] in "LNM" and is_space_delimited else "."
