"""Discovery of the nodes that run on this machine, and queries to them."""

import contextlib
import dataclasses
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
import trio

from p2p import admission_limits
from p2p.address import Address
from p2p.auth.token import Token
from p2p.config import NodeConfig
from p2p.node import open_node
from tests.support.client_helpers import run_cli
from tests.support.unauthenticated_clients import receive_or_eof
from worker import local_requests
from worker.common import local_nodes
from worker.common.errors import ClusterError
from worker.protocol import version

TOKEN = Token("a secret of more than twenty characters")


def test_killed_node_is_not_listed(tmp_path):
    script = "import os, pathlib, sys; from worker.common.local_nodes import register_local_node\n"
    script += "with register_local_node(pathlib.Path(sys.argv[1]), 'worker'): os._exit(0)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert len(list((tmp_path / "running").iterdir())) == 1 and not local_nodes.find_local_nodes(tmp_path)
    with local_nodes.register_local_node(tmp_path, "worker"):
        assert len(list((tmp_path / "running").iterdir())) == 1
        assert "starting" in run_cli("worker", "status", "--data-dir", tmp_path).stdout
    stopped = run_cli("worker", "status", "--data-dir", tmp_path)
    assert stopped.returncode == 1 and "No node" in stopped.stderr


def make_config(directory):
    return NodeConfig("worker", "w", "1", TOKEN, directory / "w", Address("127.0.0.1", 0))


async def test_local_request_requires_key(tmp_path):
    with local_nodes.register_local_node(tmp_path, "worker") as registration:
        async with open_node(make_config(tmp_path)) as node, trio.open_nursery() as nursery:
            await nursery.start(local_requests.serve_queries, registration, node, None)
            (local_node,) = local_nodes.find_local_nodes(tmp_path)
            wrong_key_node = dataclasses.replace(
                local_node, endpoint=msgspec.structs.replace(local_node.endpoint, key="guess")
            )
            # An idle connection must not block other queries.
            with socket.create_connection((local_nodes.LOOPBACK, local_node.endpoint.port)):
                status = await trio.to_thread.run_sync(local_node.send_query, "status", local_nodes.LocalNodeStatus)
                assert status.id == node.id
                with pytest.raises(ClusterError, match="does not answer"):
                    await trio.to_thread.run_sync(wrong_key_node.send_query, "status", local_nodes.LocalNodeStatus)
            nursery.cancel_scope.cancel()


async def test_status_reports_running_version(tmp_path, monkeypatch):
    running_version = version.format_version()
    with local_nodes.register_local_node(tmp_path, "worker") as registration:
        async with open_node(make_config(tmp_path)) as node, trio.open_nursery() as nursery:
            await nursery.start(local_requests.serve_queries, registration, node, None)
            monkeypatch.setattr("importlib.metadata.version", lambda _: "99.0")
            (local_node,) = local_nodes.find_local_nodes(tmp_path)
            status = await trio.to_thread.run_sync(local_node.send_query, "status", local_nodes.LocalNodeStatus)
            assert status.version == running_version
            nursery.cancel_scope.cancel()


async def test_status_port_evicts_idle_connections(nursery, mock_clock):
    """The clock is stopped, so no idle connection times out."""
    ports = []
    registration = SimpleNamespace(key="key", publish_port=ports.append)
    await nursery.start(local_requests.serve_queries, registration, None, None)
    async with contextlib.AsyncExitStack() as stack:
        oldest, *_, newest = [
            await stack.enter_async_context(await trio.open_tcp_stream("127.0.0.1", *ports))
            for _ in range(admission_limits.MAX_UNADMITTED + 1)
        ]
        await newest.send_all(b"key pinned")
        await newest.send_eof()
        assert await newest.receive_some() == b"[]"
        assert await receive_or_eof(oldest) == b""
