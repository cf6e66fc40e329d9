"""A member's liveness state and status."""

from types import SimpleNamespace

import trio
import trio.testing

from p2p.auth.admission import Hello, PeerInfo
from p2p.channel import Channel
from p2p.membership import member


def test_loss_timeout_depends_on_transport():
    def get_state_after(seconds, transport):
        return member.get_member_state(round(seconds / member.TICK_SECONDS), transport)

    assert [get_state_after(seconds, "tcp") for seconds in (2, 3, 59, 60)] == ["live", "silent", "silent", "gone"]
    assert [get_state_after(seconds, "quic") for seconds in (2, 3, 8)] == ["live", "silent", "gone"]


async def test_new_session_discards_stale_status(nursery, autojump_clock):
    connection, changes = SimpleNamespace(transport="tcp", remote_host="127.0.0.1"), []
    hello = Hello(PeerInfo("id", "a", ()), "worker", "1", "first")
    peer = member.Member(hello, connection, lambda peer: peer.status and changes.append((peer.state, peer.status)))

    def start_session():
        local_end, remote_end = map(Channel, trio.testing.memory_stream_pair())
        nursery.start_soon(peer.run_session, connection, local_end, bytes, print)
        return remote_end

    async def send_heartbeat(remote_end, status):
        await remote_end.send(member.Heartbeat(0, status=status))
        await trio.testing.wait_all_tasks_blocked()

    await send_heartbeat(old := start_session(), b"before")
    while peer.state == "live":
        peer.check_liveness()
    peer.renew_session(hello.peer_info)
    await send_heartbeat(start_session(), b"now")
    await send_heartbeat(old, b"late")
    assert changes == [("live", b"before"), ("silent", b"before"), ("live", b"now")]
