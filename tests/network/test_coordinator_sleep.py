"""Requests wait for the network and the workers after the coordinator resumes from a suspend."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.client_helpers import (
    build_chat_request,
    complete_chat,
    get_client,
    list_child_processes,
    start_split_cluster,
    stream_chat,
    wait_for_exit,
)
from tests.support.harness import wait_until

pytestmark = pytest.mark.full

TOKEN_COUNT = 250
SEEDED = {"seed": 7, "temperature": 1, "extra_body": {"ignore_eos": True}, "stream_options": {"include_usage": True}}
"""Sampling options with which a stream cannot be resumed on another deployment."""


def suspend_coordinator(harness, server):
    server.send_signal(signal.SIGSTOP, include_children=True)
    harness.lab.set_cable(0, plugged=False)


def count_tokens(server, token_count):
    options = build_chat_request("b", token_count, extra_body={"ignore_eos": True})
    return get_client(server).chat.completions.create(**options).usage.completion_tokens


def test_short_suspend_keeps_requests(create_lab_harness, tiny_model):
    harness = create_lab_harness(2, "wifi")
    server = start_split_cluster(harness, tiny_model, "1,1", "--recovery-timeout", 0.5, workers="a")
    processes, chunks = list_child_processes(harness), stream_chat(server, "a", TOKEN_COUNT, **SEEDED)
    next(chunks)
    suspend_coordinator(harness, server)
    time.sleep(5.5)
    server.send_signal(signal.SIGCONT, include_children=True)
    with ThreadPoolExecutor() as pool:
        first_request = pool.submit(count_tokens, server, 4)
        wait_until(lambda: server.get_node_states()["a"] == "silent")
        time.sleep(1)  # past the recovery timeout
        harness.lab.set_cable(0, plugged=True)
        assert first_request.result() == 4
    assert list(chunks)[-1].usage.completion_tokens == TOKEN_COUNT
    assert list_child_processes(harness) == processes


def test_requests_wait_for_rejoin_after_suspend(create_lab_harness, tiny_model):
    harness = create_lab_harness(2, "wifi")
    harness.lab.set_firewall(0, "tcp dport 9470 drop")  # a QUIC session times out after 8 s instead of 60
    server = start_split_cluster(harness, tiny_model, "1,1", "--recovery-timeout", 0.5, workers="a")
    expected, shard_processes = complete_chat(server, "c", 8), harness.processes["a"].list_children()
    with ThreadPoolExecutor() as pool:
        running_request = pool.submit(count_tokens, server, TOKEN_COUNT)
        chunks = stream_chat(server, "a", TOKEN_COUNT, **SEEDED)
        next(chunks)
        suspend_coordinator(harness, server)
        wait_for_exit(shard_processes, 60)
        server.send_signal(signal.SIGCONT, include_children=True)
        first_request = pool.submit(complete_chat, server, "c", 8)
        wait_until(lambda: server.get_node_states()["a"] == "lost")
        harness.lab.set_cable(0, plugged=True)
        assert (first_request.result(), running_request.result()) == (expected, TOKEN_COUNT)
    with pytest.raises(openai.APIError, match="because the coordinator was asleep for"):
        list(chunks)
