"""Reads a blocking stream in another thread, so that its consumer can be cancelled while no data arrives."""

import contextlib
import queue
import threading
from collections.abc import Generator

POLL_SECONDS = 0.5
_MAX_QUEUED_BLOCKS = 16


def read_in_background(blocks: Generator[bytes]) -> Generator[bytes]:
    """Yield the items of `blocks`, and an empty block after every `POLL_SECONDS` without one. Propagates its exception.

    Once this generator is closed, the thread ends as soon as its pending read returns.
    """
    results: queue.Queue[bytes | Exception | None] = queue.Queue(_MAX_QUEUED_BLOCKS)

    def read_blocks() -> None:
        with contextlib.closing(blocks), contextlib.suppress(queue.ShutDown):
            try:
                for block in blocks:
                    results.put(block)
                results.put(None)
            except Exception as error:
                results.put(error)

    threading.Thread(target=read_blocks, name="hub reader", daemon=True).start()
    try:
        while True:
            try:
                result = results.get(timeout=POLL_SECONDS)
            except queue.Empty:
                result = b""
            if result is None:
                return
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        results.shutdown(immediate=True)
