"""Allocates loopback ports that no parallel test process can also allocate."""

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from p2p.address import Address, find_free_ports
from p2p.errors import P2pError

_BLOCK_SIZE = 200
_BLOCK_STARTS = range(12000, 20000, _BLOCK_SIZE)
"""Below the ports that workers and the kernel pick from, so that a port stays free until its node binds it."""


@functools.cache
def _reserve_block() -> tuple[Iterator[int], filelock.BaseFileLock]:
    """Return the even ports of a block in a cycle, and the lock that reserves the block until this process exits."""
    for start in _BLOCK_STARTS:
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"localai-test-ports-{start}.lock"), thread_local=False)
        with contextlib.suppress(filelock.Timeout, PermissionError):
            lock.acquire(timeout=0)
            return itertools.cycle(range(start, start + _BLOCK_SIZE, 2)), lock
    raise RuntimeError(f"all {len(_BLOCK_STARTS)} port blocks are reserved by other processes")


def allocate_address() -> Address:
    """Return a loopback address whose port, and the next port, are free."""
    for port in itertools.islice(_reserve_block()[0], _BLOCK_SIZE // 2):
        with contextlib.suppress(P2pError):
            return find_free_ports(Address("127.0.0.1", port))
    raise RuntimeError(f"all {_BLOCK_SIZE} ports of this process's block are in use")
