"""The word count of a text decides whether it is scored as keywords, as a sentence, or as a mixture of both."""

import re

from torch import Tensor

MAX_KEYWORD_WORDS, MIN_SENTENCE_WORDS = 3, 6
# Chinese and Japanese have no spaces, and about two characters per word. Thai has about four.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|[\u0e00-\u0e7f]{1,4}|\w[^\s,;/\u3040-\u9fff]*")


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def compute_keyword_share(word_counts: Tensor) -> Tensor:
    """Map `word_counts` to 1 for keywords, falling linearly to 0 for a sentence."""
    return ((MIN_SENTENCE_WORDS - word_counts) / (MIN_SENTENCE_WORDS - MAX_KEYWORD_WORDS)).clamp(0, 1)
