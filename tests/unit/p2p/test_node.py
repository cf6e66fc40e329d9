"""Real nodes on loopback admit members and refuse other peers."""

import contextlib
import logging

import pytest
import trio
import trio.testing
from localai_vendor.libp2p.exceptions import BaseLibp2pError
from localai_vendor.libp2p.kad_dht.pb.kademlia_pb2 import Message as KadMessage
from localai_vendor.libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator

from p2p.address import Address, find_free_ports
from p2p.auth import secrets
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.channel import Channel
from p2p.config import NodeConfig
from p2p.errors import P2pError
from p2p.libp2p.host import open_host
from p2p.node import open_node
from p2p.streams import manager

SECRET = "a secret of more than twenty characters"
LOOPBACK = Address("127.0.0.1", 0)


def make_config(directory, role, name, secret=SECRET, version="1", **options):
    return NodeConfig(role, name, version, Token(secret), directory / name, LOOPBACK, **options)


async def wait_until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.02)


@pytest.mark.parametrize(
    ("change", "reason"), [({"secret": SECRET + "!"}, "wrong token"), ({"version": "2"}, "runs 2")]
)
async def test_both_nodes_log_refusal(tmp_path, caplog, change, reason):
    caplog.set_level(logging.WARNING)
    async with (
        open_node(make_config(tmp_path, "coordinator", "c")) as coordinator,
        open_node(make_config(tmp_path, "worker", "w", peers=(coordinator.listen_address,), **change)) as worker,
    ):
        await wait_until(lambda: coordinator.peer_warnings.active and worker.peer_warnings.active)
        assert not coordinator.members and not worker.members
    assert [reason in record.message for record in caplog.records if record.name.startswith("p2p")] == [True, True]


async def test_duplicate_dials_create_one_member(tmp_path):
    address = find_free_ports(LOOPBACK)
    worker_config = make_config(tmp_path, "worker", "w", peers=(address, Address("localhost", address.port)))
    async with open_node(worker_config) as worker:
        coordinator_config = NodeConfig(
            "coordinator", "c", "1", Token(SECRET), tmp_path, address, peers=(worker.listen_address,)
        )
        async with open_node(coordinator_config) as coordinator:
            changes = []
            coordinator.member_listeners.append(lambda peer: changes.append(peer.state))
            await wait_until(lambda: coordinator.members)
            await trio.sleep(2)
            assert list(coordinator.members) == [worker.id] and changes == ["live"]


async def test_cloned_identity_is_refused(tmp_path):
    async with open_node(make_config(tmp_path, "coordinator", "c")) as coordinator:
        async with open_node(make_config(tmp_path, "worker", "w", peers=(coordinator.listen_address,))):
            await wait_until(lambda: coordinator.members)
            secrets.write_private_file(tmp_path / "clone" / "worker.key", (tmp_path / "w" / "worker.key").read_text())
            async with open_node(
                make_config(tmp_path, "worker", "clone", peers=(coordinator.listen_address,))
            ) as clone:
                await wait_until(lambda: "identity" in str(clone.peer_warnings.active))
            assert [peer.peer_info.name for peer in coordinator.members.values()] == ["w"]
        # This process may still hold the socket, so the peer can be unresponsive instead of gone.
        await wait_until(lambda: all(peer.state != "live" for peer in coordinator.members.values()))


async def query_dht(host, connection, query):
    with trio.fail_after(10):
        raw = await connection.inner.new_stream()
        try:
            await host.libp2p.multiselect_client.select_one_of(["/ipfs/kad/1.0.0"], MultiselectCommunicator(raw))
            await raw.write(query)
            return await raw.read(1)
        except BaseLibp2pError:
            return b""


@pytest.mark.parametrize("transport", ["tcp", "quic"])
async def test_unauthenticated_peer_reaches_no_service(tmp_path, transport):
    reached = []

    async def serve_stream(stream):
        reached.append(True)
        await stream.send_all(b"reached")

    async def request_service(opened):
        """Return the response, or b"" if the stream is closed or reset. A stream that stays open fails the test."""
        with trio.fail_after(10):
            try:
                async with await opened as stream:
                    await Channel(stream).send(manager.ServiceRequest("service"))
                    return await stream.receive_some()
            except P2pError, trio.BrokenResourceError:
                return b""

    async with (
        open_node(make_config(tmp_path, "coordinator", "c")) as coordinator,
        open_host(b"s" * 32, find_free_ports(LOOPBACK), list) as unauthenticated_host,
    ):
        coordinator.stream_manager.register_service("service", serve_stream)
        connection = await getattr(unauthenticated_host, f"dial_{transport}")(coordinator.listen_address)
        for protocol in ("/ipfs/id/1.0.0", "/ipfs/ping/1.0.0"):
            with pytest.raises(P2pError):
                await connection.open_stream(protocol)
        assert await request_service(connection.open_stream(manager.PROTOCOL)) == b""
        # The DHT has its own framing, so its admission check is tested with a real query.
        query = KadMessage(type=KadMessage.FIND_NODE, key=bytes(32)).SerializeToString()
        for admitted in (False, True):
            if admitted:
                coordinator._dht_client_ids.add(unauthenticated_host.id)
            assert bool(await query_dht(unauthenticated_host, connection, bytes([len(query)]) + query)) == admitted

        address = coordinator.listen_address.stream_address
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            await TlsCredentials(Token(SECRET + "!"), "outsider").connect(address, coordinator.id)
        unverified_credentials = TlsCredentials(Token(SECRET + "!"), "outsider")
        unverified_credentials._client_context.check_hostname = False
        unverified_credentials._client_context.verify_mode = 0
        assert await request_service(unverified_credentials.connect(address, coordinator.id)) == b""
        assert not reached and not coordinator.members
        valid_credentials = TlsCredentials(Token(SECRET), "member")
        assert await request_service(valid_credentials.connect(address, coordinator.id)) == b"reached"


async def test_worker_joins_despite_junk_traffic(tmp_path):
    async with open_node(make_config(tmp_path, "coordinator", "c")) as coordinator, contextlib.AsyncExitStack() as idle:
        with trio.socket.socket(type=trio.socket.SOCK_DGRAM) as udp:
            for n in range(150):
                noise = bytes([n, 255 - n, 0xC0 | n % 64]) * (n * 3)
                await udp.sendto(noise, coordinator.listen_address)
                for address in (coordinator.listen_address, coordinator.listen_address.stream_address):
                    stream = await idle.enter_async_context(await trio.open_tcp_stream(*address))
                    await stream.send_all(noise if n % 3 == 0 else b"")
        async with open_node(make_config(tmp_path, "worker", "w", peers=(coordinator.listen_address,))) as worker:
            await wait_until(lambda: worker.members)
            await (await worker.stream_manager.open_stream(coordinator.get_peer_info(), "echo")).aclose()
            assert worker.stream_manager.get_route(coordinator.id) == "direct"
