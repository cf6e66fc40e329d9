"""libp2p connections over TCP, each under a quota from its first byte.

py-libp2p's own listener is not used. It keeps a task and a slot for every connection that has ever completed a
handshake, and so refuses all peers after the 950th.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from localai_vendor.libp2p.abc import IMuxedConn, IMuxedStream
from localai_vendor.libp2p.io.exceptions import ConnectionClosedError
from localai_vendor.libp2p.io.trio import TrioTCPStream
from localai_vendor.libp2p.network.connection.raw_connection import RawConnection
from localai_vendor.libp2p.stream_muxer.exceptions import MuxedConnUnavailable

from p2p.address import Address
from p2p.admission_limits import ConnectionQuota, UnadmittedPool

log = logging.getLogger(__name__)

_ACCEPT_RETRY_SECONDS = 0.1


class _LimitedStream(TrioTCPStream):
    def __init__(self, stream: trio.SocketStream, quota: ConnectionQuota) -> None:
        super().__init__(stream)
        self._quota = quota

    async def read(self, n: int | None = None) -> bytes:
        """Read within the quota. `n` is a message's declared length, so an oversized body is never read."""
        if not self._quota.check_read(n or 1):
            raise ConnectionClosedError(f"a message of {n} bytes exceeds the limit before admission")
        data = await super().read(n)
        if not data and n != 0:  # py-libp2p would repeat the read 100 times
            raise ConnectionClosedError("the connection closed")
        self._quota.record_read(len(data))
        return data

    async def close(self) -> None:
        self._quota.close()
        await super().close()

    async def close_on_expiry(self) -> None:
        """Close the socket when the quota ends, which fails every read and write that py-libp2p has in progress."""
        try:
            with self._quota.scope:
                await trio.sleep_forever()
        finally:
            await trio.aclose_forcefully(self.stream)
            self._quota.close()


def _limit_streams(session: IMuxedConn, quota: ConnectionQuota) -> None:
    accept_unlimited, stream_count = session.accept_stream, 0

    async def accept_stream() -> IMuxedStream:
        nonlocal stream_count
        stream = await accept_unlimited()
        stream_count += 1
        if not quota.check_streams(stream_count):
            raise MuxedConnUnavailable(f"{stream_count} streams exceed the limit before admission")
        return stream

    session.accept_stream = accept_stream  # type: ignore[method-assign]


class TcpEndpoint[T]:
    """A TCP dialer and listener. `register` is called after each handshake, and `dial` returns its result."""

    def __init__(
        self, upgrader: Any, nursery: trio.Nursery, register: Callable[[IMuxedConn, ConnectionQuota], Awaitable[T]]
    ) -> None:
        self._upgrader = upgrader
        self._nursery = nursery
        self._register = register
        self._inbound_pool = UnadmittedPool()

    async def dial(self, address: Address, pool: UnadmittedPool) -> T:
        return await self._upgrade(await trio.open_tcp_stream(*address), pool.add_connection(), is_initiator=True)

    async def serve(self, listener: trio.SocketListener) -> None:
        while True:
            try:
                stream = await listener.accept()
            except OSError:  # out of descriptors
                await trio.sleep(_ACCEPT_RETRY_SECONDS)
            else:
                self._nursery.start_soon(self._accept, stream, self._inbound_pool.add_connection())

    async def _accept(self, stream: trio.SocketStream, quota: ConnectionQuota) -> None:
        try:
            await self._upgrade(stream, quota, is_initiator=False)
        except Exception as error:  # py-libp2p's errors share no base class
            log.debug("An inbound TCP handshake failed: %r", error)

    async def _upgrade(self, stream: trio.SocketStream, quota: ConnectionQuota, *, is_initiator: bool) -> T:
        limited_stream = _LimitedStream(stream, quota)
        raw, security = RawConnection(limited_stream, is_initiator), self._upgrader.security_multistream
        try:
            self._nursery.start_soon(limited_stream.close_on_expiry)
            secured = await (security.secure_outbound(raw, None) if is_initiator else security.secure_inbound(raw))
            session = await self._upgrader.upgrade_connection(secured, secured.get_remote_peer())
            _limit_streams(session, quota)
            return await self._register(session, quota)
        except BaseException:
            quota.close()
            stream.socket.close()
            raise
