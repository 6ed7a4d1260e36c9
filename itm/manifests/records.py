"""Construction of tables from records whose keys are the column names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from itm.manifests.source import Source
from itm.manifests.table import ParsedFile, Table, check_column_count

Annotation = tuple[str, dict[str, Any], dict[str, Any]]  # A location, the image's fields, and the annotation's fields.


def from_objects(source: Source, kind: str, objects: Iterable[tuple[str, dict[str, Any]]]) -> ParsedFile:
    """Build a table from `objects`, each a location and a dict. `kind` describes the format in messages."""
    objects = [(location, fields) for location, fields in objects if fields]
    header = list(dict.fromkeys(chain.from_iterable(fields for _, fields in objects)))
    check_column_count(source, "", len(header))
    records = [(location, list(map(fields.get, header))) for location, fields in objects]
    return ParsedFile(tables=[Table(source, kind, header, records)])


def from_annotations(
    source: Source, kind: str, annotations: Sequence[Annotation], default_columns: Mapping[str, str]
) -> ParsedFile:
    """Build a table of `annotations` joined with their images. A column flag overrides `default_columns`."""
    image_key = default_columns["image"]

    def merge_fields(image: dict[str, Any], annotation: dict[str, Any]) -> dict[str, Any]:
        common_keys = image.keys() & annotation.keys()
        retained = {key: image[key] for key in common_keys if key == image_key or annotation[key] in (None, "")}
        return image | annotation | retained

    objects = ((location, merge_fields(image, annotation)) for location, image, annotation in annotations)
    return from_objects(replace(source, columns={**default_columns, **source.columns}), kind, objects)
