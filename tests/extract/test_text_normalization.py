"""Decomposed Unicode, as macOS produces it, is encoded like composed text."""

from unicodedata import normalize

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from itm.device import DeviceConfig
from itm.extract.registry import get_encoder_class
from itm.extract.text_normalization import map_spans_to_original, normalize_caption
from itm.extract.vocabulary import Vocabulary, compute_word_spans
from tests.tiny import make_bert, make_dual_encoder

WORDS = ["café", "강아지", "việt", "star"]
COMPOSED = " ".join(WORDS)
DECOMPOSED = normalize("NFD", COMPOSED)


@pytest.mark.parametrize(("kind", "make_model"), [("bert", make_bert), ("siglip", make_dual_encoder)])
def test_encoder_gives_equal_states_and_original_offsets_for_decomposed_text(kind, make_model, tmp_path):
    make_model(tmp_path, "a b c d e f")
    (tmp_path / "vocab.txt").unlink(missing_ok=True)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<pad>", "<unk>", *WORDS])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(tmp_path)
    cls = get_encoder_class(kind)
    encoder = cls(str(tmp_path), cls.Settings(), DeviceConfig(torch.device("cpu")))
    composed, decomposed, other = (encoder.encode([text])[0] for text in (COMPOSED, DECOMPOSED, "x y z star"))
    np.testing.assert_array_equal(decomposed.states, composed.states)
    np.testing.assert_array_equal(decomposed.pooled, composed.pooled)
    assert not np.allclose(other.states, composed.states)
    assert [DECOMPOSED[start:stop] for start, stop in decomposed.offsets] == DECOMPOSED.split()


def test_bigru_vocabulary_gives_equal_ids_for_decomposed_text():
    vocabulary = Vocabulary.from_captions([COMPOSED, DECOMPOSED] * 2)
    assert vocabulary.words[4:] == sorted(WORDS)
    assert vocabulary.encode(DECOMPOSED) == vocabulary.encode(COMPOSED) == [1, 4, 7, 6, 5, 2]
    text = f'İ "{DECOMPOSED}"'
    assert [text[start:stop] for start, stop in compute_word_spans(text)] == [
        "",
        "İ",
        '"',
        *DECOMPOSED.split(),
        '"',
        "",
    ]


def test_vocabulary_with_decomposed_words_matches_both_forms():
    vocabulary = Vocabulary(["<pad>", "<start>", "<end>", "<unk>", *DECOMPOSED.split()])
    assert vocabulary.encode(DECOMPOSED) == vocabulary.encode(COMPOSED) == [1, 4, 5, 6, 7, 2]


@given(st.text("aeΣİ 가\u1100\u1161\u11a8\u0301\u0323\u0344\u0b47\u0b3e\u0958\u0f73\u212b", min_size=1), st.booleans())
@example("\u0b47\u0b3e", False)  # two letters that compose, neither of them an accent
def test_spans_map_each_normalized_character_to_its_source(caption, lower):
    text = normalize_caption(caption, lower)
    spans = map_spans_to_original(caption, [(n, n + 1) for n in range(len(text))], lower).tolist()
    segments = [caption[start:stop] for start, stop in dict.fromkeys(map(tuple, spans))]
    assert "".join(segments) == caption
    assert "".join(normalize_caption(segment, lower) for segment in segments).replace("ς", "σ") == text.replace(
        "ς", "σ"
    )
