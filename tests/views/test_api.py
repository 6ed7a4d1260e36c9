import io
import os
import signal

import httpx
import pytest
from PIL import Image

from itm import load
from itm.search.image_files import encode_thumbnail
from itm.views import app, server
from tests.search.cases import copy_run_with_data, train_on_imported_features


@pytest.fixture
def client(server_url):
    with httpx.Client(base_url=server_url, trust_env=False, timeout=60) as client:
        yield client


def test_api_responses_equal_the_cli_output(client, served_run, tiny_dataset, run_cli_json):
    image_path = tiny_dataset.image_directory / "scene-004.png"
    assert client.get("/api/search?text=a+red+star&top=3").json() == run_cli_json(
        "search", served_run, "a red star", "--top", 3
    )
    captions = run_cli_json("search", served_run, "--image", image_path)
    assert client.get("/api/search?image=scene-004.png").json() == captions
    assert client.post("/api/search", content=image_path.read_bytes()).json() == captions
    assert client.get("/api/like?image=scene-004.png").json() == run_cli_json(
        "search", served_run, "--like", image_path.name
    )
    explanation = run_cli_json("explain", served_run, image_path, "a star")
    assert client.get("/api/explain?image=scene-004.png&caption=a+star").json() == explanation
    assert client.post("/api/explain?caption=a+star", content=image_path.read_bytes()).json() == explanation


def test_api_serves_only_the_images_of_the_store(client, served_run, tiny_dataset, html_injection):
    assert Image.open(io.BytesIO(client.get("/photo", params={"name": html_injection[0]}).content)).size == (90, 60)
    Image.new("RGB", (9, 9)).save(served_run.parent / "photos/private.png")
    for name in (
        "private.png",
        "../photos/scene-000.png",
        str(tiny_dataset.image_directory / "scene-000.png"),
        "../more.csv",
        "\0",
    ):
        assert client.get("/photo", params={"name": name}).status_code == 404
        assert client.get("/api/search", params={"image": name}).status_code == 404
        assert client.get("/api/picture", params={"image": name, "caption": "a"}).status_code == 404
    for path in ("/static/%2e%2e/app.py", "/docs"):
        assert client.get(path).status_code == 404


def test_api_returns_json_errors_for_invalid_or_oversized_requests(client, monkeypatch):
    monkeypatch.setattr(app, "MAX_UPLOAD_BYTES", 1000)
    cases = [
        (400, client.get("/api/search")),
        (400, client.get("/api/search?text=+")),
        (400, client.get("/api/search?text=a&image=scene-000.png")),
        (400, client.get("/api/search?text=a&top=1001")),
        (400, client.get("/api/search?text=" + "a" * 4001)),
        (400, client.get("/api/explain?caption=a")),
        (400, client.post("/api/search", content=b"not an image")),
        (415, client.post("/api/search", files={"photo": b"x"})),
        (413, client.post("/api/search", content=bytes(1001))),
        (413, client.post("/api/search", content=iter([bytes(600)] * 2))),  # There is no Content-Length.
    ]
    assert [(response.status_code, list(response.json())) for _, response in cases] == [
        (status, ["error"]) for status, _ in cases
    ]


def test_api_rejects_other_hosts_and_origins(client, server_url):
    def get_status(**headers):
        return client.get("/", headers=headers).status_code

    assert get_status(host="localhost:9") == get_status(host="[::1]:9") == get_status(origin=server_url) == 200
    assert get_status(host="other.example") == get_status(host="localhost.other.example") == 403
    assert get_status(origin="http://other.example") == get_status(origin="null") == 403
    assert "default-src 'self'" in client.get("/").headers["content-security-policy"]


def test_serve_listens_on_loopback_and_exits_on_sigint(tiny_dataset, run_cli_json, run_cli, monkeypatch):
    create_app, arguments = server.create_app, {}

    def create_interrupted_app(searcher, shortlist, hosts):
        application, arguments["hosts"] = create_app(searcher, shortlist, hosts), hosts
        application.router.on_startup.append(lambda: os.kill(os.getpid(), signal.SIGINT))
        return application

    monkeypatch.setattr(server, "create_app", create_interrupted_app)
    result = run_cli("serve", train_on_imported_features(tiny_dataset, run_cli_json), "--port", 0)
    assert result.exit_code == 0 and result.stdout.startswith("Serving on http://127.0.0.1:")
    assert "--photos DIR" in result.stderr and arguments["hosts"] == set(app.LOOPBACK_HOSTS)


def test_serve_reports_a_port_in_use(server_url, served_run, run_cli_expecting_error):
    assert "--port" in run_cli_expecting_error("serve", served_run, "--port", server_url.rpartition(":")[2])


def test_running_server_reflects_store_updates(tiny_dataset, train_run, run_cli_json, start_server, tmp_path):
    run, store, image_directory = copy_run_with_data(tiny_dataset, train_run(), tmp_path)
    with httpx.Client(base_url=start_server(load(run)), trust_env=False, timeout=60) as client:

        def search_names():
            return {hit["image"] for hit in client.get("/api/search?text=a+star&top=99").json()}

        before, etag = search_names(), client.get("/photo?name=scene-000.png").headers["etag"]
        assert client.get("/photo?name=scene-000.png", headers={"if-none-match": etag}).status_code == 304
        (image_directory / "scene-000.png").unlink()
        Image.new("RGB", (60, 40), "red").save(image_directory / "new.png")
        for flags in ([], ["--prune"]):
            run_cli_json(*tiny_dataset.build_image_command(image_directory, store), *flags)
            assert search_names() == before - {"scene-000.png"} | {"new.png"}
            assert client.get("/photo?name=scene-000.png", headers={"if-none-match": etag}).status_code == 404
            assert client.get("/api/explain?image=scene-001.png&caption=star").status_code == 200


def test_public_server_omits_paths_from_hits(served_run, start_server):
    hits = httpx.get(
        f"{start_server(load(served_run), hosts=None)}/api/search?text=star", trust_env=False, timeout=60
    ).json()
    assert [hit["path"] for hit in hits] == [None] * 10


def test_text_parameter_is_never_interpreted_as_a_path(client, tiny_dataset):
    image_path = str(tiny_dataset.image_directory / "scene-004.png")
    hits = client.get("/api/search", params={"text": image_path, "top": 99}).json()
    assert "scene-004.png" in [hit["image"] for hit in hits]  # A search by that image would exclude it.


def test_thumbnail_decodes_a_large_jpeg_at_reduced_size(tmp_path, monkeypatch):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "large.jpg")
    decoded_widths, original_thumbnail = [], Image.Image.thumbnail
    monkeypatch.setattr(
        Image.Image, "thumbnail", lambda self, size: decoded_widths.append(self.width) or original_thumbnail(self, size)
    )
    assert Image.open(io.BytesIO(encode_thumbnail(tmp_path / "large.jpg", 400))).size == (400, 300)
    assert decoded_widths == [500]
