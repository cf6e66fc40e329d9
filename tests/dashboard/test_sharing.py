"""Tests of the cards for keys and requests, and of the cluster page with only an API key."""

import re
import time

import pytest

from tests.dashboard.conftest import (
    check_responsive_layout,
    get_button,
    open_as_admin,
    open_with_key,
    patch_cluster_status,
    read_clipboard,
)
from tests.support.browser import DESKTOP_VIEWPORT
from tests.support.client_helpers import build_chat_request, get_client

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def server(shared_harness, streaming_model):
    options = ("--context-size", 8192, "--parallel", 1, "--no-speculation")
    return shared_harness.start_coordinator(streaming_model, *options).wait_ready()


def add_key(server, name):
    return server.admin.post("/api/admin/keys", json={"name": name}).raise_for_status().json()["key"]


def send_chat(server, key, prompt="Hi", tokens=3, **options):
    request = build_chat_request(prompt, tokens, extra_body={"ignore_eos": True}, **options)
    return get_client(server, key).chat.completions.create(**request)


def submit_key_name(page, name):
    page.get_by_label("Whose key is it?").fill(name)
    page.keyboard.press("Enter")


def build_request_entry(id, phase, **fields):
    counts = dict.fromkeys(("prompt_tokens", "cached_tokens", "output_tokens"), 0)
    seconds = {"queue_seconds": 0.004, "prefill_seconds": 0, "decode_seconds": 0}
    unset = dict.fromkeys(("outcome", "prefilled_tokens", "predicted_seconds_left"))
    identity = {"id": id, "key": "ada", "model": "Qwen3-Coder-30B-A3B-Instruct-Q4_K_M", "started_at": time.time()}
    return identity | {"phase": phase} | counts | seconds | unset | fields


def test_key_lifecycle(server, page, expect):
    is_first = not server.admin.get("/api/admin/keys").json()["requires_key"]
    open_as_admin(page, server)
    get_button(page, "Add a key").click()
    dialog, row = page.locator("dialog"), page.locator(".key", has_text="guest")
    expect(dialog.get_by_text("every client needs a key")).to_have_count(int(is_first))
    submit_key_name(page, "not a name")
    expect(dialog.get_by_role("alert")).to_contain_text("1 to 64 letters")
    submit_key_name(page, "guest")
    get_button(dialog, "Copy").click()
    secret = read_clipboard(page)
    expect(dialog).to_contain_text(secret)
    check_responsive_layout(page, "key-added")
    usage = send_chat(server, secret).usage
    get_button(page, "Close").click()
    expect(row).to_contain_text(re.compile(f"1 request · last .*{usage.prompt_tokens} prompt, 0 cached, 3 output"))
    assert secret not in page.content() + page.evaluate("() => JSON.stringify([localStorage, sessionStorage])")
    assert get_button(page, "Revoke admin").count() == 0

    guest_tab = page.context.new_page()
    open_with_key(guest_tab, server, secret)
    expect(guest_tab.locator("#health")).to_contain_text("Healthy")
    get_button(page, "Revoke guest").click()
    get_button(dialog, "Revoke").click()
    expect(dialog).to_have_count(0)
    expect(row).to_have_count(0)
    expect(guest_tab.locator("#locked")).to_contain_text("no longer works")


def test_key_search(server, page, expect):
    usage = {"requests": 12_345, "prompt_tokens": 234_567_890, "cached_tokens": 198_765_432, "output_tokens": 4_560}
    entry = {"created_at": time.time(), "usage": usage | {"last_used_at": time.time()}}
    keys = [entry | {"name": f"continuous-integration-runner-in-the-server-room-{number}"} for number in range(1000)]
    page.route("**/api/admin/keys", lambda route: route.fulfill(json={"keys": keys, "requires_key": True}))
    open_as_admin(page, server)
    expect(page.locator("#keys")).to_contain_text("the other 950 keys")
    check_responsive_layout(page, "many-keys")
    page.get_by_label("Find a key").fill("ROOM-999")
    expect(page.locator(".key")).to_contain_text("235M prompt, 199M cached, 4.56K output")


def test_request_card_follows_request(server, page, expect):
    key = add_key(server, "streamer")
    open_as_admin(page, server)
    rows = page.locator(".request", has_text="streamer")
    prompt = "open sesame " * 10
    with send_chat(server, key, prompt, 7000, stream=True):
        expect(rows.locator(".pill")).to_have_text("decode")
    expect(rows.locator(".pill")).to_have_text("cancelled")
    usage = send_chat(server, key, prompt).usage
    expect(rows.locator(".pill")).to_have_text(["ok", "cancelled"])
    counts = (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, 3)
    expect(rows.first.locator("td")).to_have_text([*map(str, counts), *[re.compile(r"^[\d.]+ m?s$")] * 3])
    assert "sesame" not in page.content()


def test_busy_request_card_moves_no_button(server, phone, expect):
    requests = {"running": [], "recent": []}
    phone.route("**/api/requests", lambda route: route.fulfill(json=requests))
    open_as_admin(phone, server)
    expect(phone.locator("#requests")).to_contain_text("There is no recent request")
    expect(phone.locator(".gains")).to_be_visible()
    position = get_button(phone, "Add a key").bounding_box()
    prefill = {"prompt_tokens": 120_000, "cached_tokens": 24_000, "prefill_seconds": 130.2}
    requests["running"] = [
        build_request_entry(1, "loading", key="a-key-with-a-very-long-name@example.org", queue_seconds=12.3),
        build_request_entry(2, "prefill", **prefill, prefilled_tokens=60_000, predicted_seconds_left=216.0),
        *(build_request_entry(id, "queued") for id in range(3, 82)),
    ]
    requests["recent"] = [build_request_entry(0, "done", outcome="context_length_exceeded")]
    expect(phone.locator(".request").first.locator("td")).to_have_text(
        ["120,000", "24,000", "0", "4 ms", "2 min", "\N{EN DASH}", "50%, about 4 min left"]
    )
    expect(phone.locator("#requests")).to_contain_text(re.compile("1 running · 80 waiting.*60 more waiting"))
    expect(phone.locator(".request .bad")).to_have_text("context_length_exceeded")
    assert get_button(phone, "Add a key").bounding_box() == position
    assert phone.locator("#requests .scroller").evaluate("(element) => element.scrollWidth <= element.clientWidth")
    phone.set_viewport_size(DESKTOP_VIEWPORT)
    check_responsive_layout(phone, "requests")


def test_api_key_page_shows_only_its_own(shared_harness, server, page, expect):
    key = add_key(server, "viewer")
    for sender in (key, add_key(server, "other-person")):
        send_chat(server, sender)
    problem = {"problem": "Its engine crashed.", "problem_node": "main"}
    patch_cluster_status(page, lambda status: status["models"][0].update(problem))
    open_as_admin(page, server)
    expect(page.locator("#keys")).to_contain_text("other-person")
    expect(page.locator(".alarm .command")).to_contain_text("logs main")

    open_with_key(page, server, key)
    expect(page.locator("#requests h2")).to_have_text("This key's requests")
    expect(page.locator(".request .key-name")).to_have_text(["viewer"])
    expect(page.locator("#join")).to_contain_text("needs the admin key")
    expect(page.locator(".alarm")).to_contain_text("crashed")
    assert page.locator("#keys, #events, .command").count() == 0
    assert not [text for text in ("other-person", str(shared_harness.directory)) if text in page.content()]
    check_responsive_layout(page, "api-key")
    page.get_by_label("Admin key").fill(server.admin.headers["x-api-key"])
    page.keyboard.press("Enter")
    expect(page.locator("#keys, #events")).to_have_count(2)
