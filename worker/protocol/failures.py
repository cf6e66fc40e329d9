"""Structured failures of a deployment's components, which nodes forward and the scheduler acts on."""

from collections.abc import Mapping
from typing import Literal

from p2p.channel import Message
from p2p.errors import UnreachableError, get_primary_error
from p2p.network_errors import STREAM_ERRORS, describe_network_error
from rpc.protocol.wire import ConnectionClosedError
from rpc.shard.buffers import BufferAllocationError
from worker.common.errors import ClusterError
from worker.common.units import format_size


class Failure(Message, frozen=True):
    kind: Literal["lost", "silent", "cut", "memory", "fault"]
    """`lost`: the node disconnected. `silent`: it is unresponsive. `cut`: its heartbeats arrive, but its streams are
    unresponsive. `memory`: a device had less memory than planned. `fault`: any other error.
    """
    node: str
    """The ID of the node at fault."""
    detail: str = ""
    """A human-readable description, which no code interprets."""
    device: str | None = None
    required_bytes: int | None = None
    available_bytes: int | None = None
    """Set if the worker rejected the reservation before allocating, in which case its status is already accurate."""
    reporter: str | None = None
    """The node that observed the unresponsive streams, or None if that is the coordinator."""

    def format_message(self, node_names: Mapping[str, str]) -> str:
        """Return a clause with no capital letter or full stop, so that it can follow "because"."""
        node = f"node {node_names.get(self.node, self.node)}"
        if self.kind == "lost":
            return self.detail or f"{node} was lost"
        if self.reporter:
            return f"node {node_names.get(self.reporter, self.reporter)} cannot reach {node}"
        return f"{node} stopped answering" if self.kind in ("silent", "cut") else f"{node}: {self.format_cause()}"

    def format_cause(self) -> str:
        if self.required_bytes is None:
            return self.detail
        available_text = "" if self.available_bytes is None else f": it can spare {format_size(self.available_bytes)}"
        return f"{self.device} cannot allocate {format_size(self.required_bytes)}{available_text}"


class FailureError(ClusterError):
    """An exception that propagates a `Failure` to the task that reports it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.format_cause())
        self.failure = failure


class OutOfMemoryError(ClusterError):
    """A device of this node has insufficient memory."""

    def __init__(
        self,
        detail: str = "",
        device: str | None = None,
        required_bytes: int | None = None,
        available_bytes: int | None = None,
    ) -> None:
        self.failure = Failure("memory", "", detail, device, required_bytes, available_bytes)
        super().__init__(self.failure.format_cause())


def convert_to_failure(error: BaseException, node: str, devices: tuple[str, ...] = ()) -> Failure:
    """Convert an `error` raised on `node` to a Failure. `devices` names the devices of its RPC server."""
    match error := get_primary_error(error):
        case FailureError():
            return error.failure
        case OutOfMemoryError(failure=failure):
            return Failure(
                "memory", node, failure.detail, failure.device, failure.required_bytes, failure.available_bytes
            )
        case BufferAllocationError():
            return Failure("memory", node, device=devices[error.device], required_bytes=error.size)
        case UnreachableError():
            return Failure("lost", error.peer_id, str(error))
    if isinstance(error, (ConnectionClosedError, *STREAM_ERRORS)):
        return Failure("lost", node, "")
    return Failure("fault", node, describe_network_error(error))
