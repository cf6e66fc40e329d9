"""Serves the API over HTTP.

Hypercorn implements the protocol, but this module accepts the connections. Hypercorn's accept loop has no limit, so
it could exhaust the file descriptors of the process.
"""

import logging
import resource
import socket
from typing import Any

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Event, Updated
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.api.http.tls import ServerCertificate
from p2p.address import Address, bind_socket, resolve_bind_hosts
from worker.common.errors import ClusterError

log = logging.getLogger("coordinator.http")

_BACKLOG = 2048
_MAX_CONNECTIONS = 4096
_DESCRIPTORS_PER_CONNECTION = 3  # its socket, its stream to an engine, and a spare for the rest of the process
_MIN_IDLE_SECONDS = 1  # a connection that has been idle for less than this is probably about to send a request
_RETRY_INTERVAL_SECONDS = 0.02
_HANDSHAKE_TIMEOUT_SECONDS = 10


def bind_sockets(address: Address) -> list[socket.socket]:
    try:
        return [bind_socket(Address(host, address.port)) for host in resolve_bind_hosts(address.host)]
    except OSError as error:
        raise ClusterError(f"Cannot serve on {address}: {error.strerror}. Choose another with --address.") from None


class _HttpConnection(TCPServer):
    """A Hypercorn connection with its own `WorkerContext`, so that it can be closed independently of the others."""

    def __init__(self, app: Any, config: Config, stream: Any) -> None:
        super().__init__(ASGIWrapper(app), config, WorkerContext(None), {}, stream)
        self.idle_since: float | None = trio.current_time()

    async def close_when_idle(self) -> None:
        await self.context.terminated.set()

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, Updated):
            self.idle_since = trio.current_time() if event.idle else None
        await super().protocol_send(event)

    async def _read_data(self) -> None:
        """Read until EOF, then close. Hypercorn would keep a disconnected socket until the keep-alive timeout."""
        await super()._read_data()
        await self.close_when_idle()


def _discard_unread_body(app: ASGIApp) -> ASGIApp:
    """Wrap `app` to drain an unread request body, and to announce that its connection will close.

    Hypercorn cannot finish a response, or close its connection, while its receive queue is full. It closes a connection
    whose request is incomplete without a header that says so, and the client's next request on it would fail.
    """

    async def wrapped_app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        has_unread_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"

        async def receive_and_track() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body &= message.get("more_body", False)
            return message

        async def discard_messages() -> None:
            while True:
                await receive()

        async def send_and_discard(message: Message) -> None:
            if message["type"] == "http.response.start" and has_unread_body and scope["http_version"] == "1.1":
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                nursery.start_soon(discard_messages)
            await send(message)

        async with trio.open_nursery() as nursery:
            await app(scope, receive_and_track, send_and_discard)
            nursery.cancel_scope.cancel()

    return wrapped_app


async def serve_http(
    app: ASGIApp,
    sockets: list[socket.socket],
    certificate: ServerCertificate | None = None,
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Take ownership of `sockets`, which come from `bind_sockets`, and serve `app` on them until cancelled."""
    log.setLevel(logging.WARNING)
    config = Config()
    config.errorlog = log
    config.include_server_header = False
    config.keep_alive_timeout = 75  # exceeds clients' idle timeouts, so they never reuse a closing connection
    config.ssl_handshake_timeout = _HANDSHAKE_TIMEOUT_SECONDS
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = (
        min(_MAX_CONNECTIONS, descriptor_limit // _DESCRIPTORS_PER_CONNECTION)
        if descriptor_limit > 0
        else _MAX_CONNECTIONS
    )
    connections: set[_HttpConnection] = set()
    app = _discard_unread_body(app)

    async def run_connection(connection: _HttpConnection) -> None:
        try:
            await connection.run()
        except Exception:
            log.exception("An HTTP connection failed")
        finally:
            connections.remove(connection)
            await trio.aclose_forcefully(connection.stream)  # Hypercorn leaves it open after a failed handshake

    async def close_idle_connections() -> None:
        """Close the longest idle connections until the count is below `limit`. New clients wait in the backlog."""
        while len(connections) >= limit:
            cutoff = trio.current_time() - _MIN_IDLE_SECONDS
            idle = {
                candidate: candidate.idle_since
                for candidate in connections
                if candidate.idle_since and candidate.idle_since < cutoff
            }
            for connection in sorted(idle, key=idle.__getitem__)[: 1 + limit // 16]:
                await connection.close_when_idle()
            await trio.sleep(_RETRY_INTERVAL_SECONDS)

    async def accept_connections(listener: trio.SocketListener) -> None:
        async with listener:
            while True:
                await trio.lowlevel.wait_readable(listener.socket)
                await close_idle_connections()
                try:
                    stream: trio.abc.Stream = await listener.accept()
                except OSError:  # another part of the process has exhausted the file descriptors
                    await trio.sleep(_RETRY_INTERVAL_SECONDS)
                else:
                    if certificate:
                        stream = trio.SSLStream(
                            stream, certificate.get_context(), server_side=True, https_compatible=True
                        )
                    connections.add(connection := _HttpConnection(app, config, stream))
                    nursery.start_soon(run_connection, connection)

    async with trio.open_nursery() as nursery:
        for sock in sockets:
            sock.listen(_BACKLOG)
            nursery.start_soon(accept_connections, trio.SocketListener(trio.socket.socket(fileno=sock.detach())))
        task_status.started()
