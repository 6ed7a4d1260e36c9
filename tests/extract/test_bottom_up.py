"""The full detector on synthetic weights, compared with the output of the authors' programs for the same weights."""

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from itm.device import DeviceConfig
from itm.extract.bottom_up import BottomUp
from itm.extract.bottom_up.time_estimate import format_duration
from tests.extract import synthetic_weights

pytest.importorskip("detectron2")

CPU = DeviceConfig(torch.device("cpu"))
GOLDEN_SETTINGS = BottomUp.Settings(short_side=228, long_side=380, proposals=64)
TINY_SETTINGS = BottomUp.Settings(short_side=48, long_side=96, proposals=3)


@pytest.fixture(scope="module")
def golden_directory(test_data_directory):
    yield test_data_directory / "detector-golden"
    synthetic_weights.clear_cache()


@pytest.fixture(scope="module")
def golden_image(golden_directory):
    return Image.open(golden_directory / "photo.png").convert("RGB")


@pytest.fixture(scope="module", params=["airsplay", "milvlg-caffe"])
def variant_name(request):
    return request.param


@pytest.fixture(scope="module")
def expected(golden_directory, variant_name):
    return dict(np.load(golden_directory / f"{variant_name}.npz"))


@pytest.fixture(scope="module")
def weights(golden_directory, variant_name, tmp_path_factory):
    path = synthetic_weights.write_checkpoint(
        golden_directory, variant_name, tmp_path_factory.mktemp("weights") / "no-suffix"
    )
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def detector(weights):
    return BottomUp(str(weights), GOLDEN_SETTINGS, CPU)


@pytest.fixture
def tiny_detector(detector, monkeypatch):
    monkeypatch.setattr(detector, "settings", TINY_SETTINGS)
    return detector


def detect_regions(detector, golden_image):
    return detector.detect([detector.prepare(golden_image)])[0]


def test_extract_images_stores_the_golden_regions(run_cli, weights, golden_directory, expected, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "photo.png").write_bytes((golden_directory / "photo.png").read_bytes())
    result = run_cli(
        *("extract-images", tmp_path / "photos", "--out", tmp_path / "store", "--weights", weights),
        *("--device", "cpu", "--precision", "float32"),
        *("--set", "short_side=228", "--set", "long_side=380", "--set", "proposals=64"),
    )
    assert result.exit_code == 0, result.output
    assert "--detector siglip" in result.stderr
    (shard,) = (tmp_path / "store" / "images").glob("*.h5")
    with h5py.File(shard) as shard_file:
        np.testing.assert_array_equal(shard_file["sizes"][0], (250, 187))
        np.testing.assert_array_equal(shard_file["classes"][0], expected["n64_classes"])
        np.testing.assert_allclose(shard_file["boxes"][0], expected["n64_boxes"], atol=0.02)
        np.testing.assert_allclose(shard_file["features"][0], expected["n64_features"], atol=2e-3)
        np.testing.assert_allclose(shard_file["confidences"][0], expected["n64_scores"], atol=2e-4)


@torch.inference_mode()
def test_stages_up_to_proposal_generation_match_the_golden_outputs(detector, golden_image, expected, monkeypatch):
    image = detector.prepare(golden_image)
    pixels = image.to_network_input(CPU.device)
    assert pixels.shape[1:] == tuple(expected["input_shape"])
    np.testing.assert_allclose(pixels[0, :, ::8, ::8], expected["input_sample"], atol=1e-3)
    feature_map = detector.model.compute_feature_maps([image])
    np.testing.assert_allclose(feature_map[0, ::64], expected["res4_sample"], atol=2e-4)
    [logits], [deltas] = detector.model.network.score_anchors(feature_map)

    def assert_proposals_match(expected_proposals):  # A few adjacent proposals are nearly tied, and may swap.
        proposals = detector.model.generate_proposals(image, feature_map, logits, deltas, 300)
        distances = torch.cdist(proposals, torch.from_numpy(expected_proposals), p=np.inf)
        error, rank = distances.min(1)
        assert len(rank) == len(expected_proposals) and error.max() < 0.02
        assert (rank - torch.arange(len(rank))).abs().max() <= 1

    assert_proposals_match(expected["proposals"])
    if "pre200_proposals" in expected:
        monkeypatch.setattr("itm.extract.bottom_up.boxes.MAX_CANDIDATES", 200)
        assert_proposals_match(expected["pre200_proposals"])


@pytest.mark.parametrize("size", [(1, 1), (64, 48), (5000, 1), (2, 700)])
def test_detect_returns_36_valid_regions_for_blank_and_thin_images(tiny_detector, size):
    regions = detect_regions(tiny_detector, Image.new("RGB", size, "white"))
    assert regions.features.shape == (36, 2048) and regions.classes.shape == regions.confidences.shape == (36,)
    assert np.isfinite(regions.features).all() and regions.features.any(1).all()
    assert (regions.boxes >= 0).all() and (regions.boxes <= size * 2).all()
    assert (regions.boxes[:, 2:] > regions.boxes[:, :2]).all()


def test_detect_repeats_regions_cyclically_when_there_are_too_few(tiny_detector, golden_image):
    regions = detect_regions(tiny_detector, golden_image)
    assert len(np.unique(regions.boxes, axis=0)) == 3
    np.testing.assert_array_equal(regions.features[3:], regions.features[:-3])


def test_detect_is_independent_of_other_images_in_the_batch(tiny_detector, golden_image):
    _, batched = tiny_detector.detect(
        [tiny_detector.prepare(Image.new("RGB", (30, 40))), tiny_detector.prepare(golden_image)]
    )
    np.testing.assert_array_equal(batched.features, detect_regions(tiny_detector, golden_image).features)


def test_detect_batches_images_of_one_size_and_keeps_their_order(tiny_detector, golden_image):
    images = [golden_image, Image.new("RGB", (30, 40)), golden_image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)]
    for image, batched in zip(
        images, tiny_detector.detect([tiny_detector.prepare(image) for image in images]), strict=True
    ):
        unbatched = detect_regions(tiny_detector, image)
        np.testing.assert_allclose(batched.boxes, unbatched.boxes, atol=0.02)
        np.testing.assert_allclose(batched.features, unbatched.features, atol=1e-4)


def test_float16_repeats_an_image_in_float32_only_after_an_overflow(weights, tiny_detector, golden_image):
    expected = detect_regions(tiny_detector, golden_image)
    detector = BottomUp(str(weights), TINY_SETTINGS, DeviceConfig(CPU.device, torch.float16))
    rounded = detect_regions(detector, golden_image)
    assert not np.array_equal(rounded.features, expected.features)
    np.testing.assert_allclose(rounded.features[0], expected.features[0], atol=0.02)
    with torch.inference_mode():
        detector.model.network.backbone.res4[20].conv1.bias[0] = torch.inf
    np.testing.assert_array_equal(detect_regions(detector, golden_image).features, expected.features)


def test_half_precision_matches_the_golden_regions(weights, golden_image, expected):
    regions = detect_regions(
        BottomUp(str(weights), GOLDEN_SETTINGS, DeviceConfig(CPU.device, torch.bfloat16, is_automatic=True)),
        golden_image,
    )
    assert regions.boxes.dtype == regions.features.dtype == regions.confidences.dtype == np.float32
    np.testing.assert_array_equal(regions.classes, expected["n64_classes"])
    np.testing.assert_allclose(regions.boxes, expected["n64_boxes"], atol=0.02)
    np.testing.assert_allclose(regions.features, expected["n64_features"], atol=2e-3)
    np.testing.assert_allclose(regions.confidences, expected["n64_scores"], atol=2e-4)


def test_screening_overflow_does_not_change_the_features(tiny_detector, golden_image, monkeypatch):
    exact = detect_regions(tiny_detector, golden_image)
    monkeypatch.setattr(
        tiny_detector.model, "screening_head", lambda _, boxes: torch.full((len(boxes), 2048), torch.inf)
    )
    monkeypatch.setattr(tiny_detector.model, "screening_tolerance", 1.03, raising=False)
    np.testing.assert_allclose(detect_regions(tiny_detector, golden_image).features, exact.features, atol=1e-4)


def test_forecast_is_for_cpus_only(detector, monkeypatch):
    monkeypatch.setattr("itm.extract.bottom_up.detector.estimate_seconds_per_image", lambda *_: 9.0)
    assert "about 20 hours for 8,000 images" in detector.describe_time_estimate(8000)
    monkeypatch.setattr(detector, "hardware", DeviceConfig(torch.device("cuda")))
    assert detector.describe_time_estimate(8000) is None


def test_duration_formatting_selects_the_unit():
    assert [format_duration(s) for s in (0.2, 90, 600, 86400, 5e5)] == [
        "a second",
        "90 seconds",
        "10 minutes",
        "24 hours",
        "6 days",
    ]
