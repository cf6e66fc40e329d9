"""Parsing, binding and advertising of host and port pairs."""

import contextlib
import errno
import ipaddress
import random
import re
import socket
from typing import NamedTuple

from p2p.errors import P2pError
from p2p.interfaces import get_local_addresses, rank_addresses

DEFAULT_PORT = 9470
WILDCARD_HOST = "0.0.0.0"
_ADDRESS_PATTERN = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def stream_address(self) -> Address:
        """The address for direct TLS streams, which is on the port after the libp2p port."""
        return Address(self.host, self.port + 1)

    @property
    def is_loopback(self) -> bool:
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"


def parse_address(text: str, default_port: int) -> Address:
    """Parse HOST, HOST:PORT, :PORT, [IPV6]:PORT or a bare IPv6 address."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        return Address(str(ipaddress.IPv6Address(text.partition("%")[0])), default_port)
    match = _ADDRESS_PATTERN.fullmatch(text)
    if not text or match is None or int(match["port"] or 0) > 65534:
        raise P2pError(f"{text!r} is not an address. Write HOST or HOST:PORT, with a port below 65535.")
    return Address((match["v6"] or match["host"] or WILDCARD_HOST).lower(), int(match["port"] or default_port))


def resolve_bind_hosts(host: str) -> list[str]:
    """Return the IP addresses to bind for `host`. A wildcard includes IPv6 if the machine has an IPv6 address."""
    if host in (WILDCARD_HOST, "::"):
        return [WILDCARD_HOST, "::"] if any(":" in entry.host for entry in get_local_addresses()) else [WILDCARD_HOST]
    try:
        return [host if ":" in host else socket.gethostbyname(host)]
    except (OSError, UnicodeError) as error:
        raise P2pError(f"Cannot listen on {host}: {error}") from None


def get_reachable_addresses(listen: Address) -> list[Address]:
    """Return the current addresses at which peers may reach a node that listens on `listen`."""
    if listen.host not in (WILDCARD_HOST, "::"):
        return [listen]
    return [Address(host, listen.port) for host in rank_addresses(get_local_addresses())[:8] or ["127.0.0.1"]]


def get_announced_addresses(default_port: int, announce: tuple[Address, ...]) -> list[Address]:
    """Return the addresses of `announce`, with `default_port` for those that have no port."""
    return [Address(host, port if port > 0 else default_port) for host, port in announce[:6]]


def get_advertised_addresses(listen: Address, announce: tuple[Address, ...]) -> list[Address]:
    """Return the addresses to send to peers: the announced ones, then those of the local interfaces."""
    return get_announced_addresses(listen.port, announce) + get_reachable_addresses(listen)


def bind_socket(address: Address, socket_type: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, socket_type)
    try:
        if socket_type == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    return sock


def find_free_ports(listen: Address) -> Address:
    """Return `listen` if its TCP, UDP and stream ports can be bound. For port 0, choose free ports at random."""
    for port in [listen.port] if listen.port else random.sample(range(20000, 32000, 2), 50):
        try:
            for host in resolve_bind_hosts(listen.host):
                bind_socket(Address(host, port)).close()
                bind_socket(Address(host, port), socket.SOCK_DGRAM).close()
                bind_socket(Address(host, port).stream_address).close()
        except OSError as error:
            last_error = error
        else:
            return Address(listen.host, port)
    hint = "Is another node running here? " if last_error.errno == errno.EADDRINUSE else ""
    raise P2pError(
        f"Cannot listen on {listen} and the port after it: {last_error.strerror}. {hint}Choose another with --listen."
    )
