"""Sessions and streams end when a node stops or the token changes."""

import contextlib

import pytest
import trio
from localai_vendor.libp2p.kad_dht.kad_dht import DHTMode, KadDHT

from p2p import channel
from p2p.address import Address, find_free_ports
from p2p.auth.tls import TlsCredentials
from p2p.auth.token import Token
from p2p.config import NodeConfig
from p2p.libp2p.host import open_host
from p2p.network_errors import NETWORK_ERRORS
from p2p.node import open_node
from p2p.streams import manager

OLD_TOKEN, NEW_TOKEN = Token("the secret that was given away"), Token("the secret that takes its place")


def make_config(directory, role, name, token=OLD_TOKEN, **options):
    return NodeConfig(role, name, "1", token, directory / name, Address("127.0.0.1", 0), **options)


async def wait_until(condition):
    with trio.fail_after(20):
        while not condition():
            await trio.sleep(0.02)


async def test_stopping_node_sends_goodbye(tmp_path):
    async with open_node(make_config(tmp_path, "coordinator", "c")) as coordinator:
        async with open_node(make_config(tmp_path, "worker", "w", peers=(coordinator.listen_address,))) as worker:
            await wait_until(lambda: coordinator.members and worker.members)
            member = coordinator.members[worker.id]
        await wait_until(lambda: member.state == "gone")
        assert member.disconnect_reason == "stopped"


async def has_ended(stream):
    with contextlib.suppress(*NETWORK_ERRORS):
        return not await stream.receive_some()
    return True


@pytest.mark.parametrize("route", ["direct", "libp2p"])
async def test_token_change_closes_connections(tmp_path, route):
    async def hold_stream(stream):
        await stream.send_all(b"open")
        await stream.receive_some()

    async with (
        open_node(make_config(tmp_path, "coordinator", "c")) as coordinator,
        open_node(make_config(tmp_path, "worker", "w", peers=(coordinator.listen_address,))) as worker,
        contextlib.AsyncExitStack() as stack,
    ):
        await wait_until(lambda: coordinator.members and worker.members)
        member, streams = worker.members[coordinator.id], []
        for sender, receiver in ((coordinator, worker), (worker, coordinator)):
            receiver.stream_manager.register_service("hold", hold_stream)
            if route == "libp2p":  # a resumable stream would migrate to a direct connection, so a raw one is used
                stream = await sender.members[receiver.id].connection.open_stream(manager.PROTOCOL)
                await channel.Channel(stream).send(manager.ServiceRequest("hold"))
            else:
                stream = await sender.stream_manager.open_stream(receiver.get_peer_info(), "hold")
            streams.append(await stack.enter_async_context(stream))
            assert await stream.receive_some() == b"open"

        await coordinator.change_token(NEW_TOKEN)
        assert not coordinator.members
        with trio.fail_after(20):
            assert [await has_ended(stream) for stream in streams] == [True, True]
        await wait_until(lambda: "has since been changed" in str(worker.peer_warnings.active))
        assert member.disconnect_reason == "token_changed" and not coordinator.members
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            await TlsCredentials(OLD_TOKEN, "holder").connect(coordinator.listen_address.stream_address, coordinator.id)
        async with open_node(
            make_config(tmp_path, "worker", "fresh", NEW_TOKEN, peers=(coordinator.listen_address,))
        ) as new_worker:
            await wait_until(lambda: new_worker.members)
            async with await new_worker.stream_manager.open_stream(coordinator.get_peer_info(), "hold") as stream:
                assert await stream.receive_some() == b"open"
                assert new_worker.stream_manager.get_route(coordinator.id) == "direct"


async def test_token_change_aborts_admission(tmp_path):
    async with open_node(make_config(tmp_path, "coordinator", "c")) as coordinator:
        joined = []
        coordinator.member_listeners.append(joined.append)

        async def change_token_during_join(_):
            await coordinator.change_token(NEW_TOKEN)
            return False

        coordinator._is_running_clone = change_token_during_join
        async with open_node(make_config(tmp_path, "worker", "w", peers=(coordinator.listen_address,))) as worker:
            await wait_until(lambda: "wrong token" in str(worker.peer_warnings.active))
        assert not joined


async def test_token_change_updates_dht(tmp_path):
    dht_address = find_free_ports(Address("127.0.0.1", 0))
    async with open_host(b"d" * 32, dht_address, list) as dht_host:
        server = KadDHT(dht_host.libp2p, DHTMode.SERVER)
        async with open_node(make_config(tmp_path, "coordinator", "c", bootstrap=(dht_address,))) as coordinator:
            await wait_until(lambda: server.provider_store.providers)
            await coordinator.change_token(NEW_TOKEN)
            async with open_node(make_config(tmp_path, "worker", "w", NEW_TOKEN, bootstrap=(dht_address,))) as worker:
                await wait_until(lambda: worker.members)
