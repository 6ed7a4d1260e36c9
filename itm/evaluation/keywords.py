"""Short queries from a split's captions: its frequent words and bigrams, and their positive images.

An image is a positive of a keyword if a caption in its group contains it. Captions omit much of an image's content, so
the resulting metrics serve only to compare models.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from itm.match.score.query_length import MAX_KEYWORD_WORDS, count_words
from itm.store.dataset import Split

MIN_POSITIVE_IMAGES = 4  # The minimum number of positive images of a keyword.
PHRASE_FRACTION = 0.3  # The fraction of keywords that have several words.
# The function words of other languages are excluded if they describe most images, and otherwise only add noise.
_FUNCTION_WORDS = frozenset(
    """about above across after against all along also an and another any are around as at away back be been before
    behind being below beneath beside between both but by down during each for four from front has have he her here
    hers him his in inside into is it its just many near nearby next no not of off on one onto or other others out
    outside over past several she side so some something someone that the their them there these they this three
    through to together top toward towards two under underneath up very was were what where which while who whilst
    with""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Keywords:
    texts: list[str]
    positive_mask: Tensor  # [I, K]: the mask of each keyword's positive images.

    def take(self, columns: list[int]) -> "Keywords":
        return Keywords([self.texts[column] for column in columns], self.positive_mask[:, columns])

    def find_unseen_words(self, other: "Keywords") -> list[int]:
        """Return the columns of the single words that occur in no keyword of `other`, in singular or plural."""
        seen_stems = {word.removesuffix("s") for text in other.texts for word in text.split()}
        stems = (text.removesuffix("s") for text in self.texts)
        return [column for column, stem in enumerate(stems) if " " not in stem and stem not in seen_stems]

    def compute_map(self, scores: Tensor) -> float:
        """Compute the mAP of `scores` [I, K], in percent. A tie counts against the query."""
        sorted_scores, order = (-scores.T).contiguous().sort()
        positive_mask = self.positive_mask.T.gather(1, order)
        ranks = torch.searchsorted(sorted_scores, sorted_scores, side="right")  # Each is the last rank of its tie.
        precisions = positive_mask.cumsum(1).gather(1, ranks - 1) / ranks
        return 100 * float(((precisions * positive_mask).sum(1) / positive_mask.sum(1)).mean())


def select_frequent_keywords(split: Split, count: int, min_image_count: int = MIN_POSITIVE_IMAGES) -> Keywords:
    """Select the `count` most frequent keywords that describe between `min_image_count` images and half of `split`.

    If `split` has classes, the keywords are its class names.
    """
    rows_by_keyword = _index_images_by_keyword(split)
    max_image_count = len(split.images) - 1 if split.has_classes else len(split.images) // 2
    candidates = [text for text, rows in rows_by_keyword.items() if min_image_count <= len(rows) <= max_image_count]
    candidates.sort(key=lambda text: -len(rows_by_keyword[text]))
    words, phrases = [text for text in candidates if " " not in text], [text for text in candidates if " " in text]
    phrases = phrases[: max(round(PHRASE_FRACTION * count), count - len(words))]
    texts = words[: count - len(phrases)] + phrases
    groups, group_indices = np.unique(split.groups, return_inverse=True)
    group_mask = np.zeros((len(groups), len(texts)), bool)
    for column, text in enumerate(texts):
        group_mask[group_indices[list(rows_by_keyword[text])], column] = True
    return Keywords(texts, torch.from_numpy(group_mask[group_indices]))


def _index_images_by_keyword(split: Split) -> dict[str, set[int]]:
    """Map each word, bigram and keyword-length caption of `split` to the rows of the images whose captions have it."""
    rows_by_caption: dict[str, list[int]] = defaultdict(list)
    for caption, row in zip(split.captions, split.caption_image_indices.tolist(), strict=True):
        rows_by_caption[caption].append(row)
    if split.has_classes:
        return {name: set(rows) for name, rows in rows_by_caption.items()}
    characters = set("".join(rows_by_caption).lower())
    # \w does not match combining marks.
    combining_marks = "".join(character for character in characters if unicodedata.category(character)[0] == "M")
    token_pattern = re.compile(rf"(?:[^\W\d_]|[{combining_marks}])+|\S" if combining_marks else r"[^\W\d_]+|\S")
    words_by_caption = {caption: token_pattern.findall(caption.lower()) for caption in rows_by_caption}
    vocabulary = {word for words in words_by_caption.values() for word in words}
    content_words = {word for word in vocabulary if len(word) > 1 and word not in _FUNCTION_WORDS}
    stems = {word: word[:-1] if word.endswith("s") and word[:-1] in content_words else word for word in content_words}
    rows_by_stem: dict[str, set[int]] = defaultdict(set)
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for caption, words in words_by_caption.items():
        keywords = [(stems[word], word) for word in words if word in stems]
        keywords += [
            (f"{stems[first]} {stems[second]}", f"{first} {second}")
            for first, second in pairwise(words)
            if first in stems and second in stems
        ]
        if len(words) == count_words(caption) == MAX_KEYWORD_WORDS:
            keywords.append((" ".join(words),) * 2)
        for stem, spelling in keywords:
            rows_by_stem[stem].update(rows_by_caption[caption])
            spelling_counts[stem][spelling] += 1
    return {spelling_counts[stem].most_common(1)[0][0]: rows for stem, rows in rows_by_stem.items()}
