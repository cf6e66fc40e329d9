"""Builds the engine's flags for speculative decoding, and keeps all drafting on the head."""

from pathlib import Path

from msgspec.structs import replace

from worker.protocol.layout import CPU, NGRAM_DRAFT_TOKENS, EngineOptions, Layout
from worker.protocol.queries import TensorPlacement

LOCAL_SERVER = "the head's local RPC server"
"""The key in an engine's endpoints of the RPC server for `get_local_server_device`."""

# llama.cpp would gather the states that a DFlash draft reads on the model's last device, and run the draft's first
# step there. That device may be across the network.
ENVIRONMENT = {"LLAMA_DFLASH_DEV": "0"}


def build_flags(engine_options: EngineOptions, draft_path: Path | None, layout: Layout) -> list[object]:
    config = engine_options.speculative_config
    kinds = ["ngram-simple"] * engine_options.use_ngrams + ([f"draft-{config.kind}"] if config else [])
    arguments: list[object] = (
        ["--spec-type", ",".join(kinds), "--spec-ngram-simple-size-m", NGRAM_DRAFT_TOKENS] if kinds else []
    )
    if config:
        arguments += ["--spec-draft-n-max", config.max_draft_tokens, "--spec-draft-p-min", config.min_probability]
        # Backend sampling uses memory that no dry run measures, and aborts on Vulkan at some vocabulary sizes.
        arguments += ["--no-spec-draft-backend-sampling"]
    if draft_path:  # the draft model would otherwise be split over the target model's devices
        device = f"RPC{len(layout.shares)}" if layout.shares else layout.output_device
        arguments += ["-md", draft_path, "--spec-draft-device", "none" if device == CPU else device]
        arguments += ["--spec-draft-ngl", 0 if device == CPU else "all"]
    return arguments


def get_local_server_device(layout: Layout, engine_options: EngineOptions) -> str | None:
    """Return the head's device that the engine must access through a local RPC server for drafting, or None.

    MTP layers must come after the shards in `--device`, which cannot name the CPU. The flag must not name a GPU twice
    either: the engine would compute on two streams that share buffers, with no synchronization between them. A draft
    model inherits the tensor split mode, which requires a device.
    """
    if layout.shares:
        return CPU if engine_options.speculative_config and not engine_options.speculative_config.mtp_layers else None
    return (
        layout.output_device
        if _count_mtp_layers_to_move(layout, engine_options) and not _is_on_head_cpu(layout)
        else None
    )


def move_mtp_to_head(
    placement: TensorPlacement, layout: Layout, engine_options: EngineOptions, local_endpoint: str | None
) -> TensorPlacement:
    """Return `placement` with the MTP layers on the head's output device.

    A layer's KV cache is allocated on the layer's device, regardless of `-ot` overrides for its weights. llama.cpp
    assigns layers to devices in order and MTP layers come last, so the head's device must follow all the others.
    `local_endpoint` is the address of the local RPC server, if there is one.
    """
    if layout.shares:  # MTP layers are sliced like any other, and the local server is for a draft model
        return replace(placement, endpoints=(*placement.endpoints, *filter(None, [local_endpoint])))
    if not (layer_count := _count_mtp_layers_to_move(layout, engine_options)):
        return placement
    shares = list(placement.shares)
    last_index = max(index for index, share in enumerate(shares) if share)
    if local_endpoint is None:
        shares[last_index] += layer_count  # that device had only the output
        return replace(placement, shares=tuple(shares))
    shares[last_index] -= layer_count + 1  # llama.cpp counts the output as one more layer, after the MTP layers
    return replace(
        placement,
        endpoints=(*placement.endpoints, local_endpoint),
        devices=(*placement.devices, f"RPC{sum(device.startswith('RPC') for device in placement.devices)}"),
        buffers=(*placement.buffers, f"RPC0[{local_endpoint}]"),
        shares=(*shares, layer_count + 1),
    )


def _is_on_head_cpu(layout: Layout) -> bool:
    return all((stage.node, stage.device) == (layout.head, CPU) for stage in layout.stages)


def _count_mtp_layers_to_move(layout: Layout, engine_options: EngineOptions) -> int:
    last_stage = layout.stages[-1]
    is_on_output_device = (last_stage.node, last_stage.device) == (layout.head, layout.output_device)
    return (
        engine_options.speculative_config.mtp_layers
        if engine_options.speculative_config and not is_on_output_device
        else 0
    )
