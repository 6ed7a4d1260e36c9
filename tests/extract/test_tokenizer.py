import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from itm.extract.dual import tokenizer


@pytest.mark.parametrize("kind", ["gemma", "lower-casing", "corrupt table"])
def test_reduced_tokenizer_matches_the_full_tokenizer(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "MIN_INDEXED_BYTES", 0)
    if kind == "corrupt table":
        (tmp_path / "tokenizer.sqlite").write_bytes(b"damaged")
    generator = random.Random(0)
    reference = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    reference.normalizer = normalizers.Lowercase() if kind == "lower-casing" else normalizers.Replace(" ", "▁")
    reference.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<eos>", "<0x0A>"], show_progress=False)
    reference.train_from_iterator(["".join(generator.choices("abcé漢 ", k=40)) for _ in range(100)], trainer)
    reference.save(str(tmp_path / "tokenizer.json"))
    reference.enable_truncation(16)

    reduced = tokenizer.LazyTokenizer(tmp_path / "tokenizer.json", 16)
    for _ in range(50):
        text = "".join(generator.choices([*"aabbccAé漢  \n?", "<eos>"], k=generator.randrange(30)))
        actual, expected = reduced.get_tokenizer([text]).encode(text), reference.encode(text)
        assert (actual.ids, actual.offsets) == (expected.ids, expected.offsets)
    assert (reduced.get_tokenizer(["a"]).get_vocab_size() < 10) == (kind == "gemma")
