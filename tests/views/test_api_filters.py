"""The API's filters and pagination, and the data that a server must not expose."""

import shutil

import httpx
import pytest

from itm import load


@pytest.fixture
def create_client(start_server):
    return lambda searcher, **options: httpx.Client(
        base_url=start_server(searcher, **options), trust_env=False, timeout=60
    )


def test_api_filters_and_paginates_like_the_cli(color_scenes, create_client, run_cli_json):
    with create_client(load(color_scenes.store)) as client:
        query, flags = "text=red&not=blue&not=green&in=2021&in=2022&exclude=*yellow*", []
        for pair in query.split("&")[1:]:
            flags += f"--{pair}".split("=")
        all_hits = run_cli_json("search", color_scenes.store, "red", *flags, "--top", 99)
        pages = [client.get(f"/api/search?{query}&top=8&offset={offset}").json() for offset in (0, 8, 16, 24)]
        assert [hit for page in pages for hit in page] == all_hits and len(all_hits) == 20
        combined_hits = run_cli_json("search", color_scenes.store, "red", "--like", "2021/green-blue.png", *flags)
        assert client.get(f"/api/like?image=2021/green-blue.png&{query}").json() == combined_hits
        captions = [
            client.get(f"/api/search?image=2021/red-blue.png&{page}").json() for page in ("top=6", "top=3&offset=3")
        ]
        assert captions[0][3:] == captions[1]
        for request, expected_message in {
            "/api/search?text=red&folder=private": "'folder'",
            "/api/like?image=2021/red-blue.png&within=2021": "'within'",
            "/api/explain?image=2021/red-blue.png&caption=red&top=3": "'top'",
            "/photo?name=2021/red-blue.png&size=9": "'size'",
            "/api/search?text=red&text=blue": "'text' has 2 values",
            "/api/search?text=red&offset=-1": "offset",
            "/api/search?text=red&in=": "'in' cannot be",
            "/api/search?text=red&in=2020": "No image",
            "/api/search?text=red&exclude=privat": "resembles 'private'",
            "/api/search?image=2021/red-blue.png&not=red": "searches for captions",
            "/api/search?text=red" + "&not=a" * 17: "'not' has 17 values, and the limit is 16",
            "/api/explain?image=2021/red-blue.png": "'caption' is required",
        }.items():
            response = client.get(request)
            assert response.status_code == 400 and expected_message in response.json()["error"], request


@pytest.mark.parametrize("name_filter", [{"exclude": "private"}, {"within": ["2021", "2022"]}])
@pytest.mark.parametrize("kind", ["store", "directory"])
def test_no_route_exposes_excluded_images(kind, name_filter, color_scenes, create_client):
    model = (
        {"run": color_scenes.store}
        if kind == "store"
        else {"run": color_scenes.image_directory, "weights": color_scenes.weights}
    )
    hidden, visible = "private/red-blue.png", "2021/red-blue.png"
    with create_client(load(**model, **name_filter)) as client:
        page_response, content = client.get("/"), (color_scenes.image_directory / hidden).read_bytes()
        assert "30 images" in page_response.text and ("30 captions" in page_response.text) == (kind == "store")
        responses = [page_response, client.get("/api/search?text=secret+red&top=99&in=*")]
        for route in ("like?top=99", "explain?caption=red", *(["search?top=99"] if kind == "store" else [])):
            responses += [client.get(f"/api/{route}&image={visible}"), client.post(f"/api/{route}", content=content)]
        for response in responses:
            assert response.status_code == 200 and "private" not in response.text and "secret" not in response.text
        for route in ("photo?name", "api/search?image", "api/like?image", "api/picture?caption=a&image"):
            excluded_response, missing_response = (
                client.get(f"/{route}={name}") for name in (hidden, "private/none.png")
            )
            assert (excluded_response.status_code, excluded_response.text) == (404, missing_response.text)
        assert client.get("/api/search?text=red&in=private").status_code == 400


def test_public_server_omits_paths_from_errors(color_scenes, create_client, tmp_path):
    image_directory = shutil.copytree(color_scenes.image_directory / "2021", tmp_path / "my library")
    weights = shutil.copytree(color_scenes.weights, tmp_path / "my model")
    searchers = load(image_directory, weights=weights), load(color_scenes.store, photos=color_scenes.image_directory)
    with create_client(searchers[0], hosts=None) as client, create_client(searchers[1], hosts=None) as store_client:
        assert "Cannot read the image" in client.post("/api/like", content=b"not an image").json()["error"]
        assert "empty" in client.get("/api/search?text=+").json()["error"]
        responses = [client.get("/api/search?image=red-blue.png")]  # An image directory has no captions.
        shutil.rmtree(weights)
        responses += [client.get("/api/search?text=red")]
        shutil.rmtree(image_directory)
        responses += [client.get(route) for route in ("/photo?name=red-blue.png", "/api/search?text=red", "/")]
        # This simulates images that were removed from the --photos directory.
        searchers[1].collection.image_files._listing.clear()
        responses += [
            store_client.get(f"/{route}=2021/red-blue.png") for route in ("photo?name", "api/picture?caption=a&image")
        ]
    for response in responses:
        assert "Its log has the cause" in response.text and str(tmp_path.parent) not in response.text, response.url
