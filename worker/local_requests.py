"""Server for queries from commands on this node's machine. `worker/common/local_nodes.py` has the client."""

import contextlib
import hmac
import logging
import os
from typing import cast

import msgspec
import trio

from p2p.admission_limits import ConnectionQuota, UnadmittedPool
from p2p.network_errors import NETWORK_ERRORS
from p2p.node import Node
from worker.common.local_nodes import (
    LOOPBACK,
    CoordinatorConnection,
    DeviceMemoryStatus,
    LocalNodeRegistration,
    LocalNodeStatus,
)
from worker.protocol import version
from worker.service import Worker

log = logging.getLogger(__name__)

_ANNOUNCE_RETRY_SECONDS = 2
_MAX_REQUEST_BYTES = 128
_REQUEST_TIMEOUT_SECONDS = 2
_RESPONSE_TIMEOUT_SECONDS = 30


def _build_status(node: Node, worker: Worker | None, release: str) -> LocalNodeStatus:
    config, coordinator = node.config, None
    if member := next((member for member in node.members.values() if member.role == "coordinator"), None):
        address = next(iter(member.peer_info.addresses), None)
        coordinator = CoordinatorConnection(
            member.peer_info.name, address, member.connection.transport, member.state == "silent"
        )
    status = LocalNodeStatus(
        role=config.role,
        name=config.name,
        id=node.id,
        pid=os.getpid(),
        version=release,
        listen=node.listen_address,
        uses_mdns=config.mdns,
        coordinator=coordinator,
        problems=list(node.peer_warnings.active.values()),
    )
    if worker:
        worker_status = worker.status
        status.state, status.cache_quota = worker_status.state, worker.cache.quota
        status.holdings = worker.list_reservations()
        status.memory = [
            DeviceMemoryStatus(d.name, d.description, worker_status.get_available_bytes(d), d.limit_bytes)
            for d in worker_status.devices
        ]
        status.problems += worker_status.problems
    return status


async def _handle_query(query: bytes, node: Node, worker: Worker | None, release: str) -> object:
    if query == b"status":
        return _build_status(node, worker, release)
    if query == b"pinned":
        return worker.cache.list_pinned_names() if worker else []
    if query == b"recount" and worker:
        await worker.recount_cache()
    return True


async def serve_queries(
    registration: LocalNodeRegistration, node: Node, worker: Worker | None, task_status: trio.TaskStatus[None]
) -> None:
    # Any account can connect, and idle connections must not block a command.
    pool = UnadmittedPool()
    # Read the version once, because an upgrade can replace the installed package while the node runs.
    release = version.format_version()

    async def handle_connection(stream: trio.SocketStream, quota: ConnectionQuota) -> None:
        with contextlib.suppress(*NETWORK_ERRORS), contextlib.closing(quota), stream.socket, quota.scope:
            request = b""
            with trio.fail_after(_REQUEST_TIMEOUT_SECONDS):
                while len(request) < _MAX_REQUEST_BYTES and (chunk := await stream.receive_some(_MAX_REQUEST_BYTES)):
                    request += chunk
            key, _, query = request.partition(b" ")
            if hmac.compare_digest(key, registration.key.encode()):
                quota.admit()
                with trio.fail_after(_RESPONSE_TIMEOUT_SECONDS):
                    await stream.send_all(msgspec.json.encode(await _handle_query(query, node, worker, release)))

    (listener,) = await trio.open_tcp_listeners(0, host=LOOPBACK)
    async with listener, trio.open_nursery() as nursery:
        port = cast(int, listener.socket.getsockname()[1])
        if problem := registration.publish_port(port):
            log.warning("%s Until then, `localai-worker status` and `cache` cannot reach this node.", problem)
        task_status.started()
        while problem:
            await trio.sleep(_ANNOUNCE_RETRY_SECONDS)
            problem = registration.publish_port(port)
        while True:
            try:
                nursery.start_soon(handle_connection, await listener.accept(), pool.add_connection())
            except OSError:  # out of file descriptors
                await trio.sleep(0.1)
