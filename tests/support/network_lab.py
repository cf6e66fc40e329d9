"""Simulated hosts on one machine, connected by a switch that adds delay and limits bandwidth.

Each host is a network namespace with one TAP device and no route to the outside. The switch is a process that forwards
their frames, so the kernel needs no netem. It needs root and iproute2.

    with NetworkLab(4, LINK_PROFILES["wifi"]) as lab:
        subprocess.Popen(lab.build_command(0, "command", ...))    # host N is at 10.77.0.(N+1)
"""

import contextlib
import ctypes
import fcntl
import heapq
import itertools
import os
import select
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
CHECKSUM_AND_TSO = 0x01 | 0x02 | 0x04  # 64 KiB frames keep this process cheap at 1 Gbit/s
VNET_HEADER_BYTES = 10
PR_SET_TIMERSLACK = 29
QUEUE_SECONDS = 0.25  # a port drops frames once its queueing delay exceeds this
DIRECT_INTERFACE = "eth1"


@dataclass(frozen=True)
class LinkProfile:
    """The round-trip time between any two hosts, and each host's bandwidth in each direction."""

    rtt_ms: float
    mbit: float


LINK_PROFILES = {"lan": LinkProfile(0.3, 1000), "wifi": LinkProfile(8, 200), "wan": LinkProfile(30, 100)}


class NetworkLab:
    """A context manager that runs the switch as a child process."""

    _instance_counter = itertools.count()

    def __init__(self, host_count: int, link: LinkProfile) -> None:
        self.name = f"lac{os.getpid()}n{next(self._instance_counter)}h"
        self._command_lock = threading.Lock()
        self._argv = [sys.executable, __file__, self.name, str(host_count), str(link.rtt_ms), str(link.mbit)]

    def __enter__(self) -> NetworkLab:
        if os.geteuid() != 0 or not shutil.which("ip") or not shutil.which("nft"):
            raise RuntimeError("Test hosts need root, and: sudo apt-get install -y iproute2 nftables")
        self._switch = subprocess.Popen(self._argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._switch.stdout is not None
        if self._switch.stdout.readline().strip() != "ready":
            raise RuntimeError("The switch did not start.")
        return self

    def __exit__(self, *_: object) -> None:
        self._switch.communicate()

    @contextlib.contextmanager
    def enter_host(self, host: int) -> Iterator[None]:
        """Move this thread, and the threads that it starts, into the network namespace of `host`."""
        with (
            open("/proc/thread-self/ns/net") as original_namespace,
            open(f"/run/netns/{self.name}{host}") as host_namespace,
        ):
            _enter_namespace(host_namespace.fileno())
            try:
                yield
            finally:
                _enter_namespace(original_namespace.fileno())

    def run_command(self, host: int, *argv: object) -> None:
        subprocess.run(self.build_command(host, *argv), check=True)

    def set_firewall(self, host: int, *rules: str) -> None:
        """Replace the nftables input rules for the eth0 of `host`. With no `rules`, all traffic is accepted."""
        lines = "".join(f"iifname eth0 {rule};" for rule in rules)
        self.run_command(
            host,
            "nft",
            f"flush ruleset; table inet lab {{ chain in {{ type filter hook input priority 0; {lines} }}; }}",
        )

    def set_cable(self, host: int, *, plugged: bool) -> None:
        """Connect or disconnect `host`. A disconnected port drops every frame, but the interface stays up."""
        self._send_command(f"{'plug' if plugged else 'unplug'} {host}")

    def add_direct_cable(self, first_host: int, second_host: int) -> None:
        """Connect two hosts by a second network with no delay, on `DIRECT_INTERFACE` at `get_direct_address`."""
        peer_end = ("peer", DIRECT_INTERFACE, "netns", f"{self.name}{second_host}")
        self.run_command(first_host, "ip", "link", "add", DIRECT_INTERFACE, "type", "veth", *peer_end)
        for host in (first_host, second_host):
            self.run_command(host, "ip", "addr", "add", f"{get_direct_address(host)}/24", "dev", DIRECT_INTERFACE)
            self.run_command(host, "ip", "link", "set", DIRECT_INTERFACE, "up")

    def remove_direct_cable(self, host: int) -> None:
        """Remove the direct network of `host`, with its interface and address at both ends."""
        self.run_command(host, "ip", "link", "delete", DIRECT_INTERFACE)

    def set_link_profile(self, link: LinkProfile) -> None:
        self._send_command(f"link {link.rtt_ms} {link.mbit}")

    def _send_command(self, command: str) -> None:
        assert self._switch.stdin is not None and self._switch.stdout is not None
        with self._command_lock:
            self._switch.stdin.write(f"{command}\n")
            self._switch.stdin.flush()
            self._switch.stdout.readline()

    def build_command(self, host: int, *argv: object) -> list[str]:
        """Return the command line that runs `argv` on `host`."""
        return ["ip", "netns", "exec", f"{self.name}{host}", *map(str, argv)]

    def get_traffic(self, host: int, interface: str = "eth0") -> tuple[int, int]:
        """Return the bytes that `host` has sent and received on `interface`."""
        counters = [f"/sys/class/net/{interface}/statistics/{direction}_bytes" for direction in ("tx", "rx")]
        sent, received = subprocess.check_output(self.build_command(host, "cat", *counters)).split()
        return int(sent), int(received)


def _enter_namespace(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "setns failed")


def get_host_address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def get_direct_address(host: int) -> str:
    return f"10.78.0.{host + 1}"


def get_mac_address(host: int) -> bytes:
    return bytes([2, 0, 0, 0, 0, host + 1])


def run_ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def create_tap_device(namespace: str, host: int) -> int:
    """Create eth0 in `namespace`, and return the descriptor of its TAP device for the switch."""
    port = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    device = f"nl{os.getpid()}x{host}"
    fcntl.ioctl(port, TUNSETIFF, struct.pack("16sH", device.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(port, TUNSETOFFLOAD, CHECKSUM_AND_TSO)
    run_ip("link", "set", device, "netns", namespace)
    run_ip("-n", namespace, "link", "set", device, "name", "eth0", "address", get_mac_address(host).hex(":"), "up")
    run_ip("-n", namespace, "link", "set", "lo", "up")
    run_ip("-n", namespace, "addr", "add", f"{get_host_address(host)}/24", "dev", "eth0")
    run_ip("-n", namespace, "route", "add", "224.0.0.0/4", "dev", "eth0")
    return port


def run_switch(ports: list[int], link: LinkProfile) -> None:
    """Forward frames until stdin closes. The delay is the sender's queue, the latency and the receiver's queue."""
    ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1000)
    by_mac = {get_mac_address(host): port for host, port in enumerate(ports)}
    sending_until = dict.fromkeys(ports, 0.0)
    receiving_until = dict.fromkeys(ports, 0.0)
    in_flight: list[tuple[float, int, int, bytes]] = []
    sequence = itertools.count()
    unplugged: set[int] = set()
    while True:
        timeout = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for source in select.select([*ports, 0], [], [], timeout)[0]:
            if source == 0:
                match os.read(0, 64).decode().split():
                    case ["link", rtt_ms, mbit]:
                        link = LinkProfile(float(rtt_ms), float(mbit))
                    case [verb, host]:
                        (unplugged.discard if verb == "plug" else unplugged.add)(ports[int(host)])
                    case _:
                        return
                print("done", flush=True)
                continue
            frame, now = os.read(source, 70_000), time.monotonic()
            if source in unplugged or sending_until[source] - now > QUEUE_SECONDS:
                continue
            duration = len(frame) * 8 / (link.mbit * 1e6)
            start = max(now, sending_until[source])
            sending_until[source] = start + duration
            target = by_mac.get(frame[VNET_HEADER_BYTES : VNET_HEADER_BYTES + 6])
            for port in [target] if target else [p for p in ports if p != source]:
                if port not in unplugged and receiving_until[port] - now <= QUEUE_SECONDS:
                    receiving_until[port] = max(start, receiving_until[port]) + duration
                    due = receiving_until[port] + link.rtt_ms / 2000
                    heapq.heappush(in_flight, (due, next(sequence), port, frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, _, port, frame = heapq.heappop(in_flight)
            with contextlib.suppress(OSError):  # that host's interface is down
                os.write(port, frame)


def main() -> None:
    name, host_count, link = sys.argv[1], int(sys.argv[2]), LinkProfile(*map(float, sys.argv[3:]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the namespaces must outlive the processes in them
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as cleanup:
        ports = []
        for host in range(host_count):
            namespace = f"{name}{host}"
            run_ip("netns", "add", namespace)
            cleanup.callback(run_ip, "netns", "delete", namespace)
            ports.append(create_tap_device(namespace, host))
        with contextlib.suppress(PermissionError):  # CPU load on the hosts must not increase the delay
            os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
        print("ready", flush=True)
        run_switch(ports, link)


if __name__ == "__main__":
    main()
