"""COCO's captions JSON, in which `annotations` refer to `images` by id."""

from typing import Any

from itm.errors import format_count, format_list
from itm.manifests.cells import parse_text
from itm.manifests.json_records import enumerate_objects
from itm.manifests.records import Annotation, from_annotations
from itm.manifests.source import Source
from itm.manifests.table import ParsedFile


def recognises(source: Source) -> bool:
    return all(isinstance(source.json_object.get(key), list) for key in ("images", "annotations"))


def read(source: Source) -> ParsedFile:
    images = _index_images(source)
    entries: list[tuple[str, Annotation]] = []
    for location, annotation in enumerate_objects(source, "annotation", source.json_object["annotations"]):
        if "caption" not in annotation and "caption" not in source.columns:
            raise source.build_error(
                location,
                "it has no 'caption'. Name its key with --caption-column or, if this is instances_*.json, "
                "give captions_*.json.",
            )
        image_id = parse_text(source, location, annotation.get("image_id"))
        entries.append((image_id, (location, images.get(image_id) or {"file_name": image_id}, annotation)))
    annotated_ids = dict.fromkeys(image_id for image_id, _ in entries)
    if not source.keep_all_rows:  # The order of `images` determines COCO's folds.
        indices = {image_id: index for index, image_id in enumerate(images | annotated_ids)}
        entries.sort(key=lambda entry: indices[entry[0]])
    annotations = [annotation for _, annotation in entries]
    parsed = from_annotations(source, "COCO captions JSON", annotations, {"image": "file_name", "caption": "caption"})
    parsed.tables[0].id_columns = {"image_id": "image_id", "caption_id": "id"}
    if unknown_ids := [image_id for image_id in annotated_ids if image_id not in images]:
        parsed.messages.append(
            f"{format_count(len(unknown_ids), 'image id')} with captions but no entry under 'images', "
            f"so the id is the image name: {format_list(unknown_ids)}."
        )
    if uncaptioned := [image["file_name"] for image_id, image in images.items() if image_id not in annotated_ids]:
        parsed.messages.append(
            f"{format_count(len(uncaptioned), 'image')} without captions, skipped: {format_list(uncaptioned)}."
        )
    return parsed


def _index_images(source: Source) -> dict[str, dict[str, Any]]:
    """Map each image id to the image's other fields, which always include `file_name`."""
    images: dict[str, dict[str, Any]] = {}
    for location, image in enumerate_objects(source, "image", source.json_object["images"]):
        if not (image_id := parse_text(source, location, image.get("id"))):
            raise source.build_error(location, "it has no 'id' for annotations to refer to. Add one.")
        name = parse_text(source, location, image.get("file_name", image.get("filename"))) or image_id
        fields = {key: value for key, value in image.items() if key != "id"} | {"file_name": name}
        if (existing_name := images.setdefault(image_id, fields)["file_name"]) != name:
            raise source.build_error(
                location, f"the id {image_id} is used by both {existing_name} and {name}. Make the ids unique."
            )
    return images
