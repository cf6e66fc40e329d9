"""Layouts that the planner chooses only with a GPU, run with one worker's CPU as both devices."""

import functools
import json

import pytest
import trio

from coordinator.models.catalog.digest_cache import DigestCache
from coordinator.models.gguf.metadata import read_metadata
from p2p.address import Address
from p2p.auth.token import Token
from p2p.channel import Channel
from p2p.node import open_node
from tests.support import tiny_models
from tests.support.client_helpers import build_chat_request, complete_chat
from worker.common.settings import WorkerSettings
from worker.common.units import ByteSize
from worker.daemon import build_node_config, discover_devices
from worker.protocol.failures import Failure
from worker.protocol.http import HttpExchange
from worker.protocol.layout import CPU, ContextConfig, Layout, Stage
from worker.protocol.messages import AttachRequest, LlamaEngineSpec, Service, StartEngineRequest, StartEngineResponse
from worker.runtime import build
from worker.service import Worker
from worker.storage.chunk_server import ChunkServer

PROMPT = "a long prompt " * 60


async def run_layout(harness, path, stages, memory=None, record_overhead=None, shard_tensors=()):
    """Deploy `stages` on one shard, and return the completion or the head's Failure."""
    token, chunk_server, metadata = Token.generate(), ChunkServer(), read_metadata(path)
    contents = DigestCache(None).get_file(path)
    head_settings = WorkerSettings(name="head", data_dir=harness.directory / "head", listen=harness.address, threads=1)
    shard_settings = WorkerSettings(
        name="shard",
        data_dir=harness.directory / "shard",
        listen=Address("127.0.0.1", 0),
        peer=(harness.address,),
        memory=memory,
    )
    devices = await discover_devices(head_settings, build.get_current_runtime())
    async with (
        open_node(build_node_config(head_settings, "coordinator", token)) as head,
        open_node(build_node_config(shard_settings, "worker", token)) as shard,
    ):
        head.stream_manager.register_service(Service.FILE, chunk_server.serve_stream)
        Worker(head, devices, head_settings, chunk_server)
        shard_worker = Worker(shard, devices, shard_settings, ChunkServer())
        while not (head.members and shard.members):
            await trio.sleep(0.05)
        layout = Layout(head.id, tuple(Stage(shard.id, CPU, *stage) for stage in stages))
        parts = (await chunk_server.register_file(contents, path.name),)
        engine = LlamaEngineSpec(
            parts, metadata.tensor_locations, metadata.tied_output, ContextConfig(2048), shard_tensors=shard_tensors
        )
        reservations = {head.id: {CPU: 1}, shard.id: {CPU: 1}}
        start_request = StartEngineRequest(
            "d", head.id, layout, reservations, {head.id: head.get_peer_info(), shard.id: shard.get_peer_info()}, engine
        )
        async with await head.stream_manager.open_stream(
            head.get_peer_info(), Service.HEAD, start_request
        ) as head_stream:
            response = await Channel(head_stream).receive(StartEngineResponse | Failure)
            if isinstance(response, Failure):
                return response
            async with await head.stream_manager.open_stream(
                head.get_peer_info(), Service.ENGINE, AttachRequest("d")
            ) as stream:
                exchange = HttpExchange(stream)
                await exchange.send_request("/v1/chat/completions", json.dumps(build_chat_request(PROMPT)).encode())
                completion = json.loads(await exchange.read_body())["choices"][0]["message"]["content"]
            if record_overhead:
                (reservation,) = shard_worker._memory_tracker.reservations
                record_overhead(reservation.get_used_ram_bytes() - reservation.reserved_bytes[CPU])
            return completion


@pytest.mark.parametrize(("architecture", "stages"), [("dense", [(0, 2), (2, 4)]), ("experts", [(0, 6, 4)])])
def test_two_devices_match_reference(harness, architecture, stages):
    path = tiny_models.write_model(harness.directory / "m.gguf", architecture)
    assert trio.run(run_layout, harness, path, stages) == complete_chat(
        harness.start_llama_server(path, "-c", 2048, "--no-repack"), PROMPT
    )


def test_shard_enforces_memory_limit(harness, tiny_model):
    failure = trio.run(functools.partial(run_layout, harness, tiny_model, [(0, 6)], memory=ByteSize(6 << 20)))
    assert failure.format_message({failure.node: "shard"}).startswith("node shard: CPU cannot allocate")
    assert (failure.kind, failure.device) == ("memory", CPU)


def test_misplaced_shard_tensor_fails_load(harness, tiny_model):
    failure = trio.run(
        functools.partial(run_layout, harness, tiny_model, [(0, 6)], shard_tensors=("token_embd.weight",))
    )
    assert failure.format_cause() == "llama.cpp did not give token_embd.weight to the node that the plan has it on"


@pytest.mark.full
def test_graph_memory_is_bounded_for_deep_model(harness):
    """Every layer alternates between the shard's two devices, so one step has over a hundred graphs."""
    path, overheads = tiny_models.write_model(harness.directory / "m.gguf", "shared-experts", layers=60), []
    completion = trio.run(functools.partial(run_layout, harness, path, [(0, 60, 60)], record_overhead=overheads.append))
    assert completion == complete_chat(harness.start_llama_server(path, "-c", 2048, "--no-repack"), PROMPT)
    (graph_bytes,) = overheads
    print(f"the shard's server holds {graph_bytes >> 20} MiB beyond its buffers")
    assert graph_bytes < 48 << 20
