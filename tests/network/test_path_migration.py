"""A loaded model uses the best network between its nodes, and survives the loss of any one network."""

import contextlib
import itertools
import subprocess
from unittest import mock

import psutil
import pytest

from tests.network.test_transient_outages import ThreadedNode
from tests.support.client_helpers import complete_chat, list_child_processes, start_split_cluster, stream_chat
from tests.support.harness import wait_until
from tests.support.network_lab import DIRECT_INTERFACE, LINK_PROFILES, NetworkLab, get_direct_address, get_host_address

pytestmark = pytest.mark.full

TOKEN_COUNT = 100
FIREWALL = "table inet lab { chain in { type filter hook input priority 0; %s; }; }"
SEEDED = {"seed": 7, "temperature": 1, "extra_body": {"ignore_eos": True}}
"""Sampling options with which a stream cannot be resumed on another deployment."""
ACTIVATION_BYTES = 200
"""A lower bound on the bytes sent to a shard per token, far above the overhead of probes and heartbeats."""


def generate_text(server, inject_fault=lambda: None):
    """Return the text of a seeded stream, during which `inject_fault` is called."""
    chunks = stream_chat(server, "a", TOKEN_COUNT, **SEEDED)
    first = next(chunks)
    inject_fault()
    return [choice.delta.content for chunk in (first, *chunks) for choice in chunk.choices]


def is_carrying_tokens(harness, server, host, interface):
    """Return whether `interface` carries a request's traffic, and the switch does not."""

    def count_bytes():
        return [sum(harness.lab.get_traffic(host, name)) for name in (interface, "eth0")]

    before = count_bytes()
    complete_chat(server, "a", 40, extra_body={"ignore_eos": True})
    direct_size, switched_size = (after - start for after, start in zip(count_bytes(), before, strict=True))
    return direct_size > 40 * ACTIVATION_BYTES and direct_size > 2 * switched_size


def get_round_trip_ms(server):
    return max((link["rtt_ms"] for link in server.get_cluster_status()["links"]), default=0)


@pytest.mark.parametrize(
    "firewall",
    [None, pytest.param("iifname != lo tcp flags == syn drop", marks=pytest.mark.exhaustive)],
    ids=["dial", "callback"],
)
def test_model_survives_each_link_loss(create_lab_harness, tiny_model, firewall):
    harness = create_lab_harness(2, "wifi")
    lab = harness.lab
    if firewall:
        lab.run_command(1, "nft", FIREWALL % firewall)
    server = start_split_cluster(harness, tiny_model, "1,1", workers="a")
    processes = list_child_processes(harness)
    assert wait_until(lambda: get_round_trip_ms(server)) > 7

    lab.add_direct_cable(0, 1)
    wait_until(lambda: is_carrying_tokens(harness, server, 1, DIRECT_INTERFACE))
    wait_until(lambda: get_round_trip_ms(server) < 7)
    generate_text(server)  # later requests find the same prefix in the cache
    expected = generate_text(server)

    assert generate_text(server, lambda: lab.remove_direct_cable(0)) == expected
    wait_until(lambda: get_round_trip_ms(server) > 7)

    # The session is still on the switch, and must now migrate too.
    lab.add_direct_cable(0, 1)
    wait_until(lambda: f"{get_direct_address(1)}:" in str(server.get_cluster_status()["nodes"]))
    wait_until(lambda: is_carrying_tokens(harness, server, 1, DIRECT_INTERFACE))
    joined_connections = count_session_connections(lab)
    assert generate_text(server, lambda: lab.set_cable(1, plugged=False)) == expected
    wait_until(lambda: count_session_connections(lab) > joined_connections)
    server.wait_live("a")
    assert generate_text(server) == expected
    assert list_child_processes(harness) == processes


def count_session_connections(lab):
    """Return the number of connections to the coordinator's libp2p port on the direct cable."""
    command = lab.build_command(0, "ss", "-Htn", "state", "established", "src", f"{get_direct_address(0)}:9470")
    return len(subprocess.check_output(command).splitlines())


def test_workers_migrate_to_direct_cable(create_lab_harness, tiny_model):
    harness = create_lab_harness(3, "wifi")
    server = start_split_cluster(harness, tiny_model, "1,1", "--no-worker", "--split-mode", "tensor")
    processes = list_child_processes(harness)
    harness.lab.add_direct_cable(1, 2)
    wait_until(lambda: is_carrying_tokens(harness, server, 1, DIRECT_INTERFACE))
    wait_until(lambda: min(link["rtt_ms"] for link in server.get_cluster_status()["links"]) < 7)
    chunks = stream_chat(server, "a", 40, stream_options={"include_usage": True}, **SEEDED)
    next(chunks)
    harness.lab.remove_direct_cable(1)
    assert list(chunks)[-1].usage.completion_tokens == 40
    assert list_child_processes(harness) == processes


@contextlib.contextmanager
def open_busy_stream(lab, directory):
    """Yield a coordinator on host 0 that saturates and verifies a stream to a worker on host 1, and that worker."""
    with (
        mock.patch.object(psutil, "PROCFS_PATH", "/proc/thread-self"),  # each node lists its own host's interfaces
        contextlib.closing(ThreadedNode(lab, 0, directory)) as coordinator,
        contextlib.closing(ThreadedNode(lab, 1, directory)) as worker,
    ):
        wait_until(lambda: coordinator.node.members and worker.node.members)
        coordinator.start_task(coordinator.saturate_stream, worker)
        coordinator.wait_for_progress()
        yield coordinator, worker
        assert "gone" not in coordinator.states + worker.states
        print(f"the longest pause was {max(b - a for a, b in itertools.pairwise(coordinator.echo_times)):.1f} s")


def test_stream_migrates_within_subnet(tmp_path):
    with NetworkLab(2, LINK_PROFILES["wifi"]) as lab, open_busy_stream(lab, tmp_path) as (coordinator, _):
        lab.add_direct_cable(0, 1)
        for host in range(2):  # like a desktop, which prefers its wired interface by route metric
            lab.run_command(host, "ip", "route", "add", "10.77.0.0/24", "dev", "eth0", "metric", 600)
            lab.run_command(host, "ip", "route", "del", "10.77.0.0/24", "dev", "eth0", "proto", "kernel")
            lab.run_command(host, "ip", "-4", "addr", "flush", "dev", DIRECT_INTERFACE)
            lab.run_command(
                host, "ip", "addr", "add", f"10.77.0.{101 + host}/24", "dev", DIRECT_INTERFACE, "metric", 100
            )
        wait_until(lambda: get_local_host(coordinator.stream) == "10.77.0.101")
        coordinator.wait_for_progress()
        lab.remove_direct_cable(0)
        wait_until(lambda: get_local_host(coordinator.stream) == get_host_address(0))
        coordinator.wait_for_progress()


def get_local_host(peer_stream):
    """Return the local address of the transport of `peer_stream`, or None while it has no transport."""
    with contextlib.suppress(OSError):
        return peer_stream.socket.getsockname()[0]


@pytest.mark.exhaustive
def test_libp2p_stream_follows_session(tmp_path):
    with NetworkLab(2, LINK_PROFILES["wifi"]) as lab:
        for host in range(2):
            lab.run_command(host, "nft", FIREWALL % "tcp dport 9471 drop")
        with open_busy_stream(lab, tmp_path) as (coordinator, worker):
            lab.add_direct_cable(0, 1)
            members = worker.node.members
            wait_until(lambda: get_direct_address(0) in str([member.peer_info for member in members.values()]))
            lab.set_cable(1, plugged=False)
            coordinator.wait_for_progress()
            coordinator.wait_for_progress()
            assert coordinator.node.stream_manager.get_route(worker.peer_info.id) == "libp2p"
