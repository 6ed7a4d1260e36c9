"""Tests that use the real extractors from the Hub."""

import pytest

from benchmarks.claims.explanations import measure_word_grounding
from itm import load
from itm.scenes import build_scenes


def test_demo_distinguishes_unseen_arrangements_and_grounds_words(run_cli_json, tmp_path):
    result = run_cli_json("demo", "--out", tmp_path)
    assert result["images"] == 120
    assert min(result["i2t"]["r1"], result["t2i"]["r1"]) >= 85  # A model that ignores the shapes' positions scores 25.
    assert min(measure_word_grounding(tmp_path / "run", "test").values()) >= 75  # chance is about 25
    scenes = {scene.name: set(map(str, scene.things)) for scene in build_scenes()}
    results = load(tmp_path / "run").search(sorted(set.union(*scenes.values())), 1)
    assert len(results) == 20 and sum(hits.query in scenes[hits[0]["image"]] for hits in results) >= 19
    run_cli_json("embed", tmp_path / "run", "--out", tmp_path / "photos.parquet")


def test_downloaded_models_load_without_network_access(run_cli_json, monkeypatch):
    from itm.extract import hub

    ready = run_cli_json("download", "--detector", "grid")["ready"]
    hub.huggingface_hub.close_session()  # a pooled connection would need no name lookup
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: pytest.fail(f"Unexpected connection to {host}"))
    assert [len(hub.fetch_model(name).revision) for name in ready] == [40, 40]
