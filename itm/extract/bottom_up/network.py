"""The detector's layers, built from detectron2's modules."""

from itertools import chain
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itm.extract.bottom_up.fusion import FusedPass, convolve, fold_norms
from itm.extract.bottom_up.variants import ANCHORS_PER_CELL, CLASS_COUNT, CheckpointVariant
from itm.extract.bottom_up.weights import ANCHORS_KEY, DetectorWeights
from itm.extract.detectron2_import import disable_torchscript

with disable_torchscript():
    from detectron2.modeling.backbone.resnet import BasicStem, BottleneckBlock, ResNet
    from detectron2.modeling.proposal_generator.rpn import StandardRPNHead


def _build_stage(
    block_count: int, in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1
) -> list[nn.Module]:
    return ResNet.make_stage(
        BottleneckBlock,
        block_count,
        in_channels=in_channels,
        out_channels=out_channels,
        bottleneck_channels=out_channels // 4,
        stride_per_block=[stride] + [1] * (block_count - 1),
        stride_in_1x1=True,
        dilation=dilation,
        norm="FrozenBN",
    )


class Network(nn.Module):
    """ResNet-101 up to res4, the proposal head, res5 and the two linear heads."""

    def __init__(self, variant: CheckpointVariant) -> None:
        super().__init__()
        self.variant = variant
        with torch.device("meta"):  # A tensor that is not loaded then raises, instead of staying random.
            stages = [
                _build_stage(3, 64, 256),
                _build_stage(4, 256, 512, stride=2),
                _build_stage(23, 512, 1024, stride=2),
            ]
            self.backbone = ResNet(BasicStem(norm="FrozenBN"), stages)
            self.res5 = nn.Sequential(*_build_stage(3, 1024, 2048, dilation=2))
            self.rpn_head = StandardRPNHead(in_channels=1024, num_anchors=ANCHORS_PER_CELL, conv_dims=[512])
            self.rpn_head.objectness_logits = nn.Conv2d(512, self.variant.objectness_row_count, 1)
            self.cls_score = nn.Linear(2048, CLASS_COUNT + 1)
            self.bbox_pred = nn.Linear(2048, 4 * (CLASS_COUNT + (self.variant is CheckpointVariant.CAFFE)))
            self.anchors = nn.Buffer(torch.empty(ANCHORS_PER_CELL, 4))
        self.requires_grad_(False).eval()

    @classmethod
    def from_checkpoint(cls, checkpoint: DetectorWeights) -> "Network":
        network = cls(checkpoint.variant)
        expected_state = network.state_dict()
        checkpoint.check_tensors({to_checkpoint_key(key): tensor for key, tensor in expected_state.items()})
        network.load_state_dict(
            {key: checkpoint.tensors[to_checkpoint_key(key)] for key in expected_state}, assign=True
        )
        return network

    def optimize(self, device: torch.device) -> Self:
        """Fold the norms and move to `device`. The methods below require this."""
        fold_norms(self)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self

    def cast_convolutions(self, dtype: torch.dtype) -> Self:
        """Cast all but the output layers to `dtype`. Scores and box arithmetic stay in float32."""
        for module in (self.backbone, self.rpn_head.conv, self.res5):
            module.to(dtype)
        return self

    def run_backbone(self, pixels: Tensor) -> Tensor:
        """Return res4 [B, 1024, H / 16, W / 16] for `pixels` [B, 3, H, W]."""
        stem, fused = self.backbone.stem.conv1, FusedPass()
        # Caffe pools without padding and rounds the size up, unlike detectron2's stem.
        x = F.max_pool2d(fused.convolve_relu(stem, pixels.to(stem.weight)), kernel_size=3, stride=2, ceil_mode=True)
        return fused.mark_overflows(fused.run_bottlenecks(chain.from_iterable(self.backbone.stages), x))

    def score_anchors(self, feature_maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [B, A] and deltas [B, A, 4] of all anchors, ordered by row, column and anchor."""
        hidden = FusedPass().convolve_relu(self.rpn_head.conv, feature_maps).float()
        logits = convolve(self.rpn_head.objectness_logits, hidden).permute(0, 2, 3, 1)  # [B, h, w, 12 or 24]
        if (
            self.variant is CheckpointVariant.CAFFE
        ):  # The difference ranks as the two-way softmax does, and never saturates.
            logits = logits[..., ANCHORS_PER_CELL:] - logits[..., :ANCHORS_PER_CELL]
        deltas = convolve(self.rpn_head.anchor_deltas, hidden).permute(0, 2, 3, 1)
        return logits.flatten(1), deltas.reshape(len(hidden), -1, 4)

    def classify(self, features: Tensor) -> Tensor:
        """Return the object classes' probabilities [N, 1600] for `features` [N, 2048]."""
        return self.cls_score(features).softmax(1)[:, self.variant.object_rows]

    def compute_box_deltas(self, features: Tensor, classes: Tensor) -> Tensor:
        """Return the deltas [N, 4] for `features` [N, 2048], computed only for each region's entry of `classes` [N]."""
        weight = self.bbox_pred.weight.unflatten(0, (CLASS_COUNT, 4))[classes]  # [N, 4, 2048]
        return (weight @ features[..., None])[..., 0] + self.bbox_pred.bias.view(CLASS_COUNT, 4)[classes]


def to_checkpoint_key(key: str) -> str:
    """Return the checkpoints' name for the state dict's `key`."""
    if key == "anchors":
        return ANCHORS_KEY
    parents = {"backbone": "", "rpn_head": "proposal_generator.", "res5": "roi_heads."}
    return parents.get(key.split(".")[0], "roi_heads.box_predictor.") + key
