"""Clients and assertions that the end-to-end tests share."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fork_server import ForkServer
from tests.support.harness import is_running, wait_until
from tests.support.oracle import REFERENCE_FLAGS

STORY_PROMPT = "Write a long story about a lighthouse keeper."
# The last bits of llama.cpp's arithmetic depend on the batch, and a story has near ties that those can flip. Where a
# test cannot control the batches, it uses this prompt, whose output has no near ties.
COUNT_PROMPT = "Count from 1 to 200."
SMALL_CONTEXT_FLAGS = ("--context-size", 2048, "--parallel", 4)
LONG_HEARTBEAT_TIMEOUTS = {
    "p2p.membership.member.UNRESPONSIVE_TIMEOUT_SECONDS": 55,
    "p2p.streams.link_probe._UNRESPONSIVE_SECONDS": 55,
}
"""For `ClusterHarness.set_timeouts`, in a test whose outcome must not come from a late heartbeat."""
NO_LOAD_EXTRAPOLATION = {"coordinator.deployments.deployment._MIN_EXTRAPOLATION_SECONDS": 120}
"""For a request that must outlast a reload. A load that starts slowly would be extrapolated to take minutes."""
PREFER_TCP = {"p2p.libp2p.host._QUIC_DELAY_SECONDS": 1.5}
"""A delayed TCP handshake would leave a session on QUIC, which is far slower and has a shorter loss timeout."""
SHORT_WATCHDOG_TIMEOUT = {"worker.processes.watchdog.IDLE_TIMEOUT_SECONDS": 5}
SHORT_LOSS_TIMEOUT = {"p2p.membership.member.LOSS_TIMEOUT_SECONDS": {"tcp": 8, "quic": 8}}

_reference_outputs = {}


@functools.cache
def get_fork_server():
    return ForkServer()


@functools.cache
def get_client(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120)


def build_chat_request(prompt=COUNT_PROMPT, tokens=32, model="", **options):
    messages = [{"role": "user", "content": prompt}]
    return {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0} | options


def complete_chat(server, *arguments, **options):
    return (
        get_client(server)
        .chat.completions.create(**build_chat_request(*arguments, **options))
        .choices[0]
        .message.content
    )


def complete_reference_chat(harness, path, *arguments, **options):
    """Return the text that `complete_chat` gets from a plain llama-server, cached by file and request."""
    key = (path.resolve(), path.stat().st_mtime_ns, repr(build_chat_request(*arguments, **options)))
    if key not in _reference_outputs:
        reference = harness.start_llama_server(path, "-c", 4096, *REFERENCE_FLAGS, name="reference")
        _reference_outputs[key] = complete_chat(reference, *arguments, **options)
        reference.kill()
        del harness.processes["reference"]
    assert _reference_outputs[key]
    return _reference_outputs[key]


def stream_chat(server, *arguments, **options):
    return get_client(server).chat.completions.create(**build_chat_request(*arguments, stream=True, **options))


def join_deltas(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def start_long_stream(server, model="", **options):
    """Return a stream of 1,900 tokens whose first eight chunks have been read."""
    chunks = stream_chat(server, STORY_PROMPT, 1900, model, extra_body={"ignore_eos": True}, **options)
    for _ in range(8):
        next(chunks)
    return chunks


def get_error_after_fault(inject_fault, chunks):
    """Call `inject_fault`. Return the error that ends the stream, and the seconds until it came."""
    inject_fault()
    start_time = time.monotonic()
    try:
        for chunk in chunks:
            assert not any(choice.finish_reason for choice in chunk.choices), "a truncated response had a finish_reason"
    except openai.APIError as error:
        return error, time.monotonic() - start_time
    raise AssertionError("the stream ended with no error")


def start_split_cluster(harness, model, shares, *options, workers="ab", **env):
    """Start a coordinator and `workers`, split `model` over them by `shares`, and return the ready server."""
    server = harness.start_coordinator(model, "--tensor-split", shares, *SMALL_CONTEXT_FLAGS, *options, **env)
    for host, name in enumerate(workers, 1):
        harness.start_worker(name, host=host if harness.lab else 0)
    return server.wait_ready()


def restart_node(process, signal_number=signal.SIGTERM):
    process.send_signal(signal_number)
    process.popen.communicate()
    process.start()


def read_metric(server, name, **labels):
    """Return the sum of the samples of the metric `name` that have `labels`."""
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def count_snapshots(server, model, operation, outcome="ok"):
    return read_metric(server, "localai_snapshots_total", model=model, operation=operation, outcome=outcome)


def get_shard_nodes(server):
    return [
        [shard["node"] for shard in d["shards"]]
        for d in server.get_cluster_status()["deployments"]
        if d["state"] == "ready"
    ]


def get_reservations(server):
    live = [node for node in server.get_cluster_status()["nodes"] if node["state"] not in ("left", "lost")]
    return [(node["name"], claim["model"]) for node in live for device in node["devices"] for claim in device["claims"]]


def get_warnings(server, since=0):
    """Return the coordinator's recent events above the info level, from the Unix time `since`."""
    return [
        event["text"]
        for event in server.get_cluster_status()["events"]
        if event["level"] != "info" and event["time"] >= since
    ]


@contextlib.contextmanager
def forbid_warnings(server):
    """Fail if the coordinator warns in the block, as it does of each failed deployment and each unresponsive node."""
    start_time = time.time()
    yield
    warnings = get_warnings(server, start_time)
    assert warnings == [], warnings


def get_deployment_ids(server):
    return [deployment["id"] for deployment in server.get_cluster_status()["deployments"]]


def list_child_processes(harness):
    return [child for process in harness.processes.values() for child in process.list_children()]


def wait_for_exit(processes, timeout=30):
    assert processes
    wait_until(lambda: not any(map(is_running, processes)), timeout)


def _run_forked(argv, env, cwd=None):
    """Return what `subprocess.run` would, or None if the command cannot be forked."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        if not (process := get_fork_server().fork(argv, os.environ if env is None else env, files, cwd)):
            return None
        stack.callback(process.kill)
        status = process.wait(200)
        for file in files:
            file.seek(0)
        return subprocess.CompletedProcess(argv, status, files[1].read(), files[2].read())


def run_cli(command, *arguments, env=None, prefix=(), **options):
    """Run localai-coordinator or localai-worker, and return the completed process."""
    argv = [*prefix, sys.executable, "-m", f"{command}.cli", *map(str, arguments)]
    result = _run_forked(argv, env, **options) if options.keys() <= {"cwd"} else None
    result = result or subprocess.run(
        argv, capture_output=True, text=True, timeout=200, env=env, check=False, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
