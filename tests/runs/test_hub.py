"""Error messages when a mock Hub fails or rejects a request."""

import pytest
from huggingface_hub import constants

from itm.errors import ItmError
from itm.runs.hub import Destination, Repository, download
from tests.runs.mock_hub import TOKEN, run_mock_hub

RUN = Repository("ada/run")
DROPPED_CONNECTION = (None, None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with run_mock_hub() as hub:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield hub


def upload_run(directory, card=b"# A run"):
    (directory / "README.md").write_bytes(card)
    (directory / "best.safetensors").write_bytes(b"weights")
    return Destination(RUN).upload(directory, ["README.md", "best.safetensors"])


def test_dropped_connection_uses_the_cached_download_or_raises(hub):
    hub.add_repository(RUN.name, {"run.json": b"{}"})
    directory = download(RUN, lambda _: None)
    hub.error_responses["/"] = DROPPED_CONNECTION
    assert download(RUN, lambda _: None) == directory
    for send_request in (lambda: download(Repository("ada/other"), lambda _: None), Destination(RUN).check):
        with pytest.raises(ItmError, match=r"did not serve.*again later"):
            send_request()


def test_rejected_model_card_reports_the_cause_and_uploads_nothing(hub, tmp_path):
    hub.error_responses["validate-yaml"] = (400, {"errors": [{"message": '"license" must be one of [mit]'}]})
    with pytest.raises(ItmError, match=r'rejected the model card.*"license" must be one of.*README\.md'):
        upload_run(tmp_path)
    assert not hub.lfs_objects


def test_upload_rejects_a_model_card_that_is_not_utf8(hub, tmp_path):
    with pytest.raises(ItmError, match=r"README\.md is not UTF-8"):
        upload_run(tmp_path, "# Café".encode("cp1252"))


@pytest.mark.parametrize("request_path", ["repos/create", "preupload", "/large/", "/commit/"])
@pytest.mark.parametrize("status", [400, 403])
def test_upload_error_includes_the_server_message(hub, tmp_path, request_path, status):
    hub.error_responses[request_path] = (status, {"error": "Private storage limit reached"})
    with pytest.raises(ItmError, match=f"denied access to hf://ada/run .{status}: Private storage limit reached"):
        upload_run(tmp_path)


def test_upload_suggests_retrying_after_an_html_error_page(hub, tmp_path):
    hub.error_responses["validate-yaml"] = (502, b"<html>Bad gateway</html>")
    with pytest.raises(ItmError, match="again later"):
        upload_run(tmp_path)
