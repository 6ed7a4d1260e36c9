"""Convert an image to 8-bit sRGB, handling its value range, color profile and transparency."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

_BIT_DEPTHS = (8, 10, 12, 14, 16)  # Cameras and scanners store any of these in 16 bits.
_SRGB = ImageCms.createProfile("sRGB")


def to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    alpha = None
    if image.has_transparency_data:
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image = image.convert("RGBA")
        image, alpha = image.convert(mode), image.getchannel("A")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    transform = _build_srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    image = transform.apply(image) if transform else image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, _choose_background(image, alpha)), alpha)


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale `values` to uint8, with NaN as black.

    High-bit-depth files rarely declare their white level, so it is inferred from the largest values.
    """
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
        max_value = float(np.percentile(values, 99.9))  # A few outliers must not darken the image.
        white_level = max(max_value, 1) if max_value < 64 else _infer_white_level(max_value)
    else:
        is_upscaled = not (values % 257).any()  # Each 8-bit value was repeated to fill 16 bits.
        white_level = _infer_white_level(max(float(values.max()), 65535 if is_upscaled else 0))
    return np.asarray((values.clip(0, white_level) * np.float32(255 / white_level)).round(), np.uint8)


def _infer_white_level(max_value: float) -> float:
    return next((float(2**bits - 1) for bits in _BIT_DEPTHS if max_value < 2**bits), max_value)


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if it is a no-op, corrupt, or not for `mode`."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), _SRGB, mode, "RGB")  # type: ignore[arg-type]
    except ImageCms.PyCMSError:
        return None
    sample = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(4 * 32 * 32))
    difference = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(difference).max() > 2 else None


def _choose_background(image: Image.Image, alpha: Image.Image) -> str:
    """Return "white", or "black" if the outline of `image` under `alpha` is light, as in a logo for dark pages."""
    size = min(image.width, 512), min(image.height, 512)
    image, alpha = (layer.resize(size, Image.Resampling.NEAREST) for layer in (image, alpha))
    outline = np.asarray(alpha.filter(ImageFilter.FIND_EDGES))[1:-1, 1:-1] > 64
    gray_levels = np.asarray(image.convert("L"))[1:-1, 1:-1][outline]
    light_count, dark_count = int((gray_levels > 230).sum()), int((gray_levels < 25).sum())
    return "black" if light_count > max(dark_count, len(gray_levels) / 4) else "white"
