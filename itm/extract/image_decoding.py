"""Decode images as an image viewer would show them."""

import io
import logging
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from itm.errors import ItmError, format_count
from itm.extract.color import to_8_bits, to_srgb
from itm.extract.image_repair import JPEG_END, JPEG_START, can_repair, is_nearly_complete, split_metadata
from itm.progress import log

MAX_PIXELS = 250_000_000
# These two keep a reduced JPEG's features at a cosine of 0.999 to those of the full-size image.
_MIN_OVERSAMPLING = 3  # Relative to the model's input size, so that the model's resize does the filtering.
_MAX_EDGE_SHIFT = 0.05  # In the model's pixels. libjpeg rounds the size up, which moves the far edge.
# None of these starts another program.
_DECODERS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000"]
_TRANSPOSE_BY_ORIENTATION = {  # EXIF orientations from 5 on swap the width and the height.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
if Image.MAX_IMAGE_PIXELS:  # Pillow rejects twice this limit, which by default is under a phone's 200 megapixels.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # It logs the errors that it also raises.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")  # These concern metadata.


@dataclass(frozen=True)
class ReducedImage:
    image: Image.Image  # Upright 8-bit RGB, possibly at a reduced size.
    size: tuple[int, int]  # The width and height of the upright original.

    def to_original_pixels(self, boxes: np.ndarray) -> np.ndarray:
        """Convert `boxes` [N, 4] from pixels of `image` to pixels of the original."""
        return scale_boxes(boxes, self.image.size, self.size)


def scale_boxes(boxes: np.ndarray, source_size: tuple[int, int], target_size: tuple[int, int]) -> np.ndarray:
    """Convert `boxes` [N, 4] from an image of `source_size` to the same image at `target_size`."""
    return (boxes.astype(np.float64) * (target_size * 2) / (source_size * 2)).astype(np.float32)


def detect_image_format(path: Path) -> str | None:
    if path.is_file():
        with suppress(Exception), Image.open(path, formats=_DECODERS) as image:
            return {"JPEG2000": "JP2", "MPO": "JPEG"}.get(str(image.format), image.format)
    return None


def load_reduced_image(source: Path | bytes, min_side: int | None = None, label: str = "the image") -> ReducedImage:
    """Decode `source` to upright 8-bit sRGB. A large JPEG is decoded at 1/2, 1/4 or 1/8 size, which is faster.

    Neither dimension goes below `min_side`, and None decodes at full size. `label` names bytes in messages.
    """
    label = str(source) if isinstance(source, Path) else label
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            try:
                return _apply_orientation(*_decode_pixels(file, min_side))
            except Exception:  # Pillow parses metadata as it opens a file, and fails on it in many ways
                file.seek(0)
                if not can_repair(start := file.read(12)):
                    _check_tiff_layout(file)
                    raise
                return _apply_orientation(*_decode_repaired(start + file.read(), min_side, label))
    except Image.DecompressionBombError:
        raise ItmError(f"Cannot read {label}: it has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise ItmError(
            f"Cannot read {label}: it is not a JPEG, PNG, HEIC, AVIF, WebP, TIFF, BMP, GIF, PPM or JPEG 2000 image, "
            "or its header is corrupt."
        ) from None
    except Exception as error:  # Pillow's decoders raise OSError, SyntaxError, ValueError, struct.error and more
        raise ItmError(f"Cannot read {label}: {str(getattr(error, 'strerror', None) or error).strip()}.") from error


def _decode_pixels(file: BinaryIO, min_side: int | None) -> tuple[Image.Image, tuple[int, int]]:
    """Return the pixels of `file` in their stored orientation, and the original size."""
    image = Image.open(file, formats=_DECODERS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    size = image.size
    factor = _select_reduction_factor(size, min_side) if min_side and image.format in ("JPEG", "MPO") else 1
    if factor > 1:
        image.draft(None, (image.width // factor, image.height // factor))
    if isinstance(image, TiffImagePlugin.TiffImageFile) and _has_16_bit_planes(image):
        _load_planes(image)
    else:
        has_16_bit_color = image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile)
        image.load()
        if has_16_bit_color and image.format in ("TIFF", "PNG") and _fits_in_14_bits(image):
            _use_low_bytes(image, file)
    return image, size if factor > 1 else image.size  # Pillow applies a TIFF's orientation on loading.


def _fits_in_14_bits(image: Image.Image) -> bool:
    """Return whether the high bytes in `image` show that all its 16-bit values fit in 14 bits."""
    return bool(np.asarray(image)[..., :3].max() < 64)


def _has_16_bit_planes(image: TiffImagePlugin.TiffImageFile) -> bool:
    tags, channel_count = image.tag_v2, len(image.getbands())
    return (
        channel_count > 1
        and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        and 16 in tags[TiffImagePlugin.BITSPERSAMPLE]
    )


def _load_planes(image: TiffImagePlugin.TiffImageFile) -> None:
    """Load `image`, or raise. Pillow misreads uncompressed 16-bit planes, and drops compressed ones' low bytes."""
    is_compressed = image.use_load_libtiff
    image.load()
    if not is_compressed or _fits_in_14_bits(image):
        raise OSError("it is a TIFF with a 16-bit plane for each color, which itm does not read. Save it as PNG")


def _use_low_bytes(image: ImageFile.ImageFile, file: BinaryIO) -> None:
    """Restore in `image` the low bytes of the 16-bit colors in `file`, by decoding with the byte order swapped.

    Pillow retains only the high bytes, but 12-bit values have most of their bits in the low ones.
    """

    def swap_byte_order(layout: str) -> str:
        return re.sub(";16[BLN]", lambda order: ";16L" if order[0] == ";16B" else ";16B", layout)

    low_bytes = Image.open(file, formats=_DECODERS)
    low_bytes.tile = [
        tile._replace(args=swap_byte_order(args) if isinstance(args, str) else (swap_byte_order(args[0]), *args[1:]))
        for tile in low_bytes.tile
        if (args := tile.args) and isinstance(args, str | tuple)
    ]
    pixels = np.array(image)
    pixels[..., :3] = to_8_bits(pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes)[..., :3])
    image.paste(Image.fromarray(pixels))


def _check_tiff_layout(file: BinaryIO) -> None:
    """Raise if `file` is a valid TIFF with an unsupported layout, which Pillow reports as not an image."""
    try:
        file.seek(0)
        header = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == 43 else header[:8])  # 43 is BigTIFF
        file.seek(tags.next)
        tags.load(file)
        channel_count, bits = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), tags[TiffImagePlugin.BITSPERSAMPLE][0]
        Image.open(file, formats=["TIFF"])
    except UnidentifiedImageError:
        raise OSError(
            f"it is a TIFF with {format_count(channel_count, 'band')} of {bits} bits, a layout that itm does not read. "
            "Save the bands that you want as an RGB or grayscale image"
        ) from None
    except Exception:  # The file is not a TIFF, or is corrupt.
        return


def _select_reduction_factor(size: tuple[int, int], min_side: int) -> int:
    for factor in (8, 4, 2):
        shift = max(-side % factor / side for side in size) * min_side
        if min(size) >= factor * _MIN_OVERSAMPLING * min_side and shift <= _MAX_EDGE_SHIFT:
            return factor
    return 1


def _decode_repaired(data: bytes, min_side: int | None, label: str) -> tuple[Image.Image, tuple[int, int]]:
    profile = None
    with suppress(Exception):
        profile = Image.open(io.BytesIO(data), formats=_DECODERS).info["icc_profile"]
    data, exif = split_metadata(data)
    try:
        image, size = _decode_pixels(io.BytesIO(data), min_side)
    except OSError:
        if not data.startswith(JPEG_START):
            raise
        image, size = _decode_pixels(io.BytesIO(data + JPEG_END), min_side)
        if not is_nearly_complete(data, image):
            raise OSError("the file is truncated, and part of the image is missing. Copy it again") from None
        log.warning(f"Read {label}, although the file ends early: only its last bytes are missing.")
    image.info = {"exif": exif, "icc_profile": profile, **image.info}
    return image, size


def _apply_orientation(image: Image.Image, size: tuple[int, int]) -> ReducedImage:
    """Rotate `image` by its EXIF orientation. Pillow's `exif_transpose` would fail on any malformed tag."""
    orientation = 1
    with suppress(Exception):  # Viewers also show an image with unreadable EXIF as it is stored.
        orientation = int(image.getexif()[ExifTags.Base.Orientation])
    image = to_srgb(image)
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        image, size = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation]), size[::-1] if orientation >= 5 else size
    image.info = {}  # A file saved from it would otherwise be rotated again.
    return ReducedImage(image, size)
