"""A pandas DataFrame."""

from typing import Any

from itm.manifests.source import Source
from itm.manifests.table import ParsedFile, Table


def recognises(source: Source) -> bool:
    return source.frame is not None


def read(source: Source) -> ParsedFile:
    import pandas

    frame = source.frame
    if not isinstance(frame, pandas.DataFrame):
        raise TypeError(f"Captions come from a path or a pandas DataFrame, not from a {type(frame).__name__}.")
    if any(frame.index.names) or not pandas.api.types.is_integer_dtype(frame.index):  # As after set_index("image").
        frame = frame.reset_index(allow_duplicates=True)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    records = [(f"iloc[{index}]", list(map(_to_builtin, row))) for index, row in enumerate(rows)]
    return ParsedFile(tables=[Table(source, "pandas DataFrame", list(map(str, frame.columns)), records)])


def _to_builtin(cell: Any) -> object:
    """Convert the arrays and tuples in `cell` to lists, as in JSON and Parquet."""
    if cell is None or isinstance(cell, str):
        return cell
    import pandas

    if cell is pandas.NA:
        return None
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {str(key): _to_builtin(value) for key, value in cell.items()}
    return list(map(_to_builtin, cell)) if isinstance(cell, list | tuple) else cell
