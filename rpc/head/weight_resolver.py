"""Replaces the weights that the engine sends with chunk references.

The proxy looks up a tensor's chunks by name and discards the engine's bytes, so the engine's file may be sparse where
the shards' tensors are. With tensor parallelism the engine does not report a slice's position in its tensor. The plan
has those positions, and lists each rank's slices in the order in which the engine sends them.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from rpc.head.checkpoints import TensorRegion
from rpc.protocol import wire
from rpc.protocol.operations import WEIGHT_ROWS
from rpc.protocol.weight_refs import ChunkRef, StridedRange
from rpc.protocol.wire import TENSOR, RpcError

TensorLocation = tuple[int, int, int]
"""A tensor's location in the model's files: part index, offset and size."""
TensorLocations = Mapping[bytes, TensorLocation]
ChunkLookup = Callable[[TensorLocation], Awaitable[Sequence[ChunkRef]]]


class WeightResolver:
    """Resolves the weights of one shard to chunk references."""

    def __init__(
        self, tensor_locations: TensorLocations, slices: Mapping[bytes, Sequence[StridedRange]], get_chunks: ChunkLookup
    ) -> None:
        """Create a resolver. The shard receives the whole of any tensor that is not in `slices`."""
        self.tensor_locations = tensor_locations
        self._slices, self._get_chunks = slices, get_chunks
        self._sent_counts: Counter[bytes] = Counter()

    async def resolve_weights(self, tensor: bytes, region: TensorRegion) -> list[bytes]:
        """Return the bodies of the SET_WEIGHTS operations that replace the engine's data for `region` of `tensor`."""
        name = wire.get_tensor_name(tensor)
        _, file_offset, size = location = self.tensor_locations[name]
        ranges = self._slices.get(name, [StridedRange(0, size, size, 1)])
        byte_range = ranges[self._sent_counts[name] % len(ranges)] if ranges else StridedRange(0, 0, 1, 0)
        self._sent_counts[name] += 1
        refs = await self._get_chunks(location)
        is_planned = (byte_range.width, byte_range.row_count) == (region.width, region.row_count)
        if not is_planned or size != sum(ref.size for ref in refs):
            raise RpcError(f"the engine did not load {name.decode(errors='replace')} as planned: it set {region}")
        file_range = byte_range._replace(start=file_offset + byte_range.start)
        return list(_pack_operations(tensor[: TENSOR.size], region, refs, file_range))

    def finish_loading(self) -> set[bytes]:
        self.tensor_locations = {}
        return set(self._sent_counts)


def _pack_operations(
    tensor: bytes, region: TensorRegion, refs: Sequence[ChunkRef], byte_range: StridedRange
) -> Iterator[bytes]:
    for ref in refs:
        if slice_ref := ref.intersect_range(byte_range):
            filled_bytes = byte_range.count_bytes_before(ref.offset)
            yield tensor + WEIGHT_ROWS.pack(region.offset, region.width, region.stride, filled_bytes) + slice_ref.pack()
