from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from itm.match.encoders.regions import RegionEncoder, compute_box_geometry
from tests.match import reference
from tests.match.samples import (
    IMAGE_INDICES,
    INPUTS,
    build_batch,
    build_model,
    encode_batch,
    score_all_pairs,
)


def test_standardized_scores_equal_the_equations():
    model, inputs = build_model("dmrsn", standardise=True), build_batch(images=2)
    assert_close(score_all_pairs(model, *encode_batch(model, *inputs)), reference.compute_scores(model, *inputs))


@pytest.mark.parametrize("vocabulary", [0, 9])
def test_standardized_scores_are_independent_of_the_feature_mean_and_scale(vocabulary):
    def compute_scores(scale, shift):
        model = build_model("dmrsn", replace(INPUTS, vocabulary=vocabulary), standardise=True)
        for name, buffer in model.named_buffers():
            if name.endswith("count"):
                buffer.zero_()
        images, captions = build_batch(vocabulary=vocabulary)
        images = replace(images, features=scale * images.features + shift)
        captions = captions if vocabulary else replace(captions, tokens=scale * captions.tokens + shift)
        model.prime([(images, captions, IMAGE_INDICES)])
        return score_all_pairs(model, *encode_batch(model, images, captions))

    assert_close(compute_scores(30, 100), compute_scores(1, 0), atol=1e-6, rtol=0)


def test_box_gates_are_half_at_the_image_center_and_antisymmetric_around_it():
    torch.manual_seed(0)
    encoder = RegionEncoder(3, 64, uses_boxes=True, box_spread=4)
    with torch.no_grad():
        encoder.position.weight[:, 4:] = 0  # The weights of a box's aspect ratio and area.
    boxes = torch.tensor([[[40.0, 30, 60, 70], [0, 40, 20, 60], [80, 40, 100, 60]]])
    center, left, right = encoder.position(compute_box_geometry(boxes, torch.tensor([[100, 100]])))[0].sigmoid()
    assert_close((center, left + right), (torch.full((64,), 0.5), torch.ones(64)))
    assert (left - right).abs().mean() > 0.3
