"""Receives request bodies, within limits on their size, their duration and the memory that they take together."""

import contextlib
from collections.abc import AsyncGenerator, Iterator

import trio
from starlette.requests import Request

from coordinator.errors import ApiError
from coordinator.serving.offload import MAX_INLINE_BODY_BYTES

MAX_BODY_BYTES = 64 << 20
SHARED_BYTES = 32 << 20
"""The memory for all large bodies except the largest, which may always grow to `MAX_BODY`."""
MEMORY_TIMEOUT = 60
IDLE_TIMEOUT = 30
MIN_BYTES_PER_SECOND = 16 << 10
"""A body may take `IDLE_TIMEOUT` seconds, plus the time of its received bytes at this rate."""
CONTENDED_WINDOW_SECONDS = 5
CONTENDED_MIN_BYTES = 5 << 20
"""While another body waits for memory, a large body must receive this much in each window."""


def make_too_large_error(limit: str) -> ApiError:
    return ApiError(413, "request_too_large", f"The request is over the limit of {limit}.")


def _make_timeout_error(cause: str) -> ApiError:
    return ApiError(408, "request_timeout", f"The rest of the request did not arrive: {cause}.")


class UploadMemoryBudget:
    """Counts the bytes that large bodies have received. A declared size reserves nothing.

    The largest body is exempt, so partly received bodies cannot deadlock.
    """

    def __init__(self) -> None:
        self._sizes: dict[object, int] = {}
        self._waiters = trio.lowlevel.ParkingLot()

    @property
    def is_contended(self) -> bool:
        return bool(self._waiters)

    async def reserve(self, owner: object, size: int) -> None:
        """Wait until `owner` can hold `size` bytes in total."""
        while True:
            sizes = (self._sizes | {owner: size}).values()
            if sum(sizes) - max(sizes) <= SHARED_BYTES:
                self._sizes[owner] = size
                return
            await self._waiters.park()

    def release(self, owner: object) -> None:
        if self._sizes.pop(owner, None):
            self._waiters.unpark_all()


class Upload:
    """One request's body. Time spent waiting for memory does not count against the client."""

    def __init__(self, request: Request, limit: int, budget: UploadMemoryBudget) -> None:
        self._request = request
        self._limit = limit
        self._budget = budget
        self._size = 0
        self._network_seconds = 0.0
        self._memory_seconds = 0.0
        self._window_end = float(CONTENDED_WINDOW_SECONDS)
        """The value of `_network_seconds` at which the current rate window ends."""
        self._window_start_size = 0

    async def iter_chunks(self) -> AsyncGenerator[bytes]:
        """Yield the body's chunks. Raise ApiError with status 408, 413 or 429 if a limit is exceeded."""
        self._check_size(int(self._request.headers.get("content-length", 0)))
        has_more = True
        while has_more:
            chunk, has_more = await self._receive_chunk()
            self._size += len(chunk)
            self._check_size(self._size)
            if self._size > MAX_INLINE_BODY_BYTES:
                await self._reserve_memory()
            if chunk:
                yield chunk

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise make_too_large_error(f"{self._limit >> 20} MiB" if self._limit >> 20 else f"{self._limit >> 10} KiB")

    async def _receive_chunk(self) -> tuple[bytes, bool]:
        idle_deadline = self._network_seconds + IDLE_TIMEOUT
        total_deadline = IDLE_TIMEOUT + self._size / MIN_BYTES_PER_SECOND
        while True:
            if self._network_seconds >= self._window_end:
                self._end_window()
            if self._network_seconds >= idle_deadline:
                raise _make_timeout_error(f"no data was received for {IDLE_TIMEOUT} s")
            if self._network_seconds >= total_deadline:
                raise _make_timeout_error(f"it was slower than {MIN_BYTES_PER_SECOND >> 10} KiB/s")
            started, deadline = trio.current_time(), min(idle_deadline, total_deadline, self._window_end)
            with trio.move_on_after(deadline - self._network_seconds):
                message = await self._request.receive()
                self._network_seconds += trio.current_time() - started
                if message["type"] != "http.request":
                    raise _make_timeout_error("the client disconnected")
                return message.get("body", b""), message.get("more_body", False)
            self._network_seconds = deadline

    def _end_window(self) -> None:
        is_slow = self._size - self._window_start_size < CONTENDED_MIN_BYTES
        if is_slow and self._size > MAX_INLINE_BODY_BYTES and self._budget.is_contended:
            rate = (CONTENDED_MIN_BYTES >> 20) // CONTENDED_WINDOW_SECONDS
            raise _make_timeout_error(f"it was slower than {rate} MiB/s while other large requests waited for memory")
        self._window_end, self._window_start_size = self._network_seconds + CONTENDED_WINDOW_SECONDS, self._size

    async def _reserve_memory(self) -> None:
        started = trio.current_time()
        with trio.move_on_after(max(0, MEMORY_TIMEOUT - self._memory_seconds)) as scope:
            await self._budget.reserve(self, self._size)
        if scope.cancelled_caught:
            raise ApiError(429, "queue_full", "Too many large requests are arriving at once.")
        self._memory_seconds += trio.current_time() - started


_budget = UploadMemoryBudget()


@contextlib.contextmanager
def open_upload(request: Request, limit: int) -> Iterator[Upload]:
    """Yield an upload of at most `limit` bytes, which count against the memory budget until the block ends."""
    upload = Upload(request, limit, _budget)
    try:
        yield upload
    finally:
        _budget.release(upload)
