"""Builds the flags and environment for llama.cpp's programs, and the matching settings for a dry run."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from worker.engines.llama import arguments, speculative_flags
from worker.engines.llama.native.graph_profile import EXPERTS_PATTERN
from worker.protocol.layout import (
    CPU,
    LOGICAL_BATCH_SIZE,
    PHYSICAL_BATCH_SIZE,
    ContextConfig,
    EngineOptions,
    Layout,
    Stage,
)
from worker.protocol.messages import LlamaEngineSpec, ModelFile
from worker.protocol.queries import DryRunContext, TensorPlacement


def build_placement(
    layout: Layout, endpoints: Mapping[str, str], *, tied_output: bool, trailing_layers: int
) -> TensorPlacement:
    """Convert `layout` to llama.cpp's placement parameters.

    `endpoints` has the RPC address of each shard. For a dry run it also has one for the head's GPUs.
    """
    devices = layout.engine_devices
    if not devices:
        return TensorPlacement()
    if layout.shares:
        return _build_tensor_split_placement(layout, endpoints, tied_output=tied_output)
    shares = [0] * len(devices)
    rpc_indices = itertools.count()
    # The engine's own GPU computes only the output if the head has a shard, which may be on the same GPU.
    local_count = len(layout.local_devices) if layout.has_head_shard else 0
    names, buffers = [name for _, name in devices[:local_count]], [name for _, name in devices[:local_count]]
    for node, group in itertools.groupby(devices[local_count:], key=lambda device: device[0]):
        for index, (_, name) in enumerate(group):
            names.append(f"RPC{next(rpc_indices)}" if node in endpoints else name)
            buffers.append(f"RPC{index}[{endpoints[node]}]" if node in endpoints else name)

    def get_ram_buffer(stage: Stage) -> str:
        if stage.node not in layout.rpc_nodes:
            return CPU
        return buffers[max(index for index, (node, _) in enumerate(devices) if node == stage.node)]

    overrides, device_index = [], local_count - 1
    for stage in layout.stages:
        if stage.node in layout.rpc_nodes or stage.device != CPU:
            device_index = devices.index((stage.node, stage.device), device_index + 1)
            shares[device_index] = stage.layer_count
        if stage.experts_in_ram:
            layers = "|".join(map(str, range(stage.first_layer, stage.first_layer + stage.experts_in_ram)))
            overrides.append((rf"^blk\.({layers})\.{EXPERTS_PATTERN}", get_ram_buffer(stage)))

    # llama.cpp counts the output as one more layer, and gives it to the last device. The logits are far larger than
    # a layer's result, so the output belongs on the head.
    output_index = None if layout.output_device == CPU else devices.index((layout.head, layout.output_device))
    last_index = device_index if device_index >= 0 else output_index or 0
    shares[last_index] += 1 + (trailing_layers if device_index >= 0 else 0)
    if output_index != last_index:
        overrides.append((get_output_pattern(tied=tied_output), CPU if output_index is None else buffers[output_index]))
    used_endpoints = [endpoints[node] for node in dict.fromkeys(node for node, _ in devices) if node in endpoints]
    return TensorPlacement(tuple(used_endpoints), tuple(names), tuple(buffers), tuple(shares), tuple(overrides))


def _build_tensor_split_placement(
    layout: Layout, endpoints: Mapping[str, str], *, tied_output: bool
) -> TensorPlacement:
    used_endpoints = tuple(endpoints[node] for node in layout.rpc_nodes)
    names = tuple(f"RPC{rank}" for rank in range(len(used_endpoints)))
    buffers = tuple(f"RPC0[{endpoint}]" for endpoint in used_endpoints)
    overrides = () if layout.output_on_ranks else ((get_output_pattern(tied=tied_output), CPU),)
    return TensorPlacement(used_endpoints, names, buffers, layout.shares, overrides, is_tensor_split=True)


def get_output_pattern(*, tied: bool) -> str:
    return "^(output|token_embd)" if tied else "^(output)"


def build_dry_run_context(context_config: ContextConfig, engine_options: EngineOptions) -> DryRunContext:
    """Return the context settings that llama-server derives from `build_engine_flags`, for use in a dry run."""
    is_embedding = engine_options.task != "generate"
    batch_size = _get_embedding_batch_size(context_config) if is_embedding else PHYSICAL_BATCH_SIZE
    decode_outputs = context_config.sequence_count * (1 + engine_options.max_draft_tokens)
    logical_batch_size = _get_logical_batch_size(context_config, engine_options)
    max_outputs = batch_size if is_embedding else min(logical_batch_size, decode_outputs)
    return DryRunContext(
        context_config.kv_cache_tokens,
        context_config.sequence_count,
        batch_size,
        max_outputs,
        context_config.attention,
        is_embedding,
        engine_options.cache_types,
        engine_options.speculative_config,
        arguments.get_flag_value(engine_options.arguments, "--pooling") if is_embedding else None,
    )


def build_engine_flags(
    spec: LlamaEngineSpec,
    layout: Layout,
    endpoints: Mapping[str, str],
    files: Mapping[ModelFile, Path],
    socket_path: Path,
    threads: int,
    *,
    use_mmap: bool = True,
) -> list[str]:
    """Return llama-server's arguments. `files` maps each of the model's files to its path.

    The engine saves and restores slots in the directory of `socket_path`.
    """
    placement = build_placement(layout, endpoints, tied_output=spec.tied_output, trailing_layers=spec.trailing_layers)
    placement = speculative_flags.move_mtp_to_head(
        placement, layout, spec.engine_options, endpoints.get(speculative_flags.LOCAL_SERVER)
    )
    # A projector would otherwise go to the first device, which may be across the network.
    projector_device = "none" if layout.output_device == CPU else layout.output_device
    flags: list[object] = [*itertools.chain(*spec.engine_options.arguments)]
    flags += ["-m", files[spec.parts[0]], "--host", socket_path, "-t", threads]
    flags += [
        "--no-ui",
        "--slots",
        "--slot-save-path",
        socket_path.parent,
        "--offline",
        *_build_placement_flags(placement),
    ]
    flags += _build_memory_flags(spec.context_config, spec.engine_options)
    flags += {"generate": [], "embed": ["--embeddings"], "rerank": ["--reranking"]}[spec.engine_options.task]
    if spec.engine_options.chat_template:
        flags += ["--jinja", "--chat-template", spec.engine_options.chat_template]
    if not use_mmap:  # `dio` would bypass the page cache, from which the head verifies what the engine has read
        flags += ["--load-mode", "none"]
    if spec.embeddings_on_disk:  # llama.cpp does not choose this by itself when there is an integrated GPU
        flags += ["--lazy-mode", "on"]
    if spec.projector:
        flags += ["--mmproj", files[spec.projector], "--mmproj-device", projector_device]
        flags += ["--mtmd-batch-max-tokens", 1]  # the plan has memory to encode one image at a time
    if spec.adapters:
        flags += ["--lora-scaled", ",".join(f"{files[file]}:{scale}" for file, scale in spec.adapters)]
    flags += speculative_flags.build_flags(spec.engine_options, files[spec.draft[0]] if spec.draft else None, layout)
    return list(map(str, flags))


def build_engine_environment(context_config: ContextConfig) -> dict[str, str]:
    """Return the environment that disables row-indexed attention, unless `context_config` uses it.

    An RPC device reports support for every operation, so the engine cannot detect that a shard lacks this one. Vulkan
    ignores the row indices and attends to other sequences. ROCm and older NVIDIA cards abort.
    """
    return {} if context_config.attention == "rows" else {"LLAMA_KV_ROWS_DISABLE": "1"}


def build_rpc_server_flags(port: int, devices: Sequence[str], threads: int) -> list[str]:
    return ["-H", "127.0.0.1", "-p", str(port), "-t", str(threads), "-d", ",".join(devices)]


def _build_placement_flags(placement: TensorPlacement) -> list[object]:
    flags: list[object] = ["--rpc", ",".join(placement.endpoints)] if placement.endpoints else []
    flags += ["-fit", "off", "--device", ",".join(placement.devices) or "none", "-ngl"]
    flags += ["all", "-sm", "tensor"] if placement.is_tensor_split else [sum(placement.shares)]
    if placement.shares:
        flags += ["-ts", ",".join(map(str, placement.shares))]
    if placement.overrides:
        flags += ["-ot", ",".join(map("=".join, placement.overrides))]
    return flags


def _build_memory_flags(context_config: ContextConfig, engine_options: EngineOptions) -> list[object]:
    # The slots share one KV cache, so that requests can share batches. Each slot is limited to one context, and the
    # coordinator admits only as many requests as fit, so a long conversation cannot use the capacity of the others.
    flags: list[object] = ["-c", context_config.kv_cache_tokens, "-np", context_config.sequence_count, "--kv-unified"]
    flags += ["--kv-unified-per-slot", context_config.context_size, "--no-context-shift"]
    # The prompt cache is off. It would copy idle slots over the network, into RAM that the plan has not reserved.
    flags += ["--cache-ram", 0]
    # Never add `--swa-full`. The engine then assumes that a slot holds all of its prefix, but the unified KV cache
    # still reuses the cells behind each sliding window. A retry or an edit would attend to missing tokens.
    flags += ["--ctx-checkpoints", context_config.checkpoint_count]
    if context_config.checkpoint_count:  # this spacing spreads the checkpoints over the whole context
        flags += ["--checkpoint-min-step", context_config.context_size // context_config.checkpoint_count]
    flags += ["-fa", "off" if context_config.attention == "plain" else engine_options.flash_attention]
    flags += ["-ctk", engine_options.cache_types[0], "-ctv", engine_options.cache_types[1]]
    if engine_options.task != "generate":
        flags += ["-b", _get_embedding_batch_size(context_config), "-ub", _get_embedding_batch_size(context_config)]
    else:
        flags += ["-b", _get_logical_batch_size(context_config, engine_options)]
    return flags


def _get_logical_batch_size(context_config: ContextConfig, engine_options: EngineOptions) -> int:
    """Return the smallest logical batch size that fits the draft tokens of all slots.

    A long prefill can be preempted only between two logical batches. The engine does not wait for a batch that has no
    output, so prefill batches still overlap across shards.
    """
    graph_count = -(-context_config.request_limit * (1 + engine_options.max_draft_tokens) // PHYSICAL_BATCH_SIZE)
    return min(LOGICAL_BATCH_SIZE, graph_count * PHYSICAL_BATCH_SIZE)


def _get_embedding_batch_size(context_config: ContextConfig) -> int:
    """Return a batch size that fits a whole input. Mean pooling aborts unless it is a multiple of the slot count."""
    return -(-context_config.context_size // context_config.slot_count) * context_config.slot_count
