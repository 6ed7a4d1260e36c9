"""Downloads of the detector's weights from a loopback server."""

import hashlib
import json
import pickle
import socket
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from itm.errors import ItmError
from itm.extract import hub
from itm.extract.bottom_up import BottomUp, download
from itm.extract.bottom_up.weights import ANCHORS_KEY, PUBLISHED_WEIGHTS, locate_weights
from tests.extract.loopback import Response, publish_repository

OBJECTNESS = "proposal_generator.rpn_head.objectness_logits.weight"
WEIGHTS = pickle.dumps({"model": {OBJECTNESS: np.zeros((12, 512)), ANCHORS_KEY: np.zeros((12, 4))}})
CAFFE_WEIGHTS = pickle.dumps({"model": {OBJECTNESS: np.zeros((24, 512)), ANCHORS_KEY: np.zeros((12, 4))}})
FAILING_RESPONSES = {
    "/gone": (Response(status=404), "returned 404"),
    "/page": (Response(b"\n<!DOCTYPE html><title>Sign in</title>"), "web page"),
    "/broken": (Response(WEIGHTS[:1000], headers={"Content-Length": len(WEIGHTS)}), "failed after 1,000 bytes"),
    "/cut": (Response(WEIGHTS[:1000], headers={"Content-Length": None}), "its file is corrupt, truncated"),
    "/other": (Response(pickle.dumps({"fc.weight": np.zeros(3)})), "does not contain a bottom-up detector"),
    "/huge": (Response(WEIGHTS, headers={"Content-Length": 10**11}), "exceeds the limit"),
    "/loop": (Response(status=302, headers={"Location": "/loop"}), "redirects"),
}


@pytest.fixture
def failing_urls(server, monkeypatch):
    """The URLs to try, each mapped to its expected error message."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # Bound by this test, and not listening.
        messages_by_url = {f"http://127.0.0.1:{closed_socket.getsockname()[1]}/dead": "no response"}
        for path, (response, expected_message) in FAILING_RESPONSES.items():
            server.responses[path], messages_by_url[server.url + path] = response, expected_message
        monkeypatch.setenv("ITM_BOTTOM_UP_URLS", " ".join(messages_by_url))
        yield messages_by_url


def list_cached_files():
    return [
        path
        for path in Path(constants.HF_ASSETS_CACHE).rglob("*")
        if path.is_file() and not path.suffix and path.name != ".lock"
    ]


def test_authors_urls_are_disabled_in_tests():
    assert download.get_published_urls() == []


def test_failed_download_lists_each_url_with_its_error_and_caches_nothing(failing_urls, run_cli_expecting_error):
    message = run_cli_expecting_error("download", "--detector", "bottom-up")
    for url, expected_message in failing_urls.items():
        assert expected_message in next(line for line in message.splitlines() if url in line)
    assert "itm extract-images IMAGES --out STORE --detector siglip" in message
    assert not list_cached_files()


def test_download_caches_and_pins_the_first_working_url(server, failing_urls, monkeypatch):
    first_url, second_url = f"{server.url}/first", f"{server.url}/second"
    server.responses["/first"] = server.responses["/second"] = Response(WEIGHTS)
    monkeypatch.setenv("ITM_BOTTOM_UP_URLS", " ".join([*failing_urls, first_url, second_url]))
    path = BottomUp.download(BottomUp.default_weights)
    assert list_cached_files() == [path] and path.read_bytes() == WEIGHTS
    assert list(dict.fromkeys(server.requested_paths)) == [*FAILING_RESPONSES, "/first"]
    server.requested_paths.clear()
    assert (
        locate_weights(PUBLISHED_WEIGHTS) == (path, first_url)
        and locate_weights(first_url) == (path, None)
        and not server.requested_paths
    )
    assert locate_weights(PUBLISHED_WEIGHTS, second_url)[1] == second_url and server.requested_paths == ["/second"]


def test_fallback_variant_logs_a_warning_until_the_first_url_responds(server, monkeypatch, caplog):
    first_url, second_url = f"{server.url}/caffe", f"{server.url}/airsplay"
    monkeypatch.setenv("ITM_BOTTOM_UP_URLS", f"{first_url} {second_url}")
    server.responses["/caffe"], server.responses["/airsplay"] = Response(status=503), Response(WEIGHTS)
    for _ in range(2):  # for the store that downloads it, and for each later one
        caplog.clear()
        assert locate_weights(PUBLISHED_WEIGHTS)[1] == second_url
        assert f"{first_url}: the server returned 503" in caplog.text and "other boxes" in caplog.text
    assert BottomUp.download(PUBLISHED_WEIGHTS).read_bytes() == WEIGHTS
    server.responses["/caffe"] = Response(CAFFE_WEIGHTS)
    caplog.clear()
    assert BottomUp.download(PUBLISHED_WEIGHTS).read_bytes() == CAFFE_WEIGHTS
    assert (
        locate_weights(PUBLISHED_WEIGHTS)[1] == first_url
        and locate_weights(PUBLISHED_WEIGHTS, second_url)[0].read_bytes() == WEIGHTS
    )
    assert "failed" not in caplog.text and server.requested_paths.count("/airsplay") == 1


def test_download_records_the_hash_and_rejects_a_modified_file(server):
    server.responses["/file"] = Response(WEIGHTS)
    path = BottomUp.download(f"{server.url}/file")
    assert json.loads(path.with_suffix(".json").read_text())["sha256"] == hashlib.sha256(WEIGHTS).hexdigest()
    path.write_bytes(CAFFE_WEIGHTS)
    with pytest.raises(ItmError, match="has changed since it was downloaded"):
        locate_weights(f"{server.url}/file")
    path.unlink()
    assert locate_weights(f"{server.url}/file")[0].read_bytes() == WEIGHTS


def test_download_verifies_the_hash_in_the_url(server):
    url = f"{server.url}/file#sha256={hashlib.sha256(WEIGHTS).hexdigest()}"
    server.responses["/file"] = Response(CAFFE_WEIGHTS)
    with pytest.raises(ItmError, match="but the URL specifies"):
        BottomUp.download(url)
    server.responses["/file"] = Response(WEIGHTS)
    assert not list_cached_files() and BottomUp.download(url).read_bytes() == WEIGHTS


def test_download_verifies_the_hash_published_by_the_hub(server):
    publish_repository(server, "lab/detector", "a" * 40, {"pytorch_model.bin": WEIGHTS})
    response = server.responses[f"/lab/detector/resolve/{'a' * 40}/pytorch_model.bin"]
    server.responses["/lab/detector/resolve/main/pytorch_model.bin"] = response
    response.body = WEIGHTS[::-1]
    with pytest.raises(ItmError, match="SHA-256 that the Hub publishes"):
        BottomUp.download("lab/detector")
    next(Path(constants.HF_HUB_CACHE).rglob("pytorch_model.bin")).resolve().unlink()
    response.body = WEIGHTS
    assert BottomUp.download("lab/detector").read_bytes() == WEIGHTS


def test_mirror_token_is_neither_recorded_nor_logged(server, monkeypatch, caplog):
    monkeypatch.setenv("ITM_BOTTOM_UP_URLS", f"{server.url}/gone?token=secret {server.url}/file?token=secret")
    server.responses["/file"] = Response(WEIGHTS)
    path, revision = locate_weights(PUBLISHED_WEIGHTS)
    assert "secret" not in revision + caplog.text + path.with_suffix(".json").read_text()
    assert locate_weights(PUBLISHED_WEIGHTS, revision) == (path, revision)


def test_download_sends_cookies_across_redirects(server):
    server.responses["/share"] = Response(status=302, headers={"Location": "/file", "Set-Cookie": "guest=1; Path=/"})
    server.responses["/file"] = lambda headers: Response(WEIGHTS if headers["Cookie"] == "guest=1" else b"<html>")
    assert BottomUp.download(f"{server.url}/share?download=1").read_bytes() == WEIGHTS


def test_offline_mode_sends_no_request(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ItmError, match="HF_HUB_OFFLINE"):
        BottomUp.download(f"{server.url}/file")
    assert not server.requested_paths


def test_download_rejects_a_url_with_credentials(server):
    with pytest.raises(ItmError, match="contains credentials") as error_info:
        BottomUp.download(server.url.replace("//", "//me:secret@") + "/file")
    assert "secret" not in str(error_info.value) and not server.requested_paths


def test_redacted_url_omits_the_token_and_resolves_to_the_cached_file(server):
    server.responses["/file"] = Response(WEIGHTS)
    url = f"{server.url}/file?token=secret"
    with pytest.raises(ItmError, match="query was not recorded"):
        BottomUp.download(recorded := hub.to_portable_reference(url))
    assert "secret" not in recorded and BottomUp.download(url) == BottomUp.download(recorded)
    assert server.requested_paths == ["/file"]
