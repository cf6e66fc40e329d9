"""The coordinator's requests to a deployment's head to look up, save and restore snapshots, and what they cost."""

import logging
from array import array
from collections import deque
from collections.abc import Callable

import trio

from coordinator.deployments.deployment import Deployment
from p2p.channel import Channel, Message
from worker.protocol.messages import LlamaEngineSpec, Service
from worker.protocol.snapshots import (
    EraseRequest,
    LookupRequest,
    RestoreRequest,
    SaveProgress,
    SaveRequest,
    SnapshotKey,
    SnapshotResponse,
)

log = logging.getLogger(__name__)

_INITIAL_BYTES_PER_SECOND = 1e9
_MIN_BYTES_PER_SECOND = 10e6
_MIN_SAMPLE_BYTES = 64 << 20  # the time of a smaller transfer is mostly overhead
_BASE_TIMEOUT_SECONDS = 120
_RETRY_SECONDS = 60
_TYPICAL_CHECKPOINT_COUNT = 3
_SAMPLE_COUNT = 4


class TransferRate:
    """The best of the recent rates. Queueing only slows a transfer, and an estimate that is too slow would prevent the
    transfers that could correct it.
    """

    def __init__(self) -> None:
        self._samples = deque([_INITIAL_BYTES_PER_SECOND], maxlen=_SAMPLE_COUNT)

    def add_sample(self, size: int, seconds: float) -> None:
        if size >= _MIN_SAMPLE_BYTES:
            self._samples.append(size / max(1e-3, seconds))

    def estimate_seconds(self, size: int) -> float:
        return size / max(self._samples)


class SnapshotClient:
    """Every method raises ApiError if the deployment is lost."""

    def __init__(self, deployment: Deployment, is_engine_shared: Callable[[int], bool]) -> None:
        """`is_engine_shared` returns whether a request runs outside a slot, whose batches would distort a rate."""
        assert isinstance(deployment.engine_spec, LlamaEngineSpec)
        self._deployment, self._config = deployment, deployment.engine_spec.snapshot_config
        self._is_engine_shared = is_engine_shared
        self._save_rate, self._restore_rate = TransferRate(), TransferRate()
        self._retry_at, self._problem = 0.0, ""

    @property
    def can_save(self) -> bool:
        """False for a while after a save has failed for a lasting reason, such as a full disk."""
        return trio.current_time() >= self._retry_at

    def _count_saved_bytes(self, token_count: int) -> int:
        return token_count * self._config.token_bytes + (1 + _TYPICAL_CHECKPOINT_COUNT) * self._config.slot_bytes

    def _count_restored_bytes(self, token_count: int) -> int:
        return token_count * self._config.token_bytes + self._config.slot_bytes

    def estimate_save_seconds(self, token_count: int, unsaved_count: int) -> float:
        """Return how long a save holds a slot. The engine passes over all tokens, and shards store the new ones."""
        shard_bytes = unsaved_count * self._config.token_bytes * bool(self._deployment.plan.layout.rpc_nodes)
        return self._save_rate.estimate_seconds(self._count_saved_bytes(token_count) + shard_bytes)

    def estimate_restore_seconds(self, token_count: int) -> float:
        return self._restore_rate.estimate_seconds(self._count_restored_bytes(token_count))

    async def _send_request(
        self, request: Message, engine: int | None, on_progress: Callable[[SaveProgress], None] = lambda _: None
    ) -> SnapshotResponse:
        async with self._deployment.open_head_stream(Service.SNAPSHOTS, engine) as stream:
            await (channel := Channel(stream)).send(request)
            while isinstance(message := await channel.receive(SaveProgress | SnapshotResponse), SaveProgress):
                on_progress(message)
        assert isinstance(message, SnapshotResponse)
        return message

    async def look_up_prefix(self, key: SnapshotKey, tokens: array[int]) -> int:
        return (await self._send_request(LookupRequest(key, tokens.tobytes()), None)).token_count

    async def restore_slot(self, key: SnapshotKey, tokens: array[int], slot: int) -> int:
        """Return the number of `tokens` that `slot` now has. Until the head responds the slot may hold wrong data, so
        only the deployment's loss interrupts this. The head limits the time.
        """
        start_time, was_shared = trio.current_time(), self._is_engine_shared(slot)
        engine, engine_slot = self._deployment.locate_slot(slot)
        with trio.CancelScope(shield=True):
            response = await self._send_request(RestoreRequest(key, tokens.tobytes(), engine_slot), engine)
        if (token_count := response.token_count) and not (was_shared or self._is_engine_shared(slot)):
            self._restore_rate.add_sample(self._count_restored_bytes(token_count), trio.current_time() - start_time)
        return token_count

    async def erase_slot(self, slot: int) -> None:
        engine, engine_slot = self._deployment.locate_slot(slot)
        await self._send_request(EraseRequest(engine_slot), engine)

    async def save_slot(
        self, key: SnapshotKey, slot: int, token_count: int, on_progress: Callable[[SaveProgress], None]
    ) -> int:
        """Save `slot`, which has about `token_count` tokens. Return the number of tokens that are stored."""
        start_time, was_shared = trio.current_time(), self._is_engine_shared(slot)
        size = self._count_saved_bytes(token_count)

        def measure_rate(progress: SaveProgress) -> None:
            if progress.released == "engine" and not was_shared:
                self._save_rate.add_sample(size, trio.current_time() - start_time)
            on_progress(progress)

        response, (engine, engine_slot) = SnapshotResponse(0, "the save timed out"), self._deployment.locate_slot(slot)
        with trio.move_on_after(_BASE_TIMEOUT_SECONDS + size / _MIN_BYTES_PER_SECOND):
            response = await self._send_request(SaveRequest(key, engine_slot), engine, measure_rate)
        if response.problem:
            self._retry_at = trio.current_time() + _RETRY_SECONDS
            if response.problem != self._problem:
                log.info("Conversations with %s are not saved: %s.", self._deployment.model.name, response.problem)
        self._problem = response.problem
        return response.token_count
