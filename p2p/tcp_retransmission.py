"""A 1 s cap on TCP's retransmission timeout (RTO) during short outages, on Linux 6.15 and later.

TCP doubles the RTO after each retransmission, so an outage of 7 s would stall a stream for almost 13 s. But TCP also
aborts the connection after 15 retransmissions, so in a longer outage the cap is removed before that limit is reached.
"""

import contextlib
import socket
import sys
import weakref

import trio

_TCP_RTO_MAX_MS = 44
_FAST_RTO_MS, _DEFAULT_RTO_MS = 1000, 120_000
_MAX_FAST_RETRANSMITS, _MAX_FAST_PROBES = 11, 5
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def limit_retransmission_timeout(sock: socket.socket) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # an older kernel
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _FAST_RTO_MS)
            _sockets.add(sock)


async def adjust_retransmission_timeouts() -> None:
    """Remove the RTO cap of each socket in a long outage, and restore it later. Must run while a capped one is open."""
    while sys.platform == "linux":
        await trio.sleep(1)
        for sock in list(_sockets):
            with contextlib.suppress(OSError):  # the socket is closed
                _, _, retransmit_count, probe_count = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
                is_brief = retransmit_count < _MAX_FAST_RETRANSMITS and probe_count < _MAX_FAST_PROBES
                sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, _FAST_RTO_MS if is_brief else _DEFAULT_RTO_MS)
