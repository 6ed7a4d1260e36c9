"""Repair images that have valid pixel data but that Pillow rejects for invalid metadata or a missing JPEG end."""

import re
import struct

import numpy as np
from PIL import Image

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"

_PNG_SIGNATURE, _AVIF_BRAND = b"\x89PNG\r\n\x1a\n", b"ftypavif"
_MAX_MISSING_AREA_FRACTION = 0.02
# APP0 and APP14 are retained, because they define the color space.
_JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xfe])(..)", re.DOTALL)


def can_repair(header: bytes) -> bool:
    """Return True if the 12-byte `header` is that of a JPEG, PNG or AVIF. Other decoders tolerate bad metadata."""
    return header.startswith((JPEG_START, _PNG_SIGNATURE)) or header[4:] == _AVIF_BRAND


def split_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Return the file `data` without its metadata, and its EXIF block (for the orientation), which may be empty."""
    # The decoder skips an item of unknown type, and the orientation is stored in a separate box.
    if data[4:12] == _AVIF_BRAND:
        return data.replace(b"Exif", b"none", 1), b""
    return _split_png(data) if data.startswith(_PNG_SIGNATURE) else _split_jpeg(data)


def _split_jpeg(data: bytes) -> tuple[bytes, bytes]:
    segments, exif, start = [JPEG_START], b"", len(JPEG_START)
    while (marker := _JPEG_MARKER.search(data, start)) and marker[1] != b"\xda":  # up to the first scan
        start = marker.start(2) + int.from_bytes(marker[2])
        if marker[1][0] not in _JPEG_METADATA_MARKERS:
            segments.append(data[marker.start() : start])
        elif not exif and data.startswith(b"Exif\0\0", marker.end()):
            exif = data[marker.end() : start]
    return b"".join([*segments, data[start:]]), exif


def _split_png(data: bytes) -> tuple[bytes, bytes]:
    segments, exif, start = [_PNG_SIGNATURE], b"", len(_PNG_SIGNATURE)
    while start + 8 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, start)
        chunk = data[start : (start := start + length + 12)]  # length, type, content, checksum
        if chunk_type in _PNG_PIXEL_CHUNKS:
            segments.append(chunk)
        elif chunk_type == b"eXIf":
            exif = chunk[8:-4]
    return b"".join(segments), exif


def is_nearly_complete(data: bytes, decoded: Image.Image) -> bool:
    """Return True if the truncated JPEG `data` is missing only its last bytes.

    `decoded` is the result of decoding it with an end marker appended.
    """
    if decoded.info.get("progressive"):  # Each scan refines the entire image, so the last scan must have started.
        return _count_completed_coefficients(data) >= 64 * len(decoded.getbands())
    # libjpeg fills the missing area with mid-gray, up to the lower right corner.
    bottom = decoded.crop((0, max(int(decoded.height * 0.9) - 16, 0), *decoded.size))
    is_gray = np.isin(np.atleast_3d(np.asarray(bottom)), (127, 128)).all(2)
    is_missing = np.logical_and.accumulate(is_gray[::-1, ::-1], 1)
    row_mask = np.logical_and.accumulate(is_missing[:, 0])
    return bool(is_missing[row_mask].sum() <= _MAX_MISSING_AREA_FRACTION * decoded.width * decoded.height)


def _count_completed_coefficients(data: bytes) -> int:
    """Count the coefficients (64 per component) whose last bit is in a scan of the progressive JPEG `data`."""
    count = 0
    for scan in re.finditer(rb"\xff\xda\0.([\x01-\x04])", data, re.DOTALL):
        component_count = scan[1][0]
        first, last, bits = data[scan.end() + 2 * component_count :][:3].ljust(3, b"\x0f")
        count += component_count * (last - first + 1) * (bits & 0x0F == 0)
    return count
