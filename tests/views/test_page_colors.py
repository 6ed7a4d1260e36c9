"""The page in headless Chromium, with a model that embeds colors and scenes whose boxes are known."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageColor

from itm import load
from itm.views.explanation_plot import render_explanation
from tests.search.color_scenes import COLORS, IMAGE_SIZE, draw_scene, get_cell_box
from tests.views.page_actions import READ_CANVAS_SCRIPT, open_first_result, submit_search, wait_for_names

SENTENCE = "a red square and a blue square"


def read_canvas(page):
    png = base64.b64decode(page.evaluate(READ_CANVAS_SCRIPT).partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB").resize(IMAGE_SIZE, Image.Resampling.NEAREST)).astype(
        int
    )


def find_highlighted_colors(page):
    """Return the box of each color that has its full brightness at the center of a cell."""
    pixels, boxes_by_color = read_canvas(page), {}
    for x1, y1, x2, y2 in map(get_cell_box, range(36)):
        for color, hex_code in COLORS.items():
            if np.abs(pixels[(y1 + y2) // 2, (x1 + x2) // 2] - ImageColor.getrgb(hex_code)).max() < 16:
                boxes_by_color[color] = [x1, y1, x2, y2]
    return boxes_by_color


@pytest.mark.parametrize("with_head", [False, True])
def test_word_highlights_its_object_and_the_head_has_a_second_view(with_head, color_scenes, page, start_server):
    searcher = load(color_scenes.train_with_head() if with_head else color_scenes.store)
    page.goto(start_server(searcher))
    name = submit_search(page, SENTENCE)[0]
    open_first_result(page)
    assert "red-blue" in name and page.locator("#unscored-note").is_visible()
    for color, box in color_scenes.boxes[name].items():
        page.locator("#words button", has_text=color).hover()
        assert find_highlighted_colors(page) == {color: box}
    assert page.locator("#terms th").all_text_contents() == list(searcher.explain(name, SENTENCE).terms)
    assert page.locator("#views").is_visible() == ("dmrsn" in page.inner_text("body").lower()) == with_head
    if with_head:
        first = read_canvas(page)
        page.get_by_role("button", name="The dmrsn head").click()
        page.locator("#words button", has_text="blue").hover()
        assert "attention" in page.text_content("#hint") and page.locator("#unscored-note").is_hidden()
        assert (read_canvas(page) != first).any()


@pytest.mark.parametrize("width", [390, 1280])
def test_short_query_outlines_its_box_and_is_drawn_once(width, color_scenes, page, start_server):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(start_server(load(color_scenes.train_with_head())))
    name = submit_search(page, "green square")[0]
    x1, y1, x2, y2 = color_scenes.boxes[name]["green"]
    image_bounds, box = (page.locator(f"#results {part}").first.bounding_box() for part in ("img", "rect + rect"))
    scale = image_bounds["width"] / IMAGE_SIZE[0]
    left, top = image_bounds["x"], image_bounds["y"] + (image_bounds["height"] - scale * IMAGE_SIZE[1]) / 2
    assert [box[key] for key in ("x", "y", "width", "height")] == pytest.approx(
        [left + scale * x1, top + scale * y1, scale * (x2 - x1), scale * (y2 - y1)], abs=3
    )
    open_first_result(page)
    assert page.locator("#words button").all_text_contents() == ["green square"]
    page.locator("#words button").click()
    assert find_highlighted_colors(page) == {"green": [x1, y1, x2, y2]} and page.locator("#unscored-note").is_hidden()
    assert "best region" in page.text_content("#terms") and "head" not in page.inner_text("#dialog")


def test_figure_shows_the_primary_map_first_and_omits_terms_without_weight(color_scenes):
    def render_svg(text, **settings):
        return render_explanation(
            load(color_scenes.train_with_head(), settings=settings).explain("2021/red-blue.png", text), "svg"
        ).decode()

    sentence_svg, keyword_svg, headless_svg = (
        render_svg(SENTENCE),
        render_svg("red square"),
        render_svg(SENTENCE, head_weight=0),
    )
    assert "(a) The similarity of each word, by region: not part of the score" in sentence_svg
    assert (
        "in the DMRSN head" in sentence_svg.partition("(b)")[2].partition("<")[0]
        and "(c) DMRSN: the routing weights" in sentence_svg
    )
    assert keyword_svg.count("<image") == 2 and ">red square<" in keyword_svg and "best region +" in keyword_svg
    assert "(b)" not in keyword_svg + headless_svg and "DMRSN" not in headless_svg


def test_negation_hint_adds_negatives_and_preserves_the_directory_filters(color_scenes, page, start_server):
    page.goto(start_server(load(color_scenes.store)))
    page.fill("#in", "202?")
    page.fill("#exclude", "2021")
    assert submit_search(page, "red, but no blue and without green")[0].startswith("2022/")
    page.locator("#negation-hint a", has_text="Search for “red” and demote “blue, green”").click()
    result_names = wait_for_names(page, "red ·")
    assert sorted(result_names[:3]) == ["2022/red-orange.png", "2022/red-purple.png", "2022/red-yellow.png"]
    assert "“blue” or “green” are not removed" in page.text_content("#status")
    assert page.locator("#results li", has_text="red-blue").locator(".negatives").text_content() == "May show blue"
    assert page.locator("#results li", has_text="red-blue").locator(".score").text_content() == "0%"
    assert (page.input_value("#not"), len(result_names)) == ("blue, green", 15) and page.locator(
        "#negation-hint"
    ).is_hidden()
    page.reload()
    assert wait_for_names(page, "red ·") == result_names and page.input_value("#exclude") == "2021"

    page.locator("#results li", has_text="red-orange").locator(".search-link").click()
    assert len(wait_for_names(page, "Images similar to 2022/red-orange")) == 14
    page.fill("#not", "orange")
    page.fill("#refine-text", "green")
    page.keyboard.press("Enter")
    assert wait_for_names(page, "Images similar to 2022/red-orange")[0] == "2022/red-green.png"
    open_first_result(page)
    page.locator("#words button").click()
    assert list(find_highlighted_colors(page)) == ["green"]


def test_overwritten_image_is_reloaded(color_scenes, page, start_server, tmp_path):
    for name, color in (("one.png", "red"), ("two.png", "blue")):
        draw_scene(tmp_path / "photos" / name, {color: get_cell_box(7)})
    page.goto(start_server(load(tmp_path / "photos", weights=color_scenes.weights)))
    assert submit_search(page, "red")[0] == "one.png"
    open_first_result(page)
    page.click("#close")
    wait_for_names(page, "red ·")
    draw_scene(tmp_path / "photos/one.png", {"green": get_cell_box(28)})
    assert submit_search(page, "green")[0] == "one.png"
    page.locator("#results img").first.evaluate("image => image.decode()")
    card = np.asarray(Image.open(io.BytesIO(page.locator("#results img").first.screenshot())).convert("RGB"))
    assert (np.abs(card.astype(int) - ImageColor.getrgb(COLORS["green"])).max(-1) < 16).sum() > 100
    open_first_result(page)
    page.locator("#words button").click()
    assert find_highlighted_colors(page) == {"green": get_cell_box(28)}


def test_similar_image_hit_opens_enlarged(color_scenes, page, start_server):
    page.goto(f"{start_server(load(color_scenes.store))}/?image=2021/red-blue.png&find=like")
    name = wait_for_names(page, "Images similar to")[0]
    page.locator("#results button").first.click()
    page.locator("#canvas").wait_for()
    assert (
        page.locator("#canvas").bounding_box()["width"] > 600
        and find_highlighted_colors(page) == color_scenes.boxes[name]
    )
    page.click("#like")
    assert name not in wait_for_names(page, f"Images similar to {name}")


def test_page_shows_an_error_while_the_directory_is_empty(color_scenes, page, start_server, tmp_path):
    image_directory = shutil.copytree(color_scenes.image_directory / "2021", tmp_path / "photos")
    page.goto(start_server(load(image_directory, weights=color_scenes.weights)))
    result_names, moved_directory = submit_search(page, "red"), image_directory.rename(tmp_path / "moved")
    image_directory.mkdir()
    page.reload()
    assert "no images" in page.locator("#status.error").text_content() and page.locator("#text").is_visible()
    page.click("h1 a")
    assert "no images" in page.text_content("#load-error")
    shutil.copytree(moved_directory, image_directory, dirs_exist_ok=True)
    assert submit_search(page, "red") == result_names and not page.locator("#load-error").count()
