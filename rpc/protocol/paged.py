"""Paged tensors: the caches of full-attention layers, which have one row for each token.

A row does not change while its token stays in a slot, so snapshots store these tensors in blocks of tokens, and can
read them after the engine has moved on. All other state is mutable, and is saved as a checkpoint is.
"""

import struct
from typing import NamedTuple

from rpc.protocol import wire

PAGED_MARKER = struct.Struct("<16sII")
"""The start of a paged tensor that stayed on a shard, in a slot file: the proxy's secret, shard index, tensor index."""
RESTORE_HEADER = struct.Struct("<Q?")
"""A restore's ID, and whether the tensor is transposed."""
CELL_RUN = struct.Struct("<II")
"""The first cell and the cell count of consecutive cells."""
MIN_RESTORE_ID = 1 << 63
"""Restore IDs share a space with checkpoint IDs, which are lower."""


class PagedTensor(NamedTuple):
    descriptor: bytes
    """The `rpc_tensor`, which has a row for each cell even if it is transposed."""
    is_transposed: bool
    """Whether the memory holds one column after another, as a V cache without flash attention does."""

    @property
    def row_bytes(self) -> int:
        return wire.get_row_bytes(self.descriptor)

    @property
    def column_count(self) -> int:
        return wire.get_tensor_shape(self.descriptor)[0]

    @property
    def cell_stride(self) -> int:
        """The distance in bytes from one cell to the next."""
        return self.row_bytes // self.column_count if self.is_transposed else self.row_bytes

    @property
    def column_stride(self) -> int:
        """The distance in bytes from one column of a transposed tensor to the next, or else the tensor's size."""
        return self.cell_stride * wire.get_tensor_shape(self.descriptor)[1]


def get_restore_id(nonce: bytes) -> int:
    return int.from_bytes(nonce[:8]) | MIN_RESTORE_ID
