"""Bottom-up attention's TSV, which has one image per row with its arrays in base64."""

import binascii
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from itm.convert import limits
from itm.convert.feature_source import FeatureRow, FeatureSource
from itm.convert.regions import ImportedRegions, parse_image_size
from itm.convert.text import reject_lfs_pointer
from itm.errors import ItmError, format_count
from itm.progress import create_progress_bar

Columns = tuple[str, ...]
_ORIGINAL = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_LXMERT = ("image_id", "image_h", "image_w", "objects_id", "objects_conf", "attrs_id", "attrs_conf", *_ORIGINAL[3:])
_LAYOUTS_BY_COLUMN_COUNT: dict[int, Columns] = {len(layout): layout for layout in (_ORIGINAL, _LXMERT)}
_FILE_NAME = re.compile(r"[^.].*\.tsv(\.\d+)?", re.IGNORECASE)  # The original tool numbers its files: x.tsv.0.
_BINARY_SIGNATURES = (b"PK", b"\x1f\x8b", b"\x93NUMPY", b"\x89HDF")
_ROW_HINT = "If the file is truncated, download it again; otherwise correct or delete the row."


def _list_files(path: Path) -> list[Path]:
    return sorted(file for file in path.iterdir() if _FILE_NAME.fullmatch(file.name)) if path.is_dir() else [path]


def recognises(path: Path) -> bool:
    if path.is_dir():
        return bool(_list_files(path))
    with path.open("rb") as file:
        return bool(_FILE_NAME.fullmatch(path.name)) or not file.read(8).startswith(_BINARY_SIGNATURES)


def read(path: Path) -> FeatureSource:
    source, files = FeatureSource("bottom-up TSV"), _list_files(path)
    with create_progress_bar("Checking", sum(file.stat().st_size for file in files) // 10**6, "MB") as bar:
        finished_bytes = reported_megabytes = 0
        for file in files:
            for location, offset, columns, cells in _iter_rows(file):
                load = partial(_load_regions, file, offset, columns, location)
                row = _to_row_dict(columns, cells, location)
                name = _parse_name(row, location)
                source.add_image(name, FeatureRow.from_loader(location, load, _parse_regions(row, location)))
                bar.update((finished_bytes + offset) // 10**6 - reported_megabytes)
                reported_megabytes = (finished_bytes + offset) // 10**6
            finished_bytes += file.stat().st_size
    if not source.items:
        raise ItmError(f"{path} has no rows. Check the path, or download the file again.")
    return source


def _iter_rows(file: Path) -> Iterator[tuple[str, int, Columns, list[bytes]]]:
    """Yield the location, byte offset, column names and cells of each row of `file`, which may have a header."""
    columns: Columns = ()
    end, max_bytes = 0, limits.MAX_TSV_ROW_BYTES
    with file.open("rb") as stream:
        for line_number, line in enumerate(iter(partial(stream.readline, max_bytes + 1), b""), 1):
            location, offset, end = f"{file}, line {line_number}", end, end + len(line)
            if len(line) > max_bytes:
                raise ItmError(
                    f"{location}: the row is over the limit of {max_bytes:,} bytes. Give one image per line."
                )
            reject_lfs_pointer(line, file)
            cells = _split_cells(line)
            if header := _parse_header(cells):
                columns = header
            elif cells:
                columns = columns or _get_layout(len(cells), location)
                yield location, offset, columns, cells


def _split_cells(line: bytes) -> list[bytes]:
    line = line.rstrip()
    return [cell.strip().strip(b'"') for cell in line.split(b"\t", 64)] if line else []


def _parse_header(cells: list[bytes]) -> Columns:
    names = tuple(cell[:32].decode("utf-8-sig", "replace").strip('"').lower() for cell in cells)
    names = tuple(name.replace("img_", "image_") for name in names)
    return names if set(_ORIGINAL) <= set(names) else ()


def _get_layout(column_count: int, location: str) -> Columns:
    if column_count not in _LAYOUTS_BY_COLUMN_COUNT:
        raise ItmError(
            f"{location}: the row has {format_count(column_count, 'tab-separated column')}, expected 6 "
            f"({', '.join(_ORIGINAL)}) or LXMERT's 10. For other layouts, add a header row with those names. "
            "Give captions to `itm extract-text`."
        )
    return _LAYOUTS_BY_COLUMN_COUNT[column_count]


def _to_row_dict(columns: Columns, cells: list[bytes], location: str) -> dict[str, bytes]:
    if len(cells) != len(columns):
        raise ItmError(f"{location}: the row has {format_count(len(cells), 'column')}, not {len(columns)}. {_ROW_HINT}")
    return dict(zip(columns, cells, strict=True))


def _load_regions(file: Path, offset: int, columns: Columns, location: str) -> ImportedRegions:
    with file.open("rb") as stream:
        stream.seek(offset)
        cells = _split_cells(stream.readline(limits.MAX_TSV_ROW_BYTES))
    return _parse_regions(_to_row_dict(columns, cells, location), location)


def _parse_name(row: dict[str, bytes], location: str) -> str:
    try:
        return row["image_id"].decode("utf-8-sig").strip('"')
    except UnicodeDecodeError:
        raise ItmError(f"{location}: the id is not UTF-8 text. Save the file as UTF-8.") from None


def _parse_regions(row: dict[str, bytes], location: str) -> ImportedRegions:
    def parse_integer(column: str) -> int:
        if not (match := re.fullmatch(rb"0*([1-9]\d{0,8})(\.0*)?", row[column])):
            text = row[column][:20].decode(errors="replace")
            raise ItmError(f"{location}: {column} is {text!r}, expected a positive integer. Correct or delete the row.")
        return int(match[1])

    def decode_array(column: str, dtype: str, *shape: int) -> np.ndarray:
        text = row[column]
        try:  # Under Python 3, the original tool writes b'...'.
            data = binascii.a2b_base64(text[2:-1] if text.startswith(b"b'") else text, strict_mode=True)
            return np.frombuffer(data, dtype).reshape(shape)
        except ValueError:
            raise ItmError(
                f"{location}: {column} is not base64 of {np.dtype(dtype).name} values for {shape[0]:,} regions. "
                f"{_ROW_HINT}"
            ) from None

    region_count = parse_integer("num_boxes")
    return ImportedRegions(
        decode_array("features", "<f4", region_count, -1),
        decode_array("boxes", "<f4", region_count, 4),
        parse_image_size(parse_integer("image_w"), parse_integer("image_h"), location),
        decode_array("objects_id", "<i8", region_count) if "objects_id" in row else None,
        decode_array("objects_conf", "<f4", region_count) if "objects_conf" in row else None,
    )
