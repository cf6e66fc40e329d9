"""The assignment of a model's layers to devices, and the settings of the engine that runs them."""

import re
from typing import Literal

import msgspec

from worker.protocol.queries import AttentionKind
from worker.protocol.speculative import SpeculativeConfig

CPU = "CPU"
CPU_OVERHEAD_BYTES = 16 << 20
"""The RAM of a ggml-rpc-server that has no buffers and uses no GPU."""
LOGICAL_BATCH_SIZE = 2048
"""The maximum number of tokens that llama-server processes between two checks of its task queue."""
PHYSICAL_BATCH_SIZE = 512
"""The maximum number of tokens that a generative model computes in one graph."""
NGRAM_DRAFT_TOKENS = 48
"""The maximum number of draft tokens from n-gram speculative decoding."""


class Stage(msgspec.Struct, frozen=True):
    """Consecutive layers on one device."""

    node: str
    device: str
    first_layer: int
    layer_count: int
    experts_in_ram: int = 0
    """The number of layers, starting at `first_layer`, whose experts stay in the node's RAM."""


class Layout(msgspec.Struct, frozen=True):
    """The assignment of layers to devices. The head's stages come first, CPU before GPU. A node's are adjacent."""

    head: str
    stages: tuple[Stage, ...]
    output_device: str = CPU
    shares: tuple[int, ...] = ()
    """Each rank's share of every layer under tensor parallelism, where a stage is a rank and a node has one stage."""
    output_on_ranks: bool = False
    """Whether the ranks also compute the output layer, instead of the head's output device."""
    has_head_shard: bool = False
    """Whether the head's layers of a layer split are in a shard too, so that several engines can share them."""

    @property
    def split_mode(self) -> Literal["layer", "tensor"]:
        return "tensor" if self.shares else "layer"

    @property
    def rpc_nodes(self) -> list[str]:
        """The nodes that run an RPC server, in order. With tensor parallelism every rank does, including the head."""
        has_all_nodes = self.shares or self.has_head_shard
        return list(dict.fromkeys(stage.node for stage in self.stages)) if has_all_nodes else self.shards

    def get_peer_ranks(self, node: str) -> list[int]:
        """Return the indices in `rpc_nodes` of the nodes that `node` sends tensors to."""
        rank, ranks = self.rpc_nodes.index(node), range(len(self.rpc_nodes))
        return [other for other in ranks if (other != rank if self.shares else other == rank + 1)]

    def get_weights_key(self, model_key: str, node: str) -> str:
        """Return the cache key of the weights on `node`. A slice is reusable only with the same shares and rank."""
        return (
            f"{model_key}/{','.join(map(str, self.shares))}/{self.rpc_nodes.index(node)}" if self.shares else model_key
        )

    @property
    def shards(self) -> list[str]:
        """The nodes other than the head, in pipeline order."""
        return list(dict.fromkeys(stage.node for stage in self.stages if stage.node != self.head))

    def get_layers(self, node: str) -> list[int]:
        stages = (stage for stage in self.stages if stage.node == node)
        return [layer for stage in stages for layer in range(stage.first_layer, stage.first_layer + stage.layer_count)]

    def get_shard_devices(self, node: str) -> list[str]:
        """Return the devices that the RPC server of `node` exposes, in order."""
        stages = [stage for stage in self.stages if stage.node == node]
        ram_is_last = stages[-1].device == CPU and not stages[-1].experts_in_ram
        needs_ram = any(stage.experts_in_ram for stage in stages) and not ram_is_last
        return [stage.device for stage in stages] + [CPU] * needs_ram

    @property
    def local_devices(self) -> list[tuple[str, str]]:
        """The (node, name) of each GPU that the engine's own process uses."""
        names = [stage.device for stage in self.stages if stage.node not in self.rpc_nodes] + [self.output_device]
        return [] if self.shares else [(self.head, name) for name in dict.fromkeys(names) if name != CPU]

    @property
    def engine_devices(self) -> list[tuple[str, str]]:
        """The (node, name) of each device that is passed to the engine, in order. Its own CPU is excluded."""
        if self.shares:
            return [(stage.node, stage.device) for stage in self.stages]
        return self.local_devices + [(node, name) for node in self.rpc_nodes for name in self.get_shard_devices(node)]

    def get_boundary_tensors(self, node: str) -> frozenset[bytes]:
        """Return the names of the activations that `node` sends directly to the next shard."""
        if self.shares or node == self.shards[-1]:
            return frozenset()
        end_layer = max(stage.first_layer + stage.layer_count for stage in self.stages if stage.node == node)
        # With layers on the head's CPU, llama.cpp leaves the next layer's first norm on this side in large batches.
        return frozenset({f"l_out-{end_layer - 1}".encode(), f"norm-{end_layer}".encode()})


def get_sparse_key(model_key: str) -> str:
    """Return the key under which a node reports the layers that are in its sparse file of a model."""
    return f"{model_key}/sparse"


def parse_slices_key(key: str) -> tuple[str, tuple[int, ...], int] | None:
    """Return the model key, shares and rank in a tensor-parallel `Layout.get_weights_key`, or else None."""
    match = re.fullmatch(r"(.*)/([1-9]\d{0,8}(?:,[1-9]\d{0,8})+)/(\d{1,2})", key)
    return (match[1], tuple(map(int, match[2].split(","))), int(match[3])) if match else None


class ContextConfig(msgspec.Struct, frozen=True):
    """The engine settings that affect memory use. The planner chooses them."""

    context_size: int
    slot_count: int = 1
    """The number of requests of any length that can run at once. The KV cache holds a full context for each."""
    attention: AttentionKind = "flash"
    checkpoint_count: int = 0
    """The number of state checkpoints per slot, which the engine rolls back to when a prompt changes."""
    idle_slot_count: int = 0
    """The number of additional slots, for idle conversations or short requests in the rest of the KV cache."""
    engine_count: int = 1
    """The number of engines among which the slots are divided."""
    max_requests: int = 0
    """The number of short requests that may run at once, if that is more than `slot_count`."""

    @property
    def request_limit(self) -> int:
        return max(self.slot_count, self.max_requests)

    @property
    def per_engine(self) -> ContextConfig:
        """The configuration of each engine."""
        slot_count, sequence_count, request_limit = (
            -(-count // self.engine_count) for count in (self.slot_count, self.sequence_count, self.request_limit)
        )
        return msgspec.structs.replace(
            self,
            slot_count=slot_count,
            idle_slot_count=sequence_count - slot_count,
            engine_count=1,
            max_requests=request_limit if self.max_requests else 0,
        )

    @property
    def sequence_count(self) -> int:
        return self.slot_count + self.idle_slot_count

    @property
    def kv_cache_tokens(self) -> int:
        return self.context_size * self.slot_count


class EngineOptions(msgspec.Struct, frozen=True):
    """The engine settings that come from the model and the user's configuration."""

    task: Literal["generate", "embed", "rerank"] = "generate"
    flash_attention: str = "auto"
    cache_types: tuple[str, str] = ("f16", "f16")
    chat_template: str | None = None
    use_ngrams: bool = False
    speculative_config: SpeculativeConfig | None = None
    arguments: tuple[tuple[str, ...], ...] = ()
    """Additional flags with their values. `worker/engines/llama/arguments.py` lists the allowed ones."""

    @property
    def max_draft_tokens(self) -> int:
        """The maximum number of draft tokens that one step verifies for a slot."""
        return max(
            self.speculative_config.max_draft_tokens if self.speculative_config else 0,
            NGRAM_DRAFT_TOKENS * self.use_ngrams,
        )
