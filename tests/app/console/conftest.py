import shutil

import pytest


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    playwright.expect.set_options(timeout=15_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that must end with no script error, no breach of the content policy and no request to another host."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    violations = []
    page.on("pageerror", lambda error: violations.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and violations.append(message.text))
    local_prefixes = ("http://127.0.0.1:", "blob:", "data:")
    page.on("request", lambda request: request.url.startswith(local_prefixes) or violations.append(request.url))
    yield page
    page.close()
    assert violations == []
