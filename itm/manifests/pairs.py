"""The rows of a caption file in their original order, for scoring."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from itm.manifests import limits
from itm.manifests.formats import read_source
from itm.manifests.relative_paths import qualify_names
from itm.manifests.rows import Row
from itm.manifests.source import Captions, Source
from itm.manifests.validation import describe_id_captions


@dataclass(frozen=True)
class Pairs:
    """Every row of a file, including duplicate and rejected rows.

    An empty cell gives no image or no caption. If its role has several columns it gives "", to preserve the indices.
    """

    rows: list[Row]
    kind: str  # A description of the format and its columns.
    notes: list[str]  # Messages that a command should log.


def read_pairs(
    source: Captions,
    columns: Mapping[str, str] | None = None,
    grade_column: str | None = None,
    *,
    names: str | Path | None = None,
    photos: Collection[str] | None = None,
) -> Pairs:
    """Read `source` row by row. `grade_column` has a number for each row; see `read_manifest` for the rest."""
    file = Source.from_arguments(source, {**(columns or {}), "grade": grade_column}, names, photos, keep_all_rows=True)
    parsed = read_source(file)
    for row in parsed.rows:
        pair_count = len(row.images) * (len(row.captions) + len(row.wrong_captions))
        if pair_count > (limit := limits.MAX_PAIRS_PER_ROW):
            raise file.build_error(
                row.location, f"{pair_count:,} pairs are over the limit of {limit:,}. Split the row."
            )
    if message := describe_id_captions(parsed.rows):
        if parsed.tables and "caption" not in file.columns:
            raise file.build_error("", f"{message} To score them as text, name their column with --caption-column.")
        parsed.messages.append(message)
    qualified = qualify_names(file, [image for row in parsed.rows for image in row.images], parsed.messages)
    rows = [
        row._replace(images=[qualified.get(image, image) for image in row.images if image or row.paired])
        if qualified or "" in row.images
        else row
        for row in parsed.rows
    ]
    return Pairs(rows, parsed.kind, parsed.messages)
