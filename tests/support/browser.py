"""Headless Chromium, which can connect only to loopback addresses."""

from contextlib import contextmanager
from itertools import product

import pytest

from tests.support.programs import require_program


# Playwright keeps an event loop running in the main thread, so it must stop before other modules run.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    chromium_path = require_program("chromium", "chromium-browser", "google-chrome")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=flags)


@contextmanager
def open_page(browser, **context_options):
    """Yield a page in a new profile. A script error or a violation of the content security policy fails the test."""
    errors = []
    with browser.new_context(viewport={"width": 1200, "height": 900}, **context_options) as context:
        context.on("weberror", lambda web_error: errors.append(web_error.error.message))
        context.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield context.new_page()
    assert errors == []


@pytest.fixture
def page(browser):
    with open_page(browser) as page:
        yield page


def assert_accessible(page, schemes=("light", "dark"), widths=(320, 1200)):
    """Assert that axe finds no violation and that the page fits the viewport, in each of `schemes` and `widths`."""
    from axe_playwright_python.sync_playwright import Axe

    for scheme, width in product(schemes, widths):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        axe_results = Axe().run(page)
        assert axe_results.violations_count == 0, f"{scheme} at {width} px: {axe_results.generate_report()}"
        assert page.evaluate("document.documentElement.scrollWidth") == width
        # Text that wraps in a very narrow box causes no overflow, so it needs a separate check.
        narrow_text_script = """[...document.querySelectorAll("main :is(a, time, code, p, h3)")].filter(element => {
            const box = element.getBoundingClientRect();
            return box.width < 40 && box.height > 60;
        }).map(element => element.textContent)"""
        assert page.evaluate(narrow_text_script) == []
        overlap_script = """[...document.querySelectorAll(".badge:has(+ *)")].filter(badge => {
            const [box, next] = [badge, badge.nextElementSibling].map(element => element.getBoundingClientRect());
            return box.right > next.left && box.bottom > next.top;
        }).map(badge => badge.textContent)"""
        assert page.evaluate(overlap_script) == []
