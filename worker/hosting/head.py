"""Runs a deployment on its head, and reports its failure to the coordinator."""

import contextlib
import functools
import tempfile
from pathlib import Path

import trio

from p2p.channel import Channel
from p2p.network_errors import NETWORK_ERRORS, STREAM_ERRORS
from rpc.protocol.wire import RpcError
from worker.common.errors import ClusterError
from worker.hardware.memory_tracker import Reservation
from worker.hosting.engine_group import EngineGroup, HostedEngine
from worker.hosting.llama_engine import LlamaEngine
from worker.hosting.model_files import LinkedModelFiles, open_model_files
from worker.hosting.resources import HostingContext
from worker.protocol.failures import convert_to_failure
from worker.protocol.messages import LlamaEngineSpec, StartEngineRequest


def _create_engine(
    resources: HostingContext,
    request: StartEngineRequest,
    reservation: Reservation,
    directory: Path,
    files: LinkedModelFiles,
    index: int,
    is_first: bool,
) -> HostedEngine:
    if isinstance(request.engine, LlamaEngineSpec):
        return LlamaEngine(resources, request, request.engine, reservation, directory, files, index, is_first)
    from worker.hosting.media_engine import MediaEngine  # gRPC is large, and most workers never need it

    return MediaEngine(resources, request, request.engine, reservation, directory)


async def run_head(resources: HostingContext, stream: trio.abc.Stream) -> None:
    """Run an engine until the coordinator closes `stream`."""
    channel = Channel(stream)
    request = await channel.receive(StartEngineRequest)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_serve_deployment, resources, request, channel)
            with contextlib.suppress(*STREAM_ERRORS):
                await stream.receive_some()
            nursery.cancel_scope.cancel()
    except* (ClusterError, RpcError, *NETWORK_ERRORS) as errors:
        await channel.send(convert_to_failure(errors, resources.node.id))


async def _serve_deployment(resources: HostingContext, request: StartEngineRequest, channel: Channel) -> None:
    with (
        resources.memory_tracker.reserve_memory(request.deployment, request.memory[resources.node.id]) as reservation,
        tempfile.TemporaryDirectory(prefix="localai-") as directory,
    ):
        reservation.model = (
            request.engine.parts[0].name if isinstance(request.engine, LlamaEngineSpec) else request.engine.model
        )
        group: EngineGroup | None = None
        reservation.activity_checks.append(lambda: group is None or group.is_busy)
        async with trio.open_nursery() as nursery:
            if request.coordinator != resources.node.id:
                nursery.start_soon(resources.monitor_peer, request.peers[request.coordinator], reservation)
            async with open_model_files(resources, request, reservation.stats, Path(directory)) as files:
                create_engine = functools.partial(
                    _create_engine, resources, request, reservation, Path(directory), files
                )
                group = EngineGroup(resources, request, create_engine, files.verify_files, channel)
                await group.run(reservation)
