"""The page in headless Firefox. Playwright cannot drive an unpatched ESR build, so this uses WebDriver BiDi."""

import json
import re
import shutil
import subprocess

import pytest
from websockets.sync.client import connect

TAB, ENTER, ESCAPE = "\ue004", "\ue007", "\ue00c"
TIMEOUT_SECONDS = 120


class Firefox:
    def __init__(self, connection):
        self.connection = connection
        self.send_command("session.new", capabilities={})
        self.context = self.send_command("browsingContext.create", type="tab")["context"]

    def send_command(self, method, **params):
        self.connection.send(json.dumps({"id": 0, "method": method, "params": params}))
        response = json.loads(self.connection.recv(TIMEOUT_SECONDS))
        assert response["type"] == "success", response
        return response["result"]

    def wait_until(self, expression):
        """Return the value of the JavaScript `expression` as soon as it is truthy."""
        script = f"""(async () => {{
            const $ = (selector) => document.querySelector(selector);
            const getTexts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.textContent);
            while (!({expression})) await new Promise((resolve) => setTimeout(resolve, 20));
            return JSON.stringify({expression});
        }})()"""
        result = self.send_command(
            "script.evaluate", expression=script, target={"context": self.context}, awaitPromise=True
        )
        assert result["type"] == "success", result
        return json.loads(result["result"]["value"])

    def press_keys(self, keys):
        actions = [{"type": event, "value": key} for key in keys for event in ("keyDown", "keyUp")]
        self.send_command(
            "input.performActions", context=self.context, actions=[{"type": "key", "id": "keys", "actions": actions}]
        )


@pytest.fixture
def firefox(tmp_path):
    if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("no firefox on PATH")
    command = [path, "--headless", "--profile", tmp_path, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"ws://\S+", line)))
            with connect(f"{url}/session", proxy=None, open_timeout=TIMEOUT_SECONDS) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()


def test_search_and_explain_by_keyboard_in_firefox(firefox, server_url, served_run, run_cli_json):
    expected = [hit["image"] for hit in run_cli_json("search", served_run, "a red triangle", "--top", 24)]
    firefox.send_command("browsingContext.navigate", context=firefox.context, url=server_url, wait="complete")
    firefox.wait_until("document.activeElement.id === 'text'")
    firefox.press_keys("a red triangle" + ENTER)
    assert firefox.wait_until("$('#results li') && getTexts('#results .name')") == expected
    for _ in range(10):
        if firefox.wait_until("document.activeElement.className || 'none'") != "card-button":
            firefox.press_keys(TAB)
    firefox.press_keys(ENTER)
    assert firefox.wait_until("$('#words button') && getTexts('#words button')") == ["a", "red", "triangle"]
    initial_pixels = firefox.wait_until("$('#canvas').toDataURL()")
    firefox.press_keys(TAB)
    assert firefox.wait_until("getTexts('#words [aria-pressed=true]')") == ["a"]
    assert firefox.wait_until("$('#canvas').toDataURL()") != initial_pixels
    firefox.press_keys(ESCAPE)
    focused_name = "document.activeElement.querySelector('.name').textContent"
    assert firefox.wait_until(f"!location.search.includes('why') && {focused_name}") == expected[0]
    firefox.press_keys(TAB + ENTER)
    firefox.wait_until("$('#modes [aria-current]') === document.activeElement")
    assert firefox.wait_until("document.title").startswith(f"Images similar to {expected[0]}")
