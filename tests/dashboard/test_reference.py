"""Tests of the API reference, on a coordinator that needs a key and has two models."""

import re

import pytest

from tests.dashboard.conftest import get_button, open_as_admin, save_screenshot
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS
from tests.support.oracle import register_model

pytestmark = pytest.mark.full

KEY = "the-key-for-this-test"


@pytest.fixture(scope="module")
def server(shared_harness, tiny_model):
    for name in ("first-model", "second-model"):
        register_model(shared_harness, name, tiny_model)
    return shared_harness.start_coordinator("--api-key", KEY, *SMALL_CONTEXT_FLAGS).wait_ready()


def open_operation(page, path):
    operation = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-method").click()
    return operation


def execute_example(operation):
    """Run the example of `operation`, and return the element that shows the response's status."""
    get_button(operation, "Try it out").click()
    get_button(operation, "Execute").click()
    return operation.locator(".live-responses-table .response .response-col_status")


def test_examples_use_dashboard_key(server, page, expect):
    open_as_admin(page, server)
    page.get_by_role("link", name="API", exact=True).click()
    for path in ("/v1/chat/completions", "/v1/models/{model}"):
        expect(execute_example(open_operation(page, path))).to_have_text("200")
    expect(page.locator(".responses-wrapper").first).to_contain_text("finish_reason")
    expect(page.locator(".opblock", has_text="/backend")).to_contain_text("Unload a model")


def test_examples_name_a_model_after_authorize(server, page, expect):
    page.goto(f"{server.url}/docs")
    operation = open_operation(page, "/v1/chat/completions")
    expect(execute_example(operation)).to_have_text("401")
    assert "first-model" not in page.content()
    get_button(page, "Authorize").click()
    page.locator(".modal-ux input").fill(KEY)
    page.keyboard.press("Enter")
    expect(operation).to_contain_text('"model": "first-model"')
    expect(execute_example(operation)).to_have_text("200")
    save_screenshot(page, "reference")


def test_schema_references_resolve(server):
    response = server.http.get("/openapi.json")
    names = set(re.findall(r"#/components/schemas/(\w+)", response.text))
    assert {"KeyRequest", "KeyList", "NewKey", "KeyReference", "RequestList"} <= names
    assert names <= response.json()["components"]["schemas"].keys()
