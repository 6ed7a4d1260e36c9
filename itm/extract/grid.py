"""Regions without a detector: a square grid over a vision transformer's patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from itm.device import DeviceConfig, is_out_of_memory
from itm.errors import ItmError
from itm.extract.detector import OMIT_DEFAULT, Detector, Regions
from itm.extract.grid_pooling import CELLS, build_pooling_matrix, compute_cell_boxes
from itm.extract.hub import Snapshot, fetch_model
from itm.extract.legacy_fingerprints import add_normalization, read_legacy_normalization
from itm.extract.model_loading import Normalization, check_layers, load_model, read_image_settings
from itm.files.reading import read_json

GPU_BATCH_PIXELS = 128 * 224**2


@dataclass(frozen=True)
class GridSettings:
    layers: tuple[int, ...] = (-5, -3, -1)  # 1 is the first layer and -1 the last: 8, 10 and 12 of twelve
    side: int = 0  # images are resized to side x side pixels; 0 takes the model's own size
    regions: int = field(default=CELLS**2, metadata={OMIT_DEFAULT: True})  # a square, at most the patch count

    def __post_init__(self) -> None:
        if not self.layers or not 0 <= self.side <= 2048:
            raise ItmError("grid needs at least one of `layers`, and a `side` of at most 2048.")
        if self.regions < 1 or math.isqrt(self.regions) ** 2 != self.regions:
            raise ItmError(f"regions must be a square number, such as 36, 49 or 196, got {self.regions}.")


class Grid(Detector):
    """A region is, for each chosen layer, the mean of its cell's patches joined to the class token."""

    Settings = GridSettings
    default_weights = "facebook/dinov2-small"

    def __init__(
        self, weights: str, settings: GridSettings, hardware: DeviceConfig, revision: str | None = None
    ) -> None:
        snapshot = fetch_model(weights, revision)
        self.model = _load_vision_model(snapshot).to(hardware.device)
        config, preprocessing = self.model.config, read_image_settings(snapshot)
        error_prefix = f"{weights} is not a vision transformer with a square grid of patches, which grid needs"
        self.patch = getattr(config, "patch_size", None) or 0
        if not (isinstance(self.patch, int) and self.patch and hasattr(config, "hidden_size") and preprocessing):
            raise ItmError(f"{error_prefix}. Try {self.default_weights}.")
        check_layers(settings.layers, config.num_hidden_layers, weights)
        self.takes_patches = config.model_type == "siglip2_vision_model"  # NaFlex, which has no size of its own
        size = preprocessing.get("crop_size") or preprocessing.get("size") or getattr(config, "image_size", 224)
        size = math.isqrt(config.num_patches) * self.patch if self.takes_patches else size
        self.native_size = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
        self.side = self.min_side = settings.side or self.native_size
        self.patches = self.side // self.patch
        self.cells = math.isqrt(settings.regions)
        normalization = Normalization().with_settings(preprocessing)
        self.mean, self.deviation = torch.tensor([normalization.mean, normalization.deviation], device=hardware.device)
        self.pooling_matrices: dict[int, Tensor] = {}  # by a layer's patches per side
        inner = getattr(self.model, "vision_model", self.model)
        norms = (getattr(inner, name, None) for name in ("layernorm", "post_layernorm", "norm"))
        self.norm = next((norm for norm in norms if norm is not None), torch.nn.Identity())
        self.layers, self.hardware = settings.layers, hardware
        self.hidden_size = config.hidden_size
        self.batch_size = 4 if hardware.device.type == "cpu" else max(1, GPU_BATCH_PIXELS // self.side**2)
        self.thread_count = int(hardware.device.type == "cuda")
        self.fingerprint = add_normalization(snapshot.fingerprint, normalization, read_legacy_normalization(snapshot))
        self.revision = snapshot.revision
        try:  # No configuration states whether a model is compatible, so one image is tried before any work.
            self.detect([self.prepare(Image.new("RGB", (1, 1)))])
        except Exception as error:
            if isinstance(error, ItmError) or is_out_of_memory(error):
                raise
            raise ItmError(f"{error_prefix} ({error}). Try {self.default_weights}.") from error

    @classmethod
    def download(cls, weights: str) -> object:
        return fetch_model(weights)

    def prepare(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes [side, side, 3] of the whole of `image`, without cropping, and the cells' boxes."""
        pixels = np.array(image.resize((self.side, self.side), Image.Resampling.BICUBIC))
        return pixels, compute_cell_boxes(0, 0, *image.size, self.cells)

    def compute_states(self, prepared: Sequence[tuple[np.ndarray, np.ndarray]]) -> Sequence[Tensor]:
        """Return the model's hidden states for the `prepared` images, [N, T, H] each."""
        pixels = torch.from_numpy(np.stack([pixels for pixels, _ in prepared])).to(self.hardware.device)
        pixels = ((pixels.float() / 255 - self.mean) / self.deviation).permute(0, 3, 1, 2).contiguous()
        with self.hardware.autocast():
            return tuple(self.model(**self._build_inputs(pixels), output_hidden_states=True).hidden_states)

    @torch.inference_mode()
    def detect(self, prepared: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[Regions]:
        states = self.compute_states(prepared)
        if states[0].shape[1] < self.patches**2:
            raise ValueError("it drops patches")
        features = torch.cat([self.pool_cells(states[layer].float()) for layer in self.layers], dim=-1)
        return [Regions(row, boxes) for row, (_, boxes) in zip(features.cpu().numpy(), prepared, strict=True)]

    def _build_inputs(self, pixels: Tensor) -> dict[str, Any]:
        """Return the model's arguments for `pixels` [N, 3, side, side]."""
        if not self.takes_patches:
            return {"pixel_values": pixels} | (
                {} if self.side == self.native_size else {"interpolate_pos_encoding": True}
            )
        patches = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        patches = patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)  # [N, patches², patch² * 3]
        return {
            "pixel_values": patches,
            "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.long),
            "spatial_shapes": torch.full((len(pixels), 2), self.patches),
        }

    def pool_cells(self, tokens: Tensor) -> Tensor:
        """Pool one layer's `tokens` [N, T, H] to [N, regions, 2H]: each cell's mean, and the class token.

        A model with no class token uses its mean patch. Swin's later stages have fewer patches and more channels.
        """
        token_count, channel_count = tokens.shape[1:]
        patches_per_side = min(self.patches, math.isqrt(token_count))
        if patches_per_side < self.patches and patches_per_side**2 != token_count:
            raise ValueError(f"a layer has {token_count} tokens")
        if patches_per_side < self.cells:
            raise ItmError(
                f"regions={self.cells**2} exceeds the {patches_per_side**2} patches that a layer in "
                f"{list(self.layers)} has at side={self.side}. Lower regions, or raise side."
            )
        if patches_per_side not in self.pooling_matrices:
            with torch.inference_mode(False):  # Fine-tuning saves the matrix for its backward pass.
                self.pooling_matrices[patches_per_side] = build_pooling_matrix(patches_per_side, self.cells).to(
                    tokens.device
                )
        tokens = self.norm(tokens) if channel_count == self.hidden_size else F.layer_norm(tokens, (channel_count,))
        patches = tokens[:, -(patches_per_side**2) :]
        global_embedding = tokens[:, :1] if token_count > patches.shape[1] else patches.mean(1, keepdim=True)
        cells = self.pooling_matrices[patches_per_side] @ patches
        return torch.cat([cells, global_embedding.expand_as(cells)], dim=-1)


def _load_vision_model(snapshot: Snapshot) -> Any:
    """Load only the vision tower of `snapshot`, since a dual encoder does not return its hidden states."""
    import transformers

    config = read_json(snapshot.path / "config.json")
    family = {"clip": "CLIP", "siglip": "Siglip", "siglip2": "Siglip2"}.get(config.get("model_type"))
    if family:
        return load_model(getattr(transformers, f"{family}VisionModel"), snapshot)
    model = load_model(transformers.AutoModel, snapshot)
    is_vision_model = str(config.get("model_type")).endswith("_vision_model")
    return model if is_vision_model else getattr(model, "vision_model", model)
