"""The head's requests to its engine to save, restore and erase slots."""

import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
import trio

from p2p.errors import unwrap_exception_group
from rpc.head.proxy import HeadProxy
from rpc.head.slot_transfer import SlotSave
from worker.protocol.http import HttpExchange
from worker.protocol.slots import parse_slots
from worker.snapshots.slot_file import SavedSlot, parse_slot_file
from worker.snapshots.staging import StagingFile
from worker.snapshots.store import SnapshotError

_ABORT_TIMEOUT_SECONDS = 10


class SlotChangedError(SnapshotError):
    """A request used the slot during its save, or the engine evicted it."""


class EngineSlots:
    """An engine's slots. Hold `lock` to save, restore or erase one: the proxy translates one transfer at a time."""

    def __init__(
        self,
        connect: Callable[[], contextlib.AbstractAsyncContextManager[trio.abc.Stream]],
        proxy: HeadProxy,
        directory: Path,
    ) -> None:
        self._connect, self._proxy, self._directory = connect, proxy, directory
        self._replacement_counts = Counter[int]()
        self.lock = trio.StrictFIFOLock()
        self.handle_secret = proxy.secret

    def create_file(self) -> contextlib.closing[StagingFile]:
        return contextlib.closing(StagingFile(self._directory))

    async def _send_request(self, path: str, body: bytes | None = None) -> bytes:
        async with self._connect() as stream:
            await (exchange := HttpExchange(stream)).send_request(path, body)
            response = await exchange.read_body()
        if exchange.status != 200:
            raise SnapshotError(f"the engine rejected {path}: {response.decode(errors='replace')}")
        return response

    async def _run_action(self, action: str, slot: int, file: StagingFile) -> None:
        try:
            await self._send_request(
                f"/slots/{slot}?action={action}", msgspec.json.encode({"filename": file.path.name})
            )
        except SnapshotError:
            file.is_complete = True
            raise
        file.is_complete = True

    async def fetch_version(self, slot: int) -> object:
        """Return a value that changes whenever the content of `slot` does. Raise SlotChangedError if it is busy."""
        status = parse_slots(await self._send_request("/slots"))[slot]
        if status.is_processing:
            raise SlotChangedError(f"slot {slot} is busy")
        return status.id_task, status.n_prompt_tokens, self._replacement_counts[slot]

    async def save_slot(self, slot: int, file: StagingFile, paged_count: int) -> tuple[SavedSlot, list[SlotSave]]:
        """Have the engine save `slot` to `file`. Cancellation makes the engine stop at its next write."""
        request_scope = trio.CancelScope(shield=True)

        async def request_save() -> None:
            with request_scope:
                await self._run_action("save", slot, file)

        with self._proxy.intercept_save() as saves, unwrap_exception_group():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(request_save)
                try:
                    saved = await trio.to_thread.run_sync(
                        parse_slot_file, file, paged_count, self.handle_secret, abandon_on_cancel=True
                    )
                finally:
                    file.reject_writes()
                    request_scope.relative_deadline = _ABORT_TIMEOUT_SECONDS
        return saved, saves

    async def restore_slot(
        self, slot: int, file: StagingFile, nonce: bytes, row_count: int, wait_for_shards: Callable[[], Awaitable[None]]
    ) -> None:
        """Have the engine restore `slot` from `file`. If this raises, the slot must be erased before any use."""
        self._replacement_counts[slot] += 1
        with self._proxy.intercept_restore(nonce, row_count):
            await self._run_action("restore", slot, file)
            await wait_for_shards()

    async def erase_slot(self, slot: int) -> None:
        self._replacement_counts[slot] += 1
        await self._send_request(f"/slots/{slot}?action=erase", b"{}")
