"""Fairness between API keys in a model's queue: the order of its requests, and each key's share of its length."""

from collections import Counter
from dataclasses import replace

from coordinator.scheduling.state import ModelState, QueuedRequest, SchedulerState

_FULL_SHARE_KEYS = 4
"""The number of keys that can each queue `--max-queue` requests. More keys divide that total."""


def order_queue(state: SchedulerState, model: ModelState) -> list[QueuedRequest]:
    """Return the queue with retries first, then by the key with the fewest running requests, then by turns.

    The requests of one key keep their order.
    """
    running_counts = Counter(request.owner for request in state.get_running_requests(model))
    turns = {owner: index for index, owner in enumerate(model.recent_owners)}

    def get_priority(request: QueuedRequest) -> tuple[int, int]:
        return (-1, 0) if request.last_failure else (running_counts[request.owner], turns.get(request.owner, -1))

    return sorted(model.queue, key=get_priority)


def record_assignment(state: SchedulerState, model: ModelState, request: QueuedRequest) -> ModelState:
    """Return `model` with the owner of `request` moved to the last turn."""
    other_owners = {other.owner for other in (*model.queue, *state.get_running_requests(model))} - {request.owner}
    return replace(model, recent_owners=(*filter(other_owners.__contains__, model.recent_owners), request.owner))


def get_queue_limit(model: ModelState, owner: bytes, max_queue: int) -> int:
    """Return the number of requests that `owner` may have waiting for `model`. It is at least 1."""
    key_count = len({owner, *(request.owner for request in model.queue)})
    return max(1, max_queue * _FULL_SHARE_KEYS // max(key_count, _FULL_SHARE_KEYS))
