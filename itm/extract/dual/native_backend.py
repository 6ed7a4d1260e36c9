"""The native backend for SigLIP and CLIP, which also computes an image's regions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from tokenizers import Encoding
from torch import Tensor

from itm.device import DeviceConfig
from itm.extract.dual.backend import TextBackend, VisionBackend
from itm.extract.dual.model_spec import TextSpec, VisionSpec
from itm.extract.dual.tokenizer import LazyTokenizer
from itm.extract.dual.tower import Tower
from itm.extract.grid_pooling import build_pooling_matrix, compute_cell_boxes
from itm.extract.hub import Snapshot


class NativeVision(VisionBackend):
    """The regions are a 6 x 6 grid. A region's first E features are the pooled embedding with attention restricted to
    that cell. The others are the cell's mean hidden state at three quarters of the tower's depth.
    """

    def __init__(self, snapshot: Snapshot, spec: VisionSpec, hardware: DeviceConfig) -> None:
        self.tower = tower = Tower(snapshot, "vision", spec.architecture, hardware)
        self.resize_config, self.image_size = spec.resize_config, spec.resize_config.image_size
        normalization = spec.normalization
        self.mean, self.deviation = torch.tensor([normalization.mean, normalization.deviation], device=tower.device)
        self.patch = tower.get_stored_tensor("embeddings.patch_embedding.weight").shape[-1]
        self.pooling = build_pooling_matrix(self.resize_config.image_size // self.patch).to(tower.device)

    def prepare(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 pixels [image_size, image_size, 3] of `image`, and the boxes that tile its crop."""
        resize_config, image_size = self.resize_config, self.resize_config.image_size
        width = height = resize_config.resized_size
        if resize_config.keeps_aspect_ratio:
            width, height = (resize_config.resized_size * length // min(image.size) for length in image.size)
        left, top = (width - image_size) // 2, (height - image_size) // 2
        crop_box = np.array([left, top, left + image_size, top + image_size]) * (image.size * 2) / ((width, height) * 2)
        pixels = np.array(image.resize((image_size, image_size), resize_config.resample, tuple(crop_box)))
        return pixels, compute_cell_boxes(*crop_box)

    @torch.inference_mode()
    def encode_batch(self, inputs: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
        tower, patch_count = self.tower, self.pooling.shape[1]
        x = self._embed(torch.from_numpy(np.stack(inputs)).to(tower.device))  # [N, L, H]
        middle = x
        for index in range(tower.depth - 1):
            x = tower.apply_layer(index, x)
            if index < 3 * tower.depth // 4:
                middle = x
        pooled, cells = self._pool_clip(x) if tower.is_clip else self._pool_siglip(x)
        middle = self.pooling @ F.layer_norm(middle[:, -patch_count:], middle.shape[-1:])
        return torch.cat([cells.float(), middle], dim=-1), pooled.float()

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        return (pixels.float() / 255 - self.mean) / self.deviation

    def _embed(self, pixels: Tensor) -> Tensor:
        tower, patch, pixels = self.tower, self.patch, self.normalize_pixels(pixels)
        patches = pixels.unfold(1, patch, patch).unfold(2, patch, patch).flatten(3).flatten(1, 2)  # [N, L, 3 patch²]
        x = tower.linear("embeddings.patch_embedding", patches).float()
        if tower.is_clip:
            x = torch.cat([tower.weight("embeddings.class_embedding").expand(len(x), 1, -1), x], dim=1)
        x += tower.weight("embeddings.position_embedding.weight")
        return tower.norm("pre_layrnorm", x) if tower.is_clip else x  # The checkpoint has this spelling.

    def _pool_siglip(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Pool `x` [N, L, H] with the learned probe, to the embeddings [N, E] and the cells' [N, 36, E]."""
        tower = self.tower
        patches = tower.norm("post_layernorm", tower.apply_layer(tower.depth - 1, x)).to(tower.dtype)
        weights, biases = (
            tower.weight(f"head.attention.in_proj_{k}", tower.dtype).chunk(3) for k in ("weight", "bias")
        )
        probe = tower.weight("head.probe", tower.dtype).expand(len(x), -1, -1)
        queries, keys, values = map(F.linear, (probe, patches, patches), weights, biases)
        attended = torch.cat([tower.attend(queries, keys, values), self.pooling @ values.float()], dim=1)
        y = tower.linear("head.attention.out_proj", attended).float()
        y += tower.apply_mlp("head.mlp", tower.norm("head.layernorm", y))
        return y[:, 0], y[:, 1:]

    def _pool_clip(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Pool `x` [N, L, H] with the class token's attention in the last layer, to [N, E] and [N, 36, E]."""
        tower, last = self.tower, f"encoder.layers.{self.tower.depth - 1}"
        cells = self.pooling @ tower.norm(f"{last}.layer_norm1", x[:, 1:])
        cells = tower.linear(f"{last}.self_attn.out_proj", tower.linear(f"{last}.self_attn.v_proj", cells))
        y = torch.cat([tower.apply_layer(tower.depth - 1, x, slice(1)), cells], dim=1)
        y = tower.linear("visual_projection", tower.norm("post_layernorm", y))
        return y[:, 0], y[:, 1:]


class NativeText(TextBackend):
    lowercases = True

    def __init__(self, snapshot: Snapshot, spec: TextSpec, cache_directory: Path, hardware: DeviceConfig) -> None:
        self.tower = Tower(snapshot, "text", spec.architecture, hardware)
        self.max_tokens, self.width = self.tower.get_stored_tensor("embeddings.position_embedding.weight").shape
        self.tokenizer, self.pad_id = LazyTokenizer(cache_directory / spec.tokenizer, self.max_tokens), spec.pad_id

    def tokenize(self, texts: list[str]) -> list[Encoding]:
        return list(self.tokenizer.get_tokenizer(texts).encode_batch(texts))

    def encode_batch(self, ids: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
        tower = self.tower
        x = tower.get_stored_tensor("embeddings.token_embedding.weight")[ids].to(tower.device, torch.float32)
        x += tower.weight("embeddings.position_embedding.weight")[: ids.shape[1]]
        states = torch.zeros_like(x[:, :max_length])
        for index in range(tower.depth - 1):
            x = tower.apply_layer(index, x, causal=tower.is_clip)
            states += F.layer_norm(x[:, :max_length], x.shape[-1:])
        last = tower.norm("final_layer_norm", tower.apply_layer(tower.depth - 1, x, slice(-1, None))[:, 0])
        return states / max(1, tower.depth - 1), tower.linear("text_projection" if tower.is_clip else "head", last)
