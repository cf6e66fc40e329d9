"""The addresses of the local network interfaces, ranked by how likely a peer is to reach them."""

import contextlib
import ipaddress
import os
import re
import socket
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import psutil

_GUEST_INTERFACE_PATTERN = re.compile(
    r"docker|br-[0-9a-f]{12}$|veth|virbr|vnet|cni|flannel|cali|cilium|kube-|lx[cd]br|incusbr|podman"
    r"|vboxnet|vmnet|bridge1\d\d$"
)
_TUNNEL_PATTERN = re.compile(r"tun|tap|utun|wg|tailscale|zt|nebula|ppp|ipsec")


class InterfaceAddress(NamedTuple):
    host: str
    interface: str


_cached_addresses: list[InterfaceAddress] = []


def get_local_addresses() -> list[InterfaceAddress]:
    """Return the addresses of the interfaces that are up, in the system's order."""
    with contextlib.suppress(OSError):  # the process is out of descriptors, so the cached result is used
        active_interfaces = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
        _cached_addresses[:] = addresses = [
            InterfaceAddress(entry.address, name)
            for name, entries in psutil.net_if_addrs().items()
            for entry in entries
            if name in active_interfaces and entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        return addresses
    return list(_cached_addresses)


def _is_guest_interface(interface: str) -> bool:
    """Return whether `interface` connects only to local containers or virtual machines.

    A bridge can have any name, so its ports are checked too.
    """
    if _GUEST_INTERFACE_PATTERN.match(interface):
        return True
    with contextlib.suppress(OSError):
        return all(map(_GUEST_INTERFACE_PATTERN.match, os.listdir(f"/sys/class/net/{interface}/brif")))
    return False


def rank_addresses(addresses: Iterable[InterfaceAddress]) -> list[str]:
    """Return the hosts that other machines may reach, best first, for a list that will be truncated.

    Every interface's first address of each family precedes any second address, so neither a VPN nor a LAN can displace
    the other. Container bridges come last.
    """
    address_counts: Counter[tuple[str, int]] = Counter()
    ranks: dict[str, tuple[bool, int, int, bool]] = {}
    for host, interface in addresses:
        ip = ipaddress.ip_address(host)
        if not ip.is_loopback and not (ip.version == 6 and ip.is_link_local):
            address_counts[interface, ip.version] += 1
            is_guest, is_tunnel = _is_guest_interface(interface), bool(_TUNNEL_PATTERN.match(interface))
            ranks.setdefault(str(ip), (is_guest, address_counts[interface, ip.version], ip.version, is_tunnel))
    return sorted(ranks, key=ranks.__getitem__)
