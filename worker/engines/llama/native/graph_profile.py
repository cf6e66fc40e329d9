"""Finds a model's layers, caches and operations by inspecting the graphs that llama.cpp builds for it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from rpc.protocol.ggml import NOOPS
from worker.engines.llama.native.bindings import BUFFER_USAGE_WEIGHTS, GgmlTensor, NativeLibrary
from worker.protocol.queries import DryRunContext, GraphOperation, GraphProfile, LayerSizes, Operand

EXPERTS_PATTERN = r"ffn_(up|down|gate|gate_up)_(ch|)exps"
BLOCK_PATTERN = re.compile(r"blk\.(\d+)\.")
_CACHE_LAYER_PATTERN = re.compile(r"_l(\d+)$")
# A device may use different kernels for one token, for a short batch such as a draft, and for prefill. This is the size
# of the short batch that is inspected.
_SHORT_BATCH_SIZE = 9


def visit_graphs(llama: NativeLibrary, model: int, context: int, settings: DryRunContext) -> GraphVisitor:
    visitor = GraphVisitor(llama, llama.llama_model_n_embd(model))
    batch_size = llama.llama_n_ubatch(context)
    sequence_count = settings.sequence_count
    lengths = [max(1, batch_size // sequence_count)] + [_SHORT_BATCH_SIZE, 1] * (not settings.is_embedding)
    for index, tokens in enumerate(length * sequence_count for length in lengths if length <= lengths[0]):
        if not (graph := llama.llama_graph_reserve(context, tokens, sequence_count, min(tokens, settings.max_outputs))):
            raise SystemExit(1)
        addresses = llama.ggml_graph_nodes(graph)[: llama.ggml_graph_n_nodes(graph)]
        visitor.visit_nodes(list(map(GgmlTensor.from_address, addresses)), count_reads=index == 0)
    return visitor


def profile_graphs(llama: NativeLibrary, model: int, context: int, settings: DryRunContext) -> GraphProfile:
    visitor = visit_graphs(llama, model, context, settings)
    layers = visitor.get_layers()
    total_layer_count = llama.llama_model_n_layer(model) + llama.llama_model_n_layer_nextn(model)
    return GraphProfile(
        layers=layers,
        trailing_layers=total_layer_count - len(layers),
        split_points=[index for index in range(len(layers)) if index not in visitor.inseparable_layers] + [len(layers)],
        host_weights=visitor.host_weights,
        max_tensor_bytes=visitor.max_tensor_bytes,
        work_buffer_bytes=visitor.work_buffer_bytes,
        vocabulary_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
        is_recurrent=llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model),
        sliding_window=llama.llama_model_n_swa(model),
        operations=tuple(visitor.operations.values()),
        layer_tensors={
            name: layer for name, layer in visitor.layer_tensors.items() if name not in visitor.host_weights
        },
        multiplication_count=visitor.multiplication_count,
        cache_tensors=tuple(GgmlTensor.from_address(address).name.decode() for address in visitor.cache_addresses),
        max_allreduce_bytes=visitor.max_allreduce_bytes,
        cache_row_counts=tuple(GgmlTensor.from_address(address).ne[1] for address in visitor.cache_addresses),
    )


class GraphVisitor:
    """Visits graph nodes in execution order, and attributes each to the layer whose weights were used last."""

    def __init__(self, llama: NativeLibrary, width: int) -> None:
        self._llama = llama
        self._width = width
        self._layers: defaultdict[int, LayerSizes] = defaultdict(LayerSizes)
        self._trailing_weight_bytes = 0
        self._seen_addresses: set[int] = set()
        self._current_layer = 0
        self.inseparable_layers: set[int] = set()
        """The layers that must be on the same device as their predecessor, because they share a KV cache."""
        self.host_weights: dict[str, int] = {}
        self.layer_tensors: dict[str, int] = {}
        self.max_tensor_bytes = self.work_buffer_bytes = self.multiplication_count = self.max_allreduce_bytes = 0
        self.read_bytes: Counter[int] = Counter()
        """The bytes that one token reads of each layer weight, by tensor address."""
        self.cache_addresses: list[int] = []
        self.operations: dict[object, GraphOperation] = {}

    def get_layers(self) -> list[LayerSizes]:
        """Return the layer sizes. The last layer includes trailing weights and caches, which go to the same device."""
        layer_count = 1 + max((index for index, layer in self._layers.items() if layer.weight_bytes), default=0)
        layers = [self._layers[index] for index in range(layer_count)]
        layers[-1].cache_bytes += sum(
            layer.cache_bytes for index, layer in self._layers.items() if index >= layer_count
        )
        layers[-1].weight_bytes += self._trailing_weight_bytes
        return layers

    def visit_nodes(self, nodes: list[GgmlTensor], *, count_reads: bool) -> None:
        self._current_layer = 0
        for node in nodes:
            name = self._llama.ggml_op_desc(node)
            if node.op in NOOPS or not all(node.ne):
                continue
            sources = [GgmlTensor.from_address(address) if address else None for address in node.src]
            on_head = is_pinned = False
            for address, tensor in _find_allocated_sources(node, sources):
                is_pinned = True
                if self._llama.ggml_backend_buffer_get_usage(tensor.buffer) != BUFFER_USAGE_WEIGHTS:
                    self._record_cache(address, tensor)
                elif self._llama.ggml_backend_buffer_name(tensor.buffer).startswith(b"RPC"):
                    self._record_weights(address, tensor, _get_read_fraction(name, sources) if count_reads else 0)
                else:
                    self.host_weights[tensor.name.decode()], on_head = self._llama.ggml_nbytes(tensor), True
            if not on_head:
                if name.startswith(b"MUL_MAT") and node.ne[0] == self._width:
                    self.max_allreduce_bytes = max(self.max_allreduce_bytes, self._llama.ggml_nbytes(node))
                self._record_operation(node, name, sources, is_pinned)

    def _record_weights(self, address: int, tensor: GgmlTensor, read_fraction: float) -> None:
        name, size = tensor.name.decode(), self._llama.ggml_nbytes(tensor)
        new_bytes = size if address not in self._seen_addresses else 0
        self._seen_addresses.add(address)
        if not (block := BLOCK_PATTERN.match(name)):
            self._trailing_weight_bytes += new_bytes
            return
        self._current_layer = self.layer_tensors[name] = int(block[1])
        self.max_tensor_bytes = max(self.max_tensor_bytes, size)
        layer = self._layers[self._current_layer]
        layer.weight_bytes += new_bytes
        self.read_bytes[address] += int(size * read_fraction)
        self.multiplication_count += int(math.prod(tensor.ne) * read_fraction)
        if re.search(EXPERTS_PATTERN, name):
            layer.expert_bytes += new_bytes
            layer.expert_read_bytes += int(size * read_fraction)
        else:
            layer.dense_read_bytes += int(size * read_fraction)

    def _record_cache(self, address: int, tensor: GgmlTensor) -> None:
        match = _CACHE_LAYER_PATTERN.search(tensor.name.decode())
        owner = int(match[1]) if match else self._current_layer
        if address not in self._seen_addresses:
            self._seen_addresses.add(address)
            self.cache_addresses.append(address)
            self._layers[owner].cache_bytes += self._llama.ggml_nbytes(tensor)
        if match:
            self.inseparable_layers.update(range(owner + 1, self._current_layer + 1))

    def _record_operation(
        self, node: GgmlTensor, name: bytes, sources: list[GgmlTensor | None], is_pinned: bool
    ) -> None:
        operands = tuple(_create_operand(source) if source else None for source in sources)
        key = (node.op, bytes(node.op_params), _create_operand(node), operands)
        if key in self.operations and (self.operations[key].is_pinned or not is_pinned):
            return
        types = dict.fromkeys(self._llama.ggml_type_name(operand.type).decode() for operand in operands if operand)
        sizes = "x".join(str(size) for size in (operands[0] or key[2]).sizes if size > 1)
        self.operations[key] = GraphOperation(
            *key, f"{name.decode()} on {' and '.join(types)}, {sizes or 1}", is_pinned
        )
        if name.startswith(b"MUL_MAT") and operands[0] and operands[1] and operands[0].type != operands[1].type:
            self.work_buffer_bytes = max(self.work_buffer_bytes, 2 * math.prod(operands[1].sizes))


def _find_allocated_sources(node: GgmlTensor, sources: list[GgmlTensor | None]) -> Iterator[tuple[int, GgmlTensor]]:
    """Yield the weights and caches that `node` uses. Before a graph has run, no other tensor has a buffer."""
    for address, source in zip(node.src, sources, strict=True):
        if source:
            root = source.view_src or address
            if (tensor := GgmlTensor.from_address(root)).buffer:
                yield root, tensor


def _get_read_fraction(operation: bytes, sources: list[GgmlTensor | None]) -> float:
    """Return the fraction of its weights that `operation` reads for one token."""
    weights, _, expert_ids, *_ = sources
    if operation == b"MUL_MAT_ID" and weights and expert_ids:
        return float(expert_ids.ne[0] / weights.ne[2])
    return 0 if operation in (b"GET_ROWS", b"ADD_ID") else 1


def _create_operand(tensor: GgmlTensor) -> Operand:
    return Operand(tensor.type, tuple(tensor.ne), tuple(tensor.nb))
