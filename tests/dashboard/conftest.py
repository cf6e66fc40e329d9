"""Fixtures that test the dashboard in headless Chromium. Set SCREENSHOTS to a directory to save screenshots."""

import contextlib
import os

import pytest

from tests.support.browser import DESKTOP_VIEWPORT, open_browser

PHONE_VIEWPORT = {"width": 375, "height": 667}


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@contextlib.contextmanager
def open_monitored_page(browser, **options):
    """Yield a page, and fail the test if a script throws, a native dialog opens or a request goes to another host."""
    with browser.new_context(permissions=["clipboard-read"], **{"viewport": DESKTOP_VIEWPORT} | options) as context:
        context.set_default_timeout(60_000)
        violations = []
        context.on("weberror", lambda event: violations.append(event.error))
        context.on("dialog", lambda dialog: violations.append(dialog.message))
        context.on(
            "request",
            lambda request: request.url.startswith(("http://127.0.0.1", "data:")) or violations.append(request.url),
        )
        yield context.new_page()
    assert not violations


@pytest.fixture
def page(browser):
    with open_monitored_page(browser) as page:
        yield page


@pytest.fixture
def phone(browser):
    with open_monitored_page(browser, viewport=PHONE_VIEWPORT, is_mobile=True, has_touch=True) as page:
        yield page


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


def open_with_key(page, server, key):
    page.goto(f"{server.url}/#key={key}")


def open_as_admin(page, server):
    open_with_key(page, server, server.admin.headers["x-api-key"])


def patch_cluster_status(page, modify_status):
    """Pass each status that the page polls through `modify_status`, which changes it in place."""
    from playwright.sync_api import Error

    def fulfill_request(route):
        with contextlib.suppress(Error):  # the page may close during the request
            modify_status(status := route.fetch().json())
            route.fulfill(json=status)

    page.route("**/api/cluster", fulfill_request)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def read_clipboard(page):
    return page.evaluate("() => navigator.clipboard.readText()")


def save_screenshot(page, name):
    if directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{directory}/{name}.png", full_page=True)


def check_responsive_layout(page, name):
    """Assert that nothing overflows horizontally and no map labels overlap, at phone and desktop sizes."""
    desktop = page.viewport_size
    for screen, size in (("phone", PHONE_VIEWPORT), ("desktop", desktop)):
        page.set_viewport_size(size)
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            save_screenshot(page, f"{name}-{screen}-{scheme}")
        assert page.evaluate("() => document.documentElement.scrollWidth") <= size["width"]
        assert page.locator(".shard-label").evaluate_all(
            "(nodes) => nodes.every((node) => node.scrollWidth <= node.clientWidth)"
        )
        boxes = page.locator("#map text").evaluate_all("(nodes) => nodes.map((node) => node.getBoundingClientRect())")
        for index, a in enumerate(boxes):
            for b in boxes[:index]:
                assert (
                    a["right"] <= b["left"]
                    or b["right"] <= a["left"]
                    or a["bottom"] <= b["top"]
                    or b["bottom"] <= a["top"]
                )
