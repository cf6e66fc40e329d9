"""Reads and writes the rows of paged tensors on an RPC server. Rows are always passed in row-major order."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rpc.protocol.paged import PagedTensor
from rpc.protocol.wire import ROWS, U64_PAIR, RpcCommand
from rpc.transport.buffered_socket import BytesLike
from rpc.transport.server_connection import RpcServerConnection

_MAX_GAP_CELLS = 32
"""Concurrent requests decode into alternating cells. Reading a gap up to this size is cheaper than another request."""


def transpose_elements(data: BytesLike, row_count: int, column_count: int) -> bytes:
    """Return the transpose of a matrix whose element size follows from the size of `data`."""
    element_type = f"u{len(data) // (row_count * column_count)}"
    return np.frombuffer(data, element_type).reshape(row_count, column_count).T.tobytes()


class RowGather:
    """Reads scattered rows as a few spans. A span includes each gap of up to `max_gap` rows."""

    def __init__(self, rows: NDArray[np.intp], max_gap: int) -> None:
        ordered = np.sort(rows)
        groups = np.split(ordered, np.flatnonzero(np.diff(ordered) > max_gap) + 1)
        self._spans = [(int(group[0]), int(group[-1] - group[0]) + 1) for group in groups]
        covered = np.concatenate([np.arange(first, first + count) for first, count in self._spans])
        self._indices = None if np.array_equal(covered, rows) else np.searchsorted(covered, rows)

    def read_rows(self, read_span: Callable[[int, int], BytesLike], row_bytes: int) -> BytesLike:
        """Return the rows in their original order. `read_span` takes a first row and a row count."""
        parts = [read_span(*span) for span in self._spans]
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        if self._indices is None:
            return data
        return np.frombuffer(data, np.uint8).reshape(-1, row_bytes)[self._indices].tobytes()


def read_rows(server: RpcServerConnection, tensors: Sequence[PagedTensor], packed_cells: bytes) -> list[BytesLike]:
    """Return, for each of `tensors`, the rows at `packed_cells`, which is an array of 32-bit cell indices."""
    cells = np.frombuffer(packed_cells, np.uint32).astype(np.int64)
    gather = RowGather(cells, _MAX_GAP_CELLS)
    return [gather.read_rows(functools.partial(_read_span, server, tensor), tensor.row_bytes) for tensor in tensors]


def _read_span(server: RpcServerConnection, tensor: PagedTensor, first_cell: int, cell_count: int) -> BytesLike:
    offset, size = first_cell * tensor.cell_stride, cell_count * tensor.cell_stride
    if not tensor.is_transposed:
        return server.fetch_tensor(RpcCommand.GET_TENSOR, tensor.descriptor + U64_PAIR.pack(offset, size))
    region = ROWS.pack(offset, size, tensor.column_count, tensor.column_stride)
    columns = server.fetch_tensor(RpcCommand.GET_TENSOR_2D, tensor.descriptor + region)
    return transpose_elements(columns, tensor.column_count, cell_count)


def write_rows(server: RpcServerConnection, tensor: PagedTensor, first_cell: int, rows: BytesLike) -> None:
    """Write `rows` to consecutive cells."""
    cell_count = len(rows) // tensor.row_bytes
    offset, width = first_cell * tensor.cell_stride, cell_count * tensor.cell_stride
    if tensor.is_transposed:
        columns = transpose_elements(rows, cell_count, tensor.column_count)
        server.set_rows(tensor.descriptor, offset, width, tensor.column_stride, columns)
    else:
        server.set_rows(tensor.descriptor, offset, width, width, rows)
