"""Duplicate, replaced and suspended coordinators, and shutdown concurrent with a worker's."""

import json
import signal
import time

import pytest

from tests.support.client_helpers import SHORT_LOSS_TIMEOUT, get_warnings, run_cli
from tests.support.harness import wait_until
from tests.support.ports import allocate_address

pytestmark = pytest.mark.full

WARNING = "Two coordinators have the same token"


def test_worker_ignores_duplicate_coordinator(harness):
    harness.set_timeouts({"p2p.discovery.peer_discovery._DUPLICATE_SCAN_SECONDS": 2})
    duplicate_address = allocate_address()
    original = harness.start_coordinator("--no-worker").wait_ready()
    worker = harness.start_worker("a", "--peer", duplicate_address)
    original.wait_live("a")
    duplicate = harness.start_coordinator("--no-worker", "--listen", duplicate_address, name="second").wait_ready()
    wait_until(lambda: all(WARNING in process.log for process in (original, duplicate, worker)))
    assert all(WARNING in " ".join(server.get_cluster_status()["notices"]) for server in (original, duplicate))

    original.send_signal(signal.SIGSTOP)
    time.sleep(5)
    original.kill()
    time.sleep(2)
    original.start()
    original.wait_ready().wait_live("a")
    assert duplicate.get_node_states() == {}


def test_worker_joins_replacement_coordinator(harness):
    old = harness.start_coordinator("--no-worker").wait_ready()
    harness.start_worker("a")
    old.wait_live("a")
    old.kill()
    new = harness.start_coordinator("--no-worker", name="new").wait_ready()
    new.wait_live("a", timeout=60)  # before the 120 s for which a worker waits for its previous coordinator
    (status,) = json.loads(run_cli("worker", "status", "--json", "--data-dir", harness.directory / "a").stdout)
    assert (status["coordinator"]["name"], status["problems"], new.get_cluster_status()["notices"]) == ("new", [], [])


def test_coordinator_reports_own_suspend(harness):
    harness.set_timeouts(SHORT_LOSS_TIMEOUT | {"p2p.membership.suspend_detection._LONG_SUSPEND_SECONDS": 4})
    server = harness.start_coordinator("--no-worker").wait_ready()
    worker = harness.start_worker("a")
    server.wait_live("a")
    server.send_signal(signal.SIGSTOP)
    wait_until(lambda: "main is gone" in worker.log)
    server.send_signal(signal.SIGCONT)
    wait_until(lambda: worker.log.count("Joined main") == 2)
    server.wait_live("a")
    assert "asleep or frozen" in server.log
    assert all("asleep" in text or "slept" in text for text in get_warnings(server)), (
        "every warning must name the suspend"
    )


def test_concurrent_shutdown_logs_no_traceback(harness):
    """The fixture checks the logs for tracebacks."""
    server = harness.start_coordinator().wait_ready()
    workers = [harness.start_worker(name) for name in "ab"]
    server.wait_live("a", "b")
    for process in (workers[0], server, workers[1]):
        process.send_signal(signal.SIGTERM)
    assert [process.popen.wait(30) for process in (server, *workers)] == [0, 0, 0]
