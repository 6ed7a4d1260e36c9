"""Karpathy's split files (dataset_coco.json, dataset_flickr30k.json): `images`, each with its `sentences`."""

from itm.errors import format_count, format_list
from itm.manifests.cells import parse_text, unwrap_caption
from itm.manifests.json_paths import flatten_lists
from itm.manifests.json_records import enumerate_objects
from itm.manifests.records import from_annotations
from itm.manifests.source import Source
from itm.manifests.table import ParsedFile


def recognises(source: Source) -> bool:
    images = source.json_object.get("images")
    return isinstance(images, list) and any(
        isinstance(image, dict) and "sentences" in image and "filename" in image for image in images
    )


def read(source: Source) -> ParsedFile:
    annotations, uncaptioned = [], []
    for location, image in enumerate_objects(source, "image", source.json_object["images"]):
        directory, name = (parse_text(source, location, image.get(key)) for key in ("filepath", "filename"))
        image_fields = {key: value for key, value in image.items() if key not in ("sentences", "sentids", "filepath")}
        image_fields["filename"] = f"{directory.rstrip('/')}/{name}" if directory and name else name
        sentences = flatten_lists(image.get("sentences"))
        for number, sentence in enumerate(sentences, 1):
            fields = sentence if isinstance(sentence, dict) and "raw" in sentence else {"raw": unwrap_caption(sentence)}
            annotations.append((f"{location}, sentence {number}", image_fields, fields))
        if not sentences:
            uncaptioned.append(image_fields["filename"] or location)
    parsed = from_annotations(source, "Karpathy split JSON", annotations, {"image": "filename", "caption": "raw"})
    parsed.tables[0].id_columns = {"image_id": "cocoid", "caption_id": "sentid"}
    if uncaptioned:
        parsed.messages.append(
            f"{format_count(len(uncaptioned), 'image')} without captions, skipped: {format_list(uncaptioned)}."
        )
    return parsed
