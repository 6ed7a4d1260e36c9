"""Decoding of the text files that users supply."""

import io
from pathlib import Path

from itm.errors import ItmError

_ENCODING_HINT = "Save it as UTF-8 (in Excel: 'CSV UTF-8')."


def decode_text(data: bytes, name: str | Path) -> str:
    """Decode `data` as UTF-8, without a byte order mark and with every line ending as a newline.

    Error messages refer to the data as `name`.
    """
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ItmError(f"{name}, line {line_number}: this is not UTF-8 text. {_ENCODING_HINT}") from None
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise ItmError(f"{name}, line {line_number}: this is not UTF-8 text: it contains a NUL byte. {_ENCODING_HINT}")
    return text


def read_text(path: Path, max_bytes: int) -> str:
    """Decode the regular file at `path` with `decode_text`. A file larger than `max_bytes` is rejected unread."""
    if (size := path.stat().st_size) > max_bytes:
        raise ItmError(
            f"{path} has {size:,} bytes, over the limit of {max_bytes:,} bytes. Check the path, or split the file."
        )
    return decode_text(path.read_bytes(), path)
