"""Model downloads and the Hugging Face cache."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from itm.errors import ItmError
from itm.extract import hub
from itm.extract.model_loading import load_model
from tests.extract.loopback import Response, publish_repository

COMMIT = "a" * 40
SHARDS = {"model-00001-of-00002.safetensors": b"one", "model-00002-of-00002.safetensors": b"two"}
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
SHARDED_MODEL_FILES = {"config.json": b"{}", "vocab.txt": b"a", "model.safetensors.index.json": INDEX, **SHARDS}


def test_fingerprint_uses_the_blob_name_in_the_cache_and_the_content_elsewhere(tmp_path, monkeypatch):
    digest = hashlib.sha256(b"weights").hexdigest()
    snapshot, copy = tmp_path / "snapshots" / "commit", tmp_path / "copy"
    for directory in (snapshot, copy, tmp_path / "blobs"):
        directory.mkdir(parents=True)
    (shared := tmp_path / "blobs" / ("0" * 64)).write_bytes(b"weights")  # as when repositories share a blob
    (tmp_path / "blobs" / digest).symlink_to(shared)
    (snapshot / "model.safetensors").symlink_to(f"../../blobs/{digest}")
    (copy / "model.safetensors").symlink_to(shared)
    for directory in (snapshot, copy):
        (directory / "config.json").write_text("{}")
    assert hub.Snapshot(copy).fingerprint == digest
    monkeypatch.setattr(hub, "compute_sha256", None)
    assert hub.Snapshot(snapshot).fingerprint == digest


def test_fetch_model_resumes_an_interrupted_download_and_then_works_offline(server):
    publish_repository(server, "lab/model", COMMIT, SHARDED_MODEL_FILES)
    server.responses[f"/lab/model/resolve/{COMMIT}/model-00002-of-00002.safetensors"] = Response(status=403)
    with pytest.raises(ItmError, match="could not be downloaded"):
        hub.fetch_model("lab/model")
    server.responses.clear()
    with pytest.raises(ItmError, match="could not be downloaded"):
        hub.fetch_model("lab/model")
    publish_repository(server, "lab/model", COMMIT, SHARDED_MODEL_FILES)
    snapshot = hub.fetch_model("lab/model")
    assert [file.read_bytes() for file in hub.list_weight_files(snapshot.path)] == [b"one", b"two"]
    server.requested_paths.clear()
    assert hub.fetch_model("lab/model") == snapshot and not server.requested_paths


def test_fetch_model_raises_when_a_weight_shard_is_missing(tmp_path):
    for name in list(SHARDED_MODEL_FILES)[:-1]:
        (tmp_path / name).write_bytes(SHARDED_MODEL_FILES[name])
    with pytest.raises(ItmError, match="all the weights"):
        hub.fetch_model(str(tmp_path))


def test_fetch_model_downloads_the_tokenizer_missing_from_a_cached_dual_encoder(server):
    vision_files = {"config.json": b'{"text_config": {}}', "preprocessor_config.json": b"{}", "model.safetensors": b"w"}
    publish_repository(
        server, "lab/dual", COMMIT, vision_files | {"tokenizer.json": b"[1]", "tokenizer_config.json": b"[2]"}
    )
    hub.huggingface_hub.snapshot_download("lab/dual", allow_patterns=list(vision_files))
    responses, server.responses = server.responses, {}
    assert hub.fetch_model("lab/dual").revision == COMMIT  # Offline, it is still usable for images.
    server.responses = responses
    assert (hub.fetch_model("lab/dual").path / "tokenizer.json").is_file()


@pytest.mark.parametrize(("code", "hint"), [("GatedRepo", "Accept its terms"), ("RepoNotFound", "If it is private")])
def test_fetch_model_suggests_logging_in_for_a_gated_or_private_model(server, code, hint):
    publish_repository(server, "lab/model", COMMIT, SHARDED_MODEL_FILES)
    for path in server.responses:
        if "/resolve/" in path or code == "RepoNotFound":  # a gated model shows its list of files to anyone
            server.responses[path] = Response(status=401, headers={"X-Error-Code": code})
    with pytest.raises(ItmError, match=f"{hint}.*hf auth login"):
        hub.fetch_model("lab/model")


def test_fetch_model_error_includes_the_server_message(server):
    publish_repository(server, "lab/model", COMMIT, SHARDED_MODEL_FILES)
    for path in server.responses:
        server.responses[path] = Response(b'{"error": "Your organisation blocks this model"}', 403)
    with pytest.raises(ItmError, match="403: Your organisation blocks this model"):
        hub.fetch_model("lab/model")


def test_fetch_model_ignores_a_local_directory_when_a_revision_is_specified(server, tmp_path, monkeypatch):
    publish_repository(server, "lab/model", COMMIT, SHARDED_MODEL_FILES)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab/model").mkdir(parents=True)
    assert hub.fetch_model("lab/model", COMMIT).revision == COMMIT


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "experts_implementation"])
def test_load_model_ignores_hub_kernels_in_the_configuration(server, tiny_dataset, tmp_path, key):
    from transformers import AutoModel

    config = shutil.copytree(tiny_dataset.vit, tmp_path / "vit") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: "someone/kernel"}))
    loaded = load_model(AutoModel, hub.Snapshot(config.parent)).config
    assert (
        "someone/kernel" not in (loaded._attn_implementation, loaded._experts_implementation)
        and not server.requested_paths
    )


def test_download_accepts_a_timeout_beyond_the_selectors_limit(server, tmp_path):
    publish_repository(server, "lab/model", COMMIT, SHARDED_MODEL_FILES)
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": str(10**10)}
    program = "from itm.extract.hub import fetch_model; print(fetch_model('lab/model').revision)"
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == COMMIT
