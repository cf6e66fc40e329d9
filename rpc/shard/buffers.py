"""A shard's buffers. All engines of a deployment share the weights, and each has its own caches and compute buffers."""

from collections.abc import Callable

from rpc.protocol import wire
from rpc.protocol.wire import DEVICE_AND_U64, RpcCommand, RpcError
from rpc.transport.server_connection import RpcServerConnection


class BufferAllocationError(RpcError):
    """The server could not allocate a buffer."""

    def __init__(self, device: int, size: int) -> None:
        super().__init__(f"device {device} cannot allocate a buffer of {size >> 20} MiB")
        self.device = device
        self.size = size


class BufferRegistry:
    """Every buffer on one server. The first engine records its load here, before any other engine starts."""

    def __init__(self, reserve_memory: Callable[[int, int], None] = lambda *_: None) -> None:
        """`reserve_memory(device, total_bytes)` runs on the event loop before each allocation, and may reject it."""
        self._reserve_memory = reserve_memory
        self.sizes: dict[object, tuple[int, int]] = {}
        """The device and size of each buffer, including those that are being allocated."""
        self.load_allocations: list[tuple[bytes, bytes]] = []
        """The request and response of each allocation in the first engine's load."""
        self.weight_tensors: set[tuple[bytes, bytes]] = set()
        """The name and location of each tensor that has received weights."""
        self.weight_buffers: set[bytes] = set()
        self.is_loaded = False
        self.free_count = 0
        """The number of buffers freed. Each time, the server discards the cached graphs of all engines."""

    async def reserve_buffer(self, device: int, size: int) -> object:
        """Return the key in `sizes` of a new buffer."""
        sizes = list(self.sizes.values())
        self._reserve_memory(device, size + sum(buffer_bytes for index, buffer_bytes in sizes if index == device))
        self.sizes[key := object()] = device, size
        return key


class EngineBuffers:
    """One engine's buffers. Engines load alike, so a later one gets the first one's Nth buffer if it has weights."""

    def __init__(self, registry: BufferRegistry, server: RpcServerConnection) -> None:
        self._registry, self._server = registry, server
        self.is_loader = not registry.is_loaded
        """Whether this engine's weights are written. Those of the others are only checked against them."""
        self._allocation_count = 0
        self._own_keys: dict[bytes, object] = {}

    def allocate_buffer(self, body: bytes) -> bytes:
        """Return the response to an ALLOC_BUFFER, followed by the buffer's base address."""
        registry, server, index = self._registry, self._server, self._allocation_count
        self._allocation_count += 1
        if not self.is_loader and index < len(registry.load_allocations):
            request, response = registry.load_allocations[index]
            if request == body and response[:8] in registry.weight_buffers:
                return response
        device, size = DEVICE_AND_U64.unpack(body)
        key = server.poller.call_async(lambda: registry.reserve_buffer(device, size))
        response = server.call_command(RpcCommand.ALLOC_BUFFER, body)
        if not any(response[:8]):
            raise BufferAllocationError(device, size)
        self._own_keys[response[:8]] = key
        response += server.call_command(RpcCommand.BUFFER_GET_BASE, response[:8])
        if not registry.is_loaded:
            registry.load_allocations.append((body, response))
        return response

    def record_weights(self, tensor: bytes) -> None:
        """Record that the loader writes weights to `tensor`. For another engine, raise unless it has."""
        identity = wire.get_tensor_name(tensor), tensor[wire.BUFFER_FIELD] + tensor[wire.DATA_FIELD]
        if self.is_loader:
            self._registry.weight_tensors.add(identity)
            self._registry.weight_buffers.add(tensor[wire.BUFFER_FIELD])
        elif identity not in self._registry.weight_tensors:
            raise RpcError(f"an engine has {identity[0].decode(errors='replace')} elsewhere than the first engine")

    def finish_loading(self) -> None:
        self._registry.is_loaded = True

    def free_buffer(self, pointer: bytes) -> None:
        """Free a buffer, unless it has weights. Those last as long as the server."""
        if pointer in self._own_keys and pointer not in self._registry.weight_buffers:
            self._server.acquire()
            self._server.send_command(RpcCommand.FREE_BUFFER, pointer)
            self._registry.free_count += 1
            del self._registry.sizes[self._own_keys.pop(pointer)]

    def free_all(self) -> None:
        for pointer in list(self._own_keys):
            self.free_buffer(pointer)
