"""Multiple-choice tables, in which a column lists each row's options and one option is the positive caption."""

import re
from collections.abc import Sequence

from itm.manifests import cells
from itm.manifests.headers import normalize_header
from itm.manifests.rows import format_quoted
from itm.manifests.source import NO_COLUMN
from itm.manifests.table import ColumnMapping, Table

_OPTIONS_HEADER = re.compile(r"(caption|text|sentence)?(options|choices|candidates)")
_ANSWER_HEADER = re.compile(r"(correct)?(answer|label|correct|target|gt|gold)(option|choice)?(index|idx)?")


def infer_choice_columns(table: Table, candidates: ColumnMapping) -> tuple[list[int], list[int]]:
    """Return the options column and the answer column of `table`, each in a list that may be empty.

    `candidates` has the columns that flags or standard headers suggest for each role.
    """
    flags, names = table.source.columns, list(map(normalize_header, table.names))
    answers = [i for i in range(len(table.header)) if _ANSWER_HEADER.fullmatch(names[i]) and table.sample_texts(i)]
    answers = candidates["label"] if "label" in flags else answers
    indices = candidates["caption"][:1] or (range(len(table.header)) if answers else [])
    options = [index for index in indices if _OPTIONS_HEADER.fullmatch(names[index])]
    return (options[:1], answers[:1]) if options and "wrong" not in flags else ([], [])


def split_options(
    table: Table, mapping: ColumnMapping, option_lists: Sequence[Sequence[str]]
) -> tuple[list[list[str]], list[list[str]]]:
    """Split each of `option_lists` into its positive, by default the first option, and its negatives."""
    indices = _parse_answers(table, mapping["answer"][0], option_lists) if mapping["answer"] else None
    if indices is None:
        table.messages.append(
            f"The first of {table.get_title(mapping['caption'][0])!r} is the positive caption. "
            "If a column has the answer, give it to --label-column."
        )
    rows = list(zip(option_lists, indices or [0] * len(option_lists), strict=True))
    positives = [list(options[index : index + 1]) for options, index in rows]
    return positives, [[*options[:index], *options[index + 1 :]] for options, index in rows]


def _parse_answers(table: Table, column_index: int, option_lists: Sequence[Sequence[str]]) -> list[int]:
    """Parse each answer, which is an option's text, its letter or its number, as an index from 0."""
    name, locations = table.get_title(column_index), [location for location, _ in table.records]
    column = zip(locations, table.get_column(column_index), strict=True)
    answers = [cells.parse_text(table.source, location, cell) for location, cell in column]
    rows = list(zip(locations, answers, option_lists, strict=True))
    if all(answer in options for _, answer, options in rows):
        return [options.index(answer) for _, answer, options in rows]
    answers = [answer.removesuffix(".0") for answer in answers]
    last_is_used = any(answer == str(len(options)) for answer, options in zip(answers, option_lists, strict=True))
    base = int(last_is_used and "0" not in answers)
    if any(map(str.isdecimal, answers)):
        table.messages.append(f"{name!r} is the number of the positive option, counted from {base}.")
    indices = []
    for location, answer, options in zip(locations, answers, option_lists, strict=True):
        index = options.index(answer) if answer in options else -1
        if re.fullmatch(r"[0-9]{1,9}", answer):
            index = int(answer) - base
        elif re.fullmatch(r"[A-Za-z]", answer):
            index = ord(answer.upper()) - ord("A")
        if not 0 <= index < len(options):
            raise table.source.build_error(
                location,
                f"{name!r} is {format_quoted(answer)}, expected the text, letter or number of one of {len(options)} "
                f"options. If the first option is always the positive, give --label-column {NO_COLUMN}.",
            )
        indices.append(index)
    return indices
