"""Initializes a model in llama.cpp as the engine would, without reading weights or allocating memory."""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_void_p

from rpc.protocol.ggml import GgmlType
from worker.engines.llama.native import bindings, draft, slicing
from worker.engines.llama.native.bindings import LOG_ERROR, MAX_DEVICES, BufferOverride, LogCallback, NativeLibrary
from worker.engines.llama.native.graph_profile import profile_graphs, visit_graphs
from worker.protocol.layout import LOGICAL_BATCH_SIZE
from worker.protocol.queries import (
    DryRunContext,
    DryRunQuery,
    DryRunResult,
    PartitionQuery,
    TensorPartition,
    TensorPlacement,
)
from worker.protocol.speculative import DraftMemory

_COMPUTE_BUFFER_PATTERN = re.compile(rb"(\S+) compute buffer size = +([\d.]+) MiB")


def _init_backend(llama: NativeLibrary) -> dict[str, int]:
    """Initialize llama.cpp, and return a dict that receives the size of each compute buffer when it is created."""
    compute_bytes: dict[str, int] = {}

    @LogCallback  # type: ignore[untyped-decorator]
    def on_log(level: int, text: bytes, _: object) -> None:
        # The sizes of the compute buffers have no C interface, so they are read from the log.
        if b"compute buffer size = " in text and (match := _COMPUTE_BUFFER_PATTERN.search(text)):
            compute_bytes[match[1].decode()] = int(float(match[2]) * 2**20)
        elif level == LOG_ERROR:
            print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    llama.llama_log_set(on_log, None)
    llama.llama_backend_init()
    _LIVE_REFERENCES.append(on_log)
    return compute_bytes


def query_partitions(llama: NativeLibrary, query: PartitionQuery) -> dict[str, TensorPartition]:
    """Return the tensor-parallel partitions. No rank is needed: the model loads on one device, which ignores shares."""
    _init_backend(llama)
    model = _load_model(llama, query.path, query.placement, query.shares, query.context)
    if not slicing.supports_tensor_split(llama, model):
        return {}
    visitor = visit_graphs(llama, model, _create_context(llama, model, query.context), query.context)
    return slicing.partition_tensors(llama, model, visitor, query)


def run_dry_run(llama: NativeLibrary, query: DryRunQuery) -> list[DryRunResult]:
    compute_bytes = _init_backend(llama)
    placement, speculative_config = query.placement, query.contexts[0].speculative_config
    load = functools.partial(
        _load_model, llama, placement=placement, shares=placement.shares, settings=query.contexts[0]
    )
    model = load(query.path)
    draft_model = load(query.draft_path) if query.draft_path else model
    results = []
    for settings in query.contexts:
        compute_bytes.clear()
        context = _create_context(llama, model, settings)
        buffers = {
            name: size + draft.get_hidden_state_bytes(llama, model, settings) for name, size in compute_bytes.items()
        }
        if speculative_config:
            draft.expose_hidden_states(llama, model, context, speculative_config)
        profile, size = profile_graphs(llama, model, context, settings) if query.profile_graphs else None, DraftMemory()
        if speculative_config and profile:
            target = draft.DraftTarget(model, context, profile)
            size = draft.measure_draft_memory(
                llama, functools.partial(_create_context, llama), compute_bytes, target, draft_model, settings
            )
        results.append(DryRunResult(buffers, profile, size))
        llama.llama_free(context)
    return results


def _load_model(
    llama: NativeLibrary, path: str, placement: TensorPlacement, shares: Sequence[int], settings: DryRunContext
) -> int:
    address = llama.ggml_backend_reg_get_proc_address(
        llama.ggml_backend_reg_by_name(b"RPC"), b"ggml_backend_rpc_add_server"
    )
    for endpoint in placement.endpoints:
        llama.ggml_backend_register(ctypes.CFUNCTYPE(c_void_p, c_char_p)(address)(endpoint.encode()))
    devices = [llama.ggml_backend_dev_by_name(name.encode()) for name in (*placement.devices, "CPU")]
    buffer_types = dict(zip((*placement.buffers, "CPU"), map(llama.ggml_backend_dev_buffer_type, devices), strict=True))
    overrides = [
        BufferOverride(pattern.encode(), buffer_types[buffer_name]) for pattern, buffer_name in placement.overrides
    ]

    parameters = llama.llama_model_default_params()
    parameters.devices = (c_void_p * len(devices))(*devices[:-1], None)
    parameters.tensor_split = (c_float * MAX_DEVICES)(*shares)
    parameters.n_gpu_layers = sum(placement.shares)
    if overrides:
        parameters.tensor_buft_overrides = (BufferOverride * (len(overrides) + 1))(*overrides)
    parameters.no_alloc, parameters.load_mode = True, bindings.LOAD_MODE_NONE
    parameters.load_mtp = settings.speculative_config is not None and settings.speculative_config.kind == "mtp"
    model: int | None = llama.llama_model_load_from_file(os.fsencode(path), parameters)
    if not model:
        raise SystemExit(1)
    _LIVE_REFERENCES.append(parameters)
    return model


_LIVE_REFERENCES: list[object] = []
"""The log callback and each model's parameters, which must stay alive because llama.cpp holds pointers to them."""


def _create_context(
    llama: NativeLibrary, model: int, settings: DryRunContext, target_context: int | None = None
) -> int:
    if settings.attention == "rows":
        os.environ.pop("LLAMA_KV_ROWS_DISABLE", None)
    else:
        os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"
    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_seq_max = settings.kv_cache_tokens, settings.sequence_count
    parameters.n_batch = settings.batch_size if settings.is_embedding else LOGICAL_BATCH_SIZE
    parameters.n_ubatch, parameters.n_outputs_max = settings.batch_size, settings.max_outputs
    parameters.flash_attn_type = (
        bindings.FLASH_ATTN_DISABLED if settings.attention == "plain" else bindings.FLASH_ATTN_AUTO
    )
    parameters.type_k, parameters.type_v = (GgmlType[name.upper()] for name in settings.cache_types)
    parameters.embeddings, parameters.swa_full, parameters.kv_unified = settings.is_embedding, False, True
    parameters.pooling_type = bindings.POOLING_TYPES[settings.pooling]
    if settings.speculative_config and target_context:
        parameters.ctx_other = target_context
        parameters.ctx_type = bindings.CONTEXT_TYPE_MTP * (settings.speculative_config.kind == "mtp")
    elif settings.speculative_config:
        parameters.n_rs_seq = settings.speculative_config.snapshot_count
    context: int | None = llama.llama_init_from_model(model, parameters)
    if not context:
        raise SystemExit(1)
    return context
