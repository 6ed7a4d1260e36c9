"""Captions in image metadata and sidecar files."""

import json
import struct

import pillow_heif
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from itm.errors import ItmError
from itm.manifests import read_manifest

pillow_heif.register_heif_opener()
TEXT = "Ein Hund läuft"


def build_xmp(text):
    return (
        '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:description><rdf:Alt>\n'
        f'<rdf:li xml:lang="fr">Un chien</rdf:li><rdf:li xml:lang="x-default">{text}</rdf:li>'
        '</rdf:Alt></dc:description></rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
    ).encode()


def save_image(path, description=None, **options):
    if description and path.suffix == ".tif":
        options["tiffinfo"] = {ExifTags.Base.ImageDescription: description.encode()}
    elif description:
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = description.encode()
        options["exif"] = exif.tobytes()
    Image.new("RGB", (16, 16)).save(path, **options)


def read_captions(directory):
    manifest = read_manifest(directory)
    return dict(zip(manifest.images, manifest.captions, strict=True))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif", "heic"])
def test_embedded_exif_and_xmp_descriptions_are_read(tmp_path, suffix):
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", build_xmp(TEXT).decode())
    options = {"png": {"pnginfo": chunks}, "tif": {"tiffinfo": {700: build_xmp(TEXT)}}}.get(
        suffix, {"xmp": build_xmp(TEXT)}
    )
    (
        save_image(tmp_path / f"a.{suffix}", TEXT),
        save_image(tmp_path / f"b.{suffix}", **options),
        save_image(tmp_path / f"c.{suffix}"),
    )
    assert read_captions(tmp_path) == {f"a.{suffix}": TEXT, f"b.{suffix}": TEXT}


@pytest.mark.parametrize(("declared", "encoding"), [(b"\x1c\x01\x5a\x00\x03\x1b%G", "utf-8"), (b"", "cp1252")])
def test_iptc_description_is_decoded(tmp_path, declared, encoding):
    records = declared + b"\x1c\x02\x78" + struct.pack(">H", len(TEXT.encode(encoding))) + TEXT.encode(encoding)
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(records)) + records
    save_image(tmp_path / "a.jpg", "An older text", extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block)
    assert read_captions(tmp_path) == {"a.jpg": TEXT}


def test_sidecar_takes_precedence_and_camera_defaults_are_ignored(write_file, tmp_path):
    for name, text in {"a": "Old", "b": "Old", "c": "OLYMPUS DIGITAL CAMERA  ", "d": "d.jpg", "e": "   "}.items():
        save_image(tmp_path / f"{name}.jpg", text)
    (
        write_file(build_xmp("A dog"), "a.xmp"),
        write_file(build_xmp("A cat"), "b.jpg.XMP"),
        write_file(b"damaged", "f.jpg"),
    )
    assert read_captions(tmp_path) == {"a.jpg": "A dog", "b.jpg": "A cat"}
    write_file("<x", "c.xmp")
    with pytest.raises(ItmError, match=r"c\.xmp: this is not valid XMP"):
        read_captions(tmp_path)
    write_file("A cow", "e.txt")
    assert read_captions(tmp_path) == {"e.jpg": "A cow"}


def test_takeout_sidecar_names_are_resolved(write_file, tmp_path):
    long = "PXL_20240101_123456789.PORTRAIT.jpg"
    files = {
        "a.jpg": "a.jpg.json",
        "b.JPG": "b.JPG.supplemental-metadata.json",
        "b(1).JPG": "b.JPG.supplemental-metadata(1).json",
        "c-edited.jpg": "c.jpg.supplemental-metadata.json",
        long: f"{long}.supplement.json",
        f"{'x' * 50}.jpg": f"{'x' * 46}.json",
    }
    for image_name, name in files.items():
        write_file(b"", image_name), write_file(json.dumps({"title": "b.JPG", "description": f"Of {image_name}"}), name)
    assert read_captions(tmp_path) == {image_name: f"Of {image_name}" for image_name in files}
