"""The page in headless Chromium."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from itm import load
from itm.store import ImageReader
from tests.search.cases import train_on_imported_features, write_store
from tests.views.page_actions import (
    READ_CANVAS_SCRIPT,
    drop_file,
    get_visible_text,
    open_first_result,
    submit_search,
    wait_for_names,
)


def test_search_and_explain_by_keyboard(page, served_run, run_cli_json):
    page.locator("#text:focus").wait_for()
    page.keyboard.type("a red triangle")
    page.keyboard.press("Enter")
    page.locator("#results button").first.wait_for()
    expected = [hit["image"] for hit in run_cli_json("search", served_run, "a red triangle", "--top", 24)]
    assert page.locator("#results .name").all_text_contents() == expected
    for _ in range(10):
        if not page.locator("#results button:focus").count():
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.locator("#words button").first.wait_for()
    assert page.locator("#words button").all_text_contents() == ["a", "red", "triangle"]
    initial_pixels = page.evaluate(READ_CANVAS_SCRIPT)
    page.keyboard.press("Tab")
    assert page.locator("#words [aria-pressed=true]").text_content() == "a"
    assert page.evaluate(READ_CANVAS_SCRIPT) != initial_pixels
    page.keyboard.press("Escape")
    assert page.locator("#results button:focus .name").text_content() == expected[0]


def test_upload_and_explanation_fit_a_phone_viewport(page, tiny_dataset, tmp_path):
    page.set_viewport_size({"width": 340, "height": 640})
    Image.open(tiny_dataset.image_directory / "scene-005.png").resize((300, 200)).save(tmp_path / "upload.jpg")
    page.set_input_files("#upload", tmp_path / "upload.jpg")
    open_first_result(page)
    page.mouse.move(0, 0)
    page.locator("#words button").nth(1).hover()
    assert page.locator("#words button").nth(1).get_attribute("aria-pressed") == "true"
    page.click("#show-figure")
    page.locator("#figure").wait_for()
    assert page.evaluate(
        "[document.documentElement, document.getElementById('dialog')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    figure = page.locator("#figure img").bounding_box()
    assert 0 < figure["x"] < figure["x"] + figure["width"] < 340 and page.locator("#figure a[download]").is_visible()
    page.click("#close")
    before = wait_for_names(page, "Captions for upload.jpg")

    (tmp_path / "notes.png").write_text("not an image")
    page.set_input_files("#upload", tmp_path / "notes.png")
    assert "Cannot read the image" in page.locator("#status.error").text_content()
    assert wait_for_names(page, "Captions for upload.jpg") == before


def test_names_and_captions_are_never_parsed_as_html(page, server_url, html_injection):
    (name, caption), scores = html_injection, {"score": 1, "confidence": 1}
    hits = [{"image": name, **scores}], [{"caption": caption, "describes": [name], **scores}]
    page.route("**/api/search?*", lambda route: route.fulfill(json=hits["image=" in route.request.url]))
    page.goto(f"{server_url}/?text=star")
    page.locator("#results button").click()
    page.locator("#words button").wait_for()
    assert page.locator("#dialog-title").text_content().startswith(name)
    assert page.locator("#results img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 90
    page.click("#describe")
    assert page.locator(".captions .name").text_content() == caption
    page.go_back()
    assert page.locator("#results button:has(img) .name").text_content() == name


def test_back_and_reload_restore_each_state(page, tiny_dataset):
    first, second = submit_search(page, "a red star"), submit_search(page, "a blue circle")
    assert first != second == submit_search(page, "a blue circle")
    open_first_result(page)
    page.reload()
    page.locator("#words button").last.wait_for()
    page.go_back()
    assert wait_for_names(page, "a blue circle") == second and page.locator("#dialog").is_hidden()
    page.go_back()  # The repeated search added no history entry.
    assert wait_for_names(page, "a red star") == first

    page.set_input_files("#upload", tiny_dataset.image_directory / "scene-005.png")
    captions = wait_for_names(page, "Captions for scene-005.png")
    page.locator("#results .search-link").first.click()
    assert wait_for_names(page, captions[0])[0].endswith(".png")
    page.go_back()
    assert wait_for_names(page, "Captions for scene-005.png") == captions
    page.reload()
    page.locator("#status", has_text="Upload it again").wait_for()


def test_back_restores_appended_results_and_the_scroll_position(page):
    first = submit_search(page, "a red star")
    page.click("#more")
    page.locator("#results li").nth(24).wait_for()
    all_names = wait_for_names(page, "a red star")
    assert all_names[:24] == first and len(all_names) == 32 and page.locator("#more").is_hidden()
    page.locator("#results .search-link").last.scroll_into_view_if_needed()
    scroll = page.evaluate("scrollY")
    page.locator("#results .search-link").last.click()
    assert (
        all_names[-1] not in wait_for_names(page, f"Images similar to {all_names[-1]}")
        and page.evaluate("scrollY") == 0
    )
    page.go_back()
    assert wait_for_names(page, "a red star") == all_names and page.evaluate("scrollY") == scroll > 0


@pytest.mark.parametrize("text", ["star " * 140, "triangle " * 999], ids=len)
def test_truncated_text_is_reported_and_the_image_stays_visible(page, text):
    page.set_viewport_size({"width": 390, "height": 700})
    submit_search(page, text)
    assert "only the start" in page.text_content("#status")
    open_first_result(page)
    page.locator("#words button").last.click()
    box = page.locator("#canvas").bounding_box()
    assert page.locator("#truncation-note").is_visible() and 0 <= box["y"] < box["y"] + box["height"] <= 700


def test_double_click_on_a_result_only_opens_the_dialog(page):
    submit_search(page, "a red star")
    open_first_result(page)
    box = page.locator("#like").bounding_box()
    page.click("#close")
    wait_for_names(page, "a red star")
    page.locator("#results button").first.click()
    page.locator("#words button").last.wait_for()
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator("#dialog").is_visible() and page.title().startswith("Why")
    page.click("#like")
    assert wait_for_names(page, "Images similar to")


def test_double_click_on_close_does_not_open_a_result(page):
    submit_search(page, "a red star")
    box = page.locator("#results button").first.bounding_box()
    open_first_result(page)
    page.click("#close")
    wait_for_names(page, "a red star")
    page.mouse.move(box["x"] + 20, box["y"] + 20)  # The second click would land here if Close were above a result.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator("#dialog").is_hidden() and "why=" not in page.url


@pytest.mark.parametrize("delayed_route", ["preview", "search?text=a+green*"])
@pytest.mark.parametrize("next_action", ["search", "click"])
def test_response_to_a_superseded_request_is_ignored(page, tiny_dataset, delayed_route, next_action):
    page.set_input_files("#upload", tiny_dataset.image_directory / "scene-005.png")
    captions, pending_routes = wait_for_names(page, "Captions for scene-005.png"), []
    page.route(f"**/api/{delayed_route}*", lambda route: pending_routes.append(route))
    if delayed_route == "preview":
        page.set_input_files("#upload", tiny_dataset.image_directory / "scene-006.png")
    else:
        page.fill("#text", "a green square")
        page.keyboard.press("Enter")
    while not pending_routes:
        page.wait_for_timeout(20)
    expected = submit_search(page, "a red star") if next_action == "search" else open_first_result(page) or captions
    with page.expect_request_finished(lambda request: request == pending_routes[0].request):
        pending_routes[0].continue_()
    page.wait_for_timeout(200)  # This gives the page time to apply the stale response, which it must not do.
    if next_action == "click":
        assert page.text_content("#dialog-title").startswith("scene-005.png scores")
        page.click("#close")
    assert wait_for_names(page, "a red star" if next_action == "search" else "Captions for scene-005.png") == expected
    assert page.text_content("#status").endswith(("see why.", "the nearest results."))


def test_results_remain_when_the_server_is_unreachable(page):
    first = submit_search(page, "a red star")
    page.route("**/api/search?*", lambda route: route.abort(), times=1)
    page.click("#more")
    assert "does not respond" in get_visible_text(page, "#status.error") and wait_for_names(page, "a red star") == first
    page.click("#more")
    page.locator("#results li").nth(24).wait_for()
    assert not page.locator("#status.error").count()


@pytest.mark.parametrize("width", [390, 1280])
def test_error_messages_are_visible_at_each_width(page, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 700})
    first = submit_search(page, "a red star")
    page.fill("#text", "   ")
    page.keyboard.press("Enter")
    assert "Type a few words" in get_visible_text(page, "#status.error") and wait_for_names(page, "a red star") == first
    open_first_result(page)
    page.click("#show-figure")
    page.locator("#figure").wait_for()
    figure = page.locator("#figure img").bounding_box()
    assert 0 < figure["x"] < figure["x"] + figure["width"] < width
    (tmp_path / "notes.png").write_text("not an image")
    drop_file(page, tmp_path / "notes.png")
    assert "Cannot read the image" in get_visible_text(page, "#dialog-error")


@pytest.mark.parametrize("suffix", ["tiff", "webp"])
def test_dropped_image_is_rotated_by_its_exif_orientation(page, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"rotated.{suffix}"
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (60, 40), "blue").save(path, exif=exif)
    drop_file(page, path)
    wait_for_names(page, f"Captions for {path.name}")
    size = "image => image.decode().then(() => [image.naturalWidth, image.naturalHeight])"
    assert page.locator("#query").evaluate(size) == [40, 60]
    open_first_result(page)
    assert page.locator("#canvas").evaluate("canvas => [canvas.width, canvas.height]") == [600, 900]


def test_status_reports_no_match_when_the_confidence_is_low(page):
    page.route("**/api/search?*", lambda route: route.fulfill(json=[{"image": "a", "score": 0, "confidence": 0.2}]))
    submit_search(page, "asdfgh qwerty")
    assert page.text_content("#status").startswith("No match")


@pytest.mark.parametrize("kind", ["zero-shot", "directory", "sgraf", "imported", "large"])
def test_page_searches_and_explains_with_each_model_type(
    kind, page, start_server, tiny_dataset, dual_encoder, train_run, run_cli_json, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def load_large_store():
        reader, image_names = ImageReader(tiny_dataset.store), [f"{index}.png" for index in range(1100)]
        rows = reader.read(reader.names[:10] * 110)
        noisy = rows.features + np.random.default_rng(0).normal(size=rows.features.shape)
        write_store(
            tmp_path / "store",
            replace(rows, names=image_names, digests=image_names, features=noisy),
            reader.index.extractor,
        )
        (tmp_path / "0.png").write_bytes((tiny_dataset.image_directory / "scene-000.png").read_bytes())
        return load(train_run(), tmp_path / "store", photos=tmp_path)

    searcher = {
        "zero-shot": lambda: load(dual_encoder.store),
        "directory": lambda: load(tiny_dataset.image_directory, weights=dual_encoder.weights),
        "sgraf": lambda: load(train_run("sgraf", "paper", "bigru")),
        "imported": lambda: load(train_on_imported_features(tiny_dataset, run_cli_json)),
        "large": load_large_store,
    }[kind]()
    expected = [hit["image"] for hit in searcher.search("a red star", 24)]
    page.goto(start_server(searcher))
    assert page.locator("#upload").count() == (kind != "imported")
    assert submit_search(page, "a red star") == expected
    open_first_result(page)
    assert page.locator("#words button").all_text_contents() == (
        ["a red star"] if kind in ("zero-shot", "directory") else ["a", "red", "star"]
    )
    assert page.locator("#describe").count() == (kind not in ("directory", "large"))
    page.click("#like")
    assert len(wait_for_names(page, f"Images similar to {expected[0]}")) == 24
