"""Tests of the dashboard's downloads, against a fake hub."""

import re
import threading

import pytest

from tests.dashboard.conftest import check_responsive_layout, get_button, open_as_admin
from tests.support.fake_hub import open_hub
from tests.support.harness import wait_until

pytestmark = pytest.mark.full

RECEIVED_BYTES = 1 << 20


@pytest.fixture(scope="module")
def shared_hub():
    with open_hub() as hub:
        yield hub


@pytest.fixture
def hub(shared_hub):
    shared_hub.gated, shared_hub.served, shared_hub.transform_body = False, [], lambda body: body
    return shared_hub


@pytest.fixture(scope="module")
def server(shared_harness, shared_hub):
    directory = shared_harness.directory
    # A stalled request never times out, so only the user's action can end it.
    shared_harness.set_timeouts({
        "coordinator.management.pulls._STALL_TIMEOUT_SECONDS": 3,
        "coordinator.models.hub.repo_listing.READ_TIMEOUT_SECONDS": 3600,
    })  # fmt: skip
    env = {"HF_ENDPOINT": shared_hub.url, "HF_HOME": str(directory / "hf"), "HF_TOKEN": ""}
    env |= {"LOCALAI_CACHE_DIR": str(directory / "cache"), "LOCALAI_RUNTIME_DIR": str(shared_harness.runtime)}
    return shared_harness.start_coordinator("--no-worker", **env).wait_ready()


@pytest.fixture
def stall_hub(hub):
    """Yield a function that makes the hub send `RECEIVED_BYTES`, and then leave the next request unanswered."""
    test_ended = threading.Event()

    def block_request(body):
        hub.transform_body = lambda body: body
        test_ended.wait()
        return b""

    def truncate_body(body):
        hub.transform_body = block_request
        return body[:RECEIVED_BYTES]

    yield lambda: setattr(hub, "transform_body", truncate_body)
    test_ended.set()


@pytest.fixture
def add_repo(hub, tiny_model):
    return lambda name: hub.repos.update({f"o/{name}": {f"{name}-Q8_0.gguf": tiny_model.read_bytes()}})


def start_download(server, source):
    return server.admin.post("/api/admin/downloads", json={"source": source}).raise_for_status().json()["id"]


def look_up_repo(page, repo):
    get_button(page, "Add a model").click()
    page.get_by_label("A repo on Hugging Face").fill(repo)
    get_button(page, "Look").click()
    page.locator(".quantisation").wait_for()


def enter_hub_token(container):
    container.get_by_text("It is gated or private").click()
    container.get_by_label("Hugging Face token").fill("hf_key")


def test_failed_download_resumes(server, hub, add_repo, page, expect):
    add_repo("failed")
    open_as_admin(page, server)
    hub.interrupt_after(RECEIVED_BYTES)
    start_download(server, "o/failed")
    alarm = page.locator(".alarm", has_text="The download of o/failed has failed")
    expect(alarm).to_contain_text(re.compile(r"is gated.*1 MiB of 4 MiB in /.*failed-Q8_0\.gguf\.part", re.DOTALL))
    expect(page.locator("#health")).to_contain_text("1 download in trouble")
    enter_hub_token(alarm)
    check_responsive_layout(page, "download-failed")
    get_button(page, "Resume o/failed").click()
    expect(page.locator(".model", has_text="failed-Q8_0")).to_be_visible()
    expect(alarm).to_have_count(0)
    assert [offset for _, offset in hub.served] == [0, RECEIVED_BYTES]


def test_stalled_download_resumes(server, hub, add_repo, stall_hub, page, expect):
    add_repo("stalled")
    stall_hub()
    open_as_admin(page, server)
    start_download(server, "o/stalled")
    alarm = page.locator(".alarm", has_text="The download of o/stalled has stalled")
    expect(alarm).to_contain_text("1 MiB of 4 MiB")
    wait_until(lambda: len(hub.served) == 2)
    get_button(page, "Resume o/stalled").click()
    expect(page.locator(".model", has_text="stalled-Q8_0")).to_be_visible()
    expect(alarm).to_have_count(0)
    assert [offset for _, offset in hub.served] == [0, RECEIVED_BYTES, RECEIVED_BYTES]


def test_stalled_download_is_deleted(shared_harness, server, add_repo, stall_hub, page, expect):
    add_repo("deleted")
    stall_hub()
    open_as_admin(page, server)
    start_download(server, "o/deleted")
    expect(page.locator(".alarm", has_text="o/deleted has stalled")).to_contain_text("1 MiB of 4 MiB")
    get_button(page, "Delete o/deleted").click()
    check_responsive_layout(page, "download-stalled")
    assert list(shared_harness.directory.rglob("deleted-Q8_0*"))
    get_button(page, "Delete 1 MiB").click()
    expect(page.locator(".alarm, .download")).to_have_count(0)
    assert not list(shared_harness.directory.rglob("deleted-Q8_0*"))


def test_interrupted_download_outlives_restart(server, hub, add_repo, stall_hub, page, expect):
    add_repo("restarted")
    stall_hub()
    start_download(server, "o/restarted")
    wait_until(lambda: len(hub.served) == 2)
    server.kill()
    server.start()
    open_as_admin(page, server.wait_ready())
    alarm = page.locator(".alarm", has_text="The download of o/restarted has failed")
    expect(alarm).to_contain_text(re.compile("coordinator stopped during the download.*1 MiB of 4 MiB", re.DOTALL))
    get_button(page, "Resume o/restarted").click()
    expect(page.locator(".model", has_text="restarted-Q8_0")).to_be_visible()
    expect(alarm).to_have_count(0)
    assert hub.served[-1][1] == RECEIVED_BYTES


def test_cancelled_download_shows_its_file(server, hub, add_repo, stall_hub, page, expect):
    add_repo("cancelled")
    stall_hub()
    download_id = start_download(server, "o/cancelled")
    wait_until(lambda: len(hub.served) == 2)
    server.admin.post(f"/api/admin/downloads/{download_id}/cancel").raise_for_status()
    open_as_admin(page, server)
    expect(page.locator("#downloads")).to_contain_text(re.compile(r"Cancelled.*Q8_0\.gguf\.part", re.DOTALL))
    check_responsive_layout(page, "download-cancelled")
    look_up_repo(page, "o/cancelled")
    check_responsive_layout(page, "download-dialog")
    get_button(page, "Show them").click()
    expect(page.locator("dialog")).to_contain_text(re.compile(r"This frees 1 MiB.*Q8_0\.gguf\.part", re.DOTALL))
    get_button(page, "Delete").click()
    expect(page.locator("#downloads")).to_have_count(0)


def test_removing_source_clears_its_alarm(server, hub, add_repo, page, expect):
    add_repo("abandoned")
    hub.interrupt_after(RECEIVED_BYTES)
    start_download(server, "o/abandoned")
    open_as_admin(page, server)
    expect(alarm := page.locator(".alarm", has_text="o/abandoned has failed")).to_be_visible()
    server.admin.post("/api/admin/models/remove", json={"models": ["o/abandoned"]}).raise_for_status()
    expect(alarm).to_have_count(0)


def test_token_typed_after_look_is_used(server, hub, add_repo, page, expect):
    add_repo("gated")
    hub.gated = True
    open_as_admin(page, server)
    look_up_repo(page, "o/gated")
    enter_hub_token(page.locator("dialog"))
    get_button(page, "Add Q8_0").click()
    expect(page.locator("dialog .download").first).to_contain_text("Added as gated-Q8_0")


def test_removed_model_is_not_shown_as_added(server, add_repo, page, expect):
    add_repo("removed")
    open_as_admin(page, server)
    look_up_repo(page, "o/removed")
    get_button(page, "Add Q8_0").click()
    expect(get_button(page, "Add Q8_0")).to_have_text("Added")
    for label in ("Close", "Remove removed-Q8_0", "Delete"):
        get_button(page, label).click()
    expect(page.locator(".model", has_text="removed-Q8_0")).to_have_count(0)
    look_up_repo(page, "o/removed")
    expect(get_button(page, "Add Q8_0")).to_have_text("Add")
    expect(page.locator("dialog")).not_to_contain_text("Added as removed")
