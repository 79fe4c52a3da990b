import shutil
import threading
from contextlib import contextmanager

import pytest
from page_layout import LAPTOP
from playwright.sync_api import sync_playwright

from menobit.report.workbench.layers import LayerAnalyzer
from menobit.report.workbench.server import create_server

_OFFLINE_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextmanager
def _run_server(analyzer):
    with create_server(analyzer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.port}"
        server.shutdown()


@pytest.fixture(scope="session")
def server_url():
    with _run_server(None) as url:
        yield url


@pytest.fixture(scope="session")
def serve_model():
    return lambda model: _run_server(LayerAnalyzer(model))


@pytest.fixture(scope="package")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    assert executable, "These tests need chromium or google-chrome on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS)


@pytest.fixture(scope="package")
def page_errors():
    """Script errors, and requests to non-local URLs."""
    return []


@pytest.fixture(scope="package")
def shared_page(browser, page_errors):
    page, record_error = browser.new_page(), page_errors.append
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: record_error(error))
    page.on("console", lambda message: message.type == "error" and record_error(message.text))
    local = ("http://127.0.0.1:", "file:", "data:")
    page.on("request", lambda request: request.url.startswith(local) or record_error(request.url))
    return page


@pytest.fixture
def page(shared_page, page_errors):
    """The shared page, in a laptop's viewport. Any of `page_errors` fails the test."""
    page_errors.clear()
    shared_page.set_viewport_size(LAPTOP)
    shared_page.emulate_media(color_scheme="light")
    yield shared_page
    assert not page_errors
