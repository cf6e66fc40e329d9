"""Memory search and scheduler tuning for the engine's process. Both require Linux, and both are optional."""

import contextlib
import ctypes
import os
import platform
import struct
import sys
from collections.abc import Iterator

CAN_SEARCH_MEMORY = sys.platform == "linux"

_SCHED_SETATTR_NUMBERS = {"x86_64": 314, "aarch64": 274}  # Python has no wrapper, and glibc none before 2.41
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period
_MIN_TIME_SLICE_NANOSECONDS = 100_000


def search_memory(pid: int, step: int, size: int) -> Iterator[bytes]:
    """Yield `size` bytes at every `step` bytes of the anonymous memory of process `pid`, or raise OSError."""
    was_read = False
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for address_range, permissions, _, _, inode, *name in [line.split() for line in maps]:
            if permissions == "rw-p" and (inode == "0" or "/anon_hugepage" in name):
                start, end = (int(address, 16) for address in address_range.split("-"))
                for address_offset in range(start, end, step):
                    with contextlib.suppress(OSError):  # the mapping was freed after the list was read
                        yield os.pread(memory.fileno(), min(size, end - address_offset), address_offset)
                        was_read = True
    if not was_read:
        raise OSError(f"this system does not permit reading /proc/{pid}/mem")


def shorten_time_slices(pid: int) -> None:
    """Give the threads of process `pid` the shortest time slice, at their current priority. This needs Linux 6.12.

    With tensor parallelism the engine has a thread for each rank, which calls `sched_yield` in a loop between commands.
    Each call gives up a whole slice, so on a busy machine every command would wait that long. The priority must not be
    lowered, because these threads send every command.
    """
    if sys.platform != "linux" or (syscall_number := _SCHED_SETATTR_NUMBERS.get(platform.machine())) is None:
        return
    with contextlib.suppress(OSError):  # the process or one of its threads has ended
        for thread_id in map(int, os.listdir(f"/proc/{pid}/task")):
            policy, nice = os.sched_getscheduler(thread_id), os.getpriority(os.PRIO_PROCESS, thread_id)
            attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, policy, 0, nice, 0, _MIN_TIME_SLICE_NANOSECONDS, 0, 0)
            ctypes.CDLL(None).syscall(syscall_number, thread_id, attributes, 0)
