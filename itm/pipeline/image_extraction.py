"""Extract the regions of a directory's images into a store."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from itm.config import Overrides, build_settings, check_keys, to_json_dict
from itm.errors import ItmError, format_count, format_list
from itm.extract.image_listing import ImageListing
from itm.files.locking import lock_directory
from itm.manifests import match_names, read_manifest
from itm.progress import log
from itm.store import Extractor, ImageWriter, Index, check_output_store
from itm.store.image_directory import DirectoryExtraction, DirectorySummary
from itm.store.image_scan import MAX_SCAN_COUNT, check_listing

if TYPE_CHECKING:
    from pandas import DataFrame

    from itm.device import DeviceConfig
    from itm.extract.detector import Detector

MAX_HASHING_THREADS = 4  # More only contend for the interpreter lock.


@dataclass(frozen=True)
class ImageJob:
    """The settings of extraction that do not change the features."""

    shard_size: int = 256  # A killed job repeats at most this many images.
    batch_size: int = 0  # 0 selects the detector's default.
    workers: int = min(16, os.cpu_count() or 1)  # threads or processes that decode images

    def __post_init__(self) -> None:
        if not 1 <= self.shard_size <= 8192 or self.batch_size < 0 or self.workers < 0:
            raise ValueError(
                "shard_size must be in [1, 8192], and batch_size and workers must not be negative, "
                f"got {self.shard_size}, {self.batch_size} and {self.workers}"
            )


def extract_images(
    folder: str | Path,
    out: str | Path,
    *,
    manifest: "str | Path | DataFrame | None" = None,
    columns: Mapping[str, str] | None = None,
    names: str | Path | None = None,
    exclude: Iterable[str] = (),
    detector: str | None = None,
    weights: str | Path | None = None,
    prune: bool = False,
    device: str | None = None,
    precision: str = "auto",
    settings: Overrides | None = None,
) -> dict[str, Any]:
    """Sync the store `out` with the images under `folder`, extracting only the content that is missing."""
    directory, store, settings, weights = Path(folder), Path(out), settings or {}, str(weights) if weights else None
    job, listing = build_settings(ImageJob, settings), ImageListing(directory, exclude)
    check_listing(listing)
    requested_names, missing = (
        (None, []) if manifest is None else _match_manifest_images(manifest, columns, names, listing)
    )
    check_output_store(store, "images")
    extraction = DirectoryExtraction(store, listing, requested_names, prune, min(job.workers, MAX_HASHING_THREADS))

    index = Index.read(store / "images")
    stored_extractor = index.extractor if index.shards else None
    changes = {key: value for key, value in settings.items() if key not in vars(job)}
    summary, extracted_count = None, 0
    if (
        stored_extractor
        and stored_extractor.matches_options(detector, weights, changes)
        and int(os.environ.get("WORLD_SIZE", 1)) == 1
    ):
        with lock_directory(store / "images"):
            summary = None if extraction.sync_table() else extraction.finish_sync()
    if summary is None:
        summary, extracted_count = _run_detector(
            extraction, stored_extractor, detector, weights, device, precision, settings
        )

    for error in summary.errors:
        log.warning(f"Skipped: {error}")
    if not summary.readable_count:
        raise ItmError(f"None of the images under {directory} could be read.")
    return {
        "store": str(store),
        "images": summary.active_count,
        "extracted": extracted_count,
        "skipped": summary.errors,
        "missing": missing,
        "passed_over": len(listing.walk.ignored_directories),
    }


def load_detector(requested: Extractor, hardware: "DeviceConfig", settings: Overrides) -> "tuple[Detector, Extractor]":
    """Load the detector `requested` with the overrides `settings`. Also return the record of what was loaded."""
    from itm.extract.detector import OMIT_DEFAULT
    from itm.extract.hub import to_portable_reference
    from itm.extract.registry import get_detector_class

    cls = get_detector_class(requested.kind)
    check_keys(settings, ImageJob, cls.Settings)
    detector_settings: Any = build_settings(cls.Settings, requested.settings, settings)
    weights = requested.weights or cls.default_weights
    model = cls(weights, detector_settings, hardware, requested.revision)
    recorded_settings = to_json_dict(detector_settings)
    for field in fields(detector_settings):
        if field.metadata.get(OMIT_DEFAULT) and recorded_settings[field.name] == field.default:
            del recorded_settings[field.name]
    return model, Extractor(
        requested.kind, model.fingerprint, recorded_settings, to_portable_reference(weights), model.revision
    )


def _run_detector(
    extraction: DirectoryExtraction,
    stored_extractor: Extractor | None,
    detector: str | None,
    weights: str | None,
    device: str | None,
    precision: str,
    settings: Overrides,
) -> tuple[DirectorySummary, int]:
    """Extract the new images. Only this function imports torch, so an unchanged directory does not wait for that."""
    from itm.device import select_device
    from itm.distributed import ProcessGroup
    from itm.pipeline.text_encoding import replace_provisional_states
    from itm.store.defaults import choose_detector
    from itm.store.extraction import extract_new_images

    store, hardware, job = extraction.store, select_device(device, precision), build_settings(ImageJob, settings)
    requested, reason = choose_detector(store, stored_extractor, detector, weights, hardware)
    process_group = ProcessGroup.join(hardware)
    log.info(f"Extracting with {requested.kind} ({reason}) on {hardware}")
    model, extractor = load_detector(requested, hardware, settings)

    with process_group.lock(store / "images"):
        process_group.run_on_main_process(lambda: ImageWriter(store).claim(extractor))
        extracted_count = 0
        for _ in range(MAX_SCAN_COUNT):
            new_images = process_group.run_on_main_process(extraction.sync_table)
            if new_images and (forecast := model.describe_time_estimate(len(new_images))):
                log.warning(forecast)
            extracted_count += (
                written_count := extract_new_images(
                    new_images, model, store, extraction.source, process_group, **vars(job)
                )
            )
            if written_count == len(new_images):
                break
        summary = process_group.run_on_main_process(extraction.finish_sync)
    del model
    replace_provisional_states(store, device, precision)
    return summary, extracted_count


def _match_manifest_images(
    manifest: "str | Path | DataFrame",
    columns: Mapping[str, str] | None,
    names: str | Path | None,
    listing: ImageListing,
) -> tuple[set[str], list[str]]:
    """Return the files of `listing` that `manifest` names, and its names that match no file."""
    directory, files = listing.directory, listing.files
    table = read_manifest(manifest, columns=columns, names=Path(names) if names else None, photos=files)
    for note in table.notes:
        log.warning(note)
    image_names, label = (
        list(dict.fromkeys(table.images)),
        manifest if isinstance(manifest, str | Path) else "the DataFrame",
    )
    matches = match_names(image_names, files)
    if not matches:
        raise ItmError(
            f"None of the images in {label} ({format_list(image_names, 2)}) is under {directory} "
            f"({format_list(files, 2)}). "
            "Check the directory, and how `itm info` reads the manifest."
        )
    if missing := [name for name in image_names if name not in matches]:
        log.warning(
            f"No file under {directory} for {format_count(len(missing), 'image')} of {label}: {format_list(missing)}"
        )
    return set(matches.values()), missing
