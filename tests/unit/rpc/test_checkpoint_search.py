"""The search for checkpoint handles in an engine's memory."""

import math
import socket

from hypothesis import given
from hypothesis import strategies as st

from rpc.head.checkpoints import CHECKPOINT_HANDLE, find_checkpoint_parts
from rpc.head.command_translator import CommandTranslator
from rpc.head.pipeline_state import PipelineState
from rpc.head.shard_connection import ShardConnection, ShardSpec
from rpc.transport.poller import Poller

SECRET = b"\\1.*[secret]\n(16"


@given(st.lists(st.tuples(st.integers(0, 2**32 - 1), st.integers(1, 50), st.integers(0, 40))))
def test_search_finds_every_checkpoint(rows):
    memory = b"".join(
        CHECKPOINT_HANDLE.pack(SECRET, checkpoint_id, 0, 10) * count + bytes(padding)
        for checkpoint_id, count, padding in rows
    )
    checkpoint_ids = [id for id, _ in find_checkpoint_parts(memory + SECRET, SECRET)]
    assert set(checkpoint_ids) == {checkpoint_id for checkpoint_id, _, _ in rows}
    assert len(checkpoint_ids) <= len(rows), "a run of identical handles is one match"


def test_search_pauses_engine_watchdog():
    with socket.socket() as shard_socket, Poller() as poller:
        connection = ShardConnection(ShardSpec("a", shard_socket, ()), 0, PipelineState(1), poller)
        translator = CommandTranslator(connection, SECRET, None, lambda *_: iter([b"first", b"second"]))
        search = translator.checkpoints._search_memory(1, 1)
        assert [connection.activity.blocked_until for _ in search] == [math.inf, math.inf]
        assert connection.activity.blocked_until < math.inf
