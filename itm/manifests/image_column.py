"""Inference of the column of image names. A column's values take precedence over its header."""

from itm.errors import format_list
from itm.manifests import cells
from itm.manifests.headers import AMBIGUOUS_IMAGE_HEADERS, normalize_header
from itm.manifests.name_matching import is_image_cell, match_names, strip_caption_number
from itm.manifests.table import Table


def infer_image_column(table: Table, candidates: list[int], unassigned: list[int]) -> int | None:
    """Select among the `candidates` that a flag or a header suggests and the `unassigned` columns."""
    nested = [index for root in candidates for index in table.get_nested_columns(root) if table.has_file_names(index)]
    candidates = sorted(nested + candidates, key=lambda index: not any(map(is_image_cell, table.sample_texts(index))))
    if "image" in table.source.columns:
        return candidates[0]
    file_columns = [index for index in unassigned if index not in candidates and table.has_file_names(index)]
    file_columns.sort(key=lambda index: -table.sample_texts(index)[0].count("/"))  # Prefer paths to bare names.
    is_weak = candidates and not table.has_file_names(candidates[0]) and _is_possible_row_id(table, candidates[0])
    ranked = file_columns + candidates if is_weak else candidates + file_columns
    # Downloads are often saved under an id, so a column of URLs needs an image header or must match the images.
    default = min(ranked, key=lambda index: index in file_columns and _has_urls(table, index), default=None)
    matching = _find_matching_column(table, candidates, ranked, [index for index in unassigned if index not in ranked])
    selected = default if matching is None else matching
    if selected is None:
        return None
    skipped = [index for index in ranked if index != selected and index in (default, *candidates[:1], *file_columns)]
    is_uncertain = matching is None and not table.has_file_names(selected)
    if skipped and (is_uncertain or selected not in candidates[:1]):
        reason = "" if matching is None else ", which matches the images"
        table.messages.append(
            f"Image names come from {table.get_title(selected)!r}{reason}, "
            f"not from {format_list(repr(table.get_title(index)) for index in skipped)}. "
            "Choose another with --image-column."
        )
    return selected


def _find_matching_column(table: Table, candidates: list[int], ranked: list[int], remaining: list[int]) -> int | None:
    """Return the first column in which most names match an available image, or that matches most of those images."""
    if not (available_images := table.source.available_images):
        return None
    # Row numbers match 1.jpg and 2.jpg by coincidence, even while the table's own images are not yet extracted.
    has_file_column = bool(candidates) and table.has_file_names(candidates[0]) and not _has_urls(table, candidates[0])
    min_name_count = len(_get_unique_names(table, ranked[0])) / 2 if ranked else 0  # This excludes sizes and classes.
    for index in ranked + [index for index in remaining if not table.has_sentences(index)]:
        names = _get_unique_names(table, index)
        if index in remaining and (len(names) < min_name_count or (ranked and _is_row_numbering(names))):
            continue
        match_count = len(match_names(names, available_images))
        if match_count and table.has_file_names(index) and not _has_urls(table, index):
            has_file_column = True
        if 2 * match_count > min(len(names), len(available_images)):
            if not (has_file_column and _is_row_numbering(names)):
                return index
            title = table.get_title(index)
            table.messages.append(
                f"{table.get_title(ranked[0])!r} matches few of the images. {title!r} matches more, but seems to "
                f"number the rows. If it does name the images, give --image-column {title}."
            )
    return None


def _get_unique_names(table: Table, index: int) -> set[str]:
    return set(map(strip_caption_number, set(cells.collect_texts(table.get_column(index)))))


def _has_urls(table: Table, index: int) -> bool:
    return any("://" in name for name in table.sample_texts(index))


def _is_possible_row_id(table: Table, index: int) -> bool:
    is_ambiguous = normalize_header(table.names[index]) in AMBIGUOUS_IMAGE_HEADERS
    return is_ambiguous or _is_row_numbering(_get_unique_names(table, index))


def _is_row_numbering(names: set[str]) -> bool:
    """Return whether `names` are 0, 1, 2 and so on, possibly with gaps."""
    numbers = (name.removesuffix(".0") for name in names)
    return all(number.isdecimal() and len(number) < 10 and int(number) <= 2 * len(names) for number in numbers)
