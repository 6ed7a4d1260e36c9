"""The network's input: BGR minus the channel means, resized as the checkpoint's own program resizes."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from itm.extract.bottom_up.variants import STRIDE, CheckpointVariant

_BGR_MEANS = np.array([102.9801, 115.9465, 122.7717], np.float32)


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. CUDA copies pageable memory before it returns, so the host need not wait further."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Interpolation:
    """Linear interpolation along one axis, to N output pixels."""

    indices: np.ndarray  # [2, N]: the two source pixels of each output pixel
    weights: np.ndarray  # [N]: the weight of the second

    def resample(self, pixels: Tensor, axis: int) -> Tensor:
        """Return `pixels` [H, W, 3] resampled along `axis`, in float32."""
        indices, weights = _upload_array(self.indices, pixels.device), _upload_array(self.weights, pixels.device)
        first, second = (pixels.index_select(axis, row).float() for row in indices)
        return first.lerp_(second, weights.view(-1, *[1] * (2 - axis)))


@dataclass(frozen=True)
class PreparedImage:
    """An image between the decoder and the network. The floating-point work is left to the network's device."""

    rgb: np.ndarray  # [h, w, 3] uint8
    interpolations: tuple[Interpolation, ...]  # for the rows and the columns, or none if `rgb` is already resized
    size: tuple[int, int]  # the width and height of the network's input
    scale: tuple[float, float]  # input pixels per original pixel, along x and y
    original_size: tuple[int, int]

    def to_network_input(self, device: torch.device) -> Tensor:
        """Return the input [1, 3, H, W] on `device`, in float32 and channels-last."""
        pixels = _upload_array(self.rgb, device)
        for axis, interpolation in enumerate(self.interpolations):
            pixels = interpolation.resample(pixels, axis)
        return (pixels.flip(2) - _upload_array(_BGR_MEANS, device))[None].permute(0, 3, 1, 2)

    def to_original_pixels(self, boxes: Tensor) -> Tensor:
        """Convert `boxes` [N, 4] from pixels of the input to pixels of the original image."""
        return (boxes / boxes.new_tensor(self.scale * 2)).minimum(boxes.new_tensor(self.original_size * 2))


def prepare_image(image: Image.Image, variant: CheckpointVariant, short_side: int, long_side: int) -> PreparedImage:
    """Scale `image` to `short_side`, or less if it would exceed `long_side`. No side becomes shorter than `STRIDE`."""
    prepare = _prepare_like_caffe if variant is CheckpointVariant.CAFFE else _prepare_like_airsplay
    return prepare(image, short_side, long_side)


def _prepare_like_airsplay(image: Image.Image, short_side: int, long_side: int) -> PreparedImage:
    """Resize the 8-bit pixels with Pillow's antialiasing filter, with a separate ratio for each axis."""
    scale = min(short_side / min(image.size), long_side / max(image.size))
    width, height = (max(int(side * scale + 0.5), STRIDE) for side in image.size)
    rgb = np.array(image.resize((width, height), Image.Resampling.BILINEAR))
    return PreparedImage(rgb, (), (width, height), (width / image.width, height / image.height), image.size)


def _prepare_like_caffe(image: Image.Image, short_side: int, long_side: int) -> PreparedImage:
    """Plan OpenCV's resize of floats: one ratio for both axes, sampling between pixel centers, no antialiasing."""
    scale = short_side / min(image.size)
    if round(scale * max(image.size)) > long_side:
        scale = long_side / max(image.size)
    x_scale, y_scale = (max(scale, STRIDE / side) for side in image.size)
    rgb, interpolations = np.array(image), []
    for axis, axis_scale in enumerate((y_scale, x_scale)):
        length = rgb.shape[axis]
        positions = ((np.arange(round(length * axis_scale)) + 0.5) / axis_scale - 0.5).clip(0, length - 1)
        first = positions.astype(np.intp)
        sampled, indices = np.unique([first, np.minimum(first + 1, length - 1)], return_inverse=True)
        if len(sampled) < length:  # Most pixels of a large image are never sampled, so they are not uploaded.
            rgb = rgb.take(sampled, axis)
        interpolations.append(Interpolation(indices, (positions - first).astype(np.float32)))
    height, width = (len(interpolation.weights) for interpolation in interpolations)
    return PreparedImage(rgb, tuple(interpolations), (width, height), (x_scale, y_scale), image.size)
