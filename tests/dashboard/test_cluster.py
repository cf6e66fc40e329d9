"""Tests that the cluster page shows the current state, and that its actions and suggested commands work."""

import os
import pty
import re
import select
import shlex
import subprocess
import sys

import pytest

from tests.dashboard.conftest import (
    PHONE_VIEWPORT,
    check_responsive_layout,
    get_button,
    open_as_admin,
    patch_cluster_status,
    read_clipboard,
    save_screenshot,
)
from tests.support import tiny_models
from tests.support.client_helpers import (
    SMALL_CONTEXT_FLAGS,
    build_chat_request,
    complete_chat,
    complete_reference_chat,
    get_client,
    start_long_stream,
)
from tests.support.fake_hub import open_hub
from tests.support.harness import ManagedProcess, allocate_port, wait_until
from tests.support.oracle import register_model

pytestmark = pytest.mark.full

KEY = "the-key-for-this-test"
MARKUP = "<img src=x onerror=alert(1)>"


def run_in_shell(harness, command, **env):
    """Run `command` in another working directory, without the coordinator's options, and return its output."""
    env = harness.env | {"PYTHONPATH": os.getcwd()} | env
    return subprocess.run(command, shell=True, cwd="/", env=env, capture_output=True, text=True, check=True).stdout


def test_join_command_follows_restart(harness, page, expect):
    server = harness.start_coordinator().wait_ready()
    page.goto(server.url)
    token = run_in_shell(harness, page.locator("#join .command code").inner_text()).strip()
    check_responsive_layout(page, "1-node")
    open_as_admin(page, server)
    expect(page.locator("#join .command code")).to_have_text(f"localai-worker start --token {token}")
    assert "key=" not in page.url
    page.locator("#join").get_by_role("button", name="Copy").click()
    argv = [sys.executable, "-m", "worker.cli", *shlex.split(read_clipboard(page))[1:], "--name", "new"]
    harness.spawn(
        ManagedProcess, "new", [*argv, "--data-dir", harness.directory / "new", "--listen", "127.0.0.1", "--no-mdns"]
    )
    expect(page.locator(".node", has_text="new")).to_contain_text("live")

    server.kill()
    expect(page.locator("#health")).to_have_text("Coordinator lost")
    restarted = harness.start_coordinator(
        "--token", "another token for this test", "--address", server.url, name="main"
    )
    new_command = wait_until(lambda: server.admin.get("/api/join").json()["command"])
    assert token not in new_command and restarted.popen.poll() is None
    expect(page.locator("#join .command code")).to_have_text(new_command)
    expect(page.locator(".banner")).to_have_count(0)


def test_model_management(harness, page, expect, tiny_model):
    large = tiny_models.write_model(harness.directory / "large.gguf", layers=8, width=1024, hidden=8192)
    with open_hub() as hub:
        hub.repos["huggingfacetb/smollm2-360m-instruct"] = {"first-Q8_0.gguf": tiny_model.read_bytes()}
        hub.files = {"small-Q4_K_M.gguf": tiny_model.read_bytes(), "large-Q8_0.gguf": large.read_bytes()}
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(harness.directory / "hf"),
            "LOCALAI_RUNTIME_DIR": str(harness.runtime),
        }
        env["LOCALAI_CACHE_DIR"] = str(harness.directory / "cache")
        server = harness.start_coordinator("--memory", "200MiB", "--context-size", 512, **env).wait_ready()
        open_as_admin(page, server)
        expect(page.locator("#models")).to_contain_text(str(harness.directory / "models"))
        run_in_shell(harness, page.locator("#models .command code").inner_text(), **env)
        expect(page.locator(".model")).to_have_count(1)

        get_button(page, "Add a model").click()
        for repo, selector, text in (("o/none", "dialog .problem", "o/none"), ("o/r", ".choices", "Q8_0")):
            page.get_by_label("A repo on Hugging Face").fill(repo)
            get_button(page, "Look").click()
            expect(page.locator(selector)).to_contain_text(text)
        expect(page.locator(".quantisation", has_text="Q8_0")).to_contain_text("Does not fit")
        expect(page.locator(".quantisation", has_text="Q4_K_M")).to_contain_text(re.compile("Fits on 1 node.*tokens/s"))
        get_button(page, "Add Q4_K_M").click()
        expect(page.locator(".download").first).to_contain_text("Added as small")
        save_screenshot(page, "add-a-model")
    get_button(page, "Close").click()
    page.get_by_role("button", name="Remove small").click()
    expect(page.locator("dialog")).to_contain_text(re.compile(r"frees [1-9]\d* MiB"))
    get_button(page, "Delete").click()
    expect(page.locator("dialog")).to_have_count(0)
    expect(page.locator(".model")).to_have_count(1)
    assert not list(harness.directory.rglob("small*.gguf"))


def test_alarm_clears_with_its_cause(harness, page, expect, tiny_model):
    register_model(harness, "m", tiny_model, tensor_split="1,1,1")
    server = harness.start_coordinator(*SMALL_CONTEXT_FLAGS).wait_ready()
    open_as_admin(page, server)
    health, problems = page.locator("#health"), page.locator("#problems")
    get_button(page, "Load m").click()
    expect(problems).to_contain_text(re.compile(r"m could not run.*m needs 3 nodes", re.DOTALL))
    get_button(page, "Dismiss: m could not run").click()
    expect(page.locator(".alarm")).to_have_count(0)
    get_button(page, "Load m").click()
    expect(problems).to_contain_text("m needs 3 nodes")
    before, attic = problems.inner_text(), harness.start_worker("attic")
    server.wait_live("attic")
    expect(page.locator("#cluster")).not_to_contain_text(before, use_inner_text=True)
    get_button(page, "Load m").click()
    expect(problems).to_be_visible()
    attic.kill()
    expect(health).to_contain_text("1 node down")
    expect(problems).to_contain_text("It rejoins by itself")

    attic.start()
    markup_worker = harness.start_worker("b", "--name", MARKUP)
    expect(health).to_have_text("Healthy · 3 nodes")
    get_button(page, "Load m").focus()
    page.keyboard.press("Enter")
    expect(page.locator(".model")).to_contain_text("ready")
    expect(get_button(page, "Unload m")).to_be_focused()
    attic.kill()
    expect(health).to_have_text("1 node down · 1 model in trouble · 2 live")
    check_responsive_layout(page, "alarms")
    attic.start()
    expect(health).to_have_text("Healthy · 3 nodes")
    expect(problems).to_have_count(0)
    assert complete_chat(server, tokens=2) == complete_reference_chat(harness, tiny_model, tokens=2)
    assert page.locator("main img").count() == 0

    markup_worker.kill()
    get_button(page, "Dismiss: m could not run").click()
    get_button(page, f"Forget {MARKUP}").click()
    expect(page.locator(".node")).to_have_count(2)
    expect(health).to_have_text("1 model in trouble · 2 live")


@pytest.fixture(scope="module")
def server(shared_harness, tiny_model):
    for name in ("a-first", "m", "z-last"):
        register_model(shared_harness, name, tiny_model, parallel=len(name))
    return shared_harness.start_coordinator("--context-size", 2048).wait_ready()


def test_invalid_model_file_alarms(shared_harness, server, page, expect, tiny_model):
    directory, weights = shared_harness.directory / "models", tiny_model.read_bytes()
    (directory / "page.gguf").write_text("<!DOCTYPE html><html><body>Sign in</body></html>")
    tiny_models.write_model(directory / "novel.gguf", architecture="novel")
    page.goto(server.url)
    expect(page.locator(".alarm", has_text="page cannot")).to_contain_text("a web page")
    get_button(page, "Load novel").click()
    expect(page.locator(".alarm", has_text="novel could not")).to_contain_text("architecture")
    with (directory / "slow.gguf").open("wb", buffering=0) as file:
        file.write(weights[:100_000])
        wait_until(
            lambda: file.write(weights[file.tell() :][:1000]) and page.get_by_text("being copied in").count(),
            interval=0.2,
        )
        assert not re.search(r"llama_|gguf_|\d\.\d\d\.\d\d\d|Download it", page.locator("#problems").inner_text())
        file.write(weights[file.tell() :])
    expect(get_button(page, "Load slow")).to_be_enabled()
    for name in ("page", "novel", "slow"):
        (directory / f"{name}.gguf").unlink()
    expect(page.locator("#health")).to_have_text("Healthy · 1 node")


def test_unstreamed_response_token_rate(server, page, expect):
    page.goto(server.url)
    complete_chat(server, tokens=2, model="m")
    response = get_client(server).chat.completions.create(**build_chat_request(tokens=600, model="m"))
    rate = response.timings["predicted_per_second"]
    expect(page.locator(".trend b").first).to_have_text(f"{round(rate, 1):g}")
    sample_count = len(server.get_cluster_status()["history"])
    history = wait_until(lambda: len(samples := server.get_cluster_status()["history"]) > sample_count and samples)
    rates = [sample["tokens_per_second"] for sample in history]
    assert 590 < sum(rates) < 610


def test_rows_are_stable_during_updates(server, page, expect):
    page.goto(server.url)
    expect(page.locator(".model")).to_have_count(3)
    clicks, target = [], get_button(page, "Load z-last")
    bounding_box, element = target.bounding_box(), target.element_handle()
    page.route("**/api/models/load", lambda route: (clicks.append(1), route.fulfill(json={})))
    for name in ("m", "a-first"):
        with start_long_stream(server, name):
            for _ in range(15):
                page.mouse.click(bounding_box["x"] + 9, bounding_box["y"] + 9, delay=100)
    expect(get_button(page, "Unload a-first")).to_be_visible()
    assert len(clicks) == 30 and element.bounding_box() == bounding_box
    assert page.locator(".model h3").all_inner_texts() == ["a-first", "m", "z-last"]
    expect(page.locator(".gains").first).to_contain_text("Another machine like main")


def add_nodes(status, names, state="live"):
    node = status["nodes"][0]
    status["nodes"] += [node | {"id": name, "name": name, "state": state} for name in names]


def test_dismissed_alarm_still_counts(server, page, expect):
    model_problem = {"name": "big", "kind": "text", "queue": 0, "state": "unloaded", "problem": "It needs 9.1 GiB."}

    def add_problems(status):
        add_nodes(status, ["attic"], "lost")
        status["models"].append(model_problem)

    patch_cluster_status(page, add_problems)
    page.goto(server.url)
    for title in ("attic is lost", "big could not run"):
        get_button(page, f"Dismiss: {title}").click()
    expect(page.locator(".alarm")).to_have_count(0)
    expect(page.locator("#health")).to_have_text("1 node down · 1 model in trouble · 1 live")
    check_responsive_layout(page, "dismissed")
    model_problem["problem"] = "Its file is corrupt."
    expect(page.locator(".alarm")).to_have_text(re.compile("corrupt"))
    get_button(page, "Show 1 dismissed").click()
    expect(page.locator(".alarm")).to_have_count(2)


@pytest.mark.parametrize(("viewport_height", "notice_counts"), [(300, (1, 4)), (860, (12, 0))])
def test_scrolled_page_moves_no_button(server, page, expect, viewport_height, notice_counts):
    """A card above the scroll anchor grows; or the page becomes too short for its scroll position."""
    notices = []
    patch_cluster_status(page, lambda status: status.update(notices=notices, deployments=[]))
    page.set_viewport_size({"width": 1280, "height": viewport_height})
    page.goto(server.url)
    button, positions = page.get_by_role("button", name="oad z-last"), []
    for notice_count in notice_counts:
        notices[:] = [f"Notice {number}" for number in range(notice_count)]
        expect(page.locator(".alarm")).to_have_count(notice_count)
        if not positions:
            page.evaluate("() => scrollTo(0, 340)")
        page.evaluate("() => new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        positions.append(button.bounding_box())
    assert positions[0] == positions[1]


# Return the characters of each element that are drawn within all of the boxes that clip them.
READ_VISIBLE_TEXT = """(elements) => elements.map((element) => {
  const [walker, range] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), new Range()];
  let text = "";
  for (let node; (node = walker.nextNode()); ) {
    const parent = node.parentElement;
    const ellipsisWidth = parent.scrollWidth > parent.clientWidth ? 15 : 0;
    const right = Math.min(parent.getBoundingClientRect().right - ellipsisWidth, element.getBoundingClientRect().right);
    for (let index = 0; index < node.length; index++) {
      range.setStart(node, index);
      range.setEnd(node, index + 1);
      if (range.getBoundingClientRect().right <= right + 1) text += node.data[index];
    }
  }
  return text;
})"""


def test_similar_names_are_distinguishable(server, page, expect):
    names = [f"a-very-long-host-name-in-the-server-room-{end}" for end in ("1", "2", "3.lab.example.internal.org")]
    names.append(names[-1].replace("3", "4"))
    complete_chat(server, tokens=2, model="m")

    def add_names(status):
        add_nodes(status, names)
        deployment = status["deployments"][0]
        deployment["shards"] = [deployment["shards"][0] | {"node": name, "node_id": name} for name in names]
        status["deployments"] = [deployment]
        status["models"] = [
            status["models"][0] | {"name": f"Meta-Llama-3.1-8B-Instruct-abliterated-uncensored-v2-{quantisation}"}
            for quantisation in ("Q4_K_M", "Q4_K_S", "Q8_0")
        ]

    patch_cluster_status(page, add_names)
    page.goto(server.url)
    expect(page.locator(".node")).to_have_count(5)
    check_responsive_layout(page, "long-names")
    for size in (page.viewport_size, PHONE_VIEWPORT):
        page.set_viewport_size(size)
        for selector, count in ((".node b", 5), (".layer b", 4), (".model h3", 3), ("#map g text:not(.number)", 5)):
            assert len(set(page.locator(selector).evaluate_all(READ_VISIBLE_TEXT))) == count, selector


def test_twelve_nodes_are_readable(harness, page, expect):
    path = tiny_models.write_model(harness.directory / "m.gguf", layers=24)
    register_model(harness, "layers", path, tensor_split=",".join("1" * 12))
    register_model(harness, "slices", path, tensor_split="2,1,1", split_mode="tensor")
    server = harness.start_coordinator("--context-size", 512).wait_ready()
    names = [
        "pi",
        "pi",
        "x" + "👍🏽" * 20,
        *(f"a-very-long-host-name-in-the-server-room-{n}.example.org" for n in range(8)),
    ]
    open_as_admin(page, server)
    for count, model in ((4, "slices"), (12, "layers")):
        for number in range(len(harness.processes) - 1, count - 1):
            harness.start_worker(f"w{number}", "--name", names[number])
        expect(page.locator("#health")).to_have_text(f"Healthy · {count} nodes", timeout=120_000)
        get_button(page, f"Load {model}").click()
        expect(page.locator(".model", has_text=model)).to_contain_text("ready", timeout=120_000)
        check_responsive_layout(page, f"{count}-nodes")
        if count == 4:
            expect(page.locator(".tensor .shard-label").first).to_contain_text("50% of every layer")
            expect(page.locator("#map line.used")).to_have_count(3)
            labels = page.locator("#map g text").all_text_contents()
            assert any(re.fullmatch("x(👍🏽)+…(👍🏽)+", label) for label in labels)
            get_button(page, "Unload slices").click()
    expect(page.locator(".layer .shard-label")).to_have_text(
        [f"layers {n}\N{EN DASH}{n + 1} · CPU" for n in range(0, 24, 2)]
    )
    expect(page.locator("#map line.used")).to_have_count(12)
    colours = page.locator(".node i").evaluate_all(
        "(nodes) => nodes.map((node) => getComputedStyle(node).backgroundColor)"
    )
    assert len(set(colours)) == len(set(page.locator(".node b").all_inner_texts())) == 12


def test_token_requires_admin_key(harness, page, expect):
    server = harness.start_coordinator("--api-key", KEY).wait_ready()
    page.goto(server.url)
    field = page.get_by_label("API key or admin key")
    expect(field).to_be_focused()
    expect(page.locator("#locked")).to_contain_text("data directory")
    for key, message in (("wrong", "not this cluster's key."), ("wrong again", "(try 2)")):
        field.fill(key)
        field.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)
    check_responsive_layout(page, "locked")
    field.fill(f" {KEY} ")
    field.press("Enter")
    get_button(page, "Add a model").click()
    field = page.locator("dialog").get_by_label("Admin key")
    for key, selector, text in (("wrong", "dialog", "not this"), (server.admin.headers["x-api-key"], "#join", "lac1_")):
        assert "lac1_" not in page.content()
        field.fill(key)
        field.press("Enter")
        expect(page.locator(selector)).to_contain_text(text)
    expect(page.get_by_label("A repo on Hugging Face")).to_be_visible()


def test_serve_prints_admin_link(harness, page, expect):
    master_fd, slave_fd = pty.openpty()
    options = [
        "--api-key",
        KEY,
        "--address",
        f"127.0.0.1:{allocate_port()}",
        "--listen",
        harness.address,
        "--no-worker",
    ]
    command = [sys.executable, "-m", "coordinator.cli", "serve", *options, "--data-dir", harness.directory / "main"]
    output = bytearray()

    def find_link():
        output.extend(os.read(master_fd, 4096) if select.select([master_fd], [], [], 0)[0] else b"")
        return re.search(rb"(http://\S+#key=\S+)\s", output)

    with subprocess.Popen(map(str, command), stdout=slave_fd, env=harness.env) as process:
        try:
            page.goto(wait_until(find_link)[1].decode())
            expect(page.locator("#join")).to_contain_text("--token lac1_")
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)
