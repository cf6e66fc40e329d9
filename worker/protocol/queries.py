"""The queries that a daemon can run against llama.cpp's libraries, and their results."""

from typing import Literal

import msgspec

from rpc.protocol.weight_refs import StridedRange
from worker.protocol.speculative import DraftMemory, SpeculativeConfig

AttentionKind = Literal["rows", "flash", "plain"]
"""Flash attention over each sequence's KV rows, flash attention over the whole cache, or matrix multiplication."""


class Operand(msgspec.Struct, frozen=True, array_like=True):
    """A tensor without its data."""

    type: int
    sizes: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]


class GraphOperation(msgspec.Struct, frozen=True, array_like=True):
    """A graph node, with every property that a device checks to decide whether it supports the node."""

    code: int
    parameters: bytes
    result: Operand
    sources: tuple[Operand | None, ...]
    label: str
    is_pinned: bool
    """Whether the operation reads weights or a cache, and so cannot move to another device cheaply."""


class ListDevicesQuery(msgspec.Struct, frozen=True, tag=True):
    """A query whose result is a list of BackendDevice."""


class BackendDevice(msgspec.Struct, frozen=True):
    name: str
    description: str
    total_bytes: int
    free_bytes: int
    is_integrated: bool = False
    pci_address: str | None = None
    """The PCI address, which is the same under every backend that supports the device."""


class SupportQuery(msgspec.Struct, frozen=True, tag=True):
    """A query whose result is one SupportResult for each graph."""

    device: str
    graphs: tuple[tuple[GraphOperation, ...], ...]


class SupportResult(msgspec.Struct, frozen=True):
    """A device's support for one graph."""

    unsupported_operation: str | None = None
    """The label of an operation that the device cannot run, if there is one."""
    is_pinned: bool = False
    """Whether that operation is pinned. An engine on the device's node runs unpinned operations on its CPU."""
    scratch_bytes: int = 0
    """The maximum memory that one operation needs in addition to its result."""


class TensorPlacement(msgspec.Struct, frozen=True):
    """The assignment of a model's tensors to devices, in the form of llama.cpp's parameters."""

    endpoints: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    """The name of each device's buffer type."""
    shares: tuple[int, ...] = ()
    """The number of layers on each device, counted from the model's end. The output counts as a layer."""
    overrides: tuple[tuple[str, str], ...] = ()
    """Tensor name patterns, each with the buffer type for the matching tensors."""
    is_tensor_split: bool = False
    """Whether `shares` are instead each device's share of every layer (tensor parallelism)."""


class DryRunContext(msgspec.Struct, frozen=True):
    """The engine settings that determine its graphs and their memory use."""

    kv_cache_tokens: int
    sequence_count: int
    batch_size: int
    max_outputs: int
    """The maximum number of tokens in one batch that need logits."""
    attention: AttentionKind
    is_embedding: bool
    cache_types: tuple[str, str]
    speculative_config: SpeculativeConfig | None = None
    pooling: str | None = None


class DryRunQuery(msgspec.Struct, frozen=True, tag=True):
    """A query whose result is one DryRunResult for each context. It reads no weights and computes nothing."""

    path: str
    placement: TensorPlacement
    contexts: tuple[DryRunContext, ...]
    profile_graphs: bool
    """Whether to fill in `DryRunResult.graph_profile`. Every layer must then be on one RPC device."""
    draft_path: str | None = None


class PartitionQuery(msgspec.Struct, frozen=True, tag=True):
    """A query whose result is a TensorPartition for each of `tensors` and each cache.

    The result is empty if the architecture does not support tensor parallelism.
    """

    path: str
    placement: TensorPlacement
    """A placement with every layer on one RPC device."""
    context: DryRunContext
    shares: tuple[int, ...]
    tensors: tuple[str, ...]


class LayerSizes(msgspec.Struct, array_like=True):
    """The sizes of one layer's weights and cache."""

    weight_bytes: int = 0
    expert_bytes: int = 0
    """The part of `weight_bytes` that belongs to experts."""
    dense_read_bytes: int = 0
    expert_read_bytes: int = 0
    """The expert bytes that one token reads. It uses only some experts, and rereads a layer if the model loops."""
    cache_bytes: int = 0


class TensorPartition(msgspec.Struct, frozen=True, array_like=True):
    """The partition of one tensor among the tensor-parallel ranks."""

    size_bytes: int
    read_bytes: int
    """The number of bytes that one token reads."""
    slices: list[list[StridedRange]] | None
    """Each rank's byte ranges, or None if the tensor is replicated."""
    needs_allreduce: bool
    """Whether the ranks' products with this tensor are summed by an all-reduce."""
    is_partial: bool
    """Whether the ranks hold partial values whose sum is the tensor in the file."""

    def get_rank_bytes(self, rank: int) -> int:
        return (
            self.size_bytes if self.slices is None else sum(runs.width * runs.row_count for runs in self.slices[rank])
        )


class GraphProfile(msgspec.Struct, frozen=True):
    """The weights, caches and operations that a model's graphs use, which its header does not always show."""

    layers: list[LayerSizes]
    trailing_layers: int
    """The number of layers that llama.cpp counts after the last with weights: loop repeats and unused MTP layers."""
    split_points: list[int]
    """The layer indices at which a pipeline stage may start or end. Layers that share a cache stay together."""
    host_weights: dict[str, int]
    """The size of each tensor outside the layers that the head holds, by name."""
    max_tensor_bytes: int
    work_buffer_bytes: int
    """The size of the CPU's work buffer, for the converted input of the largest matrix multiplication."""
    vocabulary_size: int
    is_recurrent: bool
    sliding_window: int
    """The size of the sliding window, or 0."""
    operations: tuple[GraphOperation, ...]
    layer_tensors: dict[str, int] = {}
    """The layer index of each tensor that only its layer's device computes on."""
    multiplication_count: int = 0
    """The number of multiplications by the layers' weights per token."""
    cache_tensors: tuple[str, ...] = ()
    max_allreduce_bytes: int = 0
    """The size of the largest result that an all-reduce would sum, whose rows have the model's hidden size."""
    cache_row_counts: tuple[int, ...] = ()
    """The number of rows of each of `cache_tensors`."""


class DryRunResult(msgspec.Struct, frozen=True):
    compute_bytes: dict[str, int]
    """The size of the compute buffer of each buffer type."""
    graph_profile: GraphProfile | None
    draft_memory: DraftMemory = DraftMemory()


class ProjectorQuery(msgspec.Struct, frozen=True, tag=True):
    """A query whose result is a ProjectorMemory."""

    path: str
    is_plain_attention: bool
    image_tokens: int
    """The user's limit on the tokens of an image, or 0."""
    max_default_image_tokens: int
    """The limit that applies otherwise, if the projector's own is higher."""


class ProjectorMemory(msgspec.Struct, frozen=True):
    """The memory with which a projector encodes its largest input."""

    device_bytes: int = 0
    """Its weights and its compute buffer."""
    host_bytes: int = 0
    own_image_tokens: int = 0
    """The projector's own limit on the tokens of an image, or 0 if its inputs have a fixed size."""


NativeQuery = ListDevicesQuery | SupportQuery | DryRunQuery | PartitionQuery | ProjectorQuery
