"""An image's description, from a JSON or XMP sidecar file or from its embedded metadata."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from itm.manifests.source import Source

_DESCRIPTION_TAG = "{http://purl.org/dc/elements/1.1/}description"
_LANGUAGE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}lang"
_DUPLICATE_NAME = re.compile(r"(.*?)(?:-edited)?(\(\d+\))?(\.\w+)", re.DOTALL)
_MAX_TAKEOUT_STEM_LENGTH = 46  # Google Takeout truncates the name of a JSON sidecar to this length.
_CAMERA_DEFAULT = re.compile(
    r"(?i:default|dav|sdr|cof|mde|oznor|created with gimp)|(?!.*[a-z]).*\b(CAMERA|DSC|DCIM)\b.*"
)


def read_description(directory: Path, image: str, files: Mapping[str, str]) -> tuple[str, str]:
    """Return the description of `image` and the file that contains it, or two empty strings.

    `files` maps lowercase names to the files of `directory`. A sidecar takes precedence, because image managers do
    not rewrite an image when its description is edited.
    """
    for name in filter(None, map(files.get, _iter_sidecar_names(image.lower()))):
        sidecar = Source(directory / name)
        try:
            is_json = name.lower().endswith(".json")
            text = sidecar.json_object.get("description") if is_json else _parse_xmp_description(sidecar.text)
        except ElementTree.ParseError as error:
            raise sidecar.build_error("", f"this is not valid XMP ({error}). Export it again, or remove it.") from None
        if isinstance(text, str) and _is_caption(text, image):
            return text, name
    return next(
        ((text, image) for text in _read_embedded_descriptions(directory / image) if _is_caption(text, image)), ("", "")
    )


def _is_caption(text: str, image: str) -> bool:
    """Return false for a `text` that a camera or an editor wrote, such as its own name or the name of `image`."""
    text, path = text.strip(), Path(image)
    return any(map(str.isalpha, text)) and text not in (path.name, path.stem) and not _CAMERA_DEFAULT.fullmatch(text)


def _iter_sidecar_names(image: str) -> Iterator[str]:
    directory, slash, name = image.rpartition("/")
    match = _DUPLICATE_NAME.fullmatch(name)
    stem, number, suffix = match.groups("") if match else (name, "", "")
    # Takeout names an album's second x.jpg x(1).jpg, and its sidecar x.jpg.supplemental-metadata(1).json.
    for base, ending in ((name, ".json"), (stem + suffix, f"{number}.json")):
        full_stem = f"{base}.supplemental-metadata"
        for length in range(len(full_stem), min(len(base), _MAX_TAKEOUT_STEM_LENGTH) - 1, -1):
            yield f"{directory}{slash}{full_stem[:length]}{ending}"
    yield from (f"{image}.xmp", f"{image.rpartition('.')[0]}.xmp", f"{image.rpartition('.')[0]}.json")


def _parse_xmp_description(packet: str | bytes) -> str:
    """Return the `dc:description` of `packet` in its default language."""
    for element in ElementTree.fromstring(packet).iter():
        if element.tag == _DESCRIPTION_TAG:
            children = sorted(element.iter(), key=lambda child: child.get(_LANGUAGE_ATTRIBUTE) != "x-default")
            return next((child.text for child in children if child.text and child.text.strip()), "")
        if _DESCRIPTION_TAG in element.attrib:
            return element.attrib[_DESCRIPTION_TAG]
    return ""


def _read_embedded_descriptions(path: Path) -> list[str]:
    """Read the XMP, IPTC and EXIF descriptions of `path` without decoding pixels. Corrupt metadata is skipped."""
    from PIL import ExifTags, Image, IptcImagePlugin

    texts = []
    with path.open("rb") as file:
        if (image := _open_header(file)) is None:
            return []
        with suppress(Exception):  # Pillow's parsers raise almost any exception.
            texts.append(_parse_xmp_description(image.info["xmp"].rstrip(b"\0")))
        with suppress(Exception):
            iptc: Any = IptcImagePlugin.getiptcinfo(image)
            texts.append(iptc[2, 120].decode("utf-8" if iptc.get((1, 90)) == b"\x1b%G" else "cp1252", "replace"))
        with suppress(Exception):
            exif = Image.Image.getexif(image)  # PNG's override would decode the pixels.
            texts.append(exif[ExifTags.Base.ImageDescription].encode("latin-1").decode(errors="replace"))
    return [text.partition("\0")[0] for text in texts]


def _open_header(file: Any) -> Any:
    """Open `file` with its format's class, which unlike `Image.open` has no limit on the pixel count."""
    from PIL import JpegImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin
    from PIL.AvifImagePlugin import AvifImageFile
    from pillow_heif.as_plugin import HeifImageFile

    common_classes = (JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile, TiffImagePlugin.TiffImageFile)
    for image_class in (*common_classes, WebPImagePlugin.WebPImageFile, AvifImageFile, HeifImageFile):
        file.seek(0)
        with suppress(Exception):
            return image_class(file)
    return None
