import shutil
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from PIL import Image

from itm import load
from itm.views.app import create_app
from itm.views.server import create_listener
from tests.search.cases import copy_run_with_data
from tests.search.color_scenes import color_scenes

__all__ = ["color_scenes"]


@pytest.fixture(scope="session")
def html_injection():
    """An image name and a caption that would run a script if they were parsed as HTML."""
    return "<img src=x onerror=alert(1)> #1 & 100%.png", "a red star </script><script>alert(2)</script>"


@pytest.fixture(scope="session")
def served_run(tiny_dataset, train_run, run_cli_json, html_injection, tmp_path_factory):
    """A run whose store also contains `html_injection`, in a separate split."""
    directory = tmp_path_factory.mktemp("site")
    run, store, image_directory = copy_run_with_data(tiny_dataset, train_run(), directory)
    for name in (html_injection[0], "copy.png"):
        Image.new("RGB", (90, 60), "red").save(image_directory / name)
    (directory / "more.csv").write_text(
        f"image,caption,split\n{html_injection[0]},{html_injection[1]},extra\ncopy.png,a star,extra\n"
    )
    run_cli_json(*tiny_dataset.build_image_command(image_directory, store))
    run_cli_json(*tiny_dataset.build_text_command(directory / "more.csv", store))
    return run


@pytest.fixture(scope="session")
def server_url(served_run):
    """The URL of the page of `served_run`."""
    with _run_server(create_app(load(served_run))) as url:
        yield url


@pytest.fixture
def start_server():
    """`start_server(searcher)` serves a page until the test ends, and returns its URL."""
    with ExitStack() as stack:
        yield lambda searcher, **options: stack.enter_context(_run_server(create_app(searcher, **options)))


@contextmanager
def _run_server(app):
    with create_listener("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started and thread.is_alive():
            time.sleep(0.01)
        yield url
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser, server_url):
    """A browser page that fails the test on a script error, an alert, or a request to another host."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
    page.on(
        "request",
        lambda request: request.url.removeprefix("blob:").startswith("http://127.0.0.1:") or errors.append(request.url),
    )
    page.goto(server_url)
    yield page
    page.close()
    assert not errors
