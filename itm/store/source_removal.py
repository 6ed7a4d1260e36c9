"""Make the images or captions of a source inactive."""

from pathlib import Path

from itm.errors import ItmError, format_list
from itm.store.images import ImageWriter
from itm.store.index import Index, Location
from itm.store.text import TextWriter


def find_source(store: Path, path: Path) -> set[Location]:
    """Return the locations under which `store` has recorded the source at `path`, which need not exist any more."""
    image_index, text_index = Index.read(store / "images"), Index.read(store / "text")
    sources = {entry.source for entry in (*image_index.image_entries, *text_index.tables) if entry.source}
    location = Location.from_path(path, store)
    matches = {source for source in sources if source.absolute in (location.absolute, str(path))}
    if not (matches := matches or {source for source in sources if source.relative == location.relative}):
        source_list = format_list(sorted(source.absolute for source in sources), 20) or "none"
        raise ItmError(f"{path} is not a source of {store}. Its sources are: {source_list}.")
    return matches


def remove_images(writer: ImageWriter, sources: set[Location]) -> int:
    """Remove the image tables of `sources`, and return how many images they had."""
    errors_by_file = writer.find_corrupt_files()
    files = {entry.file for entry in (*writer.index.shards, *writer.index.tables) if entry.source in sources}
    if not files:
        return 0
    errors_by_file = {file: error for file, error in errors_by_file.items() if file in files}
    tables = writer.read_tables(errors_by_file)
    remaining_tables = {source: table for source, table in tables.items() if source not in sources}
    writer.drop_files(errors_by_file)
    writer.reassign_shards(sources, None)
    writer.write_tables(remaining_tables, unchanged_sources=remaining_tables)
    return sum(len(table.names) for source, table in tables.items() if source in sources)


def remove_captions(writer: TextWriter, sources: set[Location]) -> int:
    """Retire the caption tables of `sources`, and return how many captions they had."""
    entries = [entry for entry in writer.index.tables if entry.source in sources]
    writer.retire_tables(entries)
    return sum(entry.rows for entry in entries)
