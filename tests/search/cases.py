"""Builders of the runs and stores that the search tests use."""

import shutil
from dataclasses import replace

from itm.store import Extractor, ImageReader, ImageWriter
from tests.tiny import SMALL_MODEL_FLAGS, build_set_flags


def copy_run_with_data(tiny_dataset, run, directory):
    """Copy `run`, its store and the images into `directory`, without the cache, and return the three new paths."""
    for source in (run, tiny_dataset.store, tiny_dataset.image_directory):
        shutil.copytree(source, directory / source.name, ignore=shutil.ignore_patterns("cache"))
    return directory / run.name, directory / "store", directory / "photos"


def write_store(directory, rows, extractor, source=None):
    writer = ImageWriter(directory)
    writer.claim(extractor)
    writer.add([writer.write(rows, source)], rows.features.shape[1:])
    return directory


def train_on_imported_features(tiny_dataset, run_cli_json):
    """Return a run like the authors' checkpoints: a BiGRU ensemble with no coarse score, on features with no boxes."""
    store, run = tiny_dataset.directory / "boxless-store", tiny_dataset.directory / "boxless-run"
    if not run.exists():
        reader = ImageReader(tiny_dataset.store)
        write_store(
            store,
            replace(reader.read(reader.names), boxes=None, sizes=None, digests=reader.names),
            Extractor("imported"),
        )
        run_cli_json("extract-text", tiny_dataset.captions, "--out", store, "--encoder", "none")
        run_cli_json(
            "train",
            store,
            "--out",
            run,
            "--model",
            "sgraf",
            *SMALL_MODEL_FLAGS,
            *build_set_flags(text="bigru", shortlists="false", epochs=1),
        )
    return run
