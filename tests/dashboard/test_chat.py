"""Tests of the chat page. A grammar in each model's YAML forces a real model to generate the expected text."""

import json
import re

import pytest

from tests.dashboard.conftest import (
    PHONE_VIEWPORT,
    check_responsive_layout,
    get_button,
    read_clipboard,
    save_screenshot,
)
from tests.support.media_models import fetch_llama_source
from tests.support.oracle import register_model

pytestmark = pytest.mark.full

COMPLETIONS_URL = "**/v1/chat/completions"
TRUNCATE_LABEL = "Leave out the oldest messages and retry"
CODE = 'if a < b:\n    print("<b>&amp;</b>")'
MARKDOWN = (
    f"Some **bold** text.\n\n1. one\n2. two\n\n   ```sh\n   ls\n   ```\n\n```python\n{CODE}\n```\n\n|a|b|\n|-|-|\n|1|2|"
)
HTML_INJECTION = (
    "<script>alert(1)</script> <img src=x onerror=alert(2)>\n\n<div class=code><button>x</button></div>\n\n"
    "![pic](http://example.invalid/a.png) [go](javascript:alert(3)) [here](/api/join) [site](https://example.invalid)"
)


@pytest.fixture(scope="module")
def server(shared_harness, model):
    for name, text in (("markdown", MARKDOWN), ("hostile", HTML_INJECTION), ("brief", "Yes.")):
        register_model(shared_harness, name, model, context_size=512, grammar=f"root ::= {json.dumps(text)}")
    register_model(shared_harness, "long", model, context_size=8192, grammar='root ::= "Line.\\n\\n" root')
    template = (fetch_llama_source() / "models" / "templates" / "Qwen-QwQ-32B.jinja").read_text()
    reasoning_config = {"parameters": {"model": str(model), "max_tokens": 20}, "context_size": 512}
    register_model(shared_harness, "thinks", model, chat_template=template, **reasoning_config)
    return shared_harness.start_coordinator("--no-speculation").wait_ready()


def open_chat(page, server, model):
    page.goto(f"{server.url}/#chat")
    page.get_by_label("Model").select_option(model)


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    get_button(page, "Send").click()


def ask_question(page, expect, text):
    """Send `text`, wait for its response to end, and return the contents of the request's messages."""
    with page.expect_request(COMPLETIONS_URL) as request:
        send_message(page, text)
    expect(page.locator(".user").last).to_have_text(text)
    expect(get_button(page, "Retry")).to_be_visible()
    return [message["content"] for message in request.value.post_data_json["messages"]]


def hold_completions(page):
    """Leave the page's chat requests pending, and return the list that receives their routes."""
    routes = []
    page.route(COMPLETIONS_URL, lambda route: routes.append(route))
    return routes


def test_markdown_rendering(server, page, expect):
    open_chat(page, server, "markdown")
    page.get_by_label("Message").fill("first\n    second")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("third")
    page.keyboard.press("Enter")
    response = page.locator(".assistant")
    expect(response.locator(".message-footer")).to_contain_text(re.compile(r"markdown · \d+ tokens · [\d.]+ tokens/s"))
    assert page.locator(".user").inner_text() == "first\n    second\nthird"
    assert [response.locator(tag).count() for tag in ("strong", "ol li", "pre", "td")] == [1, 2, 2, 2]
    for index, code in enumerate(("ls", CODE)):
        response.locator(".code button").nth(index).click()
        assert read_clipboard(page) == code
    check_responsive_layout(page, "chat")


def test_model_output_is_sanitized(server, page, expect):
    open_chat(page, server, "hostile")
    send_message(page, "<img src=x onerror=alert(0)>")
    expect(get_button(page, "Retry")).to_be_visible()
    response = page.locator(".markdown")
    expect(response).to_contain_text("<script>alert(1)</script> <img src=x onerror=alert(2)>")
    assert page.locator("#transcript img, #transcript script, .markdown button").count() == 0
    links = response.locator("a[href]").evaluate_all("(nodes) => nodes.map((link) => [link.href, link.rel])")
    assert links == [
        [url, "noopener noreferrer"] for url in ("http://example.invalid/a.png", "https://example.invalid/")
    ]


def test_truncated_reasoning_is_shown(server, page, expect):
    open_chat(page, server, "thinks")
    send_message(page, "Explain the history of Rome at length.")
    expect(page.locator(".assistant .pill")).to_contain_text("Cut off")
    reasoning = page.locator(".thinking .markdown")
    expect(reasoning).to_contain_text(re.compile(r"\w+ \w+"))
    expect(reasoning).to_be_visible()
    page.get_by_text("Thinking", exact=True).click()
    expect(reasoning).to_be_hidden()


def test_full_context_recovery(server, page, expect):
    open_chat(page, server, "brief")
    for turn in range(2):
        send_message(page, f"Turn {turn}:" + " word" * 200)
        expect(page.locator(".message-footer", has_text="tokens/s")).to_have_count(turn + 1)
    send_message(page, "Turn 2:" + " word" * 200)
    expect(page.get_by_role("alert")).to_contain_text("context is full")
    save_screenshot(page, "chat-full")
    get_button(page, TRUNCATE_LABEL).click()
    expect(page.locator(".message-footer", has_text="tokens/s")).to_have_count(3)
    expect(page.locator(".left-out")).to_have_count(2)
    get_button(page, "New chat").click()
    expect(page.locator("#transcript article")).to_have_count(0)
    page.get_by_role("button", name=re.compile("^Turn 0")).click()
    expect(page.locator("#transcript article")).to_have_count(6)


def test_input_survives_interruptions(server, page, expect):
    open_chat(page, server, "long")
    input_box, responses = page.get_by_label("Message"), page.locator(".assistant")
    input_box.fill("Go on.")
    get_button(page, "Send").dblclick(force=True)
    expect(responses).to_contain_text("Line.")
    input_box.fill("Typed meanwhile")
    input_box.press("Enter")
    line_count = responses.locator("p").count()
    expect(responses.locator("p").nth(line_count + 2)).to_be_attached()
    get_button(page, "Stop").click()
    expect(responses.locator(".pill")).to_have_text("Stopped")
    get_button(page, "Retry").click()
    expect(responses.locator(".pill")).to_have_count(0)
    expect(responses).to_contain_text("Line.")
    page.reload()
    expect(responses).to_contain_text(re.compile("Line.*Cut off", re.DOTALL))
    expect(input_box).to_have_value("Typed meanwhile")

    page.context.set_offline(True)
    input_box.press("Enter")
    expect(responses.last).to_contain_text("The coordinator did not answer")
    page.context.set_offline(False)
    page.reload()
    get_button(page, "Edit my message").click()
    expect(input_box).to_have_value("Typed meanwhile")


def test_phone_scrolling_while_streaming(server, phone, expect):
    open_chat(phone, server, "long")
    send_message(phone, "Go on.")
    transcript, lines = phone.locator("#transcript"), phone.locator(".assistant p")
    expect(lines.nth(25)).to_be_attached()
    expect(phone.locator(".message-footer")).to_be_in_viewport()
    transcript.evaluate("(element) => (element.scrollTop = 30)")
    expect(lines.nth(lines.count() + 5)).to_be_attached()
    assert transcript.evaluate("(element) => element.scrollTop") == 30
    assert transcript.bounding_box()["height"] > PHONE_VIEWPORT["height"] * 0.55
    expect(get_button(phone, "Stop")).to_be_in_viewport(ratio=1)
    save_screenshot(phone, "chat-answering-phone")
    get_button(phone, "Stop").tap()
    expect(phone.locator(".assistant .pill")).to_have_text("Stopped")


def test_refused_message_is_not_sent_again(server, page, expect):
    open_chat(page, server, "brief")
    ask_question(page, expect, "First")
    ask_question(page, expect, "Long:" + " word" * 600)
    expect(page.get_by_role("alert")).to_contain_text("This message alone is longer")
    assert get_button(page, TRUNCATE_LABEL).count() == 0
    assert ask_question(page, expect, "Hi") == ["First", "Yes.", "Hi"]
    expect(page.locator(".assistant").last).to_contain_text("Yes.")
    check_responsive_layout(page, "chat-refused")


def test_truncation_continues_until_prompt_fits(server, page, expect):
    open_chat(page, server, "brief")
    for text in ("One", "Two", "Three:" + " word" * 300, "Four", "Five:" + " word" * 300):
        ask_question(page, expect, text)
    page.route(COMPLETIONS_URL, lambda route: route.abort(), times=1)
    get_button(page, TRUNCATE_LABEL).click()
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    assert page.locator(".left-out").count() == 0
    get_button(page, "Retry").click()
    get_button(page, TRUNCATE_LABEL).click()
    expect(page.locator(".assistant").last).to_contain_text("Yes.")
    expect(page.locator(".user.left-out")).to_have_count(3)


def test_token_limit_offers_no_truncation(server, page, expect):
    open_chat(page, server, "brief")
    ask_question(page, expect, "First")
    page.get_by_label("Model").select_option("thinks")
    ask_question(page, expect, "Explain the history of Rome at length.")
    expect(page.locator(".assistant .pill")).to_contain_text("Cut off")
    assert get_button(page, TRUNCATE_LABEL).count() == 0


def test_stopped_question_is_not_sent_again(server, page, expect):
    open_chat(page, server, "brief")
    hold_completions(page)
    send_message(page, "Abandoned")
    get_button(page, "Stop").click()
    expect(page.locator(".assistant .pill")).to_have_text("Stopped")
    page.unroute(COMPLETIONS_URL)
    assert ask_question(page, expect, "Another") == ["Another"]


def test_double_click_edits_one_turn(server, page, expect):
    open_chat(page, server, "brief")
    for number in range(8):  # the transcript overflows, so the previous turn's button moves under the pointer
        ask_question(page, expect, f"Question {number}")
    get_button(page, "Edit my message").dblclick(delay=100)
    expect(page.get_by_label("Message")).to_have_value("Question 7")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator(".user")).to_have_count(7)
    check_responsive_layout(page, "chat-editing")
    get_button(page, "Undo edit").click()
    expect(page.locator(".assistant", has_text="Yes.")).to_have_count(8)
    expect(page.get_by_label("Message")).to_have_value("")
    get_button(page, "Edit my message").click()
    assert ask_question(page, expect, "Edited")[-3:] == ["Question 6", "Yes.", "Edited"]


def test_retry_keeps_earlier_answer(server, page, expect):
    open_chat(page, server, "brief")
    ask_question(page, expect, "First")
    page.route(COMPLETIONS_URL, lambda route: route.abort(), times=1)
    get_button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    page.reload()
    expect(page.locator(".assistant")).to_contain_text("Yes.")
    assert ask_question(page, expect, "Second") == ["First", "Yes.", "Second"]

    partial_stream = 'data: {"choices": [{"delta": {"content": "Perhaps"}}]}\n\n'
    page.route(COMPLETIONS_URL, lambda route: route.fulfill(body=partial_stream), times=1)
    get_button(page, "Retry").click()
    expect(page.locator(".assistant").last).to_contain_text(re.compile("Perhaps.*was lost.*Failed", re.DOTALL))
    page.get_by_text("1 earlier answer").click()
    expect(page.locator(".earlier-answers .markdown")).to_have_text("Yes.", use_inner_text=True)
    check_responsive_layout(page, "chat-retried")


def test_two_tabs_keep_all_messages(server, page, expect):
    open_chat(page, server, "brief")
    ask_question(page, expect, "Shared")
    other_tab = page.context.new_page()
    open_chat(other_tab, server, "brief")
    routes = hold_completions(page)
    send_message(page, "From the first tab")
    expect(other_tab.locator(".user")).to_have_count(2)
    ask_question(other_tab, expect, "From the second tab")
    routes[0].continue_()
    for tab in (page, other_tab):
        expect(tab.locator(".message-footer", has_text="tokens/s")).to_have_count(3)

    get_button(other_tab, "New chat").click()
    assert ask_question(other_tab, expect, "Separate") == ["Separate"]
    for tab, questions in ((page, ["Shared", "From the first tab", "From the second tab"]), (other_tab, ["Separate"])):
        tab.reload()
        expect(tab.locator(".user")).to_have_text(questions)


def test_release_0_2_chat_opens(server, page, expect):
    answer = {"role": "assistant", "model": "brief", "content": "Old answer", "thinking": "", "end": "stop"}
    messages = [
        {"role": "user", "content": "Left out", "isLeftOut": True},
        answer | {"isLeftOut": True},
        {"role": "user", "content": "Kept"},
        answer | {"speed": 12.5, "tokens": 3},
        {"role": "user", "content": "Unfinished"},
        {"role": "assistant", "model": "brief", "content": "Half", "thinking": "Hmm"},
    ]
    replaced = [{"role": "user", "content": "<b>Replaced</b>"}, answer]
    page.goto(f"{server.url}/healthz")
    chat = {"messages": messages, "draft": "Unsent", "model": "brief", "replaced": replaced}
    page.evaluate("(chat) => localStorage.setItem('chat', JSON.stringify(chat))", chat)
    page.goto(f"{server.url}/#chat")
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    page.reload()
    expect(page.locator(".left-out")).to_have_count(2)
    expect(page.locator(".assistant").nth(1)).to_contain_text("brief · 3 tokens · 12.5 tokens/s")
    expect(page.locator(".assistant").last).to_contain_text(re.compile("Half.*Cut off", re.DOTALL))
    assert ask_question(page, expect, "New") == ["Kept", "Old answer", "Unfinished", "Half", "New"]

    get_button(page, "New chat").click()
    for label in ("Delete: <b>Replaced</b>", "Undo: <b>Replaced</b>", "Delete: Left out"):
        get_button(page, label).click()
    check_responsive_layout(page, "chat-list")
    assert "Unfinished" not in page.evaluate("() => JSON.stringify(localStorage)")
    page.reload()
    get_button(page, "<b>Replaced</b>").click()
    expect(page.locator(".assistant")).to_contain_text("Old answer")


def test_phone_input_grows_with_wrapped_text(server, phone, expect):
    open_chat(phone, server, "brief")
    input_box = phone.get_by_label("Message")
    input_box.fill("word " * 40)
    phone.wait_for_function("(box) => box.scrollHeight <= box.clientHeight", arg=input_box.element_handle())
    save_screenshot(phone, "chat-typing-phone")
    input_box.fill("word " * 400)
    expect(get_button(phone, "Send")).to_be_in_viewport(ratio=1)
    assert phone.locator("#transcript").bounding_box()["height"] > PHONE_VIEWPORT["height"] * 0.35


def test_sideways_phone_shows_transcript(server, phone, expect):
    open_chat(phone, server, "brief")
    for text in ("First", "Second", "Third"):
        ask_question(phone, expect, text)
    phone.set_viewport_size({"width": PHONE_VIEWPORT["height"], "height": PHONE_VIEWPORT["width"]})
    expect(get_button(phone, "Retry")).to_be_in_viewport()
    save_screenshot(phone, "chat-sideways-phone")
    assert phone.locator("#transcript").bounding_box()["height"] > PHONE_VIEWPORT["width"] * 0.6
    expect(get_button(phone, "Send")).to_be_in_viewport(ratio=1)


def test_phone_input_has_focus_after_stop_and_edit(server, phone, expect):
    open_chat(phone, server, "brief")
    hold_completions(phone)
    send_message(phone, "First")
    for label in ("Stop", "Edit my message"):
        phone.get_by_label("Message").blur()
        get_button(phone, label).tap()
        expect(phone.get_by_label("Message")).to_be_focused()
