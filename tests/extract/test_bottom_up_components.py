"""Each optimized path compared with its reference, and the box rules that the golden image does not cover."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

pytest.importorskip("detectron2")

from torchvision.ops import roi_pool

from itm.extract.bottom_up import boxes as rules
from itm.extract.bottom_up.fusion import FusedPass, convolve_by_matmul, fold_norms
from itm.extract.bottom_up.head import RegionHead, find_distinct_windows
from itm.extract.bottom_up.preprocessing import prepare_image
from itm.extract.bottom_up.variants import CheckpointVariant
from itm.extract.detectron2_import import disable_torchscript

with disable_torchscript():
    from detectron2.layers import nms
    from detectron2.modeling.backbone.resnet import BottleneckBlock

IMAGE = prepare_image(Image.new("RGB", (800, 600)), CheckpointVariant.CAFFE, 600, 1000)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def sample_boxes(count, width=800, height=600):
    return (torch.rand(count, 2, 2).sort(1).values * torch.tensor([width, height])).flatten(1)


def make_disjoint_boxes(count):
    return torch.tensor([[20.0 * n, 0, 20 * n + 10, 10] for n in range(count)])


def test_shared_windows_equal_roi_pool_for_every_size():
    feature_map = torch.randn(1, 2, 70, 70)
    # Some extend beyond the map.
    boxes_of_all_sizes = torch.tensor([[8.0, 24, 8 + 16 * n, 24 + 16 * (71 - n)] for n in range(72)])
    proposals = torch.cat([boxes_of_all_sizes, sample_boxes(200, 1120, 1120), torch.tensor([[1120.0, 0, 1120, 0]])])
    windows, window_of_bin = find_distinct_windows(proposals)
    pooled = roi_pool(feature_map, [windows], 1)[:, :, 0, 0][window_of_bin].permute(0, 3, 1, 2)
    assert torch.equal(pooled, roi_pool(feature_map, [proposals], 14, 1 / 16))
    assert len(windows.unique(dim=0)) == len(windows) < window_of_bin.numel()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_region_head_equals_detectron2_res5(dtype, tolerance, monkeypatch):
    monkeypatch.setattr("itm.extract.bottom_up.head._GROUP_SIZE", 30)
    reference = torch.nn.Sequential(
        *(BottleneckBlock(inputs, 16, bottleneck_channels=4, dilation=2, norm="FrozenBN") for inputs in (8, 16, 16))
    )
    for statistic in reference.buffers():
        statistic.uniform_(0.5, 1)
    feature_map, proposals = torch.randn(1, 8, 38, 50), sample_boxes(50)
    expected = reference(roi_pool(feature_map, [proposals], 14, 1 / 16)).mean((2, 3))

    fused = copy.deepcopy(reference)
    fold_norms(fused)
    features = RegionHead(fused.to(dtype))(feature_map, proposals)
    torch.testing.assert_close(features, expected, atol=tolerance * expected.max().item(), rtol=0)


def test_region_head_pools_on_the_cpu_when_the_proposals_are_on_the_cpu():
    """Use the meta device to simulate MPS."""
    res5 = torch.nn.Sequential(BottleneckBlock(8, 16, bottleneck_channels=4, dilation=2, norm="FrozenBN"))
    fold_norms(res5)
    head, pooling_calls = RegionHead(res5.to("meta")), set()
    head.pool_window.register_forward_hook(
        lambda _, __, pooled: pooling_calls.add((pooled.device.type, len(pooled) % 256))
    )
    for count in (3, 20):
        features = head(torch.randn(1, 8, 38, 50), sample_boxes(count))
        assert features.is_meta and features.shape == (count, 16)
    assert pooling_calls == {("cpu", 0)}


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"), [(1, 1, 0, 1), (1, 2, 0, 1), (3, 1, 1, 1), (3, 1, 2, 2), (7, 2, 3, 1)]
)
@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 3, 9, 14)])
def test_convolve_by_matmul_equals_the_convolution(size, stride, padding, dilation, shape):
    conv, x = torch.nn.Conv2d(3, 5, size, stride, padding, dilation), torch.randn(shape)
    torch.testing.assert_close(convolve_by_matmul(conv, x), conv(x))


def test_fused_pass_marks_an_overflow_that_its_relu_has_hidden(monkeypatch):
    def convolve_add_relu(x, weight, residual, alpha, *parameters):
        """Imitate a cuDNN kernel that does not propagate NaN."""
        return torch.fmax(F.conv2d(x, weight, *parameters) + residual, x.new_zeros(()))

    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", convolve_add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, w, *rest: convolve_add_relu(x, w, 0, 1, *rest))
    block = BottleneckBlock(64, 64, bottleneck_channels=32, norm="FrozenBN")
    fold_norms(block)
    block.conv1.weight.abs_()
    x = torch.rand(2, 64, 3, 3)
    x[1] *= 60000
    fused = FusedPass()
    output = fused.run_bottlenecks([block.half()], x.half())
    assert output.isfinite().all()
    torch.testing.assert_close(fused.mark_overflows(output)[0], block(x[:1].half())[0], atol=0.05, rtol=0.01)
    assert output[1].isnan().all()


def select_like_caffe(boxes, probabilities):
    return rules.select_like_caffe(rules.compute_caffe_overlaps(boxes), probabilities)


@pytest.mark.parametrize("count", [1, 20, 150, 600])
@pytest.mark.parametrize("kind", ["peaked", "flat", "one class leads", "ties and zeros", "crowded"])
def test_caffe_selection_equals_per_class_nms(kind, count):
    boxes, logits = sample_boxes(count), torch.randn(count, 40) * (0.1 if kind == "flat" else 2)
    if kind == "one class leads":
        logits[:, 0] += 12
    if kind == "crowded":  # most boxes survive in no class
        boxes = boxes / 100 + torch.tensor([0, 0, 300, 300])
    probabilities = logits.softmax(1).round(decimals=1 if kind == "ties and zeros" else 9)
    confidences = torch.zeros(count)
    for scores in probabilities.T:
        order = scores.argsort(descending=True, stable=True)
        retained_indices = order[nms(boxes[order] + torch.tensor([0, 0, 1, 1]), -torch.arange(float(count)), 0.3)]
        confidences[retained_indices] = confidences[retained_indices].maximum(scores[retained_indices])
    expected = confidences.argsort(descending=True, stable=True)[:36]
    assert torch.equal(select_like_caffe(boxes, probabilities), expected)


def test_caffe_selection_keeps_proposal_order_with_exactly_36_confident_boxes():
    probabilities = torch.linspace(0.3, 0.9, 40)[:, None]
    assert select_like_caffe(make_disjoint_boxes(40), probabilities).tolist() == list(range(39, 3, -1))
    probabilities[:4] = 0.1
    assert select_like_caffe(make_disjoint_boxes(40), probabilities).tolist() == list(range(4, 40))


def test_airsplay_selection_raises_the_nms_threshold_until_36_boxes_remain():
    # pairs at IoU 2/3
    boxes = torch.cat([make_disjoint_boxes(18), make_disjoint_boxes(18) + torch.tensor([2, 0, 2, 0])])
    assert rules.select_like_airsplay(boxes, torch.arange(36.0)).tolist() == list(range(35, -1, -1))
    assert len(rules.select_like_airsplay(make_disjoint_boxes(5).repeat(10, 1), torch.rand(50))) == 5


@pytest.mark.parametrize("variant", CheckpointVariant)
def test_proposal_size_deltas_are_clamped(variant):
    anchor, deltas = torch.tensor([[400.0, 300, 401, 301]]), torch.tensor([[0.0, 0, 90, 90]])
    (box,) = rules.generate_proposals(anchor, torch.zeros(1), deltas, IMAGE, variant, 300)
    assert box[2] - box[0] == pytest.approx(1000 / 16 * (2 if variant is CheckpointVariant.CAFFE else 1))


@pytest.mark.parametrize(("variant", "expected_count"), [(CheckpointVariant.CAFFE, 1), (CheckpointVariant.AIRSPLAY, 2)])
def test_only_caffe_suppresses_at_the_threshold_itself(variant, expected_count):
    anchors = torch.tensor([[0.0, 0, 100, 100], [0, 0, 100, 70]])
    if variant is CheckpointVariant.CAFFE:  # decoding adds a pixel, and so does the overlap
        anchors[:, 2:] -= 2
    assert (
        len(rules.generate_proposals(anchors, torch.zeros(2), torch.zeros(2, 4), IMAGE, variant, 300)) == expected_count
    )


def test_regression_keeps_the_proposal_when_the_box_would_be_outside_the_image():
    proposals = torch.tensor([[700.0, 0, 800, 100]] * 2)
    regressed = rules.regress_boxes(proposals, torch.tensor([[50.0, 0, 0, 0], [-10, 0, 0, 0]]), IMAGE)
    assert regressed.tolist() == [[700, 0, 800, 100], [600, 0, 700, 100]]


@pytest.mark.parametrize("variant", CheckpointVariant)
@pytest.mark.parametrize(
    ("size", "resized"), [((640, 480), (800, 600)), ((500, 2000), (250, 1000)), ((4000, 1), (1000, 16))]
)
def test_prepare_image_resizes_within_the_size_limits(variant, size, resized):
    assert prepare_image(Image.new("RGB", size), variant, 600, 1000).size == resized


def test_caffe_preprocessing_downsamples_without_antialiasing():
    rgb = np.random.default_rng(0).integers(0, 256, (160, 240, 3), np.uint8)
    bgr = torch.from_numpy(rgb).flip(2).float() - torch.tensor([102.9801, 115.9465, 122.7717])
    expected = F.interpolate(bgr.permute(2, 0, 1)[None], (60, 90), mode="bilinear")
    pixels = prepare_image(Image.fromarray(rgb), CheckpointVariant.CAFFE, 60, 100).to_network_input(torch.device("cpu"))
    torch.testing.assert_close(pixels, expected, atol=0.01, rtol=0)
