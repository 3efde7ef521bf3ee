import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import require

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright keeps an event loop running in this thread."""
    require("chromium")
    # No name resolves, so neither the page nor the browser can reach beyond loopback.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """Any error in a script, or breach of the content security policy, fails the test."""
    faults = []

    def note(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context() as context:
        page = context.new_page()
        page.on("console", note)
        page.on("pageerror", faults.append)
        yield page
    assert faults == []
