"""DETR's 36 most confident boxes, each with the mean of its ResNet's last feature map inside the box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from itm.device import DeviceConfig
from itm.errors import ItmError
from itm.extract.detector import REGION_COUNT, Detector, Regions
from itm.extract.hub import Snapshot, fetch_model
from itm.extract.legacy_fingerprints import add_normalization
from itm.extract.model_loading import Normalization, load_model, read_image_settings
from itm.files.reading import read_json
from itm.progress import log

# The default when the model directory specifies none.
_IMAGENET_NORMALIZATION = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_FEATURE_STRIDE = 32  # input pixels
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}

# Maps timm's ResNet tensor names to transformers'. The substitutions are applied in order.
_TIMM_KEY_MAPPING = {
    r"\.model\.conv1\.": ".model.embedder.embedder.convolution.",
    r"\.model\.bn1\.": ".model.embedder.embedder.normalization.",
    **{rf"\.model\.layer{n + 1}\.": f".model.encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}


@dataclass(frozen=True)
class DetrSettings:
    short_side: int = 800  # The target length of the shorter side, in pixels.
    long_side: int = 1333  # The maximum length of the longer side, which takes precedence.

    def __post_init__(self) -> None:
        if not _FEATURE_STRIDE <= self.short_side <= self.long_side <= 4096:
            raise ItmError(
                f"short_side={self.short_side} and long_side={self.long_side} are invalid. "
                f"Set both from {_FEATURE_STRIDE} to 4096, with short_side no greater than long_side."
            )


class Detr(Detector):
    Settings = DetrSettings
    default_weights = "facebook/detr-resnet-50"
    min_side = 2000  # No reduced decoding below 144 megapixels, because any blur can change the boxes.

    def __init__(
        self, weights: str, settings: DetrSettings, hardware: DeviceConfig, revision: str | None = None
    ) -> None:
        snapshot = fetch_model(weights, revision)
        self.model = _load_detr(snapshot, weights).to(hardware.device)
        self.resnet = self.model.model.backbone.to(memory_format=torch.channels_last)
        self.settings, self.hardware = settings, hardware.with_evaluation_precision()
        if self.hardware != hardware:
            log.info("detr stays in float32, since half precision would pick other boxes.")
        self.normalization = _IMAGENET_NORMALIZATION.with_settings(read_image_settings(snapshot))
        self.fingerprint = add_normalization(snapshot.fingerprint, self.normalization, _IMAGENET_NORMALIZATION)
        self.revision = snapshot.revision

    @classmethod
    def download(cls, weights: str) -> Snapshot:
        return fetch_model(weights)

    def prepare(self, image: Image.Image) -> tuple[Tensor, tuple[int, int]]:
        scale = min(self.settings.short_side / min(image.size), self.settings.long_side / max(image.size))
        width, height = (max(round(side * scale), _FEATURE_STRIDE) for side in image.size)
        pixels = self.normalization(image.resize((width, height), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels)[None].permute(0, 3, 1, 2), image.size

    def detect(self, prepared: Sequence[tuple[Tensor, tuple[int, int]]]) -> list[Regions]:
        # No batching: DETR masks the padding of a batch, but its ResNet does not.
        return [self._detect_regions(pixels, size) for pixels, size in prepared]

    @torch.inference_mode()
    def _detect_regions(self, pixels: Tensor, size: tuple[int, int]) -> Regions:
        feature_maps: list[Tensor] = []
        hook = self.resnet.register_forward_hook(lambda _, __, stages: feature_maps.append(stages[-1][0]))
        with hook, self.hardware.autocast():
            queries = self.model.model(pixel_values=pixels.to(self.hardware.device)).last_hidden_state[0].float()
        probabilities = self.model.class_labels_classifier(queries).softmax(1)[:, :-1]  # the last is "no object"
        confidences, classes = probabilities.max(1)  # [Q]
        top_indices = confidences.argsort(descending=True, stable=True).repeat(REGION_COUNT)[:REGION_COUNT]
        centers, box_sizes = self.model.bbox_predictor(queries[top_indices]).sigmoid().chunk(2, 1)
        # [36, 4], as fractions of the image size
        boxes = torch.cat([centers - box_sizes / 2, centers + box_sizes / 2], 1).clamp(0, 1)
        features = average_pool_boxes(feature_maps[0][0].float(), boxes)
        outputs = (features, boxes * boxes.new_tensor(size * 2), classes[top_indices], confidences[top_indices])
        return Regions(*(values.cpu().numpy() for values in outputs))


def average_pool_boxes(feature_map: Tensor, boxes: Tensor) -> Tensor:
    """Average `feature_map` [C, h, w] over `boxes` [N, 4] to [N, C].

    The coordinates are fractions of the map's size. Each cell is weighted by the area that the box covers.
    """
    row_weights, column_weights = (
        _compute_cell_weights(boxes[:, 1::2], feature_map.shape[1]),
        _compute_cell_weights(boxes[:, 0::2], feature_map.shape[2]),
    )
    return (row_weights[:, :, None] * column_weights[:, None, :]).flatten(1) @ feature_map.flatten(1).T


def _compute_cell_weights(spans: Tensor, cell_count: int) -> Tensor:
    """Return the fraction [N, cell_count] of each of `spans` [N, 2] in each cell. An empty span selects its cell."""
    start, end = (spans * cell_count).chunk(2, 1)
    edges = torch.arange(cell_count, device=spans.device)
    overlaps = ((end + 1e-4).minimum(edges + 1) - (start - 1e-4).maximum(edges)).clamp(min=0)
    return overlaps / overlaps.sum(1, keepdim=True)


def _load_detr(snapshot: Snapshot, name: str) -> Any:
    """Load `snapshot`, converting the published models' timm ResNet to transformers' so that timm is not required."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = read_json(snapshot.path / "config.json")
    if not isinstance(config, dict) or config.get("model_type") != "detr":
        raise ItmError(f"{name} is not a DETR model, which --detector detr needs. Try {Detr.default_weights}.")
    backbone = config.get("backbone_config") or {"model_type": "timm_backbone", "backbone": config.get("backbone")}
    depths = _RESNET_DEPTHS.get(backbone.get("backbone") or "resnet50")
    if backbone.get("model_type") != "timm_backbone" or depths is None or config.get("dilation"):
        return load_model(DetrForObjectDetection, snapshot)
    config["backbone_config"] = ResNetConfig(depths=depths, out_features=["stage4"])
    return load_model(
        DetrForObjectDetection, snapshot, config=DetrConfig.from_dict(config), key_mapping=_TIMM_KEY_MAPPING
    )
