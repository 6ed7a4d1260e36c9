"""The `export` command, which writes a store as a SCAN `precomp` directory."""

from pathlib import Path
from typing import Any

from itm.convert import ImportedRegions
from itm.convert.scan.layout import ID_MAPPING_FILE
from itm.convert.scan.writer import get_rows_per_image, list_file_names, write_split
from itm.errors import ItmError, format_list
from itm.files.locking import lock_directory
from itm.files.outputs import check_output_directory
from itm.files.reading import read_json
from itm.files.writing import write_json
from itm.progress import create_progress_bar
from itm.store.dataset import Dataset
from itm.store.exporting import build_scan_splits

MARKER_FILE = "itm-export.json"  # It marks an export, and lists the files that the next export may replace.


def export(
    store: str | Path, out: str | Path, *, repeat_captions: bool = False, allow_missing: bool = False
) -> dict[str, Any]:
    """Write every split of `store` to `out`, with five captions per image because other codebases pair by index."""
    dataset, output_directory = Dataset(store), Path(out)
    splits, captions = build_scan_splits(dataset, repeat_captions, allow_missing)
    names = list(dict.fromkeys(image for split in splits.values() for image in split.images))
    ids = {name: index for index, name in enumerate(names)}
    reader = dataset.images
    files = [ID_MAPPING_FILE, *(file for name in splits for file in list_file_names(name, reader.has_boxes))]

    def load_regions(index: int) -> ImportedRegions:
        rows = reader.read([names[index]])
        bar.update()
        if rows.boxes is None or rows.sizes is None:
            return ImportedRegions(rows.features[0])
        return ImportedRegions(rows.features[0], rows.boxes[0], rows.sizes[0])

    check_output_directory(output_directory, "export", MARKER_FILE)
    with (
        lock_directory(output_directory),
        create_progress_bar("Exporting", sum(len(split.images) for split in splits.values()), "images") as bar,
    ):
        _delete_previous_export(output_directory, files)  # Otherwise a kill could leave old features with new captions.
        write_json(output_directory / MARKER_FILE, {"features": str(reader.index.extractor), "files": files})
        write_json(output_directory / ID_MAPPING_FILE, dict(enumerate(names)))
        for name, split in splits.items():
            write_split(output_directory, name, [ids[image] for image in split.images], captions[name], load_regions)
    counts = {
        name: {
            "images": len(split.images),
            "captions": len(captions[name]),
            "rows": len(split.images) * get_rows_per_image(name),
        }
        for name, split in splits.items()
    }
    return {"folder": str(output_directory), "splits": counts, "boxes": reader.has_boxes, "files": files}


def _delete_previous_export(output_directory: Path, files: list[str]) -> None:
    """Delete the previous export, unless one of `files` exists and no export wrote it."""
    marker = read_json(output_directory / MARKER_FILE) if (output_directory / MARKER_FILE).is_file() else {}
    exported_files = marker.get("files", ()) if isinstance(marker, dict) else ()
    if conflicts := [file for file in files if file not in exported_files and (output_directory / file).exists()]:
        raise ItmError(
            f"{output_directory} contains {format_list(conflicts, 3)}, which no export wrote. "
            "Choose a new or empty directory."
        )
    for path in list(output_directory.iterdir()):
        if path.name in exported_files:
            path.unlink()
