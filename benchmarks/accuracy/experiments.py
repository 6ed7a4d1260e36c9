"""Each experiment trains one run in the work directory, and saves its metrics there as NAME.json."""

import csv
import json
import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.accuracy import papers
from benchmarks.accuracy.measures import measure_term_gains
from benchmarks.accuracy.routing import measure_routing
from benchmarks.accuracy.short_queries import measure_short_queries
from itm import pipeline
from itm.files.writing import write_json
from itm.runs.training_data import subsample_uniformly
from itm.store.dataset import Dataset

SMALL_COLLECTION_SIZE, SMALL_COLLECTION_COUNT = 500, 3  # Each image has one caption.
# Skip the first training images, on which the significance threshold of term fitting was tuned.
SMALL_COLLECTION_OFFSET = 1500
GRID_SHORTLIST, CLASS_IMAGE_COUNT = 50, 300
UCM_CLASSES = (  # noqa: SIM905 (in image order, with 100 images for each class)
    "agricultural, airplane, baseball diamond, beach, buildings, chaparral, dense residential, forest, freeway, "
    "golf course, harbor, intersection, medium residential, mobile home park, overpass, parking lot, river, runway, "
    "sparse residential, storage tanks, tennis court"
).split(", ")
SPLIT_LIST_NAMES = {"train": "trainImages", "val": "devImages", "test": "testImages"}


@dataclass(frozen=True)
class Workspace:
    flickr8k_directory: Path
    ucm_directory: Path
    work_directory: Path

    def get_or_run_experiment(self, name: str) -> dict:
        path = self.work_directory / f"{name}.json"
        if not path.exists():
            write_json(path, EXPERIMENTS[name](self, self.work_directory / name))
        return json.loads(path.read_text())

    @property
    def captions(self) -> Path:
        return self.flickr8k_directory / "Flickr8k.token.txt"

    def extract_flickr8k(self, detector: str) -> Path:
        """Return the store of Flickr8k for `detector`, extracting it if necessary."""
        store = self.work_directory / f"flickr8k-{detector}"
        splits = [f"{split}={self.flickr8k_directory}/Flickr_8k.{file}.txt" for split, file in SPLIT_LIST_NAMES.items()]
        pipeline.extract_images(self.flickr8k_directory / "images", store, detector=detector)
        pipeline.extract_text(self.captions, store, splits=splits)
        return store

    def extract_ucm(self) -> Path:
        store = self.work_directory / "ucm-siglip"
        pipeline.extract_images(self.ucm_directory / "images", store, detector="siglip")
        pipeline.extract_text(self.ucm_directory / "captions.csv", store)
        return store


def run_siglip(workspace: Workspace, run: Path) -> dict:
    pipeline.train(store := workspace.extract_flickr8k("siglip"), run)
    return {
        "terms": measure_term_gains(run),
        "test": pipeline.evaluate(run).summary,
        "short": measure_short_queries(run, store, workspace.flickr8k_directory / "keywords.tsv"),
    }


def run_grid(workspace: Workspace, run: Path) -> dict:
    pipeline.train(workspace.extract_flickr8k("grid"), run, recipe="fast")
    return {"terms": measure_term_gains(run), "test": pipeline.evaluate(run, shortlist=GRID_SHORTLIST).summary}


def run_ucm(workspace: Workspace, run: Path) -> dict:
    pipeline.train(workspace.extract_ucm(), run)
    splits = {name: pipeline.evaluate(run, split=name).summary for name in ("val", "test")}
    return {"terms": measure_term_gains(run), **splits}


def run_classes(workspace: Workspace, run: Path) -> dict:
    """Train on a subset of UCM with one directory per class, then classify the test images with `run`."""
    full_store, store, directory = (
        workspace.extract_ucm(),
        run.with_name("classes-store"),
        run.with_name("classes-photos"),
    )

    def get_class_name(name: str) -> str:
        return UCM_CLASSES[(int(Path(name).stem) - 1) // 100]

    for name in subsample_uniformly(Dataset(full_store).split("train"), CLASS_IMAGE_COUNT).images:
        (directory / get_class_name(name)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(workspace.ucm_directory / "images" / name, directory / get_class_name(name) / name)
    if not store.exists():  # Reuse the features of the full store.
        shutil.copytree(
            full_store / "images", store / "images", copy_function=os.link, ignore=shutil.ignore_patterns(".lock")
        )
        pipeline.forget(store, workspace.ucm_directory / "images")
    pipeline.extract_images(directory, store)
    pipeline.extract_text(directory, store, from_folders=True)
    pipeline.train(store, run)
    test, metrics = Dataset(full_store).split("test").images, {}
    for label, model in (("Zero-shot", full_store), ("Trained", run)):
        labels = pipeline.label(model, UCM_CLASSES, store=full_store).set_index("image")["label"]
        accuracy = 100 * sum(labels[name] == get_class_name(name) for name in test) / len(test)
        metrics[label] = {"accuracy": accuracy, "rsum": pipeline.evaluate(model, store=full_store).summary["rsum"]}
    return metrics


def run_small_collection(workspace: Workspace, run: Path, collection_index: int) -> dict:
    """Train on a subset of Flickr8k with one caption per image and automatic splits, and evaluate on all of `val`."""
    full_store, store, caption_file = (
        workspace.extract_flickr8k("siglip"),
        run.with_name(f"{run.name}-store"),
        run.with_suffix(".csv"),
    )
    start = SMALL_COLLECTION_OFFSET + collection_index * SMALL_COLLECTION_SIZE
    split = Dataset(full_store).split("train").part(start, start + SMALL_COLLECTION_SIZE)
    rows = {
        split.images[row]: caption for row, caption in zip(split.caption_image_indices, split.captions, strict=True)
    }
    with caption_file.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("image", "caption"), *rows.items()])
    if not store.exists():  # Reuse the features of the full store, but only these captions.
        shutil.copytree(full_store, store, copy_function=os.link, ignore=shutil.ignore_patterns(".lock"))
        pipeline.forget(store, workspace.captions)
    pipeline.extract_text(caption_file, store)
    pipeline.train(store, run)
    return pipeline.evaluate(run, store=full_store, split="val").summary


def run_paper_recipe(workspace: Workspace, run: Path, model: str) -> dict:
    papers.train_reduced_model(workspace.extract_flickr8k("grid"), run, model)
    metrics = {"test": pipeline.evaluate(run).summary, "curves": papers.read_curves(run)}
    return metrics | ({"routing": measure_routing(run)} if model == "dmrsn" else {})


def run_scan_variants(workspace: Workspace, run: Path) -> dict:
    """Evaluate SCAN on `val`, with the default settings and with each of `papers.SCAN_OVERRIDES`."""
    runs = {"none": run.with_name("paper-scan")}
    workspace.get_or_run_experiment("paper-scan")
    for key, value in papers.SCAN_OVERRIDES.items():
        runs[f"`{key}={value}`"] = variant_run = run.with_name(f"scan-{key}")
        papers.train_reduced_model(workspace.extract_flickr8k("grid"), variant_run, "scan", **{key: value})
    return {
        label: {
            "loss": papers.read_curves(path)["loss"][-1][1],
            "rsum": pipeline.evaluate(path, split="val").summary["rsum"],
        }
        for label, path in runs.items()
    }


EXPERIMENTS = {
    "siglip": run_siglip,
    "ucm": run_ucm,
    "classes": run_classes,
    **{
        f"few-{collection_index}": partial(run_small_collection, collection_index=collection_index)
        for collection_index in range(SMALL_COLLECTION_COUNT)
    },
    "grid": run_grid,
    **{f"paper-{model}": partial(run_paper_recipe, model=model) for model in papers.MODELS},
    "scan-changes": run_scan_variants,
}
