import shutil

import pytest

from models.report.browser import Browser
from tiny_models import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A bias-free Llama with one token for each byte. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("Llama", folder)
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH, so the page is NOT tested in a browser")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result's page, or any HTML. After the test, it must have raised no error and fetched nothing."""
    path = tmp_path / "page.html"

    def open_page(content, **options):
        if isinstance(content, str):
            path.write_text(f"<meta charset='utf-8'>{content}", encoding="utf-8")
        else:
            content.save_html(path, **options)
        browser.open(path)
        return browser

    yield open_page
    browser.resize(1100, 900)
    browser.theme("light")
    browser.value("new Promise(requestAnimationFrame)")
    assert browser.reported("Runtime.exceptionThrown") == browser.reported("Log.entryAdded") == []
    fetched = {sent["request"]["url"] for sent in browser.reported("Network.requestWillBeSent")}
    assert {url for url in fetched if not url.startswith("data:")} <= {path.as_uri()}
