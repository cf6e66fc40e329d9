"""Dry runs, in which llama.cpp sets up a layout on stub devices. Formulas are wrong for too many architectures."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import trio

from coordinator.models.gguf.metadata import ModelMetadata
from coordinator.planning.dry_run_cache import run_cached
from p2p.errors import unwrap_exception_group
from rpc.head.stub_server import serve_stub
from worker.common.errors import ClusterError
from worker.engines.llama import flags
from worker.engines.llama.native.client import run_query
from worker.engines.llama.native.graph_profile import BLOCK_PATTERN
from worker.processes import children
from worker.protocol.layout import CPU, Layout, Stage
from worker.protocol.messages import LLAMA_BUILD
from worker.protocol.queries import (
    DryRunContext,
    DryRunQuery,
    DryRunResult,
    GraphProfile,
    PartitionQuery,
    ProjectorMemory,
    ProjectorQuery,
    TensorPartition,
    TensorPlacement,
)
from worker.protocol.speculative import DraftMemory

_ALL_LAYERS = 4096
_ENGINE = f"llama.cpp {LLAMA_BUILD}, which this release runs"
_SINGLE_SHARD_LAYOUT = Layout("head", (Stage("shard", CPU, 0, _ALL_LAYERS),))
_DryRunOutput = tuple[tuple[str, ...], list[DryRunResult]]
"""The buffer name of each device, which contains its stub's port, and the result for each context."""


@dataclass(frozen=True)
class MemoryProfile:
    """The result of a dry run at one context configuration, with every layer on one shard."""

    graph_profile: GraphProfile
    head_compute_bytes: int
    shard_compute_bytes: int
    draft: DraftMemory


async def profile_model(
    runtime: Path, metadata: ModelMetadata, contexts: Sequence[DryRunContext], draft: ModelMetadata | None = None
) -> list[MemoryProfile]:
    """Return a profile for each of `contexts`."""
    profiles = []
    file_bytes: Counter[int] = Counter()
    for name, (_, _, size) in metadata.tensor_locations.items():
        if block := BLOCK_PATTERN.match(name):
            file_bytes[int(block[1])] += size
    for result, compute in await _execute_dry_run(
        runtime, metadata, _SINGLE_SHARD_LAYOUT, 0, contexts, profile_graph=True, draft=draft
    ):
        graph_profile = result.graph_profile
        assert graph_profile is not None
        for index, layer in enumerate(graph_profile.layers):  # text inference may leave some weights unused
            layer.weight_bytes = max(layer.weight_bytes, file_bytes[index])
        profiles.append(MemoryProfile(graph_profile, compute["head", CPU], compute["shard", CPU], result.draft_memory))
    return profiles


async def measure_compute_buffers(
    runtime: Path, metadata: ModelMetadata, layout: Layout, trailing_layers: int, context: DryRunContext
) -> Counter[tuple[str, str]]:
    """Return the compute buffer sizes of `layout`, by node ID and device name."""
    ((_, compute),) = await _execute_dry_run(runtime, metadata, layout, trailing_layers, [context], profile_graph=False)
    return compute


async def query_partitions(
    runtime: Path, metadata: ModelMetadata, shares: tuple[int, ...], context: DryRunContext
) -> dict[str, TensorPartition]:
    """Return each tensor's partition among ranks with `shares`. It is empty if the architecture has no tensor split."""

    async def query_child() -> dict[str, TensorPartition]:
        async with _serve_stubs(metadata, _SINGLE_SHARD_LAYOUT, 0) as placement:
            query = PartitionQuery(str(metadata.parts[0]), placement, context, shares, tuple(metadata.tensor_locations))
            return await run_query(runtime, _build_environment(), query, dict[str, TensorPartition])

    return await run_cached(runtime, metadata.parts, (shares, context), dict[str, TensorPartition], query_child)


async def measure_projector(runtime: Path, query: ProjectorQuery) -> ProjectorMemory:
    async def query_child() -> ProjectorMemory:
        try:
            return await run_query(runtime, _build_environment(), query, ProjectorMemory)
        except ClusterError as error:
            raise ClusterError(f"llama.cpp cannot load {query.path}: {_explain_load_error(str(error))}") from None

    return await run_cached(runtime, [Path(query.path)], query, ProjectorMemory, query_child)


def _build_environment() -> dict[str, str]:
    return children.build_child_env({"CUDA_VISIBLE_DEVICES": "", "GGML_VK_VISIBLE_DEVICES": ""})


@contextlib.asynccontextmanager
async def _serve_stubs(metadata: ModelMetadata, layout: Layout, trailing_layers: int) -> AsyncIterator[TensorPlacement]:
    """Serve a stub RPC device for every device except the head's CPU, and yield a placement that uses them."""
    with unwrap_exception_group():
        async with trio.open_nursery() as nursery:
            endpoints = {}
            for node, count in Counter(node for node, _ in layout.engine_devices).items():
                serve = functools.partial(trio.serve_tcp, functools.partial(serve_stub, count), 0, host="127.0.0.1")
                listeners = await nursery.start(serve)
                endpoints[node] = f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
            try:
                yield flags.build_placement(
                    layout, endpoints, tied_output=metadata.tied_output, trailing_layers=trailing_layers
                )
            except ClusterError as error:
                raise ClusterError(
                    f"llama.cpp cannot load {metadata.parts[0]}: {_explain_load_error(str(error))}"
                ) from None
            nursery.cancel_scope.cancel()


def _explain_load_error(error_text: str) -> str:
    """Return one cause and a suggested fix. llama.cpp logs the cause first, prefixed with function names."""
    if match := re.search(
        r"(?:unknown|unsupported) (model architecture|pre-tokenizer|tokenizer)\b.*?'(.*?)'", error_text
    ):
        kind = match[1].removeprefix("model ")
        return f"its {kind}, {match[2]}, is unknown to {_ENGINE}. Upgrade localai-cluster, or use another model."
    first_line = error_text.partition(" | ")[0]
    cause = re.sub(r"^(\w+_\w+: |\S+:\d+: |error loading model[\w ]*: )+", "", first_line).rstrip(".")
    if "error loading model" not in first_line:
        return f"{cause}."
    return f"{cause}. The file may be damaged, or too new for {_ENGINE}. Try another GGUF of this model."


async def _execute_dry_run(
    runtime: Path,
    metadata: ModelMetadata,
    layout: Layout,
    trailing_layers: int,
    contexts: Sequence[DryRunContext],
    *,
    profile_graph: bool,
    draft: ModelMetadata | None = None,
) -> list[tuple[DryRunResult, Counter[tuple[str, str]]]]:
    async def query_child() -> _DryRunOutput:
        async with _serve_stubs(metadata, layout, trailing_layers) as placement:
            draft_path = str(draft.parts[0]) if draft else None
            query = DryRunQuery(str(metadata.parts[0]), placement, tuple(contexts), profile_graph, draft_path)
            return placement.buffers, await run_query(runtime, _build_environment(), query, list[DryRunResult])

    paths, inputs = (
        [*metadata.parts, *(draft.parts if draft else ())],
        (layout, trailing_layers, contexts, profile_graph),
    )
    buffers, results = await run_cached(runtime, paths, inputs, _DryRunOutput, query_child)
    owners = dict(zip(buffers, layout.engine_devices, strict=True))
    measurements = []
    for result in results:
        compute: Counter[tuple[str, str]] = Counter()
        for buffer, size in result.compute_bytes.items():
            compute[owners.get(buffer, (layout.head, CPU))] += size
        measurements.append((result, compute))
    return measurements
