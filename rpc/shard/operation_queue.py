"""The queue of operations that a shard has not yet executed."""

from collections import deque

from rpc.protocol.operations import ProxyOp
from rpc.protocol.wire import RpcCommand

MAX_QUEUED_BYTES = 16 << 20
_WRITE_COMMANDS = frozenset(
    {ProxyOp.SET_WEIGHTS, ProxyOp.SMALL_SETS, ProxyOp.SET_COMPRESSED, RpcCommand.SET_TENSOR, RpcCommand.SET_TENSOR_2D}
)
_INDEPENDENT_COMMANDS = frozenset({RpcCommand.ALLOC_BUFFER, RpcCommand.GET_ALLOC_SIZE})

QueuedOperation = tuple[int, bytes]


class OperationQueue:
    """A FIFO queue with one reordering, which has no observable effect.

    While only writes are queued, as during a load, a new buffer is allocated and cleared ahead of them. The engine can
    then set up its KV cache while the weights are still being transferred.
    """

    def __init__(self) -> None:
        self._ordered: deque[QueuedOperation] = deque()
        self._expedited: deque[QueuedOperation] = deque()
        self._non_write_count = 0
        self._queued_bytes = 0
        self.unwritten_buffers: set[bytes] = set()
        """The buffers that were allocated after the last write was queued, and which no queued write can target."""

    def __bool__(self) -> bool:
        return bool(self._ordered or self._expedited)

    def push(self, command: int, body: bytes) -> None:
        self._queued_bytes += len(body)
        is_independent = command in _INDEPENDENT_COMMANDS or (
            command == RpcCommand.BUFFER_CLEAR and body[:8] in self.unwritten_buffers
        )
        if is_independent and not self._non_write_count:
            self._expedited.append((command, body))
        else:
            self._ordered.append((command, body))
            self._non_write_count += command not in _WRITE_COMMANDS
            self.unwritten_buffers.clear()

    def pop(self) -> QueuedOperation:
        if self._expedited:
            operation = self._expedited.popleft()
        else:
            operation = self._ordered.popleft()
            self._non_write_count -= operation[0] not in _WRITE_COMMANDS
        self._queued_bytes -= len(operation[1])
        return operation

    @property
    def is_full(self) -> bool:
        return self._queued_bytes > MAX_QUEUED_BYTES
