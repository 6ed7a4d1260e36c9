"""Training improves retrieval on unseen pairs."""

import pytest
import torch

from itm.device import DeviceConfig
from itm.distributed import ProcessGroup
from itm.evaluation.relevance import Relevance
from itm.match import CaptionBatch, ImageBatch, InputSpec
from itm.training.configuration import resolve_member
from itm.training.objective import Objective
from itm.training.presets import DataSummary
from itm.training.sampler import TrainingBatch
from itm.training.trainer import Trainer
from tests.match.samples import (
    build_targets,
    encode_batch,
    score_all_pairs,
)


def sample_object_batch(count):
    """Sample `count` images of three out of twenty objects, with captions that name those three."""
    object_indices = torch.rand(count, 20).argsort(1)[:, :3]
    visual_features, word_features = torch.randn(2, 20, 12, generator=torch.Generator().manual_seed(0))
    images = ImageBatch(visual_features[object_indices] + 0.1 * torch.randn(count, 3, 12))
    return TrainingBatch(
        images,
        CaptionBatch(word_features[object_indices.flip(1).flatten()], torch.full((count,), 3)),
        build_targets(torch.arange(count)),
    )


@pytest.mark.parametrize("recipe", ["paper", "fast"])
@pytest.mark.parametrize("name", ["sgr", "saf", "dmrsn", "scan", "rcar", "vse"])
def test_model_learns_to_retrieve_unseen_pairs(name, recipe):
    torch.manual_seed(0)
    member = resolve_member(name, recipe, DataSummary(1000, 1000), {"width": 32, "node_width": 16})
    model = member.build_model(InputSpec(3, 12, boxes=False, token_width=12))
    objective, device_config = Objective(member.build_loss(), member.build_miner()), DeviceConfig(torch.device("cpu"))
    trainer = Trainer(model.get_trainable_matcher(), objective, member.training, device_config, ProcessGroup())
    for step in range(180):  # a paper model ends on the hardest negatives, as published
        trainer.run_step(sample_object_batch(24), 4e-3 if step < 130 else 1e-3, warm_up=step < 130)
    test = sample_object_batch(50)
    with torch.no_grad():
        scores = score_all_pairs(model, *encode_batch(model.eval(), test.images, test.captions))
    assert Relevance(test.targets.image_indices).compute_metrics(scores)["rsum"] > 500  # chance is 64
