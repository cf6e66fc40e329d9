"""Nodes in network namespaces join by each discovery method and over each transport."""

import socket
import sys
import time

import pytest

from tests.support import tiny_models
from tests.support.client_helpers import (
    complete_chat,
    complete_reference_chat,
    list_child_processes,
    run_cli,
    start_split_cluster,
    wait_for_exit,
)
from tests.support.harness import TOKEN, ManagedProcess, wait_until
from tests.support.network_lab import LINK_PROFILES, get_host_address

pytestmark = pytest.mark.full

NO_DISCOVERY = ("--no-mdns", "--no-dht")
BLOCK_DIRECT_STREAMS = ("tcp dport 9470 accept", "tcp sport 9470 accept", "meta l4proto tcp drop")
DHT_SERVER = """
import sys, trio
from localai_vendor.libp2p import new_host
from localai_vendor.libp2p.kad_dht.kad_dht import DHTMode, KadDHT
from localai_vendor.multiaddr import Multiaddr

async def main():
    host = new_host()
    async with host.run([Multiaddr(f"/ip4/{sys.argv[1]}/tcp/4001")]):
        KadDHT(host, DHTMode.SERVER)
        print("ready", flush=True)
        await trio.sleep(120)

trio.run(main)
"""


def get_node(server, name):
    return next(node for node in server.get_cluster_status()["nodes"] if node["name"] == name)


def join_worker(harness, server, *options, name="w", host=1):
    harness.start_worker(name, *options, host=host, peer=False)
    server.wait_live(name, timeout=60)
    return get_node(server, name)


def get_token(harness, *options):
    return run_cli(
        "coordinator", "token", "--token", TOKEN, *options, prefix=harness.lab.build_command(0)
    ).stdout.strip()


def test_join_by_mdns(create_lab_harness):
    harness = create_lab_harness(2)
    join_worker(harness, harness.start_coordinator("--no-dht").wait_ready(), "--no-dht")


def test_mdns_finds_late_coordinator(create_lab_harness):
    harness = create_lab_harness(2)
    harness.set_timeouts({"p2p.discovery.peer_discovery._WARNING_DELAY_SECONDS": 3})
    worker = harness.start_worker("w", "--no-dht", host=1, peer=False)
    wait_until(lambda: "No coordinator found yet" in worker.log)
    harness.start_coordinator("--no-dht").wait_ready().wait_live("w", timeout=60)


def test_join_by_token_address(create_lab_harness):
    harness = create_lab_harness(2)
    join_worker(
        harness, harness.start_coordinator(*NO_DISCOVERY).wait_ready(), *NO_DISCOVERY, "--token", get_token(harness)
    )


def test_join_by_worker_dht(create_lab_harness):
    harness = create_lab_harness(3)
    server = harness.start_coordinator("--no-mdns").wait_ready()
    join_worker(harness, server, "--no-mdns", "--listen", ":7000", "--peer", get_host_address(0), name="first", host=2)
    harness.start_worker("control", *NO_DISCOVERY, "--peer", f"{get_host_address(2)}:7000", host=1, peer=False)
    time.sleep(2)
    join_worker(harness, server, "--no-mdns", "--peer", f"{get_host_address(2)}:7000")
    assert "control" not in server.get_node_states(), "a worker's address must not suffice without the DHT"


def test_join_by_external_dht(create_lab_harness):
    harness = create_lab_harness(3)
    dht_server = harness.spawn(ManagedProcess, "dht", [sys.executable, "-c", DHT_SERVER, get_host_address(2)], 2)
    wait_until(lambda: "ready" in dht_server.log)
    options = ("--no-mdns", "--bootstrap", f"{get_host_address(2)}:4001")
    join_worker(harness, harness.start_coordinator(*options).wait_ready(), *options)


@pytest.mark.parametrize(("blocked", "transport"), [("udp", "tcp"), ("tcp", "quic")])
def test_single_transport_without_direct_streams(create_lab_harness, blocked, transport):
    """py-libp2p's QUIC carries well under 1 MB/s, so the model is small and the link probe timeouts are long."""
    harness = create_lab_harness(3)
    harness.set_timeouts(
        {
            "p2p.streams.link_probe._MEASURE_TIMEOUT_SECONDS": 120,
            "coordinator.cluster.links._PROBE_TIMEOUT_SECONDS": 150,
        }
    )
    path = tiny_models.write_model(harness.directory / "m.gguf", layers=3, width=64, hidden=128)
    for host in range(3):
        harness.lab.set_firewall(host, f"meta l4proto {blocked} drop", *BLOCK_DIRECT_STREAMS)
    server = harness.start_coordinator(path, *NO_DISCOVERY, "--tensor-split", "1,1,1", "--context-size", 2048)
    server.wait_ready("/healthz")
    for host, name in enumerate("ab", 1):
        node = join_worker(harness, server, *NO_DISCOVERY, "--peer", get_host_address(0), name=name, host=host)
        assert node["transport"] == transport
    prompt = "several batches " * 80
    assert complete_chat(server.wait_ready(), prompt) == complete_reference_chat(harness, path, prompt)
    assert get_node(server, "a")["lane"] == "libp2p"
    wait_until(lambda: "relayed" in [link["lane"] for link in server.get_cluster_status()["links"]], 180, 0.2)

    old_processes = list_child_processes(harness)
    server.kill()
    wait_for_exit(old_processes)


def test_real_model_without_direct_streams(create_lab_harness, model):
    harness = create_lab_harness(3)
    for host in range(3):
        harness.lab.set_firewall(host, "meta l4proto udp drop", *BLOCK_DIRECT_STREAMS)
    server = start_split_cluster(harness, model, "1,1", "--no-worker")
    assert complete_chat(server) == complete_reference_chat(harness, model)
    assert {node["lane"] for node in server.get_cluster_status()["nodes"]} == {"libp2p"}


def test_firewalled_worker_dials_back(create_lab_harness, tiny_model):
    harness = create_lab_harness(2)
    harness.lab.set_firewall(1, "tcp flags == syn drop")
    server = start_split_cluster(harness, tiny_model, "1,1", workers="a")
    assert complete_chat(server) == complete_reference_chat(harness, tiny_model)
    assert get_node(server, "a")["lane"] == "direct"


def test_rpc_ports_are_not_exposed(create_lab_harness, tiny_model):
    harness = create_lab_harness(4)
    start_split_cluster(harness, tiny_model, "1,1,1")
    listening = {}
    for host, name in enumerate(("main", "a", "b")):
        daemon = harness.processes[name]
        with harness.lab.enter_host(host):
            lines = [line.split() for line in open("/proc/thread-self/net/tcp").readlines()[1:]]  # noqa: SIM115
        listening[host] = {int(line[1].split(":")[1], 16) for line in lines if line[3] == "0A"}
        assert len(listening[host]) >= 3 and daemon.list_children()
    with harness.lab.enter_host(3):
        for host, ports in listening.items():
            reachable = []
            for port in sorted(ports):
                with socket.socket() as probe:
                    probe.settimeout(2)
                    if probe.connect_ex((get_host_address(host), port)) == 0:
                        reachable.append(port)
            assert reachable == [reachable[0], reachable[0] + 1], "only the libp2p and stream ports may be open"


def test_public_api_requires_generated_key(create_lab_harness):
    harness = create_lab_harness(2)
    server = harness.start_coordinator("--address", ":8080").connect(8080).wait_ready()
    key = (harness.directory / "main" / "api-key").read_text().strip()
    url, webui = f"http://{get_host_address(0)}:8080/v1/models", {"user-agent": "Python/3.11 aiohttp/3.12"}
    with harness.lab.enter_host(1):
        assert server.http.get(url, headers=webui).status_code == 401
        assert server.http.get(url, headers=webui | {"authorization": f"Bearer {key}"}).json()["object"] == "list"
    assert key not in server.log and TOKEN not in server.log
    prefix = harness.lab.build_command(0)
    assert "main" in run_cli("coordinator", "status", "--data-dir", harness.directory / "main", prefix=prefix).stdout


def test_ipv6_only_network(create_lab_harness, tiny_model):
    harness = create_lab_harness(3)
    for host in range(3):
        harness.lab.run_command(host, "ip", "-4", "addr", "flush", "dev", "eth0")
        harness.lab.run_command(host, "ip", "addr", "add", f"fd77::{host + 1}/64", "dev", "eth0", "nodad")
    server = harness.start_coordinator(tiny_model, "--tensor-split", "1,1,1", "--context-size", 2048)
    server.wait_ready("/healthz")
    join_worker(harness, server, "--token", get_token(harness), "--no-mdns", name="a", host=1)
    join_worker(harness, server, name="b", host=2)
    assert complete_chat(server.wait_ready()) == complete_reference_chat(harness, tiny_model)
    assert get_node(server, "a")["lane"] == "direct" and get_node(server, "a")["addresses"][0].startswith("[fd77::2]")


@pytest.mark.parametrize("moved_host", [0, 1])
def test_node_rejoins_after_address_change(create_lab_harness, tiny_model, moved_host):
    harness = create_lab_harness(2)
    server = harness.start_coordinator(tiny_model, "--tensor-split", "1,1", "--context-size", 2048)
    harness.start_worker("a", host=1, peer=False)
    expected = complete_chat(server.wait_ready())
    harness.lab.run_command(moved_host, "ip", "addr", "del", f"{get_host_address(moved_host)}/24", "dev", "eth0")
    harness.lab.run_command(moved_host, "ip", "addr", "add", "10.77.0.99/24", "dev", "eth0")
    harness.lab.run_command(moved_host, "ip", "route", "replace", "224.0.0.0/4", "dev", "eth0")
    wait_until(lambda: "10.77.0.99:" in str(server.get_cluster_status()["nodes"]))
    server.wait_live("a", timeout=45)  # before the old session's loss timeout of 60 s
    assert complete_chat(server, timeout=45) == expected


def test_split_across_separate_nats(create_lab_harness, tiny_model):
    """Hosts 1 and 2 are NAT routers. Hosts 3 and 4 are each connected to only one router."""
    harness = create_lab_harness(5)
    lab = harness.lab
    for router, inner in ((1, 3), (2, 4)):
        lab.run_command(inner, "ip", "link", "set", "eth0", "down")
        lab.run_command(
            router, "ip", "link", "add", "lan", "type", "veth", "peer", "name", "lan", "netns", f"{lab.name}{inner}"
        )
        for host, last in ((router, 1), (inner, 2)):
            lab.run_command(host, "ip", "addr", "add", f"192.168.{router}.{last}/24", "dev", "lan")
            lab.run_command(host, "ip", "link", "set", "lan", "up")
        lab.run_command(inner, "ip", "route", "add", "default", "via", f"192.168.{router}.1")
        lab.run_command(router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        lab.run_command(
            router,
            "nft",
            "table ip nat { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }",
        )
    server = harness.start_coordinator(tiny_model, "--tensor-split", "0,1,1", "--context-size", 2048)
    server.wait_ready("/healthz")
    for host, name in ((3, "a"), (4, "b")):
        join_worker(harness, server, "--token", get_token(harness), name=name, host=host)
    assert complete_chat(server.wait_ready()) == complete_chat(harness.start_llama_server(tiny_model, "-c", 2048))
    links = wait_until(lambda: (links := server.get_cluster_status()["links"])[2:] and links)
    workers = sorted(get_node(server, name)["id"] for name in "ab")
    assert {link["lane"] for link in links if link["between"] == workers} == {"relayed"}
    assert {link["lane"] for link in links if link["between"] != workers} == {"direct"}


def test_join_through_port_forward(create_lab_harness):
    harness = create_lab_harness(2)
    forward = "meta l4proto { tcp, udp } th dport 19470 redirect to :9470; tcp dport 19471 redirect to :9471"
    harness.lab.set_firewall(0, "meta l4proto { tcp, udp } th dport 9470-9471 ct status & dnat == 0 drop")
    harness.lab.run_command(
        0, "nft", f"table ip nat {{ chain in {{ type nat hook prerouting priority -100; {forward}; }}; }}"
    )
    announce = ("--announce", f"{get_host_address(0)}:19470")
    join_worker(
        harness,
        harness.start_coordinator(*announce).wait_ready(),
        *NO_DISCOVERY,
        "--token",
        get_token(harness, *announce),
    )


def test_fastest_interface_is_used(create_lab_harness):
    harness = create_lab_harness(2, "wan")
    harness.lab.run_command(
        0, "ip", "link", "add", "fast", "type", "veth", "peer", "name", "fast", "netns", f"{harness.lab.name}1"
    )
    for host in range(2):
        harness.lab.run_command(host, "ip", "addr", "add", f"10.78.0.{host + 1}/24", "dev", "fast")
        harness.lab.run_command(host, "ip", "link", "set", "fast", "up")
    server = harness.start_coordinator().wait_ready()
    join_worker(harness, server, *NO_DISCOVERY, "--peer", get_host_address(0))
    links = wait_until(lambda: server.get_cluster_status()["links"])
    assert links[0]["rtt_ms"] < LINK_PROFILES["wan"].rtt_ms, "only the direct interface is below the WAN's round trip"


@pytest.mark.parametrize(
    ("rules", "expected_message"),
    [
        (["meta l4proto { tcp, udp } th dport 9470 drop"], "FAIL 10.77.0.1:9470: the port is blocked"),
        (["tcp dport 9471 drop"], "TCP port 9471 is blocked"),
        (["udp dport 5353 drop"], "multicast is dropped on the way"),
    ],
)
def test_doctor_reports_blocked_port(create_lab_harness, rules, expected_message):
    harness = create_lab_harness(2)
    harness.lab.set_firewall(0, *rules)
    harness.start_coordinator().wait_ready()
    time.sleep(1)  # past the initial mDNS announcements
    result = run_cli("worker", "doctor", "--token", get_token(harness), prefix=harness.lab.build_command(1))
    assert expected_message in result.stdout
