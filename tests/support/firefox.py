"""Headless Firefox, driven by WebDriver BiDi. Playwright needs commands that Firefox ESR does not have."""

import itertools
import json
import os
import subprocess
from contextlib import suppress

import pytest

from tests.support.polling import wait_until
from tests.support.programs import require_program

_COMMAND_TIMEOUT_SECONDS = 90
# No name resolution, so only loopback addresses are reachable, and no telemetry or background requests.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.safebrowsing.downloads.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "toolkit.telemetry.enabled": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


class FirefoxTab:
    """Clicks and keys are real input events. An element is named by a CSS selector."""

    def __init__(self, connection, download_directory):
        self.download_directory = download_directory
        self.script_errors = []
        self._connection, self._command_ids = connection, itertools.count()
        self._send_command("session.new", capabilities={})
        self._send_command("session.subscribe", events=["log.entryAdded"])
        self._context = self._send_command("browsingContext.create", type="tab")["context"]

    def open_url(self, url):
        self._send_command("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def get_text(self, selector):
        return self._evaluate_script(selector, "element?.innerText ?? ''")["value"]

    def wait_for_text(self, selector, expected_text):
        wait_until(lambda: expected_text in self.get_text(selector), poll_interval_seconds=0.2)

    def click_element(self, selector):
        script = "element?.checkVisibility() ? (element.scrollIntoView({block: 'center'}), element) : null"
        element_id = wait_until(
            lambda: self._evaluate_script(selector, script).get("sharedId"), poll_interval_seconds=0.2
        )
        move = {
            "type": "pointerMove",
            "x": 0,
            "y": 0,
            "origin": {"type": "element", "element": {"sharedId": element_id}},
        }
        self._send_actions("pointer", [move, *({"type": name, "button": 0} for name in ("pointerDown", "pointerUp"))])

    def send_keys(self, selector, text):
        self.click_element(selector)
        self._send_actions("key", [{"type": name, "value": key} for key in text for name in ("keyDown", "keyUp")])

    def wait_for_download(self, name_pattern):
        """Return the content of the file that matches `name_pattern`, which is empty until it is complete."""
        directory = self.download_directory
        return wait_until(lambda: next((path.read_bytes() for path in directory.glob(name_pattern)), None))

    def _evaluate_script(self, selector, expression):
        expression = f"(element => {expression})(document.querySelector({json.dumps(selector)}))"
        target = {"context": self._context}
        return self._send_command("script.evaluate", expression=expression, target=target, awaitPromise=False)["result"]

    def _send_actions(self, source_type, actions):
        source = {"type": source_type, "id": source_type, "actions": actions}
        self._send_command("input.performActions", context=self._context, actions=[source])

    def _send_command(self, method, **parameters):
        command_id = next(self._command_ids)
        self._connection.send(json.dumps({"id": command_id, "method": method, "params": parameters}))
        while (message := json.loads(self._connection.recv(_COMMAND_TIMEOUT_SECONDS))).get("id") != command_id:
            if message["params"]["type"] == "javascript" and message["params"]["level"] == "error":
                self.script_errors.append(message["params"]["text"])
        assert message["type"] == "success", f"{method} failed: {message}"
        return message["result"]


@pytest.fixture
def firefox_tab(tmp_path):
    """A tab in a new profile. A script error fails the test."""
    from websockets.sync.client import connect

    profile_directory, download_directory = tmp_path / "profile", tmp_path / "downloads"
    for directory in (profile_directory, download_directory):
        directory.mkdir()
    preferences = _PREFERENCES | {"browser.download.dir": str(download_directory)}
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()]
    (profile_directory / "user.js").write_text("".join(lines))

    def read_server_port():
        with suppress(FileNotFoundError, ValueError):
            return json.loads((profile_directory / "WebDriverBiDiServer.json").read_text())["ws_port"]

    options = ["--headless", "--no-remote", "--profile", profile_directory, "--remote-debugging-port", "0"]
    environment = os.environ | {"HOME": str(tmp_path), "MOZ_CRASHREPORTER_DISABLE": "1"}
    with subprocess.Popen([require_program("firefox-esr", "firefox"), *options], env=environment) as process:
        try:
            with connect(f"ws://127.0.0.1:{wait_until(read_server_port)}/session", proxy=None) as connection:
                tab = FirefoxTab(connection, download_directory)
                yield tab
        finally:
            process.terminate()
    assert tab.script_errors == []
