"""Headless Chromium that can reach nothing but loopback and files.

The `page` fixture is a Playwright page: `page.goto(url)`, `page.click(selector)`, `page.evaluate(script)`,
`page.screenshot(path=...)`. `page.problems` lists its script errors, and `page.outside` the addresses
beyond this machine that it asked for and was refused.
"""

import shutil
from urllib.parse import urlsplit

import pytest

from tests.support.processes import PATIENCE

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    # Covers the browser's own requests, which no page route sees.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


def _is_outside(url):
    return urlsplit(url).hostname not in (None, "127.0.0.1", "localhost")


# Playwright runs an event loop on this thread while it lives, which would break tests of asyncio.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="run tests/backends/install")
    chromium = shutil.which("chromium") or pytest.skip("chromium is missing: run tests/backends/install")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=_FLAGS, timeout=PATIENCE * 1000)


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.problems, page.outside = [], []
    page.on("pageerror", lambda error: page.problems.append(str(error)))

    def refuse(route):
        page.outside.append(route.request.url)
        route.abort()

    context.route(_is_outside, refuse)
    yield page
    context.close()
