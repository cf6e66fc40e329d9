import psutil
import pytest
import trio

from worker.processes import sleep_inhibitor

pytestmark = pytest.mark.timeout(60)
INHIBITOR = ["sleep", "600.125"]


async def wait_for_inhibitor(*, is_running):
    def has_inhibitor():
        return any(child.as_dict(["cmdline"])["cmdline"] == INHIBITOR for child in psutil.Process().children())

    while has_inhibitor() != is_running:
        await trio.sleep(0.01)


async def test_sleep_is_inhibited_only_while_busy(monkeypatch, nursery):
    starts, is_busy = [], False
    spawn_child = sleep_inhibitor.children.spawn_child
    monkeypatch.setattr(sleep_inhibitor.children, "spawn_child", lambda *args: starts.append(1) or spawn_child(*args))
    monkeypatch.setattr(sleep_inhibitor, "get_inhibitor_command", lambda: INHIBITOR)
    monkeypatch.setattr(sleep_inhibitor, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(sleep_inhibitor, "LINGER_SECONDS", 0.05)
    nursery.start_soon(sleep_inhibitor.inhibit_sleep, lambda: is_busy)
    for expected_count in (0, 1):
        await trio.sleep(0.2)
        assert len(starts) == expected_count
        for is_busy in (True, False):
            await wait_for_inhibitor(is_running=is_busy)


async def test_refusal_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(sleep_inhibitor, "get_inhibitor_command", lambda: ["sh", "-c", "echo Access denied; exit 1"])
    caplog.set_level("INFO")
    await sleep_inhibitor.inhibit_sleep(lambda: True)
    assert caplog.messages == ["This machine may sleep while it runs a model. sh: Access denied"]
