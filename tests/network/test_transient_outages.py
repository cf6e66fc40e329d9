"""Sessions and streams survive transient outages. The nodes are real, and run in network namespaces."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import trio

from p2p.address import DEFAULT_PORT, WILDCARD_HOST, Address
from p2p.auth.token import Token
from p2p.channel import receive_exactly
from p2p.config import NodeConfig
from p2p.node import open_node
from p2p.streams import link_probe
from tests.support.harness import TOKEN, wait_until
from tests.support.network_lab import LinkProfile, NetworkLab, get_host_address

pytestmark = pytest.mark.full

BLOCK_DIRECT_STREAMS = ("tcp dport 9471 drop",)
LINK = LinkProfile(rtt_ms=0.3, mbit=200)  # a full gigabit link would take both cores
DATA = random.Random(0).randbytes(1 << 20)


class ThreadedNode:
    """A node that runs on its own thread, in the network namespace of the host `index`."""

    def __init__(self, lab, index, directory):
        role, peers = ("worker", (Address(get_host_address(0), DEFAULT_PORT),)) if index else ("coordinator", ())
        listen = Address(WILDCARD_HOST, DEFAULT_PORT)
        config = NodeConfig(role, f"n{index}", "1", Token(TOKEN), directory / f"{index}", listen, (), peers, mdns=False)
        self.node, self.states, self.echo_times, self.unresponsive_reports = None, [], [], []
        self._executor = ThreadPoolExecutor(1)
        self._future = self._executor.submit(self._run_node, lab, index, config)
        wait_until(lambda: self.node or (self._future.done() and self._future.result()))

    def _run_node(self, lab, index, config):
        async def main():
            async with open_node(config) as node, trio.open_nursery() as self._nursery:
                node.member_listeners.append(lambda member: self.states.append(member.state))
                node.stream_manager.register_service("echo_data", self._serve_echo)
                self._trio_token, self.peer_info = trio.lowlevel.current_trio_token(), node.get_peer_info()
                self.node = node
                await trio.sleep_forever()

        with lab.enter_host(index):
            trio.run(main)

    async def _serve_echo(self, stream):
        async for data in stream:
            await stream.send_all(data)

    def start_task(self, task, *arguments):
        self._trio_token.run_sync_soon(self._nursery.start_soon, task, *arguments)

    def close(self):
        with contextlib.suppress(trio.RunFinishedError):  # its streams failed when a peer closed first
            self._trio_token.run_sync_soon(self._nursery.cancel_scope.cancel)
        assert wait([self._future], 30).done

    async def saturate_stream(self, peer):
        """Saturate a stream to `peer` in both directions, and verify every byte."""

        async def send_forever():
            while True:
                await self.stream.send_all(DATA)

        async with (
            await self.node.stream_manager.open_stream(peer.peer_info, "echo_data") as self.stream,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(send_forever)
            while True:
                assert await receive_exactly(self.stream, len(DATA)) == DATA
                self.echo_times.append(time.monotonic())

    async def monitor_peer(self, peer):
        await link_probe.monitor_peer(self.node.stream_manager, peer.peer_info, self.unresponsive_reports.append)

    def wait_for_progress(self):
        count = len(self.echo_times)
        wait_until(lambda: len(self.echo_times) > count + 3 or (self._future.done() and self._future.result()), 40)


@pytest.fixture
def nodes(tmp_path):
    with contextlib.ExitStack() as stack:

        def start_nodes(count, *rules):
            lab = stack.enter_context(NetworkLab(count, LINK))
            for index in range(count) if rules else ():
                lab.set_firewall(index, *rules)
            started = [stack.enter_context(contextlib.closing(ThreadedNode(lab, n, tmp_path))) for n in range(count)]
            wait_until(lambda: len(started[0].node.members) == count - 1)
            return lab, *started

        yield start_nodes


def simulate_outage(lab, host, seconds):
    lab.set_cable(host, plugged=False)
    time.sleep(seconds)
    lab.set_cable(host, plugged=True)


@pytest.mark.parametrize(
    ("rules", "seconds"),
    [((), 5), (BLOCK_DIRECT_STREAMS, 5.5), ((), 7), ((), 20)],
    ids=["direct", "libp2p", "7 s", "20 s"],
)
def test_busy_stream_survives_outage(nodes, rules, seconds):
    lab, coordinator, worker = nodes(2, *rules)
    coordinator.start_task(coordinator.saturate_stream, worker)
    coordinator.start_task(coordinator.monitor_peer, worker)
    coordinator.wait_for_progress()
    simulate_outage(lab, 1, seconds)
    coordinator.wait_for_progress()
    print(f"the longest pause was {max(b - a for a, b in itertools.pairwise(coordinator.echo_times)):.1f} s")
    wait_until(
        lambda: coordinator.states[-1] == worker.states[-1] == "live" and not coordinator.unresponsive_reports[-1]
    )
    time.sleep(4)  # a replaced session has ended by now
    coordinator.wait_for_progress()
    assert coordinator.states == worker.states == ["live", "silent", "live"]


def test_new_session_is_not_restart(nodes):
    lab, coordinator, worker = nodes(2)
    for host in range(2):
        lab.run_command(host, "ip", "addr", "add", "172.17.0.1/16", "dev", "lo")
    (member,) = coordinator.node.members.values()
    session, port = member.connection, member.connection.inner.get_transport_addresses()[0].value_for_protocol("tcp")
    lab.set_firewall(0, f"tcp sport {port} drop", f"tcp dport {port} drop")  # so a new session has to take over
    wait_until(lambda: "gone" in coordinator.states or member.connection is not session)
    assert "gone" not in coordinator.states + worker.states


@pytest.mark.parametrize(("route", "needs_dial_back"), [("libp2p", False), ("libp2p", True), ("relayed", False)])
def test_busy_stream_upgrades_to_direct(nodes, route, needs_dial_back):
    lab, *started_nodes = nodes(2 + (route == "relayed"), *BLOCK_DIRECT_STREAMS)
    sender, receiver = started_nodes[-2:]
    sender.start_task(sender.saturate_stream, receiver)
    sender.wait_for_progress()
    assert sender.node.stream_manager.get_route(receiver.peer_info.id) == route
    for index in range(len(started_nodes) - needs_dial_back):
        lab.set_firewall(index)
    wait_until(lambda: sender.node.stream_manager.get_route(receiver.peer_info.id) == "direct", 20)
    time.sleep(2)
    for index in range(len(started_nodes)):
        lab.set_firewall(index, "tcp dport 9470 drop", "udp dport 9470 drop")
    lab.set_cable(0, plugged=route != "relayed")
    time.sleep(1)
    sender.wait_for_progress()


def test_broken_ping_stream_is_reopened(nodes):
    _, coordinator, worker = nodes(2)
    opened = []

    async def fail_first_stream(stream):
        opened.append(stream)
        if len(opened) > 1:
            await link_probe.serve_pings(stream)

    worker.node.stream_manager.register_service(link_probe.SERVICE, fail_first_stream)
    coordinator.start_task(coordinator.monitor_peer, worker)
    wait_until(lambda: len(coordinator.unresponsive_reports) > 6)
    assert len(opened) == 2 and not any(coordinator.unresponsive_reports)
