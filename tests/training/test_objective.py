import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from itm.match import Loss
from itm.match.execution.blocks import Blocks
from itm.match.losses import InfoNce, InfoNceSettings
from itm.match.miners import CoarseMiner, Miner, sample_hard_negatives
from itm.match.score.terms import HeadMatcher
from itm.training.objective import Objective, compute_matrix_loss
from tests.match import reference
from tests.match.samples import (
    FAST,
    HINGE,
    IMAGE_INDICES,
    INFO_NCE,
    INPUTS,
    ON_TOWERS,
    PAPERS,
    build_batch,
    build_matcher,
    build_positive_mask,
    build_targets,
    compute_gradients,
    compute_loss,
    encode_batch,
    score_all_pairs,
    to_float32,
)


def compute_total_loss(model, *args):
    return sum(compute_loss(INFO_NCE if isinstance(model, HeadMatcher) else HINGE, model, *args))


@pytest.mark.parametrize(("name", "settings"), PAPERS)
def test_hinge_loss_and_gradients_equal_the_all_pairs_reference(name, settings):
    model, inputs = build_matcher(name, **settings).train(), build_batch()
    actual = compute_loss(HINGE, model, inputs).ranking
    expected = reference.compute_hinge_loss(score_all_pairs(model, *encode_batch(model, *inputs)), IMAGE_INDICES)
    assert_close(actual, expected)
    assert_close(compute_gradients(model, actual), compute_gradients(model, expected))


def collect_sampled_negatives(scores, image_indices):
    positive_mask = build_positive_mask(len(scores), image_indices)
    samples = [sample_hard_negatives(scores, positive_mask, image_indices, 0.2) for _ in range(200)]
    return [[set(row) for row in torch.cat(direction, dim=1).tolist()] for direction in zip(*samples, strict=True)]


def test_warm_up_samples_all_negatives_while_scores_are_similar():
    i2t, t2i = collect_sampled_negatives(0.001 * torch.rand(3, 4), torch.tensor([0, 0, 1, 2]))
    assert i2t == [{2, 3}, {0, 1, 3}, {0, 1, 2}] and t2i == [{1, 2}, {1, 2}, {0, 2}, {0, 1}]


@pytest.mark.parametrize(
    ("negative_scores", "expected_count"), [((0.4, 0.3, 0.1), 1), ((0.5, 0.35, 0.1), 2), ((0.6, 0.4, 0.1), 3)]
)
def test_warm_up_samples_fewer_hard_negatives_as_positives_rank_higher(negative_scores, expected_count):
    scores = torch.stack([torch.tensor([0.5, *negative_scores]).roll(n) for n in range(4)])
    i2t, t2i = collect_sampled_negatives(scores, torch.arange(4))
    assert i2t == [{(n + k) % 4 for k in range(1, expected_count + 1)} for n in range(4)]
    assert t2i == [{(n - k) % 4 for k in range(1, expected_count + 1)} for n in range(4)]


def test_warm_up_samples_only_positives_in_a_single_image_batch():
    image_indices, scores = torch.zeros(2, dtype=torch.long), torch.rand(1, 2)
    # These are positives, which the hinge loss masks.
    assert collect_sampled_negatives(scores, image_indices) == [[{0}], [{0}, {0}]]


def test_info_nce_matches_known_values_with_two_captions_for_one_image():
    scores = torch.tensor([[1.0, 2.0, 0.0], [0.0, 1.0, 3.0]])

    def compute_pair_loss(positive_score, *negative_scores):
        return -math.log(math.exp(positive_score) / sum(map(math.exp, (positive_score, *negative_scores))))

    i2t, t2i = (
        compute_pair_loss(1, 0) + compute_pair_loss(2, 0) + compute_pair_loss(3, 0, 1),
        compute_pair_loss(1, 0) + compute_pair_loss(2, 1) + compute_pair_loss(3, 0),
    )
    assert float(
        compute_matrix_loss(InfoNce(InfoNceSettings(1.0)), scores, build_targets(torch.tensor([0, 0, 1])))
    ) == pytest.approx(i2t + t2i)


@pytest.mark.parametrize(("name", "settings"), FAST + ON_TOWERS)
def test_mined_loss_equals_all_pairs_info_nce_with_enough_negatives(name, settings):
    model = build_matcher(name, **settings).train()
    images, captions = encode_batch(model, *build_batch())
    rows, columns = torch.ones(4, 5).nonzero().T
    pairs = images[rows], captions[columns]
    logits = model(*pairs).logits
    score_matrices = [*model.compute_direct_scores(images, captions), logits.view(4, 5)]
    expected = sum(compute_matrix_loss(INFO_NCE.loss, scores, build_targets()) for scores in score_matrices)
    assert_close(compute_loss(Objective(INFO_NCE.loss, CoarseMiner(9)), model, build_batch()).ranking, expected)


@pytest.mark.parametrize(("name", "settings"), PAPERS + ON_TOWERS + FAST)
def test_single_image_batch_has_zero_loss_and_finite_gradients(name, settings):
    model = build_matcher(name, **settings, **({"regulariser": 0} if name == "dmrsn" else {})).train()
    loss = compute_total_loss(model, build_batch(images=1, lengths=[2, 3]), build_targets(torch.tensor([0, 0])))
    assert loss == 0
    assert all(gradient.isfinite().all() for gradient in compute_gradients(model, loss).values())


@pytest.mark.parametrize("fast", [False, True])
def test_positive_pairs_are_never_negatives(fast):
    model = build_matcher("sgr", fast=fast).train()
    for positive_mask in (torch.ones(4, 5, dtype=torch.bool), None):
        arguments = model, build_batch(), build_targets(positive_mask=positive_mask)
        losses = [
            compute_loss(HINGE, *arguments),
            compute_loss(HINGE, *arguments, warm_up=True),
            compute_loss(INFO_NCE, *arguments),
        ]
        assert [bool(sum(loss) > 0) for loss in losses] == [positive_mask is None] * 3


@pytest.mark.parametrize("settings", [{}, {"towers": True}, {"fast": True}])
def test_saf_norm_tracks_its_gate_logits_under_infonce(settings):
    model = build_matcher("saf", **settings).train()
    [scorer] = [module for module in model.modules() if hasattr(module, "gate")]
    scorer.gate.weight.data.zero_(), scorer.gate.bias.data.fill_(3), scorer.norm.reset_running_stats()
    compute_loss(INFO_NCE, model, build_batch())
    assert (float(scorer.norm.running_mean), float(scorer.norm.running_var)) == pytest.approx((0.3, 0.9))


@pytest.mark.parametrize(("name", "settings"), PAPERS)
def test_explicit_negative_caption_applies_only_to_its_image(name, settings):
    model, image_indices = build_matcher(name, **settings), torch.arange(4)
    images, captions = encode_batch(model, *build_batch())
    scores = score_all_pairs(model, images, captions)
    expected = reference.compute_hinge_loss(scores[:, :4], image_indices) + (0.2 - scores[2, 2] + scores[2, 4]).relu()
    assert_close(
        compute_loss(HINGE, model, build_batch(), build_targets(image_indices, None, torch.tensor([2]))).ranking,
        expected,
    )


def test_custom_loss_receives_all_pairs_in_both_directions():
    class SumOfHinges(Loss):
        def __call__(self, scores, positive_weights, negative_mask):
            return (
                positive_weights[..., None]
                * negative_mask[:, None]
                * (0.2 - scores[..., None] + scores[:, None]).relu()
            ).sum()

    model = build_matcher("sgr")
    pair, positive_mask = encode_batch(model, *build_batch()), build_positive_mask(4, IMAGE_INDICES)
    s, negative_pairs = score_all_pairs(model, *pair), (~positive_mask).nonzero().tolist()
    expected = sum(
        (0.2 - s[i, c] + s[j, k]).relu()
        for i, c in positive_mask.nonzero().tolist()
        for j, k in negative_pairs
        if j == i or k == c
    )
    assert_close(compute_loss(Objective(SumOfHinges(None), Miner()), model, build_batch()).ranking, expected)


def test_coarse_loss_updates_only_the_retrieval_projections():
    model = build_matcher("sgr").train()
    gradients = compute_gradients(model, compute_loss(HINGE, model, build_batch()).extra)
    assert {key.split(".")[1] for key, gradient in gradients.items() if gradient.any()} == {
        "image_retrieval",
        "caption_retrieval",
    }


@pytest.mark.parametrize(("name", "settings"), PAPERS + ON_TOWERS + FAST)
@pytest.mark.parametrize("warm_up", [False, True])
def test_step_stays_on_its_device_without_host_synchronization(name, settings, warm_up):
    """The meta device stores no values, so a host tensor or a host read raises an error."""
    meta = torch.device("meta")
    model = build_matcher(name, **settings).train().to(meta)
    loss = compute_total_loss(
        model,
        [part.to(meta) for part in build_batch()],
        build_targets(torch.arange(4), paired_positive_indices=torch.tensor([1])).to(meta),
        Blocks(10_000),
        warm_up,
    )
    assert {gradient.device for gradient in compute_gradients(model, loss).values()} == {meta}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("name", "settings"), PAPERS + ON_TOWERS + FAST)
def test_half_precision_scores_are_close_to_float32(name, settings, dtype):
    model = build_matcher(name, replace(INPUTS, vocabulary=9 if name == "saf" else 0), **settings).float()
    inputs = to_float32(*build_batch(vocabulary=model.inputs.vocabulary))
    with torch.no_grad():
        pair = encode_batch(model, *inputs)
        with torch.autocast("cpu", dtype):
            approximate = Blocks().score_all_pairs(model, *pair)
        assert_close(approximate, score_all_pairs(model, *pair), atol=0.1, rtol=0.05)
    with torch.autocast("cpu", dtype, cache_enabled=False):
        loss = compute_total_loss(model.train(), inputs)
    gradients = compute_gradients(model, loss)
    assert all(gradient.isfinite().all() for gradient in gradients.values()) and any(
        x.any() for key, x in gradients.items() if "nodes.local" in key
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sgr", "saf", "dmrsn"])
def test_half_precision_gradients_are_close_to_float32(name, dtype):
    """In a smaller model, one cosine that rounds across the leaky ReLU's kink would dominate the error."""
    model = build_matcher(name, replace(INPUTS, vocabulary=9), width=32, node_width=16, word_width=4).float().train()
    inputs, gradients = to_float32(*build_batch(lengths=[3, 6, 5], vocabulary=9, seed=2)), []
    for uses_autocast in (False, True):
        with torch.autocast("cpu", dtype, uses_autocast, cache_enabled=False):
            total = score_all_pairs(model, *encode_batch(model, *inputs)).sum()
        gradients.append(torch.cat([gradient.flatten() for gradient in compute_gradients(model, total).values()]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_block_size_decreases_after_an_out_of_memory_error():
    model, blocks = build_matcher("sgr"), Blocks(4096)
    pair = encode_batch(model, *build_batch(images=40))
    expected, score = score_all_pairs(model, *pair), model.score_pairs

    def score_with_memory_limit(images, captions):
        if len(images) * captions.whole.shape[1] > 16:
            raise torch.OutOfMemoryError
        return score(images, captions)

    model.score_pairs = score_with_memory_limit
    assert_close(blocks.score_all_pairs(model, *pair), expected)
    assert blocks.max_rows < 4096
