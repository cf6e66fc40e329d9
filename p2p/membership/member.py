"""The session with an admitted peer: heartbeats, control messages and liveness state."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import trio

from p2p.address import Address
from p2p.auth.admission import DuplicateCoordinator, Hello, PeerInfo
from p2p.channel import Channel, Message
from p2p.network_errors import NETWORK_ERRORS

if TYPE_CHECKING:
    from p2p.libp2p.host import Libp2pConnection

MemberState = Literal["live", "silent", "gone"]
DisconnectReason = Literal["stopped", "token_changed"]

TICK_SECONDS = 0.25
HEARTBEAT_SECONDS = 0.6
_GOODBYE_TIMEOUT_SECONDS = 1
_OVERDUE_SECONDS = 1.5
UNRESPONSIVE_TIMEOUT_SECONDS = 2.75
LOSS_TIMEOUT_SECONDS = {"tcp": 60.0, "quic": 8.0}
"""By transport. TCP detects a killed peer immediately, so missing heartbeats mean a stall. QUIC cannot tell."""


def get_member_state(idle_tick_count: int, transport: str) -> MemberState:
    """Return the state of a peer that has sent nothing for `idle_tick_count` ticks.

    The timeouts count this process's ticks, so they exclude any time for which this process was suspended.
    """
    idle_seconds = round(idle_tick_count * TICK_SECONDS, 3)
    if idle_seconds >= LOSS_TIMEOUT_SECONDS[transport]:
        return "gone"
    return "silent" if idle_seconds >= UNRESPONSIVE_TIMEOUT_SECONDS else "live"


class Heartbeat(Message, frozen=True, omit_defaults=True):
    sent_at: float
    echo_time: float | None = None
    """The `sent_at` of the last heartbeat received, plus the time since its receipt. It gives the round-trip time."""
    status: bytes | None = None
    """The sender's status, when it has changed."""


class DialBackRequest(Message, frozen=True):
    """A request that `dialer_id` dial `requester`, which cannot dial it. The coordinator forwards the request."""

    dialer_id: str
    requester: PeerInfo
    request_id: str
    is_exact: bool = False
    """Whether the dialer must use only the addresses in `requester`, and no others that it knows."""


class AddressUpdate(Message, frozen=True):
    """The sender's current addresses."""

    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=15)]


class Goodbye(Message, frozen=True):
    """A notification that the sender is ending the session deliberately."""

    reason: DisconnectReason


ControlMessage = DialBackRequest | DuplicateCoordinator
ControlHandler = Callable[[ControlMessage], None]


class Member:
    """An admitted peer, until its process exits or is lost. A new session can replace a stalled one."""

    def __init__(self, hello: Hello, connection: Libp2pConnection, on_change: Callable[[Member], None]):
        self.peer_info = hello.peer_info
        self.role = hello.role
        self.incarnation = hello.incarnation
        self.connection = connection
        self.state: MemberState = "live"
        self.disconnect_reason: DisconnectReason | None = None
        """The reason for the disconnection, if either end closed the session deliberately."""
        self.status = b""
        self.heartbeat_count = 0
        self._on_change = on_change
        self._idle_tick_count = 0
        self._announced_addresses: tuple[Address, ...] | None = None
        self._round_trips: deque[float] = deque(maxlen=12)
        self._clock_offset: float | None = None
        self._session_scope = trio.CancelScope()
        self._session_ended = trio.Event()
        self._outbox_writer, self._outbox_reader = trio.open_memory_channel[ControlMessage | AddressUpdate | None](256)

    @property
    def round_trip(self) -> float | None:
        return min(self._round_trips, default=None)

    @property
    def is_overdue(self) -> bool:
        """Whether to dial a new session, so that another network can take over before the peer is unresponsive."""
        is_late = self._idle_tick_count * TICK_SECONDS >= _OVERDUE_SECONDS
        return self.state != "live" or (is_late and len(self.peer_info.addresses) > 1)

    def announce_addresses(self, addresses: tuple[Address, ...]) -> None:
        """Send this node's `addresses`, unless they have already been sent in the current session."""
        if addresses != self._announced_addresses:
            self._announced_addresses = addresses
            self.enqueue_message(AddressUpdate(addresses))

    def _update_addresses(self, addresses: tuple[Address, ...]) -> None:
        addresses = tuple(dict.fromkeys(filter(None, (self.connection.dialled_address, *addresses))))
        if addresses != self.peer_info.addresses:
            self.peer_info = msgspec.structs.replace(self.peer_info, addresses=addresses)
            self._on_change(self)

    def check_liveness(self) -> None:
        self._idle_tick_count += 1
        self._set_state(get_member_state(self._idle_tick_count, self.connection.transport))

    def renew_session(self, peer_info: PeerInfo) -> None:
        """Record a new session. An unresponsive peer's status is stale, so clear it until the first heartbeat."""
        self.peer_info = peer_info
        if self.state == "silent":
            self.status = b""
        self._record_activity()

    def _record_activity(self) -> None:
        self._idle_tick_count = 0
        self._set_state("live")

    def mark_gone(self) -> None:
        self._set_state("gone")

    def begin_disconnect(self, reason: DisconnectReason) -> None:
        """Mark the member as gone, but keep its session open until `send_goodbye` has sent `reason`."""
        self.state, self.disconnect_reason = "gone", reason
        self._on_change(self)

    async def send_goodbye(self) -> None:
        """Send `Goodbye`, and wait briefly for the peer to close the session. Closing first could lose the message."""
        assert self.disconnect_reason is not None
        with trio.move_on_after(_GOODBYE_TIMEOUT_SECONDS), contextlib.suppress(*NETWORK_ERRORS):
            await self._channel.send(Goodbye(self.disconnect_reason))
            await self._session_ended.wait()
        self._session_scope.cancel()

    def enqueue_message(self, message: ControlMessage | AddressUpdate | None) -> None:
        """Queue `message`, best effort, followed by an immediate heartbeat. None triggers only the heartbeat."""
        with contextlib.suppress(trio.WouldBlock):
            self._outbox_writer.send_nowait(message)

    def _set_state(self, state: MemberState) -> None:
        if self.state not in (state, "gone"):
            self.state = state
            if state == "gone":
                self._session_scope.cancel()
            self._on_change(self)

    async def run_session(
        self,
        connection: Libp2pConnection,
        channel: Channel,
        get_status: Callable[[], bytes],
        on_control: ControlHandler,
    ) -> None:
        """Exchange heartbeats and control messages on `channel` until the session ends or a new one replaces it."""
        # If the old session closed immediately, a peer that has not yet switched would consider this node lost.
        self._session_scope.relative_deadline = 3
        self._session_scope = scope = trio.CancelScope()
        self.connection, self._channel = connection, channel
        self._announced_addresses = None
        try:
            with scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._send_heartbeats, channel, get_status)
                    await self._receive_messages(channel, on_control)
        except* NETWORK_ERRORS:
            pass
        finally:
            if self._session_scope is scope:
                self._session_ended.set()
                self.mark_gone()

    async def _send_heartbeats(self, channel: Channel, get_status: Callable[[], bytes]) -> None:
        sent_status = b""
        while self._channel is channel:
            now, status = trio.current_time(), get_status()
            echo_time = None if self._clock_offset is None else now + self._clock_offset
            await channel.send(Heartbeat(now, echo_time, None if status == sent_status else status))
            sent_status = status
            message = None
            with trio.move_on_after(HEARTBEAT_SECONDS):
                message = await self._outbox_reader.receive()
            if message is not None:
                await channel.send(message)

    async def _receive_messages(self, channel: Channel, on_control: ControlHandler) -> None:
        while True:
            message = await channel.receive(Heartbeat | ControlMessage | AddressUpdate | Goodbye)
            if isinstance(message, Goodbye):
                self.disconnect_reason = self.disconnect_reason or message.reason
                self._session_scope.cancel()
                return self.mark_gone()
            if self.state == "gone":
                continue
            self._record_activity()
            if isinstance(message, AddressUpdate):
                self._update_addresses(message.addresses)
                continue
            if not isinstance(message, Heartbeat):
                on_control(message)
                continue
            now = trio.current_time()
            self.heartbeat_count += 1
            self._clock_offset = message.sent_at - now
            if message.echo_time is not None:
                self._round_trips.append(max(0.0, now - message.echo_time))
            if message.status is not None and channel is self._channel:  # a replaced session's status is stale
                self.status = message.status
                self._on_change(self)
