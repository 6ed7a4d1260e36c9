"""Actions on the search page, for the browser tests."""

READ_CANVAS_SCRIPT = "document.getElementById('canvas').toDataURL()"


def wait_until(page, condition):
    page.wait_for_function(f"() => {condition}")


def wait_for_names(page, title):
    """Wait until the page whose title starts with `title` has results, and return their names."""
    wait_until(page, f"document.title.startsWith({title!r}) && document.querySelector('#results[aria-busy=false] li')")
    return page.locator("#results .name").all_text_contents()


def submit_search(page, text):
    page.fill("#text", text)
    page.keyboard.press("Enter")
    return wait_for_names(page, text[:40])


def open_first_result(page):
    page.locator("#results button").first.click()
    page.locator("#words button").last.wait_for()


def drop_file(page, path):
    page.evaluate(
        """([name, bytes]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
        }""",
        [path.name, list(path.read_bytes())],
    )


def get_visible_text(page, selector):
    """Return the text of the element at `selector`, and assert that it is on the screen and not covered."""
    is_topmost_script = """element => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    assert page.locator(selector).evaluate(is_topmost_script)
    return page.text_content(selector)
