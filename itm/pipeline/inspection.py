"""Describe a manifest, a store or a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itm.errors import ItmError
from itm.manifests import Manifest, read_manifest
from itm.runs.paths import resolve_model_path
from itm.store import CaptionTable, ImageReader, Index, is_store, verify_files
from itm.store.dataset import Dataset
from itm.store.index import read_snapshot

if TYPE_CHECKING:
    from pandas import DataFrame

PREVIEW_ROW_COUNT = 5


def info(
    path: "str | Path | DataFrame",
    *,
    splits: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    names: str | Path | None = None,
    verify: bool = False,
) -> dict[str, Any]:
    """Describe `path`, whose `type` is detected from its content. `verify` hashes every file of a store."""
    if isinstance(path, str | PathLike):
        path = resolve_model_path(path)
        if is_store(Path(path)):
            store = Path(path)
            return read_snapshot(lambda: _describe_store(store, verify), store / "images", store / "text")
        if verify:
            raise ItmError(f"--verify checks a store, and {path} is not one.")
        if Path(path, "run.json").is_file():
            from itm.pipeline.run_inspection import describe_run  # Only this case imports torch.

            return describe_run(Path(path))
    manifest = read_manifest(path, splits, columns, names=names)
    fields = {
        "kind": manifest.kind,
        "notes": manifest.notes,
        "suspicious": manifest.warnings,
        "conflicts": manifest.conflicts,
    }
    counts = {"images": len(set(manifest.images)), "groups": len(set(manifest.groups) - {""})}
    return {"type": "manifest", **counts, **_describe_captions(manifest), **fields}


def _describe_captions(table: Manifest | CaptionTable) -> dict[str, Any]:
    images_by_split = defaultdict(list)
    for image, split in zip(table.images, table.splits, strict=True):
        images_by_split[split or "none"].append(image)
    rows = zip(table.images[:PREVIEW_ROW_COUNT], table.captions, table.splits, strict=False)
    return {
        "captions": len(table.captions),
        "wrong_captions": len(table.wrong_captions),
        "splits": {
            name: {"images": len(set(images)), "captions": len(images)} for name, images in images_by_split.items()
        },
        "first_rows": [dict(zip(("image", "caption", "split"), row, strict=True)) for row in rows],
    }


def _describe_store(path: Path, verify: bool) -> dict[str, Any]:
    images, text = indexes = [Index.read(path / modality) for modality in ("images", "text")]
    entries = [[*index.shards, *index.tables] for index in indexes]
    if verify:
        errors = [
            f"\n  {path / modality / file} is {error}"
            for modality, modality_entries in zip(("images", "text"), entries, strict=True)
            for file, error in verify_files(path / modality, modality_entries).items()
        ]
        if errors:
            raise ItmError(f"{path} is corrupt. Run the commands that wrote it again, to repair it.{''.join(errors)}")
    dataset = Dataset(path)
    table = dataset.table
    reader = ImageReader(path)
    if reader.names:
        dataset.images = reader
    stored_names = dataset.stored_image_names if reader.names else {}
    sources = (entry.source.absolute for entry in (*images.image_entries, *text.tables) if entry.source)
    return {
        "type": "store",
        "id": dataset.id,
        "images": len(reader.names),
        "groups": len(set(table.groups.values())),
        "classes": len(set(table.captions)) if table.has_classes else 0,
        **_describe_captions(table),
        "held_out": sum(assignment.is_held_out for assignment in table.assignments),
        "features": images.extractor and str(images.extractor),
        "shape": images.shape,
        "boxes": bool(reader.names) and reader.has_boxes,
        "unused": len(reader.digest_row_indices) - len(set(map(reader.get_digest, reader.names))),
        "text": text.extractor and str(text.extractor),
        "without_photo": [name for name in dict.fromkeys(table.images) if name not in stored_names],
        "not_encoded": sum(caption not in dataset.text for _, caption in table.all_rows),
        "sources": list(dict.fromkeys(sources)),
        "files": sum(map(len, entries)),
        "bytes": sum(entry.bytes for modality_entries in entries for entry in modality_entries),
        "verified": verify,
    }
