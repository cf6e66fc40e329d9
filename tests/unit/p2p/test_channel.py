"""Decoding of malformed and oversized messages."""

import contextlib

import msgspec
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from p2p import channel
from p2p.address import Address
from p2p.auth.admission import Hello, PeerInfo
from p2p.channel import Channel
from p2p.errors import P2pError
from p2p.membership import member
from worker.protocol import messages

LOOPBACK = Address("127.0.0.1", 0)
MESSAGES = [
    member.Heartbeat | member.DialBackRequest,
    Hello,
    messages.StartEngineRequest,
    messages.StartShardRequest,
    messages.WorkerStatus,
]
VALID_HELLO = msgspec.msgpack.encode(Hello(PeerInfo("id", "name", (LOOPBACK,)), "worker", "1", "2"))


@given(st.sampled_from(MESSAGES), st.binary(max_size=30), st.integers(0, len(VALID_HELLO)), st.integers(0, 200))
def test_decode_arbitrary_bytes(message_type, noise, offset, skip):
    with contextlib.suppress(P2pError):
        assert isinstance(
            channel.decode_message(VALID_HELLO[:offset] + noise + VALID_HELLO[offset + skip :], message_type),
            message_type,
        )


async def test_oversized_message_is_refused():
    local_end, remote_end = trio.testing.memory_stream_pair()
    await local_end.send_all((channel.MAX_MESSAGE_BYTES + 1).to_bytes(4))
    with pytest.raises(P2pError, match="over the limit"):
        await Channel(remote_end).receive(member.Heartbeat)
