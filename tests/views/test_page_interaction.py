"""The filters, messages, focus and narrow layout of the page, in headless Chromium."""

import math
import shutil
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from PIL import Image

from itm import load
from tests.search.color_scenes import IMAGE_SIZE, draw_scene, get_cell_box
from tests.views.page_actions import (
    drop_file,
    get_visible_text,
    open_first_result,
    submit_search,
    wait_for_names,
    wait_until,
)
from tests.views.test_page_colors import read_canvas

FILTERS = {"not": "green", "in": "202*", "exclude": "2021"}
PHONE = {"width": 390, "height": 700}


def intercept_requests(page, pattern):
    """Return the list to which each request that matches `pattern` is added, unanswered."""
    routes = []
    page.route(pattern, lambda route: routes.append(route))
    return routes


@pytest.mark.parametrize("action", ["upload", "card link", "mode link", "new tab"])
def test_new_search_uses_the_unsubmitted_filters(action, color_scenes, page, start_server):
    query = "image=2021/red-blue.png" if action == "mode link" else "text=red"
    page.goto(f"{start_server(load(color_scenes.store))}/?{query}&in=private&not=blue")
    wait_for_names(page, "")
    for field, value in FILTERS.items():
        page.fill(f"#{field}", value)
    if action == "new tab":
        page.locator("#results .search-link").first.focus()
        href = page.locator("#results .search-link").first.get_attribute("href")
        assert dict(parse_qsl(urlsplit(href).query)).items() >= FILTERS.items()
        return
    if action == "upload":
        page.set_input_files("#upload", color_scenes.image_directory / "2021/red-blue.png")
        wait_for_names(page, "Captions for red-blue.png")
    page.locator("#results .search-link" if action == "card link" else "#modes a").last.click()
    assert {name.partition("/")[0] for name in wait_for_names(page, "Images similar to")} == {"2022"}
    assert {field: page.input_value(f"#{field}") for field in FILTERS} == FILTERS
    assert "not=green" in page.url


@pytest.mark.parametrize("width", [390, 1280])
def test_dialog_messages_stay_in_view_with_a_long_query(width, page, tmp_path):
    page.set_viewport_size(PHONE | {"width": width})
    submit_search(page, "star " * 130)
    open_first_result(page)
    assert "too long" in get_visible_text(page, "#truncation-note") and get_visible_text(page, "#hint")
    (tmp_path / "notes.txt").write_text("not an image")
    drop_file(page, tmp_path / "notes.txt")
    page.locator("#dialog-error", has_text="notes.txt").wait_for()
    for button in (page.locator("#words button").first, page.locator("#words button").last):
        button.hover()
        assert "Cannot read" in get_visible_text(page, "#dialog-error") and "“star”" in get_visible_text(page, "#hint")


def test_hint_follows_the_current_word_while_the_figure_is_drawn(page):
    submit_search(page, "a red star")
    open_first_result(page)
    routes = intercept_requests(page, "**/api/picture?*")
    page.locator("#words button", has_text="red").hover()
    page.dblclick("#show-figure")
    page.locator("#words button", has_text="star").hover()
    assert page.text_content("#show-figure") == "Drawing…" and len(routes) == 1
    routes[0].continue_()
    page.locator("#figure").wait_for()
    assert "“star”" in get_visible_text(page, "#hint") and "Drawing" not in page.inner_text("#dialog")


def test_focused_control_is_in_view_and_the_figure_enlarges_on_a_phone(page):
    page.set_viewport_size(PHONE)
    submit_search(page, "a red star and a blue circle " * 4)
    open_first_result(page)
    page.click("#show-figure")
    page.locator("#figure").wait_for()
    control_count = page.locator("#dialog :is(button, a, [tabindex]):visible").count()
    page.focus("#close")
    for key in ["Tab"] * (control_count - 1) + ["Shift+Tab"] * (control_count - 1):
        page.keyboard.press(key)
        get_visible_text(page, "#dialog :focus")
    page.click("#enlarge")
    assert page.locator("#figure-image").bounding_box()["width"] == 1400
    assert page.locator("#dialog").evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")
    page.click("#enlarge")
    assert page.locator("#figure-image").bounding_box()["width"] < PHONE["width"]


def test_outline_has_a_black_and_a_white_line(color_scenes, page, start_server):
    page.goto(start_server(load(color_scenes.store)))
    name = submit_search(page, "a photo with one yellow square somewhere")[0]
    open_first_result(page)
    page.locator("#words button", has_text="yellow").hover()
    x1, y1, x2, _ = color_scenes.boxes[name]["yellow"]
    edge = read_canvas(page)[max(0, y1 - 3) : y1 + 3, (x1 + x2) // 2]
    assert [0, 0, 0] in edge.tolist() and [255, 255, 255] in edge.tolist()


@pytest.mark.parametrize("link", ["#results .search-link", "#modes a", "#like"])
def test_focus_is_kept_after_following_a_link(link, page, server_url):
    page.goto(f"{server_url}/?{'image=scene-000.png' if link == '#modes a' else 'text=star'}")
    wait_for_names(page, "")
    if link == "#like":
        open_first_result(page)
    page.locator(link).last.press("Enter")
    wait_for_names(page, "Images similar to")
    assert get_visible_text(page, ":focus") == "Similar images"


def test_too_many_negative_queries_show_an_error(page):
    page.fill("#not", ", ".join(f"thing {index}" for index in range(17)))
    page.fill("#text", "a star")
    page.keyboard.press("Enter")
    assert (
        get_visible_text(page, "#status.error") == "“Negative queries” takes at most 16 items, and has 17. Remove some."
    )


@pytest.mark.parametrize("text", ["no dogs", "Without dogs", "not dogs"])
def test_leading_negation_shows_the_hint(text, page):
    submit_search(page, text)
    assert "type “dogs” under “Negative queries”" in get_visible_text(page, "#negation-hint")
    submit_search(page, "nothing on a piano note")
    assert page.locator("#negation-hint").is_hidden()


def test_file_name_is_visible_under_a_long_directory_on_a_phone(color_scenes, page, start_server, tmp_path):
    directory = (
        tmp_path / "images" / "a very long directory name for the holiday of 2021" / ("subdirectory " * 6).strip()
    )
    draw_scene(directory / "IMG_20210714_183012_edited_copy.png", {"red": get_cell_box(7)})
    page.set_viewport_size(PHONE)
    page.goto(start_server(load(tmp_path / "images", weights=color_scenes.weights)))
    submit_search(page, "red")
    is_complete = "e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight + 1"
    assert get_visible_text(page, "#results .file-name") == "IMG_20210714_183012_edited_copy.png"
    assert page.locator("#results .name").evaluate(is_complete)
    open_first_result(page)
    assert get_visible_text(page, "#dialog .file-name").startswith("IMG_20210714_183012_edited_copy.png")
    assert page.locator("#dialog-title").evaluate(is_complete)


def test_count_and_results_follow_added_deleted_and_corrupt_images(color_scenes, page, start_server, tmp_path):
    directory = shutil.copytree(color_scenes.image_directory / "2021", tmp_path / "images")
    page.goto(start_server(load(directory, weights=color_scenes.weights)))
    first_name = submit_search(page, "red")[0]
    assert page.text_content("#store-summary") == "15 images"
    (directory / first_name).write_bytes(b"not an image")
    (directory / "green-blue.png").unlink()
    assert first_name not in submit_search(page, "red square") and page.text_content("#store-summary") == "13 images"
    draw_scene(directory / "new.png", {"red": get_cell_box(0)})
    assert "new.png" in submit_search(page, "red") and page.text_content("#store-summary") == "14 images"


def test_large_directory_with_shortlist_and_throttled_rescan(color_scenes, page, start_server, tmp_path, monkeypatch):
    monkeypatch.setattr("itm.pipeline.directory_sync.MAX_UNTHROTTLED_LISTING_SECONDS", 0)
    directory, generator = tmp_path / "images", np.random.default_rng(0)
    for index in range(1050):  # A random pixel makes each file distinct.
        image = Image.new("RGB", (12, 12), "white")
        image.putpixel((index % 12, 0), tuple(generator.integers(230, 256, 3).tolist()))
        (directory / str(index % 7)).mkdir(parents=True, exist_ok=True)
        image.save(directory / str(index % 7) / f"{index}.png")
    for index in range(30):
        draw_scene(directory / f"red-{index}.png", {"red": get_cell_box(index)})
    searcher = load(directory, weights=color_scenes.weights)
    page.goto(start_server(searcher))
    first_page = submit_search(page, "red")
    page.click("#more")
    page.locator("#results li").nth(47).wait_for()
    assert wait_for_names(page, "red")[:24] == first_page and page.text_content("#store-summary") == "1,080 images"
    assert set(wait_for_names(page, "red")[:30]) == {f"red-{index}.png" for index in range(30)}

    sync = searcher.update_store.__self__
    sync._next_listing_time = math.inf  # The throttling defers a new image, but not the removal of a hit.
    Image.new("RGB", IMAGE_SIZE, "blue").save(directory / "blue.png")
    assert "blue.png" not in submit_search(page, "blue")
    (directory / first_page[0]).write_bytes(b"not an image")
    (directory / first_page[1]).unlink()
    assert not set(submit_search(page, "red square")) & set(first_page[:2])
    wait_until(page, "[...document.querySelectorAll('#results img')].slice(0, 4).every(image => image.naturalWidth)")
    assert page.text_content("#store-summary") == "1,079 images" and submit_search(page, "blue")[0] == "blue.png"
