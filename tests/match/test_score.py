"""`WeightedSum` compared with its equations."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from itm.errors import ItmError
from itm.match import Encoded
from itm.match.score import hubness as hubness_module
from itm.match.score.factory import build_weighted_sum
from itm.match.score.hubness import STORED_PART_COUNT, Bank, BankPositives, TowerBank
from itm.match.score.query_length import count_words
from itm.runs.run import load_weights
from itm.training.configuration import resolve_member
from itm.training.presets import DataSummary
from tests.match import reference
from tests.match.samples import (
    FAST,
    INPUTS,
    build_batch,
    build_matcher,
    build_model,
    compute_gradients,
    encode_batch,
    score_all_pairs,
)


def compute_hubness(bank, coarse, aligned):
    """Compute the hubness of the embedding `coarse`, where `aligned(n)` is its alignment with query n of `bank`."""
    cosines, neighbor_count = bank.coarse.vectors @ coarse, bank.coarse.neighbor_count
    neighbor_indices = cosines.argsort(descending=True)[: 2 * neighbor_count]
    return reference.average(sorted(cosines[n] + aligned(n) for n in neighbor_indices)[-neighbor_count:])


@pytest.mark.parametrize("name", ["sgr", "dmrsn"])
def test_direct_scores_and_gradients_equal_the_equations(name):
    model, inputs = build_matcher(name, fast=True, global_scale=0.5, alignment_scale=3).train(), build_batch()
    images, texts = reference.run_towers(model.towers, *inputs)
    cosine = [torch.stack([v @ t for _, _, t, _ in texts]) for _, _, v in images]
    aligned = [
        torch.stack([reference.compute_alignment(r, words, w) for words, _, _, w in texts]) for r, _, _ in images
    ]
    pair = encode_batch(model, *inputs)
    actual, expected = (
        torch.stack(model.compute_direct_scores(*pair)),
        torch.stack([torch.stack(cosine) / 2, 3 * torch.stack(aligned)]),
    )
    assert_close(actual, expected)
    assert_close(
        [modality.whole for modality in model.head.select_inputs(*pair)],
        [torch.stack([row[1] for row in modality]) for modality in (images, texts)],
    )
    weights = torch.randn_like(expected)
    assert_close(
        compute_gradients(model, (actual * weights).sum()), compute_gradients(model, (expected * weights).sum())
    )


@pytest.mark.parametrize(("name", "settings"), FAST)
@torch.no_grad()
def test_score_equals_the_weighted_sum_of_its_terms(name, settings, monkeypatch):
    monkeypatch.setattr(hubness_module, "CANDIDATE_BATCH_SIZE", 3)
    model, inputs = build_model(name, word_weight=0.9, head_weight=0.3, hub_weight=0.7, **settings), build_batch()
    pair, (images, texts) = encode_batch(model, *inputs), reference.run_towers(model.towers, *inputs)
    scores, image_bank, caption_bank = score_all_pairs(model, *pair), *model.terms["hub"].banks.values()
    for i, c in [(0, 0), (1, 2), (3, 1)]:
        (regions, _, v), (words, _, t, weights) = images[i], texts[c]
        image_hubness = compute_hubness(
            caption_bank,
            v,
            lambda n, r=regions: 0.9 * reference.compute_alignment(r, caption_bank.parts[n], caption_bank.weights[n]),
        )
        caption_hubness = compute_hubness(
            image_bank, t, lambda n, w=(words, weights): 0.9 * reference.compute_alignment(image_bank.parts[n], *w)
        )
        head = model.score_term("head", pair[0][i : i + 1], pair[1][c : c + 1])[0]
        aligned = reference.compute_alignment(regions, words, weights)
        assert_close(scores[i, c], v @ t + 0.9 * aligned + 0.3 * head - 0.7 * (image_hubness + caption_hubness))
        coarse = compute_hubness(caption_bank, v, lambda _: 0) + compute_hubness(image_bank, t, lambda _: 0)
        assert_close(pair[0].coarse[i] @ pair[1].coarse[c], v @ t - 0.7 * coarse)


DUAL_INPUTS = replace(INPUTS, pooled_width=6)
WORD_COUNTS, KEYWORD_FRACTIONS = (
    torch.tensor([1, 12, 4, 3, 5]),
    torch.tensor([1, 0, 2 / 3, 1, 1 / 3], dtype=torch.float64),
)


def build_dual_batch(word_counts=None):
    image_batch, captions = build_batch()
    image_batch = replace(image_batch, pooled=3 * torch.randn(4, 6).double())
    return image_batch, replace(captions, pooled=torch.randn(5, 6).double(), word_counts=word_counts)


def score_best_region(features, query):
    return max(reference.normalize(region[:6]) @ query for region in features)


@torch.no_grad()
def test_dual_encoder_score_adds_both_pooled_cosines_to_the_tower_terms():
    weights = {"global_weight": 1.0, "word_weight": 0.9, "head_weight": 0.3, "hub_weight": 0.7}
    model, inputs = build_model("sgr", DUAL_INPUTS, True, adapter_weight=2, **weights), build_dual_batch()
    towers_only = build_model("sgr", fast=True, **weights)
    towers_only.load_state_dict({key: model.state_dict()[key] for key in towers_only.state_dict()})

    def concat_original_and_adapted(adapter, pooled, parts):
        x = reference.normalize(pooled)
        return torch.cat([x, reference.normalize(x + (torch.cat([x, parts.mean(0)]) - adapter.mean) @ adapter.weight)])

    (image_batch, captions), adapters, banks = inputs, model.terms["adapter"], model.terms["hub"].banks
    v = torch.stack(
        [
            concat_original_and_adapted(adapters.images, *row)
            for row in zip(image_batch.pooled, image_batch.features, strict=True)
        ]
    )
    tokens = captions.tokens.split(captions.lengths.tolist())
    t = torch.stack(
        [concat_original_and_adapted(adapters.captions, *row) for row in zip(captions.pooled, tokens, strict=True)]
    )
    scale = torch.tensor([1.0] * 6 + [2.0] * 6)
    image_hubness = (v * scale @ banks["captions"].vectors.T).topk(24).values.mean(1)
    caption_hubness = (t * scale @ banks["photos"].vectors.T).topk(12).values.mean(1)
    expected = (
        v * scale @ t.T
        - 0.7 * (image_hubness[:, None] + caption_hubness)
        + score_all_pairs(towers_only, *encode_batch(towers_only, *inputs))
    )
    assert_close(score_all_pairs(model, *encode_batch(model, *inputs)), expected)


@torch.no_grad()
def test_score_interpolates_from_keyword_to_sentence_terms_by_word_count():
    weights = {
        "adapter": 2,
        "global": 1,
        "word": 0.9,
        "head": 0.3,
        "hub": 0.7,
        "keyword": 1.5,
        "region": 2.5,
        "offset": -0.4,
    }
    model, (image_batch, captions) = build_model("sgr", DUAL_INPUTS, True), build_dual_batch(WORD_COUNTS)
    model.set_weights(weights)

    def adapt_query(name, pooled):
        adapter, t = model.terms[name].query, reference.normalize(pooled)
        return t + sum(
            ((t @ k - 1) / bandwidth).exp() * w
            for k, bandwidth, w in zip(adapter.keywords, adapter.bandwidth, adapter.weight, strict=True)
        )

    keywords = [
        [
            1.5 * reference.normalize(x) @ adapt_query("keyword", t)
            + 2.5 * score_best_region(r, adapt_query("region", t))
            - 0.4
            for t in captions.pooled
        ]
        for x, r in zip(image_batch.pooled, image_batch.features, strict=True)
    ]
    sentences = score_all_pairs(model, *encode_batch(model, image_batch, replace(captions, word_counts=None)))
    expected = KEYWORD_FRACTIONS * torch.tensor(keywords) + (1 - KEYWORD_FRACTIONS) * sentences
    assert_close(score_all_pairs(model, *encode_batch(model, image_batch, captions)), expected, atol=1e-6, rtol=0)
    single_caption = replace(
        captions,
        tokens=captions.tokens[9:10],
        lengths=torch.tensor([1]),
        pooled=captions.pooled[2:3],
        word_counts=WORD_COUNTS[2:3],
    )
    terms = model.compute_contributions(image_batch.map_tensors(lambda x: x[:1]), single_caption)
    assert len(terms) == 9 and sum(terms.values()) == pytest.approx(float(expected[0, 2]), abs=1e-6)
    assert terms["keyword offset"] == pytest.approx(-0.4 * 2 / 3)


@torch.no_grad()
def test_zero_shot_score_is_the_cosine_averaged_with_the_best_region_for_keywords():
    model, (image_batch, captions) = (
        build_weighted_sum(DUAL_INPUTS.pooled_width).prune_inactive_terms().eval(),
        build_dual_batch(WORD_COUNTS),
    )
    cosine = torch.cosine_similarity(image_batch.pooled[:, None], captions.pooled, dim=-1)
    best = torch.tensor(
        [[score_best_region(r, reference.normalize(t)) for t in captions.pooled] for r in image_batch.features]
    )
    images, texts = encode_batch(model, image_batch, captions)
    assert_close(
        score_all_pairs(model, images, texts), cosine + KEYWORD_FRACTIONS * (best - cosine) / 2, atol=1e-6, rtol=0
    )
    assert_close(images.coarse @ texts.coarse.T, cosine, atol=1e-6, rtol=0)
    assert (
        model.needs_pair_scores(texts).tolist() == (KEYWORD_FRACTIONS > 0).tolist()
        and model.get_title("any") == "zero-shot"
    )


@pytest.mark.parametrize(
    ("text", "expected_count"),
    [
        ("red shirt", 2),
        ("A dog , running .", 3),
        ("cat,dog", 2),
        ("man's t-shirt", 2),
        ("雪の中を走る犬", 4),
        ("빨간 셔츠", 2),
    ],
)
def test_count_words_handles_any_script(text, expected_count):
    assert count_words(text) == expected_count


def test_hubness_excludes_the_captions_of_the_same_image_group():
    image, others = torch.eye(1, 8), torch.nn.functional.normalize(torch.randn(50, 8))
    with_positives, without_positives, keys = Bank(8, 4), Bank(8, 4), (torch.tensor([6, 7, 9]), torch.tensor([0, 0, 1]))
    with_positives.set_queries(
        torch.cat([image.expand(30, -1), others]), BankPositives(torch.tensor([0] * 30 + [1] * 50), *keys)
    )
    without_positives.set_queries(others, BankPositives(torch.full((50,), 1), *keys))
    assert_close(with_positives(image.expand(2, -1), torch.tensor([6, 7])), without_positives(image, None).expand(2))
    assert_close(with_positives(image.expand(2, -1), torch.tensor([8, 10])), torch.ones(2))


def test_tower_bank_keeps_the_highest_weighted_words_and_loads_any_row_count():
    bank, count = TowerBank(1, 1), STORED_PART_COUNT + 2
    words, weights = torch.arange(count).float().view(1, -1, 1), torch.arange(count).float().softmax(0)[None]
    bank.set_queries([Encoded(words, torch.ones(1, 1), weights=weights)] * 3, BankPositives(*torch.ones(3, 3).long()))
    assert sorted(bank.parts[0, :, 0].tolist()) == list(range(2, count))
    assert_close(bank.weights.sum(1), torch.ones(3))
    load_weights(other := TowerBank(1, 1), bank.state_dict(), "bank")
    assert_close(other.state_dict(), bank.state_dict())


@pytest.mark.parametrize(
    ("weights", "title", "expected_parts"),
    [
        ({"adapter": 1, "hub": 0.5}, "adapters", {"adapter", "hub"}),
        ({"word": 0.25, "hub": 0.5}, "towers", {"word", "hub", "towers", "tower_photos"}),
        ({"head": 0.5}, "sgr", {"head", "towers"}),
    ],
)
@torch.no_grad()
def test_pruned_sum_saves_only_active_terms_and_gives_equal_scores(weights, title, expected_parts):
    model, inputs = build_model("sgr", DUAL_INPUTS, True), build_dual_batch(WORD_COUNTS)
    model.set_weights(weights)
    saved = model.prune_inactive_terms().state_dict()
    member = resolve_member("sgr", "fast", DataSummary(1, 1), {"width": 8, "node_width": 6, "phrase_share": 1})
    load_weights(loaded := member.build_model(DUAL_INPUTS, saved.keys()).double().eval(), saved, "the pruned sum")
    parts = {part for key in saved for part in key.split(".")}
    assert parts & {"adapter", "global", "word", "head", "hub", "towers", "tower_photos"} == expected_parts
    assert_close(
        score_all_pairs(loaded, *encode_batch(loaded, *inputs)), score_all_pairs(model, *encode_batch(model, *inputs))
    )
    assert loaded.get_title("sgr") == title
    loaded.override_weights({"global": 0})
    with pytest.raises(ItmError, match="global_weight"):
        loaded.override_weights({"global": 1})
