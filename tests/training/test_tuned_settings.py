"""The settings of the `tuned` recipe."""

import pytest
import torch
from torch.testing import assert_close

from itm import pipeline
from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.errors import ItmError
from itm.match.encoders.pooling import RegionNorm
from itm.runs.config import TrainSettings
from itm.training.objective import DIRECT_SCORE_LOSS, compute_matrix_loss
from itm.training.sampler import TrainingBatch
from itm.training.trainer import Trainer
from tests.match import reference
from tests.match.samples import (
    HINGE,
    INFO_NCE,
    build_batch,
    build_matcher,
    build_model,
    build_targets,
    compute_gradients,
    compute_loss,
)


def test_encoder_loss_is_info_nce_on_the_global_cosine_and_the_alignment():
    model, inputs = build_model("sgr", encoder_loss=True, global_scale=0.5, alignment_scale=2), build_batch()
    images, texts = reference.encode_batch(model, *inputs)

    def compute_cosine(regions, words):
        return (
            0.5
            * reference.pool_globally(model.encoder.image_pool, regions)
            @ reference.pool_globally(model.encoder.caption_pool, words)
        )

    def compute_alignment(regions, words):
        return 2 * reference.compute_alignment(regions, words, [1 / len(words)] * len(words))

    matrices = [
        torch.stack([f(i, t) for i in images for t in texts]).view(4, 5) for f in (compute_cosine, compute_alignment)
    ]
    expected = sum(compute_matrix_loss(DIRECT_SCORE_LOSS, scores, build_targets()) for scores in matrices)
    actual = compute_loss(HINGE, model, inputs).extra
    assert_close(actual, expected)
    assert_close(compute_gradients(model, actual), compute_gradients(model, expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["sgr", "saf", "dmrsn"])
@pytest.mark.parametrize("lr_multiplier", [0, 0.25])
@pytest.mark.parametrize("fast", [False, True])
def test_reasoning_rate_scales_the_learning_rate_of_the_scorer(name, lr_multiplier, fast):
    """Adam's first step changes each weight by the learning rate."""
    model, settings = build_matcher(name, fast=fast, towers=not fast, reasoning_rate=lr_multiplier), TrainSettings()
    before = {key: x.detach().clone() for key, x in model.named_parameters()}
    trainer = Trainer(model, INFO_NCE, settings, DeviceConfig(torch.device("cpu"), torch.float32), ProcessGroup())
    trainer.run_step(TrainingBatch(*build_batch(), build_targets()), 0.01, False)
    max_changes = {True: 0, False: 0}
    for key, x in model.named_parameters():
        max_changes["scorer" not in key] = max(
            max_changes["scorer" not in key], float((x.detach() - before[key]).abs().max())
        )
    assert max_changes == pytest.approx({True: 0.01, False: 0.01 * lr_multiplier}, rel=1e-3)


def test_fast_recipe_rejects_the_towers_setting(tiny_dataset, tmp_path):
    with pytest.raises(ItmError, match="'towers' has no effect"):
        pipeline.train(tiny_dataset.store, tmp_path / "run", model="dmrsn", recipe="fast", settings={"towers": True})
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize("region_count", [1, 2, 3])
def test_region_norm_updates_every_region_from_a_subset(region_count):
    torch.manual_seed(0)
    norm, x = RegionNorm(5, momentum=1), 3 + 2 * torch.randn(400, region_count, 8)
    output = norm(x)
    output.square().sum().backward()
    assert_close(output, torch.nn.BatchNorm1d(region_count)(x), atol=1e-4, rtol=0)
    assert_close(
        (norm.running_mean, norm.running_var), (torch.full((5,), 3.0), torch.full((5,), 4.0)), atol=0.4, rtol=0
    )
    assert norm.weight.grad.all()


@pytest.mark.parametrize("model", ["dmrsn", "sgraf"])
def test_tuned_recipe_trains_a_model_that_supports_shortlists(model, tiny_dataset, tmp_path):
    settings = {"width": 16, "node_width": 8, "batch_size": 18, "epochs": 2}
    pipeline.train(tiny_dataset.store, tmp_path / "run", model=model, recipe="tuned", settings=settings)
    full, shortlisted = (pipeline.evaluate(tmp_path / "run", shortlist=length).summary for length in (None, 1000))
    assert full["protocol"]["unfinished"] is None and shortlisted["rsum"] == full["rsum"]


@pytest.mark.parametrize("model", ["scan", "rcar"])
def test_towers_replace_the_encoder_of_any_composable_scorer(model, tiny_dataset, tmp_path):
    settings = {"width": 16, "batch_size": 18, "epochs": 1}
    pipeline.train(tiny_dataset.store, tmp_path / "run", model=model, recipe="tuned", settings=settings)
    assert pipeline.info(tmp_path / "run")["members"][0]["settings"]["towers"] is True
