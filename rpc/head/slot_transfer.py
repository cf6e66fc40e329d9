"""Keeps a shard's paged tensors off the network while the engine saves a slot to a file, or restores one.

In a save, the engine receives a marker and zeros for each tensor, and the proxy records which cells it asked for. In a
restore, the proxy discards the engine's data, and tells the shard which cells to fill from its own store.
"""

from collections.abc import Mapping

from rpc.head.checkpoints import TensorRegion
from rpc.head.engine_socket import EngineSocket
from rpc.head.shard_connection import ShardConnection
from rpc.protocol import wire
from rpc.protocol.operations import ProxyOp
from rpc.protocol.paged import CELL_RUN, PAGED_MARKER, RESTORE_HEADER, PagedTensor, get_restore_id
from rpc.protocol.wire import TENSOR, U64, RpcCommand

_ZEROS = memoryview(bytes(1 << 18))  # small enough to stay in the CPU's cache


class PagedAccess:
    """The cells of one tensor that the engine has read or written, in the order of the slot file."""

    def __init__(self, tensor: PagedTensor) -> None:
        self.tensor = tensor
        self.cell_runs: list[tuple[int, int]] = []
        self.byte_count = 0
        self._cell_stride, self._column_stride = tensor.cell_stride, tensor.column_stride

    def add_range(self, offset: int, size: int) -> None:
        if offset < self._column_stride:  # the other columns of a transposed tensor repeat the first one's cells
            self.cell_runs.append((offset // self._cell_stride, size // self._cell_stride))
        self.byte_count += size


def find_paged_tensor(descriptor: bytes, paged_tensors: Mapping[bytes, bool]) -> PagedTensor | None:
    """Return the paged tensor of which `descriptor` is the 2D view that the engine saves, or None."""
    is_transposed = paged_tensors.get(wire.get_tensor_name(descriptor).removesuffix(b" (view)"))
    if is_transposed is None or wire.get_tensor_shape(descriptor)[2] != 1:
        return None
    return PagedTensor(descriptor[: TENSOR.size], is_transposed)


class SlotSave:
    """One shard's part in a save. Read `accesses` only after the engine has finished."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.accesses: list[PagedAccess] = []

    def answer_read(self, body: bytes, region: TensorRegion, engine: EngineSocket, connection: ShardConnection) -> bool:
        """Respond to the GET whose body is `body` and return True, if it is for a paged tensor."""
        if not self.accesses or not body.startswith(self.accesses[-1].tensor.descriptor):
            if not (tensor := find_paged_tensor(body, connection.shard.paged_tensors)):
                return False
            if not self.accesses:  # the shard must have computed the rows before it is asked to store them
                connection.call_shard(RpcCommand.DEVICE_COUNT, b"")
            self.accesses.append(PagedAccess(tensor))
        access, size = self.accesses[-1], region.width * region.row_count
        marker = PAGED_MARKER.pack(self._secret, connection.index, len(self.accesses) - 1)[access.byte_count :][:size]
        access.add_range(region.offset, size)
        head_size = min(size - len(marker), 1 << 14)
        engine.send_response(b"".join((U64.pack(size), marker, _ZEROS[:head_size])))
        for position in range(len(marker) + head_size, size, len(_ZEROS)):
            engine.send(_ZEROS[: size - position])
        return True


class SlotRestore:
    """One shard's part in restoring `row_count` tokens from a file whose paged tensors start with `nonce`."""

    def __init__(self, nonce: bytes, row_count: int) -> None:
        self._nonce, self._row_count = nonce, row_count
        self._access: PagedAccess | None = None
        self._has_started = False

    def consume_write(
        self, header: bytes, region: TensorRegion, engine: EngineSocket, connection: ShardConnection
    ) -> bool:
        """Discard the data of the SET that starts with `header` and return True, if it is for a paged tensor."""
        if not self._access or not header.startswith(self._access.tensor.descriptor):
            if not (tensor := find_paged_tensor(header, connection.shard.paged_tensors)):
                return False
            self._access = PagedAccess(tensor)
        access, size = self._access, region.width * region.row_count
        if not self._has_started:  # the writes of an earlier, failed restore may still be arriving
            engine.fill_buffer(sample_size := min(size, 2 * len(self._nonce)))
            self._has_started = self._nonce in engine.buffer[:sample_size]
        engine.skip_bytes(size)
        if self._has_started:
            access.add_range(region.offset, size)
        if access.byte_count == self._row_count * access.tensor.row_bytes:
            prefix = access.tensor.descriptor + RESTORE_HEADER.pack(
                get_restore_id(self._nonce), access.tensor.is_transposed
            )
            runs = b"".join(CELL_RUN.pack(*run) for run in access.cell_runs)
            connection.enqueue_operation(ProxyOp.RESTORE_ROWS, prefix + runs)
            connection.flush_packet()
            self._access = None
        return True
