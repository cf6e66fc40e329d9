"""Port binding and flow control of the libp2p host."""

import pytest
import trio
import trio.testing

from p2p.address import Address, find_free_ports
from p2p.channel import receive_exactly
from p2p.errors import P2pError
from p2p.libp2p import stream_adapter
from p2p.libp2p.host import open_host

LOOPBACK = Address("127.0.0.1", 0)


def test_port_in_use_is_refused():
    async def main():
        address = find_free_ports(LOOPBACK)
        async with open_host(bytes(32), address, list):
            with pytest.raises(P2pError, match="another node"):
                find_free_ports(address)

    trio.run(main)


@pytest.mark.parametrize("transport", ["tcp", "quic"])
async def test_stalled_reader_loses_no_data(transport):
    """Without flow control, QUIC drops unread data beyond 2 MB, and yamux fails after 5 s."""
    data, address = bytes(range(256)) * 12_000, find_free_ports(LOOPBACK)
    async with (
        open_host(b"a" * 32, address, list) as server,
        open_host(b"b" * 32, find_free_ports(LOOPBACK), list) as caller,
    ):
        server.set_stream_handler("/test", lambda _, stream: stream.send_all(data))
        connection = await getattr(caller, f"dial_{transport}")(address)
        assert (connection.peer_id, connection.transport) == (server.id, transport)
        async with await connection.open_stream("/test") as stream:
            with caller.admit_connection(connection), server.admit_connection(server.get_connections()[0]):
                await trio.sleep(5.5 if transport == "tcp" else 1.5)
                assert len(stream._receive_buffer) <= stream_adapter.WINDOW_BYTES
                assert await receive_exactly(stream, len(data)) == data
                assert await stream.receive_some() == b""
