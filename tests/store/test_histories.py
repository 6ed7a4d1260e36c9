"""After any history of changes, a store equals a newly extracted one."""

import random
import shutil
from dataclasses import make_dataclass
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image

from itm import pipeline
from itm.extract import detector
from itm.store.dataset import Dataset


class MeanColorDetector(detector.Detector):
    Settings = make_dataclass("Settings", [])
    default_weights = fingerprint = "none"
    pending_changes: ClassVar = []  # User changes during an extraction, one after each image.

    def __init__(self, *_):
        pass

    download = None

    def prepare(self, image):
        return np.asarray(image, np.float32).mean(0)

    def detect(self, prepared):
        if self.pending_changes:
            self.pending_changes.pop()()
        return [detector.Regions(pixels, np.zeros((len(pixels), 4), np.float32)) for pixels in prepared]


class Project:
    """An image directory and a caption file that names them, as a user changes both."""

    def __init__(self, root, seed):
        self.root, self.rng = root, random.Random(seed)
        self.image_directory, self.caption_file, self.captions, self.deleted = (
            root / "photos",
            root / "sheet.csv",
            {},
            [],
        )

    def create_name(self):
        (path := self.image_directory / self.rng.choice(["", "a", "a/b"])).mkdir(parents=True, exist_ok=True)
        return (path / f"{self.rng.getrandbits(40):x}.png").relative_to(self.image_directory).as_posix()

    def choose_name(self):
        return self.rng.choice(sorted(self.captions))

    def create_caption(self):
        return f"a picture of thing number {self.rng.randrange(50)}"

    def edit_image(self, name=None):
        Image.frombytes("RGB", (8, 8), self.rng.randbytes(192)).save(
            self.image_directory / (name or self.choose_name())
        )

    def add_image(self):
        self.edit_image(name := self.create_name())
        self.captions[name] = [self.create_caption(), self.create_caption()]

    def copy_image(self):
        shutil.copy(self.image_directory / self.choose_name(), self.image_directory / (name := self.create_name()))
        self.captions[name] = [self.create_caption()]

    def delete_image(self):
        if len(self.captions) > 4:
            path = self.image_directory / (name := self.choose_name())
            self.deleted.append((path.read_bytes(), self.captions.pop(name)))
            path.unlink()

    def restore_image(self):
        if self.deleted:
            name = self.create_name()
            data, self.captions[name] = self.deleted.pop()
            (self.image_directory / name).write_bytes(data)

    def rename_image(self):
        old, new = self.choose_name(), self.create_name()
        (self.image_directory / old).rename(self.image_directory / new)
        self.captions[new] = self.captions.pop(old)

    def swap_images(self):
        a, b = (self.image_directory / name for name in self.rng.sample(sorted(self.captions), 2))
        first, second = a.read_bytes(), b.read_bytes()
        a.write_bytes(second), b.write_bytes(first)

    def replace_caption(self):
        self.captions[self.choose_name()] = [self.create_caption()]

    def move_sources(self):
        """Move the directory, rename the caption file, and extract both."""
        self.extract_sources(self.root / "store")
        self.image_directory = self.image_directory.rename(self.root / f"photos-{self.rng.getrandbits(30)}")
        self.caption_file = self.caption_file.rename(self.image_directory.with_suffix(".csv"))
        assert self.extract_sources(self.root / "store") == 0

    def edit_during_extraction(self):
        """New images are renamed, swapped, edited and deleted while they are being extracted."""
        self.extract_sources(self.root / "store")
        for _ in range(8):
            self.add_image()
        MeanColorDetector.pending_changes[:] = self.rng.choices(
            [self.swap_images, self.swap_images, self.rename_image, self.edit_image, self.delete_image], k=6
        )
        pipeline.extract_images(self.image_directory, self.root / "store", settings={"shard_size": 4, "workers": 0})
        MeanColorDetector.pending_changes.clear()

    def unmount_sources(self):
        """While both sources are unavailable, add and remove other sources that overlap with them."""
        self.extract_sources(store := self.root / "store")
        before, name = read_contents(store), self.choose_name()
        other_project = Project(self.root / f"guest-{self.rng.getrandbits(30)}", self.rng.random())
        for _ in range(3):
            other_project.add_image()
        shutil.copy(self.image_directory / name, other_project.image_directory / "copy.png")
        other_project.captions["copy.png"] = self.captions[name][:1]
        moved_paths = {
            path: path.rename(path.with_name(f"away-{path.name}")) for path in (self.image_directory, self.caption_file)
        }
        if self.rng.random() < 0.5:
            self.image_directory.mkdir()  # its mount point
        other_project.extract_sources(store, prune=True)
        for source in (other_project.image_directory, other_project.caption_file):
            pipeline.forget(store, source, prune=True)
        assert read_contents(store) == before
        for path, moved_path in moved_paths.items():
            moved_path.rename(path)
        assert self.extract_sources(store) == 0

    def extract_sources(self, store, prune=False):
        rows = (f"{name},{caption}\n" for name, captions in self.captions.items() for caption in captions)
        self.caption_file.write_text("image,caption\n" + "".join(rows))
        prune, settings = prune or self.rng.random() < 0.3, {"shard_size": 4, "workers": 0}
        stages = [
            lambda: pipeline.extract_images(
                self.image_directory, store, detector="mean", prune=prune, settings=settings
            ),
            lambda: pipeline.extract_text(self.caption_file, store, encoder="none", prune=prune),
        ]
        return sum(stage().get("extracted", 0) for stage in self.rng.sample(stages, 2))


def read_contents(store):
    dataset = Dataset(store)
    rows, full_split = dataset.images.read(dataset.images.names), dataset.split("all")
    return rows.names, rows.digests, rows.features.tolist(), full_split.images, full_split.captions


@pytest.mark.parametrize("seed", range(6))
def test_incrementally_updated_store_equals_a_new_one(tmp_path, monkeypatch, seed):
    monkeypatch.setitem(detector.DETECTORS, "mean", f"{__name__}:MeanColorDetector")
    project, store, first_split = Project(tmp_path, seed), tmp_path / "store", {}
    changes = [f"{verb}_image" for verb in ("add", "copy", "delete", "restore", "rename")]
    changes += ["swap_images", "edit_image", "replace_caption", "move_sources"]
    for _ in range(10):
        project.add_image()
    for step in range(6):
        project.extract_sources(store)
        project.extract_sources(new_store := tmp_path / f"fresh-{step}")
        assert read_contents(store) == read_contents(new_store)
        assert pipeline.info(store, verify=True)["sources"] == pipeline.info(new_store)["sources"]

        dataset = Dataset(store)
        for name, split in dataset.table.split_of.items():
            assert first_split.setdefault(dataset.images.get_digest(name), split) == split
        expected_files = {"index.json", ".lock", *dataset.images.index.files}
        assert {path.name for path in (store / "images").iterdir()} == expected_files
        for change in [
            *project.rng.choices(changes, k=4),
            ["edit_during_extraction", "unmount_sources", "add_image"][(seed + step) % 3],
        ]:
            getattr(project, change)()
