"""The output of a format: tables whose columns have no roles yet."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from itm.errors import ItmError
from itm.manifests import cells, json_paths, limits
from itm.manifests.name_matching import is_image_cell
from itm.manifests.rows import Row
from itm.manifests.source import Source

HEAD_ROW_COUNT = 50  # A header must be among these first rows, which are also always sampled.
_EXTRA_SAMPLE_COUNT = 100  # The number of later rows that are sampled, at a uniform stride.
Record = tuple[str, list[object]]  # A location, and a cell for each name in the header.
ColumnMapping = dict[str, list[int]]  # Column indices by role. Several image columns pair up with the caption columns.


def check_column_count(source: Source, location: str, column_count: int) -> None:
    if column_count > limits.MAX_COLUMNS:
        raise source.build_error(
            location, f"{column_count:,} columns are over the limit of {limits.MAX_COLUMNS:,}. Remove unused columns."
        )


def sample_records(records: Sequence[Record]) -> list[Record]:
    return [*records[:HEAD_ROW_COUNT], *records[HEAD_ROW_COUNT :: len(records) // _EXTRA_SAMPLE_COUNT + 1]]


@dataclass
class Table:
    """Records under a header. The header's columns are followed by one column for each path into their objects."""

    source: Source
    kind: str  # A description of the format, for messages.
    header: list[str]
    records: list[Record]
    header_location: str = ""
    has_header: bool = True  # If false, `header` consists of empty strings.
    messages: list[str] = field(default_factory=list)  # Decisions that the user may want to override.
    warnings: list[str] = field(default_factory=list)  # Warnings about single rows.
    default_split: str = ""
    subpath: str = ""  # The path of the table's file within a directory source.
    unread_columns: Collection[str] = ()  # Header names whose cells were not loaded.
    id_columns: Mapping[str, str] = field(default_factory=dict)  # The header names of "image_id" and "caption_id".

    def __post_init__(self) -> None:
        check_column_count(self.source, self.header_location, len(self.header))
        self._sampled_texts: dict[int, list[str]] = {}

    def build_error(self, message: str) -> ItmError:
        return self.source.build_error(self.header_location, message)

    def check_records(self, mapping: ColumnMapping) -> None:
        """Run the format's checks that depend on the inferred `mapping`. Subclasses override this."""

    @cached_property
    def _sampled_records(self) -> list[Record]:
        return sample_records(self.records)

    @cached_property
    def _root_indices_by_path(self) -> dict[str, int]:
        paths = {
            path: index
            for _, record in self._sampled_records
            for index, name in enumerate(self.header)
            if isinstance(record[index], dict | list)
            for path in json_paths.iter_nested_paths(name, record[index])
        }
        return dict(islice(paths.items(), limits.MAX_COLUMNS))

    @cached_property
    def names(self) -> list[str]:
        """The names of all columns. `header` and `records` must not change after the first access."""
        return [*self.header, *self._root_indices_by_path]

    def add_path(self, path: str) -> int | None:
        """Return the column index of `path`, or None if it selects nothing. Raise ValueError if it is invalid."""
        if path not in self.names:
            if not json_paths.flatten_lists(self._evaluate_path(path, self.records)):
                return None
            self.names.append(path)
        return self.names.index(path)

    def get_nested_columns(self, root_index: int) -> list[int]:
        roots = enumerate(self._root_indices_by_path.values(), len(self.header))
        return [index for index, root in roots if root == root_index]

    def get_column(self, index: int, sampled: bool = False) -> list[object]:
        records = self._sampled_records if sampled else self.records
        if index < len(self.header):
            return [record[index] for _, record in records]
        return self._evaluate_path(self.names[index], records)

    def _evaluate_path(self, path: str, records: list[Record]) -> list[object]:
        return json_paths.evaluate_path(path, (dict(zip(self.header, record, strict=False)) for _, record in records))

    def to_dicts(self) -> list[dict[str, object]]:
        """Return each record's cells by column name. An unnamed or duplicate column is identified by its number."""
        indices: dict[str, int] = {}
        for index, name in enumerate(self.header):
            if name not in self.unread_columns and (name or any(self.get_column(index))):
                title = self.get_title(index)
                indices[f"{title} (column {index + 1})" if title in indices else title] = index
        return [{name: record[index] for name, index in indices.items()} for _, record in self.records]

    def sample_texts(self, index: int) -> list[str]:
        if index not in self._sampled_texts:
            self._sampled_texts[index] = cells.collect_texts(self.get_column(index, sampled=True))
        return self._sampled_texts[index]

    def has_sentences(self, index: int) -> bool:
        return any(map(cells.is_sentence, self.sample_texts(index)))

    def has_file_names(self, index: int) -> bool:
        """Return whether most sampled values of column `index` are image file names."""
        return 2 * sum(map(is_image_cell, self.sample_texts(index))) > len(self.sample_texts(index))

    def get_title(self, index: int) -> str:
        return self.names[index] or f"column {index + 1}"


@dataclass
class ParsedFile:
    """The content of a source: `tables`, or `rows` if its format has no columns."""

    kind: str = ""  # A description of the format. It may be empty if there is one table.
    rows: list[Row] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    postprocess: Callable[["ParsedFile"], None] | None = None  # It is called after `tables` are converted to `rows`.
