"""The files of one split, which are aligned only by row index."""

import re
from collections.abc import Sized
from pathlib import Path

import numpy as np

from itm.convert import limits
from itm.convert.npy import RowReader, parse_objects, read_limited
from itm.convert.regions import ImportedRegions, parse_image_size
from itm.convert.text import read_lines
from itm.errors import ItmError, format_count

FEATURES_SUFFIX, BOXES_SUFFIX, SIZES_SUFFIX = "_ims.npy", "_ims_bbx.npy", "_ims_size.npy"
CAPTIONS_SUFFIX, IDS_SUFFIX = "_caps.txt", "_ids.txt"
CAPTION_TABLE_SUFFIX = "_caps.tsv"  # Each line is an id, a tab and a caption.
ID_MAPPING_FILE = "id_mapping.json"
CAPTIONS_PER_IMAGE = 5
_CSV_QUOTED = re.compile(r'"(?:[^"]|"")++"')
_SPLIT_ORDER = {"train": 0, "dev": 1, "val": 1, "test": 2, "testall": 2}


def find_splits(directory: Path, *suffixes: str) -> list[str]:
    """Return the splits that have a file with any of `suffixes` in `directory`."""
    names = {file.name.removesuffix(suffix) for suffix in suffixes for file in directory.glob(f"[!.]*{suffix}")}
    return sorted(names, key=lambda name: (_SPLIT_ORDER.get(name, 3), name))


class SplitFiles:
    """The files of `split`. Every file but the captions may have a row for each image or for each caption."""

    def __init__(self, directory: Path, split: str) -> None:
        self.split = split
        suffixes = (FEATURES_SUFFIX, CAPTIONS_SUFFIX, IDS_SUFFIX, BOXES_SUFFIX, SIZES_SUFFIX)
        self.paths = {suffix: directory / f"{split}{suffix}" for suffix in suffixes}
        existing = {suffix: path for suffix, path in self.paths.items() if path.exists() or path.is_symlink()}
        self.features = RowReader(self.paths[FEATURES_SUFFIX])
        self.captions = read_lines(existing[CAPTIONS_SUFFIX]) if CAPTIONS_SUFFIX in existing else []
        self.ids = read_lines(existing[IDS_SUFFIX]) if IDS_SUFFIX in existing else []
        if not self.captions and (table_path := directory / f"{split}{CAPTION_TABLE_SUFFIX}").exists():
            ids, self.captions = _read_caption_table(table_path)
            self.paths[CAPTIONS_SUFFIX] = table_path
            if not self.ids:
                self.ids, self.paths[IDS_SUFFIX] = ids, table_path
        self.boxes = RowReader(existing[BOXES_SUFFIX]) if BOXES_SUFFIX in existing else None
        self.sizes = _read_sizes(existing[SIZES_SUFFIX]) if SIZES_SUFFIX in existing else None
        self.captions_per_row = len(self.captions) // len(self.features)
        self._check_lengths()

    def _check_lengths(self) -> None:
        row_count, features_name = len(self.features), self.features.path.name
        if len(self.captions) % row_count:
            raise ItmError(
                f"{self.paths[CAPTIONS_SUFFIX]} has {format_count(len(self.captions), 'line')}, and {features_name} "
                f"{format_count(row_count, 'row')}. They are paired by index, "
                "so give each row the same number of captions, "
                "usually five or one, and check for a header, a missing line or a line break inside a caption."
            )
        image_count = row_count / CAPTIONS_PER_IMAGE if self.captions_per_row <= 1 else row_count
        valid_lengths = {row_count, len(self.captions) or row_count * CAPTIONS_PER_IMAGE, image_count}
        for suffix, column in ((IDS_SUFFIX, self.ids or None), (BOXES_SUFFIX, self.boxes), (SIZES_SUFFIX, self.sizes)):
            if column is not None and len(column) not in valid_lengths:
                raise ItmError(
                    f"{self.paths[suffix]} has {format_count(len(column), 'row')}, and {features_name} has "
                    f"{row_count:,}. Use the file that was created with those features, or remove this one."
                )

    def _map_index(self, column: Sized, row_index: int) -> int:
        """Return the first index in `column` that belongs to the feature row `row_index`."""
        return row_index * len(column) // len(self.features)

    def load_regions(self, row_index: int) -> ImportedRegions:
        boxes = None if self.boxes is None else self.boxes[self._map_index(self.boxes, row_index)]
        sizes = None if self.sizes is None else self.sizes[self._map_index(self.sizes, row_index)]
        return ImportedRegions(self.features[row_index], boxes, sizes)

    def get_id(self, row_index: int) -> tuple[str, int]:
        """Return the id of the feature row `row_index`, and its line number."""
        start = self._map_index(self.ids, row_index)
        for index in range(start + 1, self._map_index(self.ids, row_index + 1)):
            if self.ids[index] != self.ids[start]:
                raise ItmError(
                    f"{self.paths[IDS_SUFFIX]}, line {index + 1}: the id differs from that on line {start + 1}, though "
                    f"both belong to row {row_index} of {self.features.path.name}. Correct the ids, or remove the file."
                )
        return self.ids[start], start + 1


def _read_caption_table(path: Path) -> tuple[list[str], list[str]]:
    rows = [[cell.strip() for cell in line.split("\t")] for line in read_lines(path)]
    for line_number, row in enumerate(rows, 1):
        if len(row) != 2:
            raise ItmError(
                f"{path}, line {line_number}: found {format_count(len(row), 'cell')}, expected an id, "
                "a tab and a caption. "
                f"Correct the line, or save only the captions as SPLIT{CAPTIONS_SUFFIX}."
            )
    return _unquote_cells([name for name, _ in rows]), _unquote_cells([caption for _, caption in rows])


def _unquote_cells(cells: list[str]) -> list[str]:
    """Remove CSV quoting from `cells`. If any quote is not CSV quoting, all quotes are part of the text."""
    if all(_CSV_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
        return [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells]
    return cells


def _read_sizes(path: Path) -> np.ndarray:
    """Return the widths and heights in `path` as [rows, 2]."""
    records = parse_objects(read_limited(path, limits.MAX_PICKLE_BYTES), str(path))
    if not records or not all(isinstance(record, dict) for record in records):
        raise ItmError(f"{path} is not an array of dicts with image_w and image_h. Correct or remove it.")
    sizes = [
        parse_image_size(record.get("image_w"), record.get("image_h"), f"{path}, row {index}")
        for index, record in enumerate(records)
    ]
    return np.stack(sizes)
