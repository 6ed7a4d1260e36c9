"""Run the full detector on a batch of images.

Half precision moves proposals and swaps close scores, so by default it only screens: all proposals pass through res5 in
half precision, and those that could be among the 36 pass through it again in float32.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, chain

import torch
from torch import Tensor

from itm.device import DeviceConfig
from itm.extract.bottom_up import boxes as rules
from itm.extract.bottom_up.head import RegionHead
from itm.extract.bottom_up.network import Network
from itm.extract.bottom_up.preprocessing import PreparedImage
from itm.extract.bottom_up.variants import CLASS_COUNT, CheckpointVariant
from itm.extract.detector import REGION_COUNT, Regions

# The factor by which screening in each precision may underestimate the odds of a class.
SCREENING_TOLERANCE = {torch.bfloat16: 1.15, torch.float16: 1.08}
MAX_BACKBONE_BATCH_SIZE = 8  # bounds the activations to about 2 GB


class FasterRcnn:
    """Takes ownership of `network`, and runs it on `hardware`.

    An explicit float16 applies to all convolutions, and an image that overflows is repeated in float32. Any other half
    precision only screens.
    """

    def __init__(self, network: Network, hardware: DeviceConfig) -> None:
        self.variant, self.device = network.variant, hardware.device
        self.network, self.head = network.optimize(self.device), RegionHead(network.res5)
        self.screening_head: RegionHead | None = None
        self.float32_model: FasterRcnn | None = None
        if hardware.dtype == torch.float16 and not hardware.is_automatic:
            self.float32_model = FasterRcnn(copy.deepcopy(network), hardware.with_float32())
            self.head = RegionHead(network.cast_convolutions(torch.float16).res5)
        elif hardware.is_mixed_precision:
            # CUDA is as fast in float16, whose smaller error leaves fewer proposals to repeat.
            dtype = torch.float16 if self.device.type == "cuda" and hardware.is_automatic else hardware.dtype
            self.screening_head = RegionHead(copy.deepcopy(network.res5).to(dtype))
            self.screening_tolerance = SCREENING_TOLERANCE[dtype]

    @torch.inference_mode()
    def detect_regions(self, images: Sequence[PreparedImage], max_proposals: int) -> list[Regions]:
        """Return the regions of each of `images`. Only images of one size share a batch, since padding changes them."""
        indices_by_size = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_size[image.size].append(index)
        regions = {}
        for indices in chain(*(batched(group, MAX_BACKBONE_BATCH_SIZE) for group in indices_by_size.values())):
            feature_maps = self.compute_feature_maps([images[index] for index in indices])
            outputs = zip(indices, feature_maps.split(1), *self.network.score_anchors(feature_maps), strict=True)
            for index, feature_map, logits, deltas in outputs:
                regions[index] = self._detect_in_image(images[index], feature_map, logits, deltas, max_proposals)
        return [regions[index] for index in range(len(images))]

    def compute_feature_maps(self, images: Sequence[PreparedImage]) -> Tensor:
        """Return res4 [B, 1024, h, w] for `images` of one size."""
        return self.network.run_backbone(torch.cat([image.to_network_input(self.device) for image in images]))

    def generate_proposals(
        self, image: PreparedImage, feature_map: Tensor, logits: Tensor, deltas: Tensor, max_proposals: int
    ) -> Tensor:
        """Return proposals [N, 4] in input pixels, best first, from the anchors' `logits` [A] and `deltas` [A, 4].

        Under mps they are on the host, and so is the pooling that follows: torchvision's RoIPool is very slow there,
        and each new number of boxes would be compiled anew.
        """
        anchors = rules.generate_anchors(self.network.anchors, *feature_map.shape[2:])
        anchors, logits, deltas = (tensor.cpu() if tensor.is_mps else tensor for tensor in (anchors, logits, deltas))
        return rules.generate_proposals(anchors, logits, deltas, image, self.variant, max_proposals)

    def _detect_in_image(
        self, image: PreparedImage, feature_map: Tensor, logits: Tensor, deltas: Tensor, max_proposals: int
    ) -> Regions:
        """Select the 36 regions on the host, since selection takes many small steps."""
        proposals = self.generate_proposals(image, feature_map, logits, deltas, max_proposals)  # [N, 4]
        host_proposals = proposals.cpu()
        features = (self.screening_head or self.head)(feature_map, proposals)  # [N, 2048]
        is_caffe = self.variant is CheckpointVariant.CAFFE
        overlaps = rules.compute_caffe_overlaps(image.to_original_pixels(host_proposals)) if is_caffe else []
        if self.float32_model and not (feature_map.amax() + logits.sum() + features.sum()).isfinite():
            return self.float32_model.detect_regions([image], max_proposals)[0]

        is_screened = torch.full((len(proposals),), self.screening_head is not None)
        probabilities, boxes = self._classify_proposals(
            image, host_proposals, features, self.screening_head is not None
        )
        while True:
            if is_caffe:
                selected = rules.select_like_caffe(overlaps, probabilities)
            else:
                selected = rules.select_like_airsplay(boxes, probabilities.amax(1))
            if not len(inexact := selected[is_screened[selected]]):
                break
            rows = inexact.to(features.device)
            features[rows] = exact_features = self.head(feature_map, proposals[rows.to(proposals.device)])
            probabilities[inexact], boxes[inexact] = self._classify_proposals(
                image, host_proposals[inexact], exact_features
            )
            is_screened[inexact] = False
        selected = selected.repeat(REGION_COUNT)[:REGION_COUNT]  # Fewer than 36 are repeated cyclically.
        confidences, classes = probabilities[selected].max(1)
        features, boxes = features[selected.to(features.device)].cpu(), image.to_original_pixels(boxes[selected])
        return Regions(*(values.numpy() for values in (features, boxes, classes, confidences)))

    def _classify_proposals(
        self, image: PreparedImage, proposals: Tensor, features: Tensor, is_screened: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return, on the host, the class probabilities [n, 1600] and the boxes [n, 4] that would be stored."""
        probabilities = self.network.classify(features)
        if is_screened:
            # With raised odds, and 1 after an overflow, each proposal that float32 would select is selected.
            tolerance = self.screening_tolerance
            probabilities = (probabilities * tolerance / (1 + (tolerance - 1) * probabilities)).nan_to_num(1)
        if self.variant is CheckpointVariant.CAFFE:
            return probabilities.contiguous().cpu(), proposals.clone()
        deltas = self.network.compute_box_deltas(features, probabilities.argmax(1))
        probabilities, deltas = torch.cat([probabilities, deltas], 1).cpu().split([CLASS_COUNT, 4], 1)  # one download
        return probabilities, rules.regress_boxes(proposals, deltas, image)
