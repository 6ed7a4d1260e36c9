"""Parquet tables. Embedded images, vectors and other large columns are not loaded."""

from typing import Any

from itm.errors import format_list
from itm.manifests import limits
from itm.manifests.headers import ROLES, find_candidates
from itm.manifests.source import Source
from itm.manifests.table import ParsedFile, Table

_BATCH_SIZE = 8_192
_NUMERIC_TYPES = ("INT32", "INT64", "FLOAT", "DOUBLE")
_MAX_BYTES_PER_ROW = 4_096  # A larger column is loaded only if a flag or its header selects it.


def recognises(source: Source) -> bool:
    return source.head.startswith(b"PAR1")


def read(source: Source) -> ParsedFile:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source.path) as file:
            table = Table(source, "Parquet table", file.schema_arrow.names, [])
            paths = _select_leaf_paths(source, file)
            with pyarrow.parquet.ParquetFile(source.path, read_dictionary=paths) as encoded_file:
                size = 0
                for batch in encoded_file.iter_batches(_BATCH_SIZE, columns=paths):
                    size += sum(map(_compute_decoded_size, batch.columns))
                    _check_size(source, size)
            rows = (row for batch in file.iter_batches(_BATCH_SIZE, columns=paths) for row in batch.to_pylist())
            table.records = [(f"row {number}", list(map(row.get, table.header))) for number, row in enumerate(rows, 1)]
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise source.build_error(
            "", f"the Parquet file is corrupt or truncated ({error}). Download it again."
        ) from error
    table.unread_columns = [name for name in table.header if not any(f"{p}.".startswith(f"{name}.") for p in paths)]
    if source.keep_all_rows and table.unread_columns:
        table.messages.append(
            f"Not read, and so omitted from the result: {format_list(map(repr, table.unread_columns))}."
        )
    return ParsedFile(tables=[table])


def _select_leaf_paths(source: Source, file: Any) -> list[str]:
    """Select the leaf columns to load, such as `image.path` but not `image.bytes`, and check their declared sizes."""
    _check_value_count(source, file.metadata.num_rows)
    header = file.schema_arrow.names
    requested = [header[index] for role in ROLES for index in find_candidates(source, header, role)]
    requested += [name for name in header for flag in source.columns.values() if flag.lstrip('"').startswith(name)]
    prefixes = tuple(f"{name}." for name in requested)
    leaves = {
        index: (leaf.path, is_requested)
        for index, leaf in enumerate(file.schema)
        if not (leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE")
        and ((is_requested := f"{leaf.path}.".startswith(prefixes)) or _is_simple_leaf(leaf, source.keep_all_rows))
    }
    # pyarrow aborts the process on the metadata of a corrupt column. A scan raises instead, in constant memory.
    if leaves:
        file.scan_contents([path for path, _ in leaves.values()])
    row_groups = [file.metadata.row_group(index) for index in range(file.metadata.num_row_groups)]
    max_optional_size = min(_MAX_BYTES_PER_ROW * file.metadata.num_rows, limits.MAX_FILE_BYTES // 8)
    sizes = {}
    for index, (path, is_requested) in leaves.items():
        chunks = [row_group.column(index) for row_group in row_groups]
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        value_count = sum(chunk.num_values for chunk in chunks)
        if is_requested or (size <= max_optional_size and value_count <= limits.MAX_PARQUET_COLUMN_VALUES):
            _check_value_count(source, value_count)
            sizes[path] = size
    _check_size(source, sum(sizes.values()))
    return list(sizes)


def _is_simple_leaf(leaf: Any, include_metadata: bool) -> bool:
    """Match a `leaf` of text, booleans or one number per row and, with `include_metadata`, of dates or decimals."""
    is_scalar = leaf.max_repetition_level == 0
    if leaf.logical_type.type in ("DATE", "TIME", "TIMESTAMP", "DECIMAL") or leaf.physical_type == "INT96":
        return include_metadata and is_scalar
    if ".key_value." in leaf.path or leaf.logical_type.type not in ("STRING", "INT", "NONE"):
        return False
    return leaf.physical_type in ("BYTE_ARRAY", "BOOLEAN") or (is_scalar and leaf.physical_type in _NUMERIC_TYPES)


def _check_value_count(source: Source, value_count: int) -> None:
    if value_count > (limit := limits.MAX_PARQUET_COLUMN_VALUES):
        raise source.build_error(
            "", f"a column has {value_count:,} values, over the limit of {limit:,}. Split the file."
        )


def _check_size(source: Source, size: int) -> None:
    if size > (limit := limits.MAX_FILE_BYTES):
        raise source.build_error("", f"the table unpacks to over the limit of {limit:,} bytes. Split the file.")


def _compute_decoded_size(array: Any) -> int:
    """Compute the bytes of `array` after dictionary decoding, which the file's declared sizes do not include."""
    import pyarrow.compute
    from pyarrow import types

    if types.is_struct(array.type):
        return sum(map(_compute_decoded_size, array.flatten()))
    if types.is_nested(array.type):
        return _compute_decoded_size(array.values)
    if types.is_dictionary(array.type):
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    return array.nbytes
