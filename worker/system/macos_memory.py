"""The RAM that is available on macOS.

psutil counts the inactive pages. Those include other programs' idle memory, which would have to be compressed or
swapped, and exclude the cached files that were read recently, such as a model that has just been unloaded.
"""

import ctypes
import functools
import mmap
import struct

_HOST_VM_INFO64 = 4
_STATISTICS = struct.Struct("<I 84x II 40x I 12x")
"""The page counts of `vm_statistics64` that are needed: free, purgeable, speculative and file-backed."""


def count_available_pages(statistics: bytes) -> int:
    free, purgeable, speculative, file_backed = map(int, _STATISTICS.unpack(statistics))
    return free - speculative + file_backed + purgeable  # a speculative page counts as both free and file-backed


@functools.cache
def _get_host_port() -> int:
    return int(ctypes.CDLL(None).mach_host_self())


def get_available_bytes() -> int:
    statistics, word_count = ctypes.create_string_buffer(_STATISTICS.size), ctypes.c_uint(_STATISTICS.size // 4)
    host_statistics = ctypes.CDLL(None).host_statistics64
    if status := host_statistics(_get_host_port(), _HOST_VM_INFO64, statistics, ctypes.byref(word_count)):
        raise OSError(f"host_statistics64 returned {status}")
    return count_available_pages(statistics.raw) * mmap.PAGESIZE
