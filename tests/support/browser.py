"""Headless Chromium."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any

DESKTOP_VIEWPORT = {"width": 1280, "height": 860}


@contextlib.contextmanager
def open_browser() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        raise RuntimeError("This needs Chromium: sudo apt-get install -y chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


def create_page(browser: Any, **options: Any) -> Any:
    """Return a page in a new context, which has its own storage and closes with the page."""
    return browser.new_page(**{"viewport": DESKTOP_VIEWPORT} | options)


@contextlib.contextmanager
def open_page(**options: Any) -> Iterator[Any]:
    with open_browser() as browser:
        yield create_page(browser, **options)
