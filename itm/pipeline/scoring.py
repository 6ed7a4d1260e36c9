"""The `score` command: a score for each row of a table of images and captions."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pandas import DataFrame

from itm.errors import ItmError, format_count, format_list
from itm.evaluation.pair_metrics import Pair, Scores, compute_metrics, compute_row_metrics, list_pairs
from itm.evaluation.protocol import describe_models
from itm.manifests import Row, read_pairs
from itm.manifests.source import NO_COLUMN, Captions
from itm.pipeline.csv_output import check_csv_path, write_csv
from itm.pipeline.image_lookup import ImageLookup
from itm.pipeline.pair_scores import score_pairs
from itm.pipeline.searching import load
from itm.progress import log

COLUMN_PREFIX = "itm_"  # It is added to the new columns if the table already has one of their names.
_METRIC_COLUMNS = {"accuracy": "accuracy", "text": "text_score", "image": "image_score", "group": "group_score"}


def score(
    model: str | Path,
    pairs: Captions,
    *,
    photos: str | Path | None = None,
    out: str | Path | None = None,
    grade_column: str | None = None,
    columns: Mapping[str, str] | None = None,
    names: str | Path | None = None,
    **options: Any,
) -> DataFrame:
    """Return the table `pairs`, a file or a DataFrame, with a `score` and a `confidence` for each row.

    The result's `attrs` contain the metrics. `photos` is the directory in which image names are resolved.
    `grade_column`, `columns` and `names` are passed to `read_pairs`, and `options` to `load`.
    """
    if out:
        check_csv_path(Path(out), [pairs, names])
    path = None if isinstance(pairs, DataFrame) else Path(pairs)
    if path and not path.exists():
        raise ItmError(f"{path} does not exist. Give a table of images and captions.")
    searcher = load(model, **options)
    dataset = searcher.queries.dataset if searcher.queries.has_images else None
    table_directory = Path.cwd() if path is None else (path if path.is_dir() else path.parent).resolve()
    lookup = ImageLookup(searcher.model, dataset, Path(photos) if photos else None, table_directory)
    parsed = read_pairs(pairs, columns, grade_column, names=names, photos=lookup.available_names)
    for message in parsed.notes:
        log.warning(message)

    image_names = list(dict.fromkeys(image for row in parsed.rows for image, _ in list_pairs(row)))
    digests_by_name = lookup.find_digests(image_names)
    rows, digests = _resolve_crops(parsed.rows, digests_by_name, lookup)
    unique_pairs = list(dict.fromkeys(pair for row in rows for pair in list_pairs(row) if pair[0] in digests))
    results = score_pairs(
        searcher, lookup, [digests[key] for key, _ in unique_pairs], [text for _, text in unique_pairs]
    )
    scores, confidences = (_index_by_pair(unique_pairs, values.tolist()) for values in results)

    unscored = [row.location for row in rows if not _is_scored(row, scores)]
    causes = _describe_failures([name for name in image_names if name not in digests_by_name], lookup)
    if not scores:
        raise ItmError(f"{path or 'DataFrame'}: no row can be scored. {causes}")
    if unscored:
        log.warning(f"{format_count(len(unscored), 'row')} with an empty score: {format_list(unscored)}. {causes}")

    cross_negatives = (columns or {}).get("wrong") != NO_COLUMN
    metrics = compute_metrics(rows, scores, confidences, cross_negatives)
    trained_on = (
        len(searcher.model.read_seen_digests().intersection(digests_by_name.values())) if metrics["judged"] else 0
    )
    if trained_on:
        log.warning(f"The metrics may be too high: the model was trained on {trained_on:,} of these images.")
    table = pairs.copy() if isinstance(pairs, DataFrame) else DataFrame(list(map(_get_cells, rows)), dtype=object)
    column_names = _add_columns(table, _build_columns(rows, scores, confidences, cross_negatives))
    precision = str(searcher.hardware.dtype).removeprefix("torch.")
    table.attrs = {
        "rows": len(rows),
        "unscored": len(unscored),
        "rejected": sum(row.rejected for row in rows),
        **metrics,
        "columns": column_names,
        "protocol": describe_models([searcher.model]) | {"precision": precision, "trained_on": trained_on},
    }
    if out:
        write_csv(Path(out), table)
    return table


def _resolve_crops(
    rows: Sequence[Row], digests_by_name: Mapping[str, str], lookup: ImageLookup
) -> tuple[list[Row], dict[str, str]]:
    """Give each cropped image of `rows` a name of its own. Return the renamed rows and the digests by name."""
    renamed_rows, digests = [], dict(digests_by_name)
    for row in rows:
        if row.box:
            if not lookup.can_extract:
                raise ItmError(
                    f"The table has a box on {row.location}, and {lookup.model.path} was made for imported features, "
                    "which cannot be cropped. To score the full images, give --box-column none."
                )
            crop_names = [f"{name}\0{row.box}" for name in row.images]  # No image name contains a NUL.
            for name, crop_name in zip(row.images, crop_names, strict=True):
                if name in digests and (crop_digest := lookup.register_crop(digests[name], row.box)):
                    digests[crop_name] = crop_digest
            row = row._replace(images=crop_names)
        renamed_rows.append(row)
    return renamed_rows, digests


def _index_by_pair(pairs: Sequence[Pair], values: Sequence[float]) -> Scores:
    return {pair: value for pair, value in zip(pairs, values, strict=True) if not math.isnan(value)}


def _is_scored(row: Row, scores: Scores) -> bool:
    pairs, has_empty_cell = list_pairs(row), row.paired and "" in (*row.images, *row.captions)
    return bool(pairs) and not has_empty_cell and all(pair in scores for pair in pairs)


def _describe_failures(missing_names: Sequence[str], lookup: ImageLookup) -> str:
    causes = []
    if missing_names:
        hint = "Give --photos DIR" if lookup.can_extract else "Give --store a store that contains them"
        causes.append(
            f"Found no image {lookup.describe_search_path()} for {format_list(map(repr, missing_names))}. "
            f"{hint}, or correct the names."
        )
        if any("/" in name for name in missing_names):
            causes.append("A name's directories must be those that contain its image.")
    if errors := sorted(set(lookup.errors)):
        causes.append(f"{format_count(len(errors), 'unreadable image')}: {format_list(errors, 3)}")
    return " ".join(causes) or "A row needs both an image name and a caption."


def _get_cells(row: Row) -> Mapping[str, object]:
    """Return the cells of `row`. A format without columns has one image and one caption in each row."""
    return row.cells or {"image": "".join(row.images), "caption": "".join(row.captions)}


def _build_columns(
    rows: Sequence[Row], scores: Scores, confidences: Scores, cross_negatives: bool
) -> dict[str, list[Any]]:
    images, positives = [row.images for row in rows], [row.captions for row in rows]
    columns = {
        "score": _build_column(images, positives, scores),
        "confidence": _build_column(images, positives, confidences),
    }
    if any(negatives := [row.wrong_captions for row in rows]):
        columns["wrong_score"] = _build_column(images, negatives, scores)
        columns["wrong_confidence"] = _build_column(images, negatives, confidences)
    row_metrics = [compute_row_metrics(row, scores, cross_negatives) for row in rows]
    for metric_name, column_name in _METRIC_COLUMNS.items():
        if any(metric_name in metrics for metrics in row_metrics):
            columns[column_name] = [metrics.get(metric_name) for metrics in row_metrics]
    return columns


def _build_column(images: Sequence[Sequence[str]], texts: Sequence[Sequence[str]], values: Scores) -> list[Any]:
    """Return a number for each row or, if any row has several `images` or `texts`, a list by image and then by text."""
    has_image_lists, has_text_lists = (max(map(len, lists)) > 1 for lists in (images, texts))

    def get_value(image: str, row_texts: Sequence[str]) -> Any:
        if has_text_lists:
            return [values.get((image, text)) for text in row_texts]
        return values.get((image, row_texts[0])) if row_texts else None

    rows = zip(images, texts, strict=True)
    if has_image_lists:
        return [[get_value(image, row_texts) for image in row_images] for row_images, row_texts in rows]
    return [get_value(row_images[0] if row_images else "", row_texts) for row_images, row_texts in rows]


def _add_columns(table: DataFrame, columns: Mapping[str, list[Any]]) -> dict[str, str]:
    """Add `columns` to `table` without replacing any of its own, and return the name that each was given."""
    prefix, existing_names = "", {*table.columns, *table.index.names}
    while any(prefix + name in existing_names for name in columns):
        prefix += COLUMN_PREFIX
    if prefix:
        conflicts = format_list(map(repr, existing_names & columns.keys()))
        log.warning(f"The table already has {conflicts}, so the new columns begin with {prefix}.")
    for name, values in columns.items():
        table[prefix + name] = values
    return {name: prefix + name for name in columns}
