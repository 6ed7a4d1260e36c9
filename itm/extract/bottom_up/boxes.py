"""Box arithmetic in float32: generate proposals from anchors, and select 36 of them."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from itm.extract.bottom_up.preprocessing import PreparedImage
from itm.extract.bottom_up.variants import STRIDE, CheckpointVariant
from itm.extract.detector import REGION_COUNT
from itm.extract.detectron2_import import disable_torchscript

with disable_torchscript():
    from detectron2.layers import nms
    from detectron2.modeling.box_regression import Box2BoxTransform

MAX_CANDIDATES = 6000  # The maximum number of anchors that enter the proposals' NMS.
_PROPOSAL_IOU = 0.7
_AIRSPLAY_IOUS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_CAFFE_IOU = 0.3
_CAFFE_CONFIDENCE_THRESHOLD = 0.2
_PROBABILITY_FLOORS = (2**-3, 2**-5, 2**-7, 2**-9, 2**-12, 2**-20, 0)  # Probabilities are sorted one range at a time.
_CAFFE_MIN_BOX_SIZE = 16  # In pixels of the original image.


def generate_anchors(cell_anchors: Tensor, rows: int, columns: int) -> Tensor:
    """Shift `cell_anchors` [12, 4] to each cell of the feature map, giving [rows * columns * 12, 4]."""
    y_offsets, x_offsets = (torch.arange(count, device=cell_anchors.device) * STRIDE for count in (rows, columns))
    shifts = torch.cartesian_prod(y_offsets, x_offsets).flip(1).repeat(1, 2)  # [cells, 4]
    return (shifts[:, None] + cell_anchors).flatten(0, 1)


def generate_proposals(
    anchors: Tensor, logits: Tensor, deltas: Tensor, image: PreparedImage, variant: CheckpointVariant, max_count: int
) -> Tensor:
    """Return proposals [N, 4], best first, from `anchors` [A, 4], `logits` [A] and `deltas` [A, 4].

    If no box is valid, the only proposal is the full image.
    """
    order = logits.argsort(descending=True, stable=True)
    anchors, deltas = anchors[order], deltas[order]
    decode = Box2BoxTransform(weights=(1, 1, 1, 1)).apply_deltas
    if variant is CheckpointVariant.CAFFE:
        boxes = _clip_boxes(decode(deltas, _to_inclusive(anchors)), image.size, margin=1)
        min_size = max(_CAFFE_MIN_BOX_SIZE * min(image.scale), 1)  # The floor rejects empty boxes in a huge image.
        boxes = boxes[_is_larger_than(_to_inclusive(boxes), min_size)][:MAX_CANDIDATES]
        extents, threshold = _to_inclusive(boxes), _get_previous_float32(_PROPOSAL_IOU)
    else:
        boxes = _clip_boxes(decode(deltas[:MAX_CANDIDATES], anchors[:MAX_CANDIDATES]), image.size)
        boxes = boxes[_is_larger_than(boxes, 0)]
        extents, threshold = boxes, _PROPOSAL_IOU
    if not len(boxes):
        return boxes.new_tensor([(0, 0, *image.size)])
    return boxes[_run_sorted_nms(extents, threshold)[:max_count]]


def regress_boxes(proposals: Tensor, deltas: Tensor, image: PreparedImage) -> Tensor:
    """Apply the box head's `deltas` [N, 4] to `proposals` [N, 4], except where the box would be outside `image`."""
    boxes = _clip_boxes(Box2BoxTransform(weights=(10, 10, 5, 5)).apply_deltas(deltas, proposals), image.size)
    return boxes.where(_is_larger_than(boxes, 0)[:, None], proposals)


def select_like_airsplay(boxes: Tensor, confidences: Tensor) -> Tensor:
    """Return at most 36 indices into `boxes` [N, 4], by the strictest class-agnostic NMS that retains 36."""
    order = confidences.argsort(descending=True, stable=True)
    boxes = boxes[order]
    for threshold in _AIRSPLAY_IOUS:
        retained = _run_sorted_nms(boxes, threshold)
        if len(retained) >= REGION_COUNT:
            break
    return order[retained[:REGION_COUNT]]


def compute_caffe_overlaps(boxes: Tensor) -> list[int]:
    """Return for each of `boxes` [N, 4] a bit mask of the boxes that it suppresses. Bit n stands for row n."""
    extents = _to_inclusive(boxes)
    overlapping = torch.cat([box_iou(chunk, extents) >= _CAFFE_IOU for chunk in extents.split(512)])  # [N, N]
    return [int.from_bytes(row, "little") for row in np.packbits(overlapping.numpy(), axis=1, bitorder="little")]


def select_like_caffe(overlaps: list[int], probabilities: Tensor) -> Tensor:
    """Return at most 36 row indices, ranked by their highest `probabilities` [N, K] that survive per-class NMS.

    NMS takes a class's boxes from the most probable down. So all classes can share one pass over the probabilities,
    and it can stop as soon as the best 37 boxes are known.
    """
    confidences: dict[int, float] = {}  # by row, best first
    suppressed = [0] * probabilities.shape[1]  # for each class, a bit for each row
    for row, label, probability in _iterate_descending(probabilities.numpy()):
        if not suppressed[label] >> row & 1:
            suppressed[label] |= overlaps[row]
            confidences.setdefault(row, probability)
            if len(confidences) == min(REGION_COUNT + 1, len(overlaps)):
                break
    confident_rows = [row for row, confidence in confidences.items() if confidence >= _CAFFE_CONFIDENCE_THRESHOLD]
    if len(confident_rows) == REGION_COUNT:  # The original code then retains the proposals' order.
        return torch.tensor(sorted(confident_rows))
    suppressed_rows = (row for row in range(len(overlaps)) if row not in confidences)
    return torch.tensor(list(islice(chain(confidences, suppressed_rows), REGION_COUNT)))


def _iterate_descending(probabilities: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield the row, column and value of each positive entry of `probabilities`, sorted lazily, with ties by row."""
    values, ceiling = probabilities.ravel(), np.inf
    for floor in _PROBABILITY_FLOORS:
        indices = np.flatnonzero(values > floor)
        indices = indices[values[indices] <= ceiling]
        indices = indices[np.argsort(-values[indices], kind="stable")]
        rows, columns = np.divmod(indices, probabilities.shape[1])
        yield from zip(rows.tolist(), columns.tolist(), values[indices].tolist(), strict=True)
        ceiling = floor


def _get_previous_float32(threshold: float) -> float:
    """Return the float32 below `threshold`. Caffe suppresses at the threshold itself, and torchvision above it."""
    return float(np.nextafter(np.float32(threshold), np.float32(0)))


def _run_sorted_nms(boxes: Tensor, threshold: float) -> Tensor:
    """Run NMS on `boxes` that are sorted best first, so that ties resolve identically on every device."""
    return nms(boxes, -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device), threshold)


def _to_inclusive(boxes: Tensor) -> Tensor:
    """Extend `boxes` [N, 4] by one pixel, since Caffe's width and height include both end pixels."""
    return torch.cat([boxes[:, :2], boxes[:, 2:] + 1], 1)


def _clip_boxes(boxes: Tensor, size: tuple[int, int], margin: int = 0) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor(size * 2) - margin)


def _is_larger_than(boxes: Tensor, length: float) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2] > length).all(1)
