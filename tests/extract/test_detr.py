import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.detr import Detr, average_pool_boxes
from itm.extract.hub import fetch_model
from itm.extract.model_loading import load_model

CPU = DeviceConfig(torch.device("cpu"))
SMALL_SETTINGS = Detr.Settings(short_side=224, long_side=400)
CAT, DOG = 17, 18


@pytest.fixture(scope="module")
def detr():
    return Detr(Detr.default_weights, SMALL_SETTINGS, CPU)


@pytest.fixture(scope="module")
def image(test_data_directory):
    return Image.open(test_data_directory / "detector-golden" / "photo.png").convert("RGB")


def detect_regions(detector, image):
    return detector.detect([detector.prepare(image)])[0]


def test_detr_detects_the_cat_and_the_dog(detr, image):
    regions = detect_regions(detr, image)
    assert regions.features.shape == (36, 2048)
    assert {CAT, DOG} <= set(regions.classes[regions.confidences > 0.8])
    assert (np.diff(regions.confidences) <= 0).all()


def test_detr_equals_the_transformers_model_with_a_timm_backbone(detr, image):
    pytest.importorskip("timm")
    from transformers import DetrForObjectDetection, DetrImageProcessor

    snapshot = fetch_model(Detr.default_weights)
    reference = load_model(DetrForObjectDetection, snapshot)
    processor = DetrImageProcessor.from_pretrained(snapshot.path, size={"shortest_edge": 224, "longest_edge": 400})
    pixels, _ = detr.prepare(image)
    torch.testing.assert_close(pixels, processor(image, return_tensors="pt").pixel_values, atol=0.04, rtol=0)

    (expected,) = processor.post_process_object_detection(
        reference(pixels), threshold=0, target_sizes=[image.size[::-1]]
    )
    top_indices = expected["scores"].argsort(descending=True)[:36]
    size = torch.tensor(image.size * 2)
    boxes = expected["boxes"][top_indices].clamp(min=0).minimum(size)
    regions = detect_regions(detr, image)
    np.testing.assert_array_equal(regions.classes, expected["labels"][top_indices])
    np.testing.assert_allclose(regions.confidences, expected["scores"][top_indices], atol=1e-4)
    np.testing.assert_allclose(regions.boxes, boxes, atol=0.02)
    feature_map = reference.model.backbone.model(pixels)[-1][0]
    np.testing.assert_allclose(regions.features, average_pool_boxes(feature_map, boxes / size), atol=1e-3)


def test_detr_requires_neither_timm_nor_torchvision(detr):
    program = """
import sys
sys.modules.update(timm=None, torchvision=None)
from PIL import Image
from itm.extract.detr import Detr
from itm.device import select_device
detr = Detr(Detr.default_weights, Detr.Settings(224, 400), select_device("cpu", "float32"))
print(detr.detect([detr.prepare(Image.new("RGB", (40, 30), "red"))])[0].features.mean())
"""
    stdout = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout
    assert float(stdout) == pytest.approx(
        detect_regions(detr, Image.new("RGB", (40, 30), "red")).features.mean(), rel=1e-3
    )


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 900)])
def test_detr_returns_36_valid_regions_for_extreme_image_sizes(detr, size):
    regions = detect_regions(detr, Image.new("RGB", size))
    assert regions.features.shape == (36, 2048) and np.isfinite(regions.features).all()
    assert (regions.boxes >= 0).all() and (regions.boxes <= size * 2).all()
    assert (regions.boxes[:, 2:] > regions.boxes[:, :2]).all()


def test_detr_is_independent_of_other_images_in_the_batch(detr, image):
    _, batched = detr.detect([detr.prepare(Image.new("RGB", (30, 40))), detr.prepare(image)])
    np.testing.assert_array_equal(batched.features, detect_regions(detr, image).features)


def test_detr_matches_float32_with_automatic_precision(detr, image):
    default = Detr(Detr.default_weights, SMALL_SETTINGS, DeviceConfig(CPU.device, torch.bfloat16, is_automatic=True))
    np.testing.assert_array_equal(detect_regions(default, image).boxes, detect_regions(detr, image).boxes)


def test_detr_returns_float32_arrays_in_half_precision(detr, image, monkeypatch):
    small = image.resize((400, 32))
    exact = detect_regions(detr, small)
    monkeypatch.setattr(detr, "hardware", DeviceConfig(CPU.device, torch.bfloat16))
    approximate = detect_regions(detr, small)
    assert approximate.features.dtype == approximate.boxes.dtype == approximate.confidences.dtype == np.float32
    assert approximate.features.mean() == pytest.approx(exact.features.mean(), rel=0.3)


def test_average_pool_boxes_weights_cells_by_covered_area():
    feature_map = torch.tensor([[[1.0, 2.0], [3.0, 4.0]]])
    boxes = torch.tensor([[0, 0, 1, 1], [0.5, 0, 1, 0.5], [0, 0, 0.75, 0.5], [1, 1, 1, 1]])
    np.testing.assert_allclose(average_pool_boxes(feature_map, boxes)[:, 0], [2.5, 2, 4 / 3, 4], atol=1e-3)


def test_detr_rejects_another_model_type(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ItmError, match="is not a DETR model"):
        Detr(str(tmp_path), SMALL_SETTINGS, CPU)


def test_detr_settings_reject_a_short_side_above_the_long_side():
    with pytest.raises(ItmError, match="short_side=2000 and long_side=1333"):
        Detr.Settings(short_side=2000)
