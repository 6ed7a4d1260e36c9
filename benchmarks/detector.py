"""The bottom-up detector on random weights, and its reference implementation. Importing this needs detectron2."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.ops import roi_pool

from itm.device import DeviceConfig
from itm.extract.bottom_up.head import BINS
from itm.extract.bottom_up.model import FasterRcnn
from itm.extract.bottom_up.network import Network, to_checkpoint_key
from itm.extract.bottom_up.preprocessing import PreparedImage, prepare_image
from itm.extract.bottom_up.variants import STRIDE, CheckpointVariant

# Relative to He initialization: the stem takes pixels of 0 to 255, and the sum of 33 blocks must stay in range.
GAINS = {"stem.conv1": 1 / 64, "conv3": 0.2, "anchor_deltas": 0.05}
VARIANT = CheckpointVariant.CAFFE  # that of the default weights


def build_random_network(mean_feature: Tensor | None = None) -> Network:
    """Return a seeded network. Given the `mean_feature` [2048] of its regions, their confidences differ widely."""
    torch.manual_seed(0)
    network = Network(VARIANT).to_empty(device="cpu")
    for key, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.fill_(key.endswith(("weight", "running_var")))
        else:
            gain = next((gain for layer, gain in GAINS.items() if key.endswith(f"{layer}.weight")), 1)
            torch.nn.init.kaiming_normal_(tensor).mul_(gain)
    network.anchors = VARIANT.build_default_anchors()
    if mean_feature is not None:
        network.cls_score.weight.mul_(10)
        network.cls_score.bias.copy_(-network.cls_score.weight @ mean_feature)
    return network


def prepare_random_image(short_side: int) -> PreparedImage:
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))
    return prepare_image(image, VARIANT, short_side, 2 * short_side)


def compute_mean_feature(image: PreparedImage, hardware: DeviceConfig) -> Tensor:
    [regions] = FasterRcnn(build_random_network(), hardware.with_float32()).detect_regions([image], 12)
    return torch.from_numpy(regions.features.mean(0))


def save_random_weights(path: Path, image: Image.Image, hardware: DeviceConfig) -> None:
    """Write a checkpoint to `path` whose confidences differ widely on images like `image`."""
    network = build_random_network(compute_mean_feature(prepare_image(image, VARIANT, 600, 1000), hardware))
    torch.save({to_checkpoint_key(key): tensor for key, tensor in network.state_dict().items()}, path)


def compute_proposals(model: FasterRcnn, image: PreparedImage, max_proposals: int) -> tuple[Tensor, Tensor]:
    """Return the feature map and the proposals of `model` for `image`."""
    feature_map = model.compute_feature_maps([image])
    [logits], [deltas] = model.network.score_anchors(feature_map)
    return feature_map, model.generate_proposals(image, feature_map, logits, deltas, max_proposals)


def compute_reference_features(network: Network, pixels: Tensor, proposals: Tensor) -> Tensor:
    """Run detectron2's layers unchanged, as the published ports do: every bin of every proposal at once."""
    x = F.max_pool2d(network.backbone.stem.conv1(pixels).relu_(), kernel_size=3, stride=2, ceil_mode=True)
    for stage in network.backbone.stages:
        x = stage(x)
    network.rpn_head([x])
    return network.res5(roi_pool(x, [proposals], BINS, 1 / STRIDE)).mean((2, 3))


@torch.inference_mode()
def compare_with_reference(hardware: DeviceConfig) -> tuple[Tensor, Tensor, int]:
    """Return the features of 8 proposals on `hardware`, the CPU reference's, and the number of selected regions."""
    model, image = FasterRcnn(build_random_network(), hardware), prepare_random_image(192)
    feature_map, proposals = compute_proposals(model, image, 8)
    pixels = image.to_network_input(torch.device("cpu"))
    expected = compute_reference_features(build_random_network(), pixels, proposals.cpu())
    return model.head(feature_map, proposals), expected, len(model.detect_regions([image], 8)[0].features)
