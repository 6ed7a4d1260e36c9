"""Detectors and text encoders that another package adds through entry points."""

import numpy as np
import pytest

from itm.store import Index

PLUGIN_SOURCE = """
from dataclasses import dataclass

import numpy as np

from itm.extract.detector import Detector, Regions
from itm.extract.text import TextEncoder, Tokens


@dataclass(frozen=True)
class EmptySettings:
    pass


class Quadrants(Detector):
    Settings, default_weights, fingerprint = EmptySettings, "none", "quadrants-1"

    def __init__(self, weights, settings, hardware, revision=None):
        pass

    @classmethod
    def download(cls, weights):
        pass

    def prepare(self, image):
        return np.asarray(image.resize((2, 2)), np.float32).reshape(4, 3) / 255

    def detect(self, prepared):
        return [Regions(features, np.tile(np.float32([0, 0, 1, 1]), (4, 1))) for features in prepared]


class Characters(TextEncoder):
    Settings, max_tokens = EmptySettings, 1000

    def __init__(self, weights, settings, hardware, revision=None):
        self.width, self.fingerprint = int(weights.partition(":")[2]), weights

    def encode(self, captions, advance=lambda _: None):
        table = np.eye(self.width, dtype=np.float32)
        return [
            Tokens(table[[ord(c) % self.width for c in text]], np.arange(len(text))[:, None] + [0, 1], False)
            for text in captions
        ]
"""
ENTRY_POINTS = """
[itm.detectors]
quadrants = extractor_plugin:Quadrants
[itm.text_encoders]
characters = extractor_plugin:Characters
"""


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    (metadata_directory := tmp_path / "site" / "extractor_plugin-1.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: extractor-plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site" / "extractor_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "site")


def test_plugin_extractors_serve_extraction_training_and_search(installed_plugin, tiny_dataset, run_cli_json, tmp_path):
    store, run = tmp_path / "store", tmp_path / "run"
    run_cli_json("extract-images", tiny_dataset.image_directory, "--out", store, "--detector", "quadrants")
    assert (
        run_cli_json("extract-text", tiny_dataset.captions, "--out", store, "--encoder", "characters:8")["encoded"] > 0
    )
    assert run_cli_json("extract-text", tiny_dataset.captions, "--out", store)["encoded"] == 0
    indices = [Index.read(store / modality) for modality in ("images", "text")]
    assert [(index.extractor.kind, index.shape) for index in indices] == [("quadrants", [4, 3]), ("characters", [8])]
    run_cli_json("train", store, "--out", run, "--model", "vse", "--recipe", "paper", "--epochs", 1, "--set", "width=8")
    assert np.isfinite([hit["score"] for hit in run_cli_json("search", run, "a red star", "--top", 3)]).sum() == 3


def test_unknown_detector_error_lists_the_plugins(installed_plugin, tiny_dataset, run_cli_expecting_error, tmp_path):
    message = run_cli_expecting_error(
        "extract-images", tiny_dataset.image_directory, "--out", tmp_path / "store", "--detector", "quadrant"
    )
    assert "grid, quadrants, or install" in message
