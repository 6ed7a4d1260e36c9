"""The HDF5 shards, written and read. `docs/formats.md` describes the files."""

from itm.store.images import ImageReader, ImageRows, ImageWriter
from itm.store.index import Entry, Extractor, Index, Location, is_store
from itm.store.tables import CaptionTable, read_tables
from itm.store.text import TextReader, TextRows, TextWriter
from itm.store.writer import check_output_store, verify_files

__all__ = [
    "CaptionTable",
    "Entry",
    "Extractor",
    "ImageReader",
    "ImageRows",
    "ImageWriter",
    "Index",
    "Location",
    "TextReader",
    "TextRows",
    "TextWriter",
    "check_output_store",
    "is_store",
    "read_tables",
    "verify_files",
]
