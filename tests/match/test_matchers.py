from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from itm.match import CaptionBatch, attention
from itm.match.encoders.gru import BiGru
from itm.match.encoders.regions import compute_box_geometry
from itm.match.encoders.standardize import Standardize
from itm.match.execution.blocks import Blocks
from itm.match.execution.cpu_layers import replace_cpu_layers
from itm.match.functional import l2_normalize
from itm.match.miners import Miner
from itm.match.models.saf import CaptionNorm
from itm.training.objective import Objective
from tests.match import reference
from tests.match.samples import (
    FAST,
    HINGE,
    IMAGE_INDICES,
    INPUTS,
    LENGTHS,
    ON_TOWERS,
    PAPERS,
    build_batch,
    build_model,
    compute_gradients,
    compute_loss,
    encode_batch,
    score_all_pairs,
)

BASELINES = [
    ("scan", {}),
    ("scan", {"pooling": "logsumexp"}),
    ("scan", {"queries": "regions"}),
    ("rcar", {}),
    ("rcar", {"queries": "regions"}),
    ("vse", {}),
]
ALL_MATCHERS = [*PAPERS, *ON_TOWERS, *FAST, *BASELINES, *((name, {"fast": True}) for name in ("scan", "rcar", "vse"))]
CELLS = ("rrc", "src", "ggc", "lrc")
ABLATED = [("dmrsn", {"cells": tuple(cell for cell in CELLS if cell != omitted_cell)}) for omitted_cell in CELLS]


@pytest.mark.parametrize(
    ("name", "settings"),
    [*PAPERS, *ON_TOWERS, *ABLATED, ("dmrsn", {"box_encoding": False}), ("sgr", {"standardise": False})],
)
def test_scores_and_gradients_equal_the_equations(name, settings):
    model, inputs = build_model(name, **settings), build_batch(images=2)
    actual, expected = score_all_pairs(model, *encode_batch(model, *inputs)), reference.compute_scores(model, *inputs)
    assert expected.std() > 1e-4
    assert_close(actual, expected)
    weights = torch.randn_like(expected)
    assert_close(
        compute_gradients(model, (actual * weights).sum()), compute_gradients(model, (expected * weights).sum())
    )
    with torch.no_grad():
        assert_close(score_all_pairs(model, *encode_batch(model, *inputs)), expected)


@pytest.mark.parametrize("miner", [HINGE.miner, Miner()])
@pytest.mark.parametrize("queries", ["regions", "words"])
def test_regularizer_equals_its_equation(queries, miner):
    model, inputs = build_model("dmrsn", queries=queries, shortlists=False), build_batch()
    actual = compute_loss(Objective(HINGE.loss, miner), model, inputs).extra
    expected = 0.5 * reference.compute_regularizer(model, *inputs, IMAGE_INDICES)
    assert_close(actual, expected)
    assert_close(compute_gradients(model, actual), compute_gradients(model, expected))


@pytest.mark.parametrize("vocabulary", [0, 9])
@pytest.mark.parametrize(("name", "settings"), ALL_MATCHERS)
@torch.no_grad()
def test_score_is_independent_of_batch_padding_and_block_size(name, settings, vocabulary):
    model = build_model(name, replace(INPUTS, vocabulary=vocabulary), **settings)
    images, captions = build_batch(vocabulary=vocabulary)
    unbatched = torch.empty(4, 5, dtype=torch.float64)
    for c, tokens in enumerate(captions.tokens.split(LENGTHS)):
        for i in range(4):
            pair = images.map_tensors(lambda x, i=i: x[i : i + 1]), CaptionBatch(tokens, torch.tensor([len(tokens)]))
            unbatched[i, c] = model.score_pairs(*encode_batch(model, *pair))[0]
    batched = encode_batch(model, images, captions)
    rows, columns = torch.ones(4, 5).nonzero().T
    for blocks in (*map(Blocks, (1, 13, 200, 10_000)), Blocks(4, thread_count=2)):
        assert_close(blocks.score_all_pairs(model, *batched), unbatched)
        assert_close(blocks.score_listed_pairs(model, *batched, rows, columns), unbatched.flatten())


@pytest.mark.parametrize("block_size", [1, 4, 10_000])
@pytest.mark.parametrize(("name", "settings"), ALL_MATCHERS)
def test_listed_pair_gradients_equal_unbatched_gradients(name, settings, block_size):
    model = build_model(name, **settings)
    pair_indices = torch.tensor([0, 3, 3, 1, 0, 3]), torch.tensor([1, 2, 2, 4, 0, 1])
    images, captions = encode_batch(model, *build_batch())
    unbatched = [model.score_pairs(images[i[None]], captions[c[None]]) for i, c in zip(*pair_indices, strict=True)]
    batched = Blocks(block_size).score_listed_pairs(model, *encode_batch(model, *build_batch()), *pair_indices)
    pair_weights = torch.arange(6.0, dtype=torch.float64)
    assert_close(
        compute_gradients(model, batched @ pair_weights), compute_gradients(model, torch.cat(unbatched) @ pair_weights)
    )


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_pairs_are_partitioned_across_processes_and_empty_partitions_are_differentiable(world_size):
    model = build_model("sgr")
    pair, pair_indices = encode_batch(model, *build_batch()), (torch.tensor([0, 3, 3, 1]), torch.tensor([1, 2, 2, 4]))
    process_groups = [
        SimpleNamespace(rank=rank, world_size=world_size, all_reduce=lambda tensor: tensor)
        for rank in range(world_size)
    ]
    for score in (
        lambda blocks: blocks.score_listed_pairs(model, *pair, *pair_indices),
        lambda blocks: blocks.score_all_pairs(model, *pair),
    ):
        partitions = [score(Blocks(process_group=group)) for group in process_groups]
        assert all(partition.requires_grad for partition in partitions)
        assert_close(sum(partitions), score(Blocks()))


@pytest.mark.parametrize("is_packed", [False, True])
def test_gru_batch_equals_encoding_each_caption_separately(is_packed):
    gru, (_, captions) = BiGru(5, 6).double(), build_batch()
    if is_packed:
        replace_cpu_layers(gru, torch.device("cpu"))
    words, weights = captions.tokens.requires_grad_(), torch.randn(sum(LENGTHS), 6)
    actual = captions.unpad(gru.encode_padded(captions.pad(words), captions.mask()))
    expected = torch.cat([gru(caption)[0] for caption in words.split(LENGTHS)]).unflatten(1, (2, 6)).mean(1)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad((x * weights).sum(), [words, *gru.parameters()]) for x in (actual, expected)))


def test_caption_norm_equals_batch_norm_applied_to_each_caption():
    norm, reference_norm = CaptionNorm(1), torch.nn.BatchNorm1d(1)
    x, lengths = torch.randn(4, 3, 6) * 2 + 1, [6, 4, 2]
    actual = norm(x, torch.arange(6) < torch.tensor(lengths)[:, None])
    for c, length in enumerate(lengths):
        assert_close(actual[:, c, :length], reference_norm(x[:, c : c + 1, :length])[:, 0])
    assert_close((norm.running_mean, norm.running_var), (reference_norm.running_mean, reference_norm.running_var))


def test_dmrsn_is_finite_with_every_path_closed():
    model = build_model("dmrsn")
    for key, tensor in model.state_dict().items():
        if "routers" in key and key.endswith("2.bias"):
            tensor.fill_(-50)
    scores = score_all_pairs(model, *encode_batch(model, *build_batch()))
    assert_close(scores, model.scorer.out.bias.sigmoid().expand(4, 5))
    assert all(gradient.isfinite().all() for gradient in compute_gradients(model, scores.sum()).values())


def test_standardize_accumulates_statistics_over_batches():
    layer, x = Standardize(3), 5 + torch.randn(50, 3) * torch.tensor([1, 2, 0])
    for rows in x.split([1, 30, 19]):
        layer.update_statistics(rows)
    assert_close((layer.variance, layer.mean), torch.var_mean(x, 0, correction=0))
    assert layer.eval()(x + 1).abs().max() < 6 and layer.count == 50


def test_compute_box_geometry_matches_known_values_including_a_zero_height_box():
    actual = compute_box_geometry(torch.tensor([[[10.0, 20, 50, 40], [0, 5, 8, 5]]]), torch.tensor([[100, 200]]))
    assert_close(actual[0], torch.tensor([[0.1, 0.1, 0.4, 0.1, 2, 0.04], [0, 0.025, 0.08, 0, 8, 0]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_l2_normalize_keeps_zero_padding_at_zero(dtype):
    x = torch.tensor([[0, 0], [300, 400]], dtype=dtype, requires_grad=True)
    assert_close(l2_normalize(x), torch.tensor([[0, 0], [0.6, 0.8]], dtype=dtype))
    assert torch.autograd.grad(l2_normalize(x).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(("name", "settings"), ALL_MATCHERS)
@torch.no_grad()
def test_explanation_attention_and_weights_sum_to_one(name, settings):
    model = build_model(name, **settings)
    explanation = model.explain(*encode_batch(model, *build_batch(images=1, lengths=[3])))
    assert explanation.attention.shape == (3, 4) and all(row.shape == (4,) for row in explanation.weights.values())
    attention_rows = [*(explanation.attention.T if explanation.regions_ask else explanation.attention)]
    for row in attention_rows + [*explanation.weights.values()] * (name not in ("scan", "vse")):
        assert float(row.sum()) == pytest.approx(1)
    assert [tuple(layer.shape) for layer in explanation.paths] == ([(4, 4), (4, 4), (4, 1)] if name == "dmrsn" else [])


@pytest.mark.parametrize(("name", "settings"), [case for case in ALL_MATCHERS if case[0] != "vse"])
@torch.no_grad()
def test_explanation_attention_equals_the_scoring_attention(name, settings, monkeypatch):
    model, recorded_attention = build_model(name, **settings), []
    pair, softmax = encode_batch(model, *build_batch(images=1, lengths=[3])), attention.compute_softmax
    explanation = model.explain(*pair)
    monkeypatch.setattr(
        attention, "compute_softmax", lambda *args: recorded_attention.append(softmax(*args)) or recorded_attention[-1]
    )
    model.score_pairs(*pair)
    assert explanation.regions_ask == (settings.get("queries", "regions" if name == "dmrsn" else "words") == "regions")
    assert_close(
        explanation.attention, recorded_attention[-1][0].T if explanation.regions_ask else recorded_attention[-1][0]
    )
