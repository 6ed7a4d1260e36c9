"""Two text files paired by line: one of captions, and the --names file of image names."""

from itm.errors import format_count
from itm.manifests.name_matching import is_image_name, strip_caption_number
from itm.manifests.rows import Row, format_quoted
from itm.manifests.source import Source
from itm.manifests.table import ParsedFile


def recognises(source: Source) -> bool:
    return source.names_path is not None


def read(source: Source) -> ParsedFile:
    names_path = source.names_path
    assert names_path is not None
    names_source = Source(names_path)
    captions, names = _read_lines(source), _read_lines(names_source)
    if any(map(is_image_name, captions[:1])) and not any(map(is_image_name, names)):
        raise source.build_error("", f"this file contains image names. Swap it with {names_path}, the --names file.")
    if len(names) > 1 and not is_image_name(names[0]) and all(map(is_image_name, names[1:])):
        raise names_source.build_error(
            "line 1", f"{format_quoted(names[0])} is not an image name. Delete any header from both files."
        )
    if not names or len(captions) % len(names):
        raise source.build_error(
            "",
            f"it has {format_count(len(captions), 'line')}, and {names_path} has {len(names):,}. Give a name for each "
            "caption, or the same number of captions for each name, and check for a missing or split line.",
        )
    captions_per_name = len(captions) // len(names)
    rows = [
        Row(f"line {index + 1}", [strip_caption_number(names[index // captions_per_name])], [caption])
        for index, caption in enumerate(captions)
    ]
    parsed = ParsedFile(f"one caption per line, with the names in {names_path.name}", rows)
    if captions_per_name > 1:
        parsed.messages.append(f"Each name in {names_path} has {captions_per_name} consecutive captions.")
    return parsed


def _read_lines(source: Source) -> list[str]:
    """Read stripped lines. They are paired by index, so empty lines are allowed only at the end."""
    lines = [line.strip() for line in source.lines]
    while lines and not lines[-1]:
        lines.pop()
    if "" in lines:
        raise source.build_error(
            f"line {lines.index('') + 1}",
            "the line is empty, and captions are paired with names by line. Fill it in or delete it.",
        )
    return lines
