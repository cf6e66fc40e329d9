"""A real coordinator under a flood of unauthenticated connections."""

import contextlib
import itertools

import trio

from tests.support import unauthenticated_clients

CONNECTION_COUNT = 600
MAX_GROWTH_BYTES = 30 << 20
# Handshakes take most of the time, so two in three connections make none.
CLIENTS = [
    unauthenticated_clients.hold_idle,
    unauthenticated_clients.hold_oversized,
    unauthenticated_clients.hold_yamux,
    unauthenticated_clients.hold_oversized,
    unauthenticated_clients.hold_tls,
    unauthenticated_clients.hold_quic,
]


def test_worker_joins_during_bounded_flood(harness):
    coordinator = harness.start_coordinator("--no-worker").wait_ready("/healthz")
    assert coordinator.get_node_states().get("worker") is None
    initial_bytes = peak_bytes = coordinator.process.memory_info().rss

    async def run_flood():
        nonlocal peak_bytes
        async with contextlib.AsyncExitStack() as stack:
            harness.start_worker("worker")
            for hold_connection in itertools.islice(itertools.cycle(CLIENTS), CONNECTION_COUNT):
                await hold_connection(stack, harness.address)
                peak_bytes = max(peak_bytes, coordinator.process.memory_info().rss)
            coordinator.wait_live("worker")

    trio.run(run_flood)
    assert peak_bytes - initial_bytes < MAX_GROWTH_BYTES
