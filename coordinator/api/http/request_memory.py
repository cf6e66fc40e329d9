"""Limits the memory that one model's requests hold, from the end of their upload to the end of their response."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from coordinator.errors import ApiError
from coordinator.models.model import AnyModel
from coordinator.serving.offload import MAX_INLINE_BODY_BYTES

MAX_BYTES_PER_KEY = 256 << 20
MAX_BYTES_PER_MODEL = 2 * MAX_BYTES_PER_KEY  # so that no single key can shut the others out


class RequestMemory:
    def __init__(self) -> None:
        self._sizes: Counter[Hashable] = Counter()
        """Reserved bytes by engine key, so that a model's aliases share the limit, and by engine key and owner."""

    @contextlib.contextmanager
    def reserve(self, model: AnyModel, owner: bytes, size: int) -> Iterator[Callable[[int], None]]:
        """Count `size` bytes until the block ends, and yield a function that adds more.

        Both raise ApiError with status 429 if the request is large and would exceed the model's or `owner`'s limit.
        """
        limits, reserved = {model.engine_key: MAX_BYTES_PER_MODEL, (model.engine_key, owner): MAX_BYTES_PER_KEY}, 0

        def add_bytes(byte_count: int) -> None:
            nonlocal reserved
            if (
                byte_count
                and reserved + byte_count > MAX_INLINE_BODY_BYTES
                and any(self._sizes[key] + byte_count > limit for key, limit in limits.items())
            ):
                raise ApiError(429, "queue_full", f"Too many large requests are waiting for {model.name}.")
            reserved += byte_count
            self._sizes.update(dict.fromkeys(limits, byte_count))

        add_bytes(size)
        try:
            yield add_bytes
        finally:
            self._sizes -= Counter(dict.fromkeys(limits, reserved))  # this drops the zeros
