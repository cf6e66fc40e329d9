"""The streams between the shards of one deployment."""

import contextlib
import socket
from collections import defaultdict

import trio

from p2p.channel import receive_exactly
from worker.hosting.resources import HostingContext
from worker.protocol.messages import Service, StartShardRequest


class ShardPeerConnector:
    """Connects shards in pairs. The lower rank opens the stream, and sends its rank as the first byte."""

    def __init__(
        self, resources: HostingContext, request: StartShardRequest, engine_index: int, stack: contextlib.AsyncExitStack
    ) -> None:
        """Start accepting one engine's streams from other shards. All streams stay open until `stack` is closed."""
        self._resources, self._request, self._stack = resources, request, stack
        self._engine_index = engine_index
        self._accepted_sockets: dict[int, socket.socket] = {}
        self._accepted_events: defaultdict[int, trio.Event] = defaultdict(trio.Event)
        stack.enter_context(
            resources.register_handler(Service.ACTIVATIONS, request.deployment, self._accept_peer, engine_index)
        )

    async def connect(self, rank: int) -> socket.socket:
        """Return a socket to shard `rank`, by dialing a higher rank or waiting for a lower one.

        A higher rank is always listening, because the engine computes only after every shard is ready. If a lower rank
        has failed, the wait ends with the deployment.
        """
        request = self._request
        if rank < request.rank:
            await self._accepted_events[rank].wait()
            return self._accepted_sockets[rank]
        transport = await self._resources.create_attach_connector(
            request.rpc_nodes[rank], Service.ACTIVATIONS, request.deployment, self._engine_index
        )()
        stream = await self._stack.enter_async_context(self._resources.node.stream_manager.as_socket_stream(transport))
        await stream.send_all(bytes([request.rank]))
        return stream.socket

    async def _accept_peer(self, transport: trio.abc.Stream) -> None:
        (rank,) = await receive_exactly(transport, 1)
        if rank not in self._accepted_sockets:
            async with self._resources.node.stream_manager.as_socket_stream(transport) as stream:
                self._accepted_sockets[rank] = stream.socket
                self._accepted_events[rank].set()
                await trio.sleep_forever()
