"""Inference of the role of each column of a table."""

import re
from collections import Counter, defaultdict

from itm.errors import ItmError, format_list
from itm.manifests import cells, headers, json_paths
from itm.manifests.boxes import infer_box_columns
from itm.manifests.headers import STANDARD_HEADERS, get_header_stem, is_negative_header, normalize_header
from itm.manifests.image_column import infer_image_column
from itm.manifests.multiple_choice import infer_choice_columns
from itm.manifests.name_matching import is_id, is_image_cell
from itm.manifests.row_labels import is_binary_label_column, is_label_header
from itm.manifests.rows import format_quoted
from itm.manifests.splits import is_standard_split, normalize_split_name
from itm.manifests.table import ColumnMapping, Table

_TEXT_KEYS = (*STANDARD_HEADERS["caption"], "content", "value")  # The last two contain the turns of a chat.


def infer_columns(table: Table) -> ColumnMapping:
    """Assign roles to the columns of `table`: by flag, or else by their values and headers.

    In a multiple-choice table, "caption" and "wrong" are the same column.
    """
    if not table.has_header:
        return _infer_columns_without_header(table)
    flags = table.source.columns
    candidates = {role: _resolve_candidates(table, role) for role in headers.ROLES}
    options, answer = infer_choice_columns(table, candidates)
    flagged = [index for role in table.source.flagged_roles for index in candidates[role][:1]]
    unflagged = [index for index in range(len(table.header)) if index not in flagged]
    label = [] if options else candidates["label"][:1] or _infer_label_column(table, unflagged)
    negatives = candidates["wrong"] or _infer_negative_columns(table, [i for i in unflagged if i not in label])
    box = candidates["box"][:1] or infer_box_columns(table)
    assigned = {*candidates["caption"], *candidates["group"], *candidates["grade"], *label, *negatives, *answer, *box}
    unassigned = [i for i, name in enumerate(table.names) if i not in assigned and not is_negative_header(name)]
    if not options and (pairs := _infer_column_pairs(table, candidates)):
        images, captions = [image for image, _ in pairs], [caption for _, caption in pairs]
    elif (image := infer_image_column(table, candidates["image"], unassigned)) is None:
        raise _build_missing_column_error(table, "image", "no image column")
    else:
        caption_candidates = [index for index in candidates["caption"] if index not in negatives + label]
        images, captions = [image], options or _infer_caption_columns(table, caption_candidates, [image, *negatives])
    if images[0] in captions:
        raise table.build_error(
            f"column {images[0] + 1} cannot be both image and caption. Give --image-column and --caption-column."
        )
    is_bare_file_name = normalize_header(table.names[images[0]]) == "filename" and "image" not in flags
    return {
        "folder": _infer_directory_column(table) if is_bare_file_name else [],
        "image": images,
        "caption": captions,
        "wrong": options or [index for index in negatives if index not in captions],
        "answer": answer,
        "label": label,
        "grade": candidates["grade"][:1],
        "box": box,
        "split": _infer_split_column(table, candidates["split"], [i for i in unassigned if i not in images]),
        "group": candidates["group"][:1],
    }


def _resolve_candidates(table: Table, role: str) -> list[int]:
    """Return the columns that the flag of `role` names by header, number or path, or those with a standard header."""
    source = table.source
    candidates = headers.find_candidates(source, table.header, role)
    if role not in source.flagged_roles:
        return candidates
    flag = source.columns[role]
    problem = f"there is no column {flag!r}"
    if flag not in table.header and not headers.has_numeric_flag(source, role):
        try:
            if (index := table.add_path(flag)) is not None:
                return [index]
        except ValueError:
            problem += ", nor is that a valid path," if "." in flag or "[" in flag else ""
    if not candidates:
        raise _build_missing_column_error(table, role, problem)
    return candidates


def _build_missing_column_error(table: Table, role: str, problem: str) -> ItmError:
    hint = f"Give its name or number (from 1) with --{role}-column"
    nested = [index for index in range(len(table.header), len(table.names)) if table.sample_texts(index)]
    if nested := [index for index in nested if role != "caption" or table.has_sentences(index)] or nested:
        hint += f", or a path: {_format_examples(table, nested)}"
    elif role == "image" and any(map(cells.is_sentence, table.header)):
        hint += ". If each line is one caption, give the file of their image names with --names"
    return table.build_error(f"{problem} among {format_list(map(format_quoted, table.header), 12)}. {hint}.")


def _format_examples(table: Table, indices: list[int]) -> str:
    return format_list(
        (f"{table.names[index]} ({format_quoted(table.sample_texts(index)[0], 30)})" for index in indices), 8
    )


def _infer_directory_column(table: Table) -> list[int]:
    indices = [index for index, name in enumerate(table.header) if normalize_header(name) in headers.DIRECTORY_HEADERS]
    return [index for index in indices if not any(map(is_image_cell, table.sample_texts(index)))][:1]


def _infer_label_column(table: Table, indices: list[int]) -> list[int]:
    """Select the one of `indices` that marks each row's caption as positive or negative."""
    candidates = [i for i in indices if is_label_header(table.header[i]) and "label" not in table.source.columns]
    binary = [index for index in candidates if is_binary_label_column(table.get_column(index))]
    if not binary and (numeric := [index for index in candidates if {"0", "0.0"} & {*table.sample_texts(index)}]):
        table.messages.append(
            f"{table.get_title(numeric[0])!r} has values other than 0 and 1, so its 0 does not mark a negative caption."
        )
    return binary[:1]


def _infer_negative_columns(table: Table, indices: list[int]) -> list[int]:
    """Select those of `indices` that contain negative captions. A `rejected` column may contain row flags instead."""

    def has_words(root: int) -> bool:
        texts = (text for index in (root, *table.get_nested_columns(root)) for text in table.sample_texts(index))
        return any(text.isalpha() or cells.is_sentence(text) for text in texts)

    if "wrong" in table.source.columns:
        return []
    candidates = [i for i in indices if headers.is_negative_caption_header(table.header[i]) and has_words(i)]
    return [i for i in candidates if not table.has_file_names(i) and not is_binary_label_column(table.sample_texts(i))]


def _infer_column_pairs(table: Table, candidates: ColumnMapping) -> list[tuple[int, int]]:
    """Pair image and caption columns that share an affix, such as image_0 and caption_0. A flag selects one pair."""

    def index_by_affix(role: str) -> dict[str, int]:
        stems = [name for name in STANDARD_HEADERS[role] if name not in headers.AMBIGUOUS_IMAGE_HEADERS]
        pattern = re.compile(rf"(neg|negative)?({'|'.join(stems)})(\d+|[ab])?")
        matches = enumerate(map(pattern.fullmatch, map(normalize_header, table.header)))
        ranked = sorted((stems.index(match[2]), index, match[1] or match[3] or "") for index, match in matches if match)
        return {affix: index for _, index, affix in reversed(ranked)}

    images, captions = index_by_affix("image"), index_by_affix("caption")
    if captions.keys() - images.keys() - {""}:
        return []
    if len(captions.keys() & images.keys() - {""}) > 1:  # Beside numbered pairs, `url` and `title` are not a pair.
        captions.pop("", None)
    pairs = [(images[affix], captions[affix]) for affix in sorted(captions.keys() & images.keys())]
    # Beside file names, a column of numbers such as NegCLIP's `neg_image` refers to other rows.
    value_types = {table.has_file_names(image) for image, _ in pairs if table.sample_texts(image)}
    if len(images) < 2 or not any(captions) or len(value_types) > 1:
        return []
    for position, role in enumerate(("image", "caption")):
        if role in table.source.columns:
            pairs = [pair for pair in pairs if pair[position] == candidates[role][0]]
    return pairs


def _infer_caption_columns(table: Table, candidates: list[int], assigned: list[int]) -> list[int]:
    if candidates and not _has_unknown_objects(table, candidates[0]):
        stem = get_header_stem(table.names[candidates[0]])
        selected = [index for index in candidates if get_header_stem(table.names[index]) == stem]
        skipped = [
            repr(table.get_title(index))
            for index in range(len(table.header))
            if index not in (*assigned, *selected) and (index in candidates or table.has_sentences(index))
        ]
        if skipped and "caption" not in table.source.columns:
            table.messages.append(
                f"Captions come from {table.get_title(selected[0])!r}, not from {format_list(skipped)}. "
                "Choose another column with --caption-column."
            )
        return selected
    nested = table.get_nested_columns(candidates[0]) if candidates else range(len(table.header), len(table.names))
    text_columns = [index for index in nested if table.has_sentences(index)]
    likely = [
        index
        for index in text_columns
        if not json_paths.is_prompt_path(table.names[index])
        and not any(map(is_negative_header, table.names[index].split(".")))
        and (candidates or normalize_header(table.names[index].rpartition(".")[2]) in _TEXT_KEYS)
    ]
    if len(likely) == 1:
        examples = _format_examples(table, likely)
        table.messages.append(f"Captions come from {examples}. Choose another path with --caption-column.")
        return likely
    if not candidates:
        raise _build_missing_column_error(table, "caption", "no caption column")
    if text_columns:
        raise table.build_error(
            f"{table.get_title(candidates[0])!r} contains objects. Give --caption-column the path to their captions: "
            f"{_format_examples(table, text_columns)}."
        )
    return candidates[:1]


def _has_unknown_objects(table: Table, index: int) -> bool:
    """Return whether column `index` contains objects that have no standard caption key."""
    items = json_paths.flatten_lists(table.get_column(index, sampled=True))
    return any(isinstance(cells.unwrap_caption(item), dict) for item in items)


def _infer_split_column(table: Table, candidates: list[int], unassigned: list[int]) -> list[int]:
    """Select the split column. A column of values such as 'train' and 'test' qualifies under any header."""
    if "split" in table.source.columns:
        return candidates[:1]
    certain, possible = [], []
    for index in dict.fromkeys(candidates + unassigned):
        if not any(map(is_standard_split, table.sample_texts(index))):
            continue
        counts = Counter(cells.collect_texts(table.get_column(index)))
        split_values = list(filter(is_standard_split, counts))
        has_several = len(set(map(normalize_split_name, split_values))) > 1
        count, total = sum(counts[value] for value in split_values), counts.total()
        if index in candidates or count == len(table.records) == total or (has_several and 2 * count > total):
            certain.append(index)
        elif has_several or count == total:  # This excludes 'train' as one of several vehicle classes.
            possible.append(index)
    selected = (certain + candidates)[:1]
    skipped = format_list(
        repr(table.get_title(i)) for i in dict.fromkeys(certain + candidates + possible) if i not in selected
    )
    if skipped and not selected:
        table.messages.append(f"Some values in {skipped} are split names. To use them, give --split-column.")
    elif selected and (skipped or selected[0] not in candidates):
        table.messages.append(
            f"Splits come from {table.get_title(selected[0])!r}{f', not from {skipped}' if skipped else ''}. "
            "Choose others with --split-column or --split."
        )
    return selected


def _infer_columns_without_header(table: Table) -> ColumnMapping:
    """Assign roles from the flags and from the first record of `table`."""
    source, first_row = table.source, list(map(str, table.records[0][1][: len(table.header)]))
    mapping = {role: headers.find_candidates(source, table.header, role) for role in source.flagged_roles}
    predicates = {
        "image": is_image_cell if any(map(is_image_cell, first_row)) else is_id,
        "split": is_standard_split,
        "caption": lambda cell: any(map(str.isalpha, cell)),
    }
    for role, predicate in predicates.items():
        assigned = {index for indices in mapping.values() for index in indices}
        mapping.setdefault(role, [i for i, cell in enumerate(first_row) if i not in assigned and predicate(cell)])
    for role, indices in mapping.items():
        if len(indices) != 1 and (indices or role in ("image", "caption", *source.flagged_roles)):
            raise table.build_error(
                "the table has no header, and it is unclear which of "
                f"{format_list(map(format_quoted, first_row))} is the "
                f"{role}. Add a header such as 'image,caption', or give --{role}-column a number from 1 to "
                f"{len(first_row)}."
            )
    for index in sorted(set(range(len(first_row))).difference(*mapping.values())):
        number, column = index + 1, table.get_column(index)
        # 0 and 1 may also number each image's captions, so a label column is suggested and never inferred.
        if "label" not in source.columns and is_binary_label_column(column) and len(set(column)) > 1:
            table.messages.append(f"If column {number} marks negative captions, give --label-column {number}.")
        elif "wrong" not in source.columns and table.has_sentences(index):
            table.messages.append(f"Column {number} is not read. For negative captions, give --wrong-column {number}.")
    return defaultdict(list, {role: mapping[role] for role in headers.ROLES if role in mapping})
