"""Playwright fixtures for tests in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("Debian's chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=CHROMIUM_OFFLINE_FLAGS)


@pytest.fixture
def page_factory(browser):
    """A function that opens a page in a new browser context, with its own cookies and storage.

    A JavaScript error, or a request to a host other than 127.0.0.1, fails the test.
    """
    errors, contexts = [], []

    def create_page(**options):
        contexts.append(context := browser.new_context(**options))
        context.on("weberror", lambda error: errors.append(error.error))
        context.on(
            "request",
            lambda request: (
                request.url.startswith(("http://127.0.0.1", "data:", "file:"))
                or errors.append(request.url)
            ),
        )
        return context.new_page()

    yield create_page
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def page(page_factory):
    return page_factory()
