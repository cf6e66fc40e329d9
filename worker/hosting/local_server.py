"""An RPC server for one of the head's own devices, for when llama.cpp's `--device` flags cannot name it."""

import contextlib
import socket
from collections.abc import AsyncIterator

import trio

from rpc.head.shard_connection import ShardSpec
from rpc.shard.proxy import ShardContext, run_shard_proxy
from worker.engines.llama.rpc_server import open_rpc_server
from worker.hardware.memory_tracker import Reservation
from worker.hosting.resources import HostingContext


@contextlib.asynccontextmanager
async def open_local_server(
    resources: HostingContext, reservation: Reservation, device: str
) -> AsyncIterator[ShardSpec]:
    """Yield an additional shard for the head proxy, within the head's `reservation`. Raise if its server fails.

    The shard receives weights as data from the engine, because the head's files contain all the tensors that it needs.
    """
    devices = resources.devices
    server_context = open_rpc_server(
        devices.runtime.directory, (device,), devices.decode_speeds, devices.threads, devices.env
    )
    head_socket, shard_socket = socket.socketpair()
    with head_socket, shard_socket:
        async with server_context as (server, device_infos, child), trio.open_nursery() as nursery:
            reservation.children.append(child)
            nursery.start_soon(run_shard_proxy, shard_socket, server, ShardContext())
            yield ShardSpec(resources.node.get_peer_info().name, head_socket, device_infos, accepts_weight_refs=False)
            nursery.cancel_scope.cancel()
