"""The memory of LoRA adapters. A dry run omits them, because llama.cpp cannot set one up without reading it."""

import re
from collections.abc import Sequence

from coordinator.models.gguf.lora import LoraAdapter
from worker.engines.llama.native.graph_profile import BLOCK_PATTERN, EXPERTS_PATTERN
from worker.protocol.queries import DryRunContext, GraphProfile

_RESULT_COPIES = 2  # the LoRA product, and its sum with the base model's product


def add_lora_weights(adapters: Sequence[LoraAdapter], graph_profile: GraphProfile) -> None:
    """Add the size of each LoRA weight to the layer or host tensor of `graph_profile` that it adapts."""
    for weight in (weight for adapter in adapters for weight in adapter.weights):
        if block := BLOCK_PATTERN.match(weight.target):
            layer = graph_profile.layers[min(int(block[1]), len(graph_profile.layers) - 1)]
            layer.weight_bytes += weight.size
            if re.search(EXPERTS_PATTERN, weight.target):
                layer.expert_bytes += weight.size
            else:
                layer.dense_read_bytes += weight.size
        else:
            graph_profile.host_weights[weight.target] = graph_profile.host_weights.get(weight.target, 0) + weight.size


def estimate_compute_bytes(adapters: Sequence[LoraAdapter], context: DryRunContext) -> tuple[int, int]:
    """Return the maximum growth of the compute buffer on a device with layers, and on the output device.

    At a device boundary, llama.cpp may apply a LoRA weight on the next device, and then copies the weight there.
    """
    weights = [weight for adapter in adapters for weight in adapter.weights]
    sizes = {True: 0, False: 0}
    for weight in weights:
        in_layer = bool(BLOCK_PATTERN.match(weight.target))
        token_count = context.max_outputs if weight.target.startswith("output") else context.batch_size
        result_bytes = _RESULT_COPIES * 4 * weight.activation_count * token_count
        sizes[in_layer] = max(sizes[in_layer], result_bytes + weight.size * len(adapters))
    return sizes[True], sizes[False]
