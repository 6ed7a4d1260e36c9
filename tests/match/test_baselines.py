"""Behavior of SCAN, VSE∞ and RCAR that the authors' outputs do not cover: augmentation, explanations and commands."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from itm.match import CaptionBatch
from itm.match.encoders.augmentation import WordNoise, sample_region_mask
from itm.match.miners import HardestMiner
from itm.match.models.vse import Gpo
from tests.match.samples import (
    HINGE,
    build_batch,
    build_model,
    compute_loss,
    encode_batch,
)
from tests.tiny import FLOAT32_FLAGS, build_set_flags


def trim_padding(captions):
    lengths = captions.mask().sum(1)
    return CaptionBatch(captions.tokens[: lengths.sum()], lengths)


@pytest.mark.parametrize("spare_markers", [False, True])
def test_word_noise_masks_replaces_and_deletes_the_expected_fractions(spare_markers):
    torch.manual_seed(0)
    captions = CaptionBatch(torch.tensor([1, *[7] * 10, 2] * 5000), torch.full((5000,), 12))
    noise = WordNoise(0.2, 1000, spare_markers)
    noisy, total = trim_padding(noise(captions)), 50_000 if spare_markers else 60_000
    masked_count, original_count = (
        int(torch.isin(noisy.tokens, torch.tensor(ids)).sum()) for ids in ([1000], [1, 2, 7, 1000])
    )
    counts = masked_count, len(noisy.tokens) - original_count, 60_000 - len(noisy.tokens)
    assert [count / total for count in counts] == pytest.approx([0.1, 0.02, 0.08], abs=0.005)
    assert noisy.lengths.sum() == len(noisy.tokens)
    ends = noisy.tokens[noisy.get_start_indices()].eq(1) & noisy.tokens[
        noisy.get_start_indices() + noisy.lengths - 1
    ].eq(2)
    assert ends.all() == spare_markers and noise.eval()(captions) is captions


def test_noise_retains_a_token_in_each_caption_and_a_region_in_each_image():
    torch.manual_seed(0)
    states = torch.arange(500.0).repeat_interleave(2)[:, None]
    noisy = trim_padding(WordNoise(0.99, 0, keeps_markers=False)(CaptionBatch(states, torch.full((500,), 2))))
    assert set(noisy.lengths.tolist()) == {1, 2}
    assert noisy.tokens[:, 0].equal(torch.arange(500.0).repeat_interleave(noisy.lengths))
    images, _ = build_batch(images=2000)
    assert sample_region_mask(images.features, 0.99).any(1).all()
    assert float(sample_region_mask(images.features, 0.2).float().mean()) == pytest.approx(0.8, abs=0.02)


def test_masked_pooling_equals_pooling_of_the_unmasked_regions():
    torch.manual_seed(0)
    pool, x = Gpo().double(), torch.randn(2, 5, 3, dtype=torch.float64)
    mask = torch.tensor([[0, 1, 0, 1, 1], [1, 1, 0, 1, 1]], dtype=torch.bool)
    for actual, vectors, row_mask in zip(pool(x, mask).sum(1), x, mask, strict=True):
        pooled = pool.compute_coefficients(int(row_mask.sum()))[-1] @ vectors[row_mask].sort(0, descending=True).values
        assert_close(actual, pooled / pooled.norm())


@pytest.mark.parametrize(("name", "reduce"), [("vse", torch.sum), ("scan", torch.mean)])
@torch.no_grad()
def test_explanation_word_weights_reduce_to_the_score(name, reduce):
    model = build_model(name)
    pair = encode_batch(model, *build_batch(images=1, lengths=[3]))
    [row] = model.explain(*pair).weights.values()
    assert_close(reduce(row[1:]), model.score_pairs(*pair)[0])


def test_rcar_has_dropout_on_the_trained_pairs_and_none_in_mining():
    model, mining_scores = build_model("rcar", word_noise=0, **{"scorer.dropout": 0.4}).train(), []

    class RecordingMiner(HardestMiner):
        def select_negatives(self, scores, *args):
            mining_scores.append(scores)
            return super().select_negatives(scores, *args)

    inputs = build_batch()
    losses = [compute_loss(replace(HINGE, miner=RecordingMiner()), model, inputs).ranking for _ in range(2)]
    assert losses[0] != losses[1] and mining_scores[0].equal(mining_scores[1]) and model.scorer.training


@pytest.mark.parametrize(("recipe", "text"), [("paper", "bigru"), ("paper", "bert"), ("fast", "bert")])
@pytest.mark.parametrize("name", ["scan", "rcar", "vse"])
def test_baseline_supports_training_shortlists_search_and_explanations(
    tiny_dataset, run_cli_json, tmp_path, name, recipe, text
):
    run, precision = tmp_path / "run", "float32" if text == "bigru" else "bfloat16"
    small_flags = build_set_flags(width=16, batch_size=18, epochs=1, text=text)
    run_cli_json(
        "train",
        tiny_dataset.store,
        "--out",
        run,
        "--model",
        name,
        "--recipe",
        recipe,
        *small_flags,
        "--precision",
        precision,
    )
    assert (
        run_cli_json("evaluate", run, "--shortlist", 100, *FLOAT32_FLAGS)["rsum"]
        == run_cli_json("evaluate", run, *FLOAT32_FLAGS)["rsum"]
    )
    top_hit = run_cli_json("search", run, "a red star", *FLOAT32_FLAGS)[0]
    explanation = run_cli_json(
        "explain", run, top_hit["image"], "a red star", "--out", tmp_path / "why.png", *FLOAT32_FLAGS
    )
    assert explanation["score"] == pytest.approx(top_hit["score"], abs=2e-3) and len(explanation["attention"]) == 3
