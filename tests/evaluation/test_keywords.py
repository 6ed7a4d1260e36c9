import numpy as np
import pytest
import torch

from itm.evaluation.keywords import Keywords, select_frequent_keywords
from itm.store.dataset import Split


def build_split(*captions, **fields):
    return Split("val", list(map(str, range(len(captions)))), list(captions), np.arange(len(captions)), **fields)


def get_positive_rows(keywords):
    return {
        text: column.nonzero()[:, 0].tolist()
        for text, column in zip(keywords.texts, keywords.positive_mask.T, strict=True)
    }


def test_keywords_are_frequent_words_and_bigrams_regardless_of_case_and_plural():
    captions = ["A red shirt on the man", "the man in Red shirts", "A man, red . Shirt", "the man has a hat"]
    split = build_split(*captions, "a man and the sea", "a man and the sea, again")
    assert get_positive_rows(select_frequent_keywords(split, 10, min_image_count=2)) == {
        "red": [0, 1, 2],
        "shirt": [0, 1, 2],
        "sea": [4, 5],
        "red shirt": [0, 1],
    }
    assert select_frequent_keywords(split, 3, min_image_count=2).texts == ["red", "shirt", "red shirt"]


def test_class_names_are_not_tokenized():
    split = build_split("Tennis court", "Tennis court", "Tennis court", "sea", has_classes=True)
    assert get_positive_rows(select_frequent_keywords(split, 10, min_image_count=1)) == {
        "sea": [3],
        "Tennis court": [0, 1, 2],
    }


def test_average_precision_counts_a_tie_against_the_query():
    positive_mask = torch.tensor([[1, 1], [0, 0], [1, 0], [0, 0]], dtype=torch.bool)
    scores = torch.tensor([[4.0, 1], [3, 1], [2, 1], [1, 0]])
    assert Keywords(["a", "b"], positive_mask).compute_map(scores) == pytest.approx(50 * ((1 + 2 / 3) / 2 + 1 / 3))


def test_combining_marks_do_not_split_words():
    assert select_frequent_keywords(build_split("काला कुत्ता", "x"), 9, min_image_count=1).texts == [
        "काला",
        "कुत्ता",
        "काला कुत्ता",
    ]


def test_keyword_is_a_positive_of_every_image_in_a_group():
    split = build_split("hat", "coat", "sea", "sky", groups=np.array([0, 0, 1, 2]))
    assert get_positive_rows(select_frequent_keywords(split, 9, min_image_count=1))["hat"] == [0, 1]


def test_unseen_words_exclude_phrases_and_words_of_training_keywords():
    keywords, select_training_keywords = (
        Keywords(texts, None) for texts in (["hats", "red", "sea", "blue sea"], ["red hat"])
    )
    assert keywords.find_unseen_words(select_training_keywords) == [2]
