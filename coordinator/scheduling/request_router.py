"""Admits a request to its model's queue, and routes it to a deployment that has a free slot."""

import contextlib
import math
import re
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import NamedTuple

import trio

from coordinator.cluster.nodes import Cluster
from coordinator.deployments.deployment import Deployment
from coordinator.errors import ApiError, DeploymentLostError
from coordinator.scheduling.fair_queue import get_queue_limit
from coordinator.scheduling.loop import SchedulerLoop
from coordinator.scheduling.model_registry import ModelRegistry
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.state import ModelKey, ModelState

_SHARED_USE_SECONDS = 300.0  # an agent or a reader pauses between requests
_MAX_CONVERSATIONS = 4096
_PROMPT_LENGTH = re.compile(r"(\d+) tokens > \d+ maximum")  # a fixed wording, which agents parse too


class ContextGrowingError(ApiError):
    """The error for a prompt that was too long for its deployment, but fits the one that is replacing it."""

    def __init__(self, name: str, token_count: int) -> None:
        message = f"{name} is reloading with a longer context for this prompt of {token_count} tokens. Send it again."
        super().__init__(503, "model_unavailable", message)


class ConversationAffinity(NamedTuple):
    key: int
    """A hash that is the same for every turn of a conversation."""
    is_sticky: bool
    """Whether the conversation's prefix cache saves more time than a less busy replica would."""
    token_count: float = math.inf
    """An estimate of the most tokens that the request's prompt and output can have."""


class RequestRouter:
    def __init__(
        self, loop: SchedulerLoop[Deployment], registry: ModelRegistry, cluster: Cluster, max_queue_length: int
    ) -> None:
        self._loop = loop
        self._registry = registry
        self._cluster = cluster
        self._max_queue_length = max_queue_length
        self._affinities: OrderedDict[int, str] = OrderedDict()
        """The ID of the deployment that last served each conversation, in LRU order."""
        self._end_times: dict[ModelKey, dict[bytes, float]] = {}
        """The time at which each owner's latest request for each model ended."""

    @contextlib.asynccontextmanager
    async def acquire_deployment(
        self,
        name: str,
        owner: bytes,
        affinity: ConversationAffinity | None = None,
        lost_error: DeploymentLostError | None = None,
    ) -> AsyncIterator[Deployment]:
        """Wait for a deployment with a free slot, loading the model if necessary, and hold the slot for the block.

        A request that is retried after `lost_error` goes first, and waits no longer than the recovery timeout.
        """
        registry = self._registry
        last_failure = lost_error.failure if lost_error else None
        token_count = affinity.token_count if affinity else math.inf
        while True:
            key = registry.ensure_registered(registry.models.get(name) or await registry.resolve_model(name))
            if not lost_error:
                self._check_admission(name, self._loop.state.models[key], owner)
            preferred_id = self._affinities.get(affinity.key) if affinity and affinity.is_sticky else None
            handle, completed = self._loop.enqueue_request(key, preferred_id, last_failure, token_count, owner), False
            try:
                await handle.resolved.wait()
                if isinstance(handle.result, ModelProblem):
                    if handle.result.kind == "changed":  # queue again, for the model's new version
                        continue
                    raise handle.result.to_api_error(name, self._cluster.get_display_names())
                assert handle.result is not None
                if (deployment := self._loop.handles.get(handle.result)) is None:  # already ended
                    continue
                self._record_affinity(affinity, deployment.id)
                try:
                    yield deployment
                except ApiError as error:
                    match = _PROMPT_LENGTH.search(str(error)) if error.code == "context_length_exceeded" else None
                    if match and await self._loop.grow_context(handle, int(match[1])):
                        raise ContextGrowingError(name, int(match[1])) from None
                    raise
                completed = True
                return
            finally:
                self._loop.release_request(handle, completed=completed)
                self._end_times.setdefault(key, {})[owner] = trio.current_time()

    def _check_admission(self, name: str, model: ModelState, owner: bytes) -> None:
        if self._loop.state.closing:
            raise ModelProblem("closing").to_api_error(name, {})
        free_slot_count = sum(
            max(0, deployment.plan.context_config.slot_count - len(deployment.active_requests))
            for deployment in self._loop.state.get_open_deployments(model)
        )
        queued_count = sum(request.owner == owner for request in model.queue)
        if queued_count >= get_queue_limit(model, owner, self._max_queue_length) + free_slot_count:
            sender = " from this key" * bool(owner)
            raise ApiError(429, "queue_full", f"{name} has {queued_count} requests waiting{sender}. Try again shortly.")

    def is_used_by_others(self, key: ModelKey, owner: bytes) -> bool:
        """Return whether another key has a request for the model `key`, or has had one in the last few minutes."""
        state, cutoff = self._loop.state, trio.current_time() - _SHARED_USE_SECONDS
        if not (model := state.models.get(key)) or not (model.queue or state.get_deployments(model)):
            return False
        owners = {request.owner for request in (*model.queue, *state.get_running_requests(model))}
        owners |= {other for other, end_time in self._end_times.get(key, {}).items() if end_time > cutoff}
        return bool(owners - {owner})

    def _record_affinity(self, affinity: ConversationAffinity | None, deployment_id: str) -> None:
        if affinity:
            self._affinities[affinity.key] = deployment_id
            self._affinities.move_to_end(affinity.key)
            if len(self._affinities) > _MAX_CONVERSATIONS:
                self._affinities.popitem(last=False)
