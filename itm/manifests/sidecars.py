"""An image directory with its captions in an x.txt beside each x.jpg, or else in the images' metadata."""

import shlex
from collections import Counter
from pathlib import PurePosixPath

from itm.errors import format_count, format_list
from itm.manifests.image_metadata import read_description
from itm.manifests.name_matching import is_image_name, normalize_path
from itm.manifests.rows import Row
from itm.manifests.source import Source
from itm.manifests.table import ParsedFile

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".token", ".json", ".jsonl", ".xlsx", ".parquet")
_ARCHIVE_SUFFIXES = (".tar", ".tgz", ".gz", ".zip", ".7z", ".rar")


def recognises(source: Source) -> bool:
    return source.path.is_dir()


def _index_text_files(source: Source) -> dict[str, str]:
    return {normalize_path(name[:-4]): name for name in source.files if name.lower().endswith(".txt")}


def find_text_files(source: Source) -> dict[str, list[str]]:
    """Map each image x.jpg to those of x.txt and x.jpg.txt that exist."""
    text_files = _index_text_files(source)
    paths = {image: normalize_path(image) for image in filter(is_image_name, source.files)}
    return {
        image: [text_files[key] for key in (path.rpartition(".")[0], path) if key in text_files]
        for image, path in paths.items()
    }


def read(source: Source) -> ParsedFile:
    rows: list[Row] = []
    text_files_by_image = find_text_files(source)
    for image, text_files in text_files_by_image.items():
        for name in text_files:
            lines = enumerate(Source(source.path / name).lines, 1)
            rows += [Row(f"{name} line {number}", [image], [line]) for number, line in lines if line.strip()]
    caption_counts = Counter(row.images[0] for row in rows)
    use_counts = Counter(name for text_files in text_files_by_image.values() for name in text_files)
    uncaptioned = [image for image in text_files_by_image if image not in caption_counts]
    unused = [name for name in _index_text_files(source).values() if name not in use_counts]
    if not rows:
        return _read_descriptions(source, uncaptioned, unused)
    reports = [
        (uncaptioned, "image", "without a caption, skipped"),
        ([name for name, count in caption_counts.items() if count > 1], "image", "with several lines, each a caption"),
        (unused, "text file", "without an image, not read"),
        ([name for name, count in use_counts.items() if count > 1], "text file", "shared by images of the same stem"),
    ]
    messages = [
        f"{format_count(len(names), noun)} {condition}: {format_list(names)}."
        for names, noun, condition in reports
        if names
    ]
    return ParsedFile("directory with a .txt beside each image", rows, messages)


def _read_descriptions(source: Source, images: list[str], text_files: list[str]) -> ParsedFile:
    files = {name.lower(): name for name in source.files}
    descriptions = {image: read_description(source.path, image, files) for image in images}
    rows = [Row(location, [image], [text]) for image, (text, location) in descriptions.items() if text]
    if not rows:
        problem = "no image in this directory has a description, or a caption in a .txt beside it."
        raise source.build_error("", f"{problem} {_build_hint(source, text_files)}")
    messages = []
    if uncaptioned := [image for image, (text, _) in descriptions.items() if not text]:
        messages.append(
            f"{format_count(len(uncaptioned), 'image')} without a description, skipped: {format_list(uncaptioned)}."
        )
    if tables := [name for name in source.files if name.lower().endswith(_TABLE_SUFFIXES) and name[-5:] != ".json"]:
        messages.append(
            f"Captions come from the images' descriptions. To read a file instead, name it: {format_list(tables)}."
        )
    return ParsedFile("directory of images with descriptions (EXIF, IPTC, XMP or Google Takeout)", rows, messages)


def _build_hint(source: Source, text_files: list[str]) -> str:
    """Suggest how to read a directory that has no captions for its images, given its unused `text_files`."""
    images = {PurePosixPath(name).stem: name for name in filter(is_image_name, source.files)}
    for text_file in text_files:
        image = images.get(PurePosixPath(text_file).stem)
        if image and PurePosixPath(text_file).parent != PurePosixPath(image).parent:
            text_root, image_root = (source.path / text_file).parent, (source.path / image).parent
            while text_root.name == image_root.name and source.path not in (text_root, image_root):
                text_root, image_root = text_root.parent, image_root.parent
            command = shlex.join(["cp", "-R", f"{text_root}/.", str(image_root)])
            return (
                f"The text files are in a parallel tree: {text_file} belongs to {image}. "
                f"Copy them beside the images ({command}), and give {image_root}."
            )
    hints = []
    if len(text_files) > 1 and not images:
        hints.append(
            "If it is a parallel tree, with a text file for each image of another directory, copy the text files "
            "beside the images and give that directory."
        )
    if tables := [name for name in source.files if name.lower().endswith(_TABLE_SUFFIXES)]:
        hints.append(f"{'Otherwise name' if hints else 'Name'} the caption file itself: {format_list(tables)}.")
    if archives := [name for name in source.files if name.lower().endswith(_ARCHIVE_SUFFIXES)]:
        hints.append(f"Archives are not read, so unpack any that contains captions: {format_list(archives, 3)}.")
    return " ".join(hints) or "Write x.txt for each x.jpg. If its subdirectories are classes, pass --from-folders."
