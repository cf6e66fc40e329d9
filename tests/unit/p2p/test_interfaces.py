"""The ranking of local addresses."""

from p2p.interfaces import InterfaceAddress, rank_addresses


def test_ranking_includes_every_network():
    addresses = [
        InterfaceAddress("127.0.0.1", "lo"),
        InterfaceAddress("fe80::1%eth9", "eth9"),
        InterfaceAddress("100.64.0.7", "tailscale0"),
    ]
    addresses += [InterfaceAddress(f"172.{17 + n}.0.1", f"br-{n:012x}") for n in range(9)]
    addresses += [InterfaceAddress(f"fd00::{n}", "eth9") for n in range(1, 12)] + [
        InterfaceAddress("192.168.1.20", "eth9")
    ]
    addresses += [InterfaceAddress("fd7a::7", "tailscale0")]
    hosts = rank_addresses(addresses)
    assert hosts[:4] == ["192.168.1.20", "100.64.0.7", "fd00::1", "fd7a::7"]
    assert hosts[-9:] == [f"172.{17 + n}.0.1" for n in range(9)] and len(hosts) == 23
