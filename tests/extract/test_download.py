"""`itm download`, against a mock Hub."""

import shutil

import pytest
import torch
from huggingface_hub import constants

from itm.extract.bottom_up import BottomUp
from itm.extract.dual.vision import Siglip
from itm.extract.hub import fetch_model
from itm.extract.text import DEFAULT_ENCODER
from tests.extract.loopback import publish_repository
from tests.tiny import SMALL_MODEL_FLAGS

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
DUMMY_MODEL_FILES = {"config.json": b"{}", "vocab.txt": b"a", "model.safetensors": b"weights"}


@pytest.fixture
def hub(server):
    for name in (Siglip.default_weights, DEFAULT_ENCODER, "lab/other"):
        publish_repository(server, name, OLD_COMMIT, DUMMY_MODEL_FILES)
    return server


def test_download_fetches_only_siglip_by_default_on_a_cpu_build(hub, run_cli_json, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert run_cli_json("download") == {"ready": [Siglip.default_weights], "failed": []}


def test_download_also_fetches_the_paper_models_by_default_on_a_cuda_build(hub, run_cli, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.9")
    monkeypatch.setattr("itm.pipeline.downloading.can_import_detectron2", lambda: True)
    result = run_cli("download")  # Tests have no URL for bottom-up.
    assert result.stdout == f"Ready for offline use: {Siglip.default_weights}, {DEFAULT_ENCODER}\n"
    assert result.exit_code == 1 and f"Could not fetch {BottomUp.default_weights}" in result.stderr


@pytest.mark.parametrize(("detector", "encoders"), [("siglip", []), ("grid", [DEFAULT_ENCODER])])
def test_download_fetches_the_text_encoder_of_the_detector(hub, run_cli_json, detector, encoders):
    assert run_cli_json("download", "--detector", detector, "--weights", "lab/other")["ready"] == [
        "lab/other",
        *encoders,
    ]


def test_download_fetches_the_commits_pinned_by_a_run_or_store(server, tiny_dataset, run_cli_json, tmp_path):
    for name, directory in {"lab/vit": tiny_dataset.vit, "lab/bert": tiny_dataset.bert}.items():
        publish_repository(server, name, OLD_COMMIT, {file.name: file.read_bytes() for file in directory.iterdir()})
    store, run = tmp_path / "store", tmp_path / "run"
    run_cli_json(
        "extract-images", tiny_dataset.image_directory, "--out", store, "--detector", "grid", "--weights", "lab/vit"
    )
    run_cli_json("extract-text", tiny_dataset.captions, "--out", store, "--encoder", "lab/bert")
    run_cli_json("train", store, "--out", run, "--model", "saf", "--recipe", "paper", *SMALL_MODEL_FLAGS, "--epochs", 1)
    for name in ("lab/vit", "lab/bert"):
        publish_repository(server, name, NEW_COMMIT, DUMMY_MODEL_FILES)
    for model in (store, run):
        shutil.rmtree(constants.HF_HUB_CACHE)
        assert run_cli_json("download", model)["ready"] == ["lab/vit", "lab/bert"]
        server.requested_paths.clear()
        assert [fetch_model(name, OLD_COMMIT).revision for name in ("lab/vit", "lab/bert")] == [OLD_COMMIT, OLD_COMMIT]
        assert not server.requested_paths
