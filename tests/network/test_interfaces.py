"""Workers join a coordinator that has many interfaces, using only the addresses in the token."""

import pytest

from tests.support.client_helpers import complete_chat, run_cli

pytestmark = pytest.mark.full

NO_DISCOVERY = ("--no-mdns", "--no-dht")


def enable_interface(lab, host, interface, address=None):
    lab.run_command(host, "ip", "link", "set", interface, "up")
    if address:
        lab.run_command(host, "ip", "addr", "add", address, "dev", interface)


def add_bridges(lab, host, names):
    """Create a bridge for each of `names`, with a veth pair attached so that the bridge is up."""
    for index, name in enumerate(names):
        lab.run_command(host, "ip", "link", "add", name, "type", "bridge")
        lab.run_command(
            host, "ip", "link", "add", f"veth{index}", "master", name, "type", "veth", "peer", f"guest{index}"
        )
        for end in (f"veth{index}", f"guest{index}"):
            enable_interface(lab, host, end)
        enable_interface(lab, host, name, f"172.{17 + index}.0.1/16")


def test_workers_join_despite_many_bridges(create_lab_harness, tiny_model):
    harness = create_lab_harness(3)
    lab, docker_bridges = harness.lab, ["docker0", *(f"br-{index:012x}" for index in range(8))]
    for host in range(3):
        lab.run_command(host, "ip", "link", "set", "eth0", "down")
    add_bridges(lab, 0, [*docker_bridges, *(f"project{index}" for index in range(8))])
    add_bridges(lab, 1, docker_bridges)
    for host, interface, network in ((1, "enp5s0", "192.168.1"), (2, "wg0", "100.64.0")):
        lab.run_command(
            0, "ip", "link", "add", interface, "type", "veth", "peer", interface, "netns", f"{lab.name}{host}"
        )
        enable_interface(lab, 0, interface, f"{network}.1/24")
        enable_interface(lab, host, interface, f"{network}.2/24")

    server = harness.start_coordinator(tiny_model, "--tensor-split", "1,1,1", "--context-size", 2048, *NO_DISCOVERY)
    server.wait_ready("/healthz")
    token = run_cli(
        "coordinator", "token", "--data-dir", harness.directory / "main", prefix=lab.build_command(0)
    ).stdout.strip()
    for host, name in enumerate(("lan", "vpn"), 1):
        harness.start_worker(name, "--token", token, *NO_DISCOVERY, host=host, peer=False)
    server.wait_live("lan", "vpn")
    assert complete_chat(server.wait_ready())
