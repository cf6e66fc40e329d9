"""The admission handshake, over in-memory streams."""

import pytest
import trio
import trio.testing

from p2p.auth import admission
from p2p.auth.admission import Hello, PeerInfo
from p2p.auth.token import Token
from p2p.channel import Channel
from p2p.errors import RefusedError

SECRET = "a secret of more than twenty characters"


def make_hello(id, version="1"):
    return Hello(PeerInfo(id, f"node-{id}", ()), "worker", version, "")


async def run_handshake(dialler_secret=SECRET, version="1", observed_id="a"):
    """Run both ends of a handshake. Return their outcomes and the bytes that they sent, keyed by `is_initiator`."""
    streams, outcomes, sent = trio.testing.memory_stream_pair(), {}, {True: b"", False: b""}

    async def run_side(is_initiator, stream, *arguments):
        send_all = stream.send_all

        async def record_send(data):
            sent[is_initiator] += data
            await send_all(data)

        stream.send_all = record_send
        try:
            outcomes[is_initiator] = await admission.authenticate_peer(
                Channel(stream), *arguments, is_initiator=is_initiator
            )
        except RefusedError as error:
            outcomes[is_initiator] = str(error)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_side, True, streams[0], Token(dialler_secret), make_hello("a", version), "b")
        nursery.start_soon(run_side, False, streams[1], Token(SECRET), make_hello("b"), observed_id)
    return outcomes, sent


async def test_matching_tokens_authenticate():
    assert (await run_handshake())[0] == {True: make_hello("b"), False: make_hello("a")}


async def test_wrong_token_is_refused():
    outcomes, sent = await run_handshake(SECRET + "!")
    assert outcomes[True] == outcomes[False] and "wrong token" in outcomes[True]
    assert b"node-b" not in sent[False] and b"Proof" not in sent[False]


async def test_version_mismatch_is_refused():
    outcomes, _ = await run_handshake(version="2")
    assert outcomes[True] == outcomes[False] and "node-a runs 2, and node-b runs 1" in outcomes[True]


async def test_proof_cannot_be_reused():
    assert "wrong token" in (await run_handshake(observed_id="intermediary"))[0][False]
    local_end, remote_end = trio.testing.memory_stream_pair()
    await local_end.send_all((await run_handshake())[1][True])
    with pytest.raises(RefusedError, match="wrong token"):
        await admission.authenticate_peer(Channel(remote_end), Token(SECRET), make_hello("b"), "a", is_initiator=False)
