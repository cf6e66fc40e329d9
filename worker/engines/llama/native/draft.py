"""The part of a dry run that measures speculative decoding. It mirrors llama.cpp's common/speculative.cpp."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from worker.engines.llama.native.bindings import NativeLibrary
from worker.engines.llama.native.graph_profile import profile_graphs
from worker.protocol.queries import DryRunContext, GraphProfile
from worker.protocol.speculative import DraftMemory, SpeculativeConfig

ContextFactory = Callable[[int, DryRunContext, int | None], int]
"""A function that creates a context from a model, its settings and, for a draft model, the target's context."""


class DraftTarget(NamedTuple):
    """The target model of speculative decoding."""

    model: int
    context: int
    graph_profile: GraphProfile


def expose_hidden_states(llama: NativeLibrary, model: int, context: int, config: SpeculativeConfig) -> None:
    """Make the target's graphs output the hidden states that the draft reads.

    Building a graph then aborts if the model does not support this.
    """
    if config.kind == "mtp":
        llama.llama_set_embeddings_nextn(context, True, config.shares_cache)
    for layer in config.target_layers:
        if config.kind == "eagle3" and layer == llama.llama_model_n_layer(model):
            llama.llama_set_embeddings_nextn(context, True, False)
        else:
            llama.llama_set_embeddings_layer_inp(context, layer, True)


def get_hidden_state_bytes(llama: NativeLibrary, model: int, settings: DryRunContext) -> int:
    """Return the maximum growth of a compute buffer that retains hidden states. Only a real batch would resize it."""
    if settings.speculative_config is None or settings.speculative_config.kind == "simple":
        return 0
    width: int = llama.llama_model_n_embd_out(model)
    return (len(settings.speculative_config.target_layers) or 2) * settings.batch_size * width * 4


def measure_draft_memory(
    llama: NativeLibrary,
    create_context: ContextFactory,
    compute_bytes: dict[str, int],
    target: DraftTarget,
    draft_model: int,
    settings: DryRunContext,
) -> DraftMemory:
    """Return the memory that `draft_model` needs. For built-in MTP layers, `draft_model` is the target model.

    `create_context` fills in `compute_bytes` as a side effect.
    """
    (model, context, target_profile), config = target, settings.speculative_config
    assert config is not None
    max_outputs = settings.sequence_count * (1 + config.max_draft_tokens if config.kind == "dflash" else 1)
    draft_settings = replace(settings, max_outputs=max_outputs, cache_types=("f16", "f16"))
    compute_bytes.clear()
    draft_context = create_context(draft_model, draft_settings, context)
    device_bytes, host_bytes = _split_compute_bytes(compute_bytes)
    cache_bytes = (
        0
        if config.shares_cache
        else _sum_cache_bytes(profile_graphs(llama, draft_model, draft_context, draft_settings))
    )
    if config.kind == "mtp":  # a graph uses only one of several MTP layers
        cache_bytes *= max(1, llama.llama_model_n_layer_nextn(draft_model))
    llama.llama_free(draft_context)

    snapshot_bytes = 0
    if llama.llama_n_rs_seq(context):
        plain_context = create_context(model, replace(settings, speculative_config=None), None)
        snapshot_bytes = _sum_cache_bytes(target_profile) - _sum_cache_bytes(
            profile_graphs(llama, model, plain_context, settings)
        )
        llama.llama_free(plain_context)
    return DraftMemory(cache_bytes, device_bytes, host_bytes, snapshot_bytes)


def _split_compute_bytes(compute_bytes: Mapping[str, int]) -> tuple[int, int]:
    device_bytes = sum(size for name, size in compute_bytes.items() if name.startswith("RPC"))
    return device_bytes, sum(compute_bytes.values()) - device_bytes


def _sum_cache_bytes(profile: GraphProfile) -> int:
    return sum(layer.cache_bytes for layer in profile.layers)
