"""Forwards every request to an engine: acquires a slot, sends the request, and retries if the deployment is lost."""

import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable

import msgspec
import trio

from coordinator.deployments.deployment import Deployment
from coordinator.errors import ApiError, DeploymentLostError
from coordinator.scheduling.request_router import ContextGrowingError, ConversationAffinity
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving import assistant_prefill, engine_errors, sse, tools_with_schema
from coordinator.serving.chunked_prefill import ChunkedPrefillScheduler
from coordinator.serving.continuation import StreamContinuation
from coordinator.serving.engine_request import CHAT, COMPLETION, Body, EngineRequest, build_engine_body
from coordinator.serving.finish_reason import FinishReasonChecker
from coordinator.serving.metrics import Metrics
from coordinator.serving.offload import offload_if_large
from coordinator.serving.prefill_tracker import PrefillTracker
from coordinator.serving.prompt import Prompt, parse_prompts
from coordinator.serving.request_log import RequestRecord
from coordinator.serving.slot_manager import SlotManagerRegistry
from coordinator.serving.slot_progress import SlotProgress
from coordinator.serving.sse import EventCallback
from coordinator.serving.subrequests import merge_responses, split_request
from coordinator.serving.usage import TokenUsage
from coordinator.serving.window_preparation import prepare_window
from p2p.errors import unwrap_exception_group

BodyAdapter = Callable[[EngineRequest, Deployment], Awaitable[Body]]
"""A function that returns the request's body, adapted to the deployment's chat template."""
_MAX_RECOVERIES = 3


async def run_with_recovery[T](
    scheduler: Scheduler,
    model_name: str,
    record: RequestRecord,
    attempt: Callable[[Deployment], Awaitable[T]],
    affinity: ConversationAffinity | None = None,
    get_non_resumable_reason: Callable[[], str | None] = lambda: None,
) -> T:
    lost_error: DeploymentLostError | None = None
    owner = record.caller.owner
    for recovery_count in itertools.count():
        has_started = False
        record.set_phase("queued")
        try:
            async with scheduler.router.acquire_deployment(model_name, owner, affinity, lost_error) as deployment:
                has_started = True
                record.set_phase("prefill")
                return await attempt(deployment)
        except ContextGrowingError:
            if recovery_count == _MAX_RECOVERIES:
                raise
            lost_error = None
        except DeploymentLostError as error:
            if not has_started or not scheduler.settings.recovery_timeout or recovery_count == _MAX_RECOVERIES:
                raise
            if reason := get_non_resumable_reason():
                message = f"{error} The answer cannot be continued, because {reason}."
                raise DeploymentLostError(message, error.failure) from None
            lost_error = error
    raise AssertionError("unreachable")


class RequestForwarder:
    _record: RequestRecord

    def __init__(
        self,
        scheduler: Scheduler,
        metrics: Metrics,
        slot_managers: SlotManagerRegistry,
        request: EngineRequest,
        adapt_body: BodyAdapter,
    ) -> None:
        self._adapt_body = adapt_body
        self._scheduler = scheduler
        self._metrics = metrics
        self._slot_managers = slot_managers
        self._request = request
        self._model_name = request.model.name
        self._path = request.path
        self._body = request.body
        self._continuation = StreamContinuation(request.path, request.body)
        self._prompts: list[Prompt] = []
        """The parsed prompts. A request that generates no tokens has none, because it caches nothing in a slot."""
        self._prefill_remover = assistant_prefill.AssistantPrefillRemover.from_request(request.path, request.body)
        self._has_sent_events = False
        self._response_id: str | None = None

    async def produce_response(self, emit: Callable[[bytes], None]) -> Body | bytes | None:
        rewriter = self._request.rewriter

        async def run_attempt(deployment: Deployment) -> Body | None:
            self._scheduler.set_keep_alive(self._request.model, self._request.keep_alive, self._request.caller)
            sample.deployment = deployment
            if not self._has_sent_events:
                body = await self._adapt_body(self._request, deployment)
                if body is not self._body:
                    await self._set_body(body)
            if not self._prompts:
                payload = msgspec.json.encode(build_engine_body(self._path, self._body))
                response = await self._fetch_response(deployment, payload, None)
                self._record.add_usage(TokenUsage(response.get("usage", {}).get("prompt_tokens", 0)))
                return response
            if len(self._prompts) > 1 or (self._prompts[0].choice_count > 1 and not deployment.can_copy_slots):
                return await self._run_subrequests(deployment, emit_event)
            path, body = self._path, self._body
            if self._has_sent_events:
                path, body = await self._continuation.build_resume_request(deployment)
            return await self._generate_in_slot(deployment, path, body, self._prompts[0], emit_event)

        def emit_event(event: sse.ServerSentEvent) -> None:
            if self._prefill_remover:
                self._prefill_remover.remove_from_event(event.data)
            if not rewriter:
                emit(self._continuation.process_event(event).encode())
            elif data := rewriter.rewrite_event(self._continuation.process_event(event)):
                emit(data)
            sample.observe_response(event.data)
            self._record.count_event()
            self._has_sent_events = True

        await self._set_body(self._body)
        with self._metrics.track_request(self._model_name, self._request.caller) as sample:
            self._record = sample.record
            affinity = self._prompts[0].affinity if self._prompts else None
            try:
                response = await run_with_recovery(
                    self._scheduler,
                    self._model_name,
                    sample.record,
                    run_attempt,
                    affinity,
                    self._get_non_resumable_reason,
                )
            except ApiError as error:
                if self._prefill_remover and error.code == "malformed_output":
                    raise assistant_prefill.make_syntax_error() from None
                if error.code == "invalid_grammar":
                    raise engine_errors.add_tool_name(error, self._body.get("tools", [])) from None
                raise
            if response is None:
                terminator = sse.DONE if self._path in (CHAT, COMPLETION) else None
                return (rewriter and rewriter.finish_stream()) or terminator
            sample.observe_response(self._set_model_name(response))
        if self._prefill_remover:
            self._prefill_remover.remove_from_response(response)
        return rewriter.rewrite_response(response) if rewriter else response

    async def _set_body(self, body: Body) -> None:
        self._body, self._continuation = body, StreamContinuation(self._path, body)
        self._prompts = await offload_if_large(
            self._request.body_bytes, lambda: parse_prompts(self._path, body, self._request.caller.owner)
        )

    def _get_non_resumable_reason(self) -> str | None:
        if self._has_sent_events and self._continuation.is_finished:
            return "it was about to end"
        return self._continuation.non_resumable_reason if self._has_sent_events else None

    async def _generate_in_slot(
        self, deployment: Deployment, path: str, body: Body, prompt: Prompt, emit_event: EventCallback
    ) -> Body | None:
        """Return an unstreamed response, or pass each stream event to `emit_event` and return None."""
        slot_manager = self._slot_managers.get_manager(deployment)
        async with slot_manager.acquire_slot(prompt) as lease:
            tracker, (_, engine_slot) = PrefillTracker(lease), deployment.locate_slot(lease.slot)
            prefill = ChunkedPrefillScheduler(slot_manager, lease, tracker)

            async def send(body: Body, emit_event: EventCallback) -> Body | None:
                payload = msgspec.json.encode(build_engine_body(path, body | {"id_slot": engine_slot}))
                await prepare_window(deployment, lease, tracker)
                if not self._body.get("stream"):
                    return await prefill.run(lambda: self._fetch_response(deployment, payload, tracker))
                await prefill.run(lambda: self._stream_response(deployment, path, payload, emit_event, prefill))
                return None

            with self._record.track_slot(SlotProgress(slot_manager.table, lease)):
                if tools_with_schema.has_tools_with_schema(body):
                    response = await tools_with_schema.generate_call_or_json(body, send, emit_event, lease.usage)
                else:
                    response = await send(body, emit_event)
        self._scheduler.record_context_use(self._request.model, lease.usage.prompt_tokens + lease.usage.output_tokens)
        return response

    async def _run_subrequests(self, deployment: Deployment, emit_event: EventCallback) -> Body | None:
        """Send one engine request per prompt or choice, with concurrency up to the deployment's slot count."""
        self._slot_managers.get_manager(deployment).check_choice_count(self._prompts[0].choice_count)
        subrequests = split_request(self._body, self._prompts, separate_choices=not deployment.can_copy_slots)
        pending, responses = iter(enumerate(subrequests)), dict[int, Body]()

        def emit_reindexed(first_index: int, event: sse.ServerSentEvent) -> None:
            event.data["id"] = self._response_id = self._response_id or event.data["id"]
            for choice in event.data["choices"]:
                choice["index"] += first_index
            emit_event(event)

        async def process_pending() -> None:
            for index, subrequest in pending:
                on_event = functools.partial(emit_reindexed, subrequest.first_choice_index)
                if response := await self._generate_in_slot(
                    deployment, self._path, subrequest.body, subrequest.prompt, on_event
                ):
                    responses[index] = response

        with unwrap_exception_group():
            async with trio.open_nursery() as nursery:
                for _ in range(deployment.plan.context_config.slot_count):
                    nursery.start_soon(process_pending)
        return merge_responses(subrequests, [responses[index] for index in sorted(responses)]) if responses else None

    async def _fetch_response(self, deployment: Deployment, payload: bytes, tracker: PrefillTracker | None) -> Body:
        async with deployment.post_request(self._path, payload, tracker.engine if tracker else None) as exchange:
            data = await exchange.read_body()
            if exchange.status != 200:
                raise _handle_error_response(data, deployment, tracker)
        response = _parse_response(data)
        if tracker:
            tracker.record_usage(response)
        checker = FinishReasonChecker(self._body, deployment.plan.context_config.context_size)
        checker.check_event(sse.ServerSentEvent(b"", response))
        return response

    async def _stream_response(
        self,
        deployment: Deployment,
        path: str,
        payload: bytes,
        emit_event: EventCallback,
        prefill: ChunkedPrefillScheduler,
    ) -> None:
        checker = FinishReasonChecker(self._body, deployment.plan.context_config.context_size)
        async with deployment.post_request(path, payload, prefill.tracker.engine) as exchange:
            if exchange.status != 200:
                raise _handle_error_response(await exchange.read_body(), deployment, prefill.tracker)
            async with contextlib.aclosing(sse.iter_events(exchange)) as events:
                async for event in events:
                    if event.data.get("error") or event.name == b"error":
                        raise engine_errors.translate_error(event.data.get("error", event.data), deployment.model)
                    if not prefill.is_decoding:
                        await prefill.start_decoding()
                    prefill.tracker.record_usage(self._set_model_name(event.data))
                    emit_event(checker.check_event(event))

    def _set_model_name(self, response: Body) -> Body:
        """Set `model` in `response` to the name that the client sent, instead of the engine's file path."""
        for container in (response, response.get("response"), response.get("message")):
            if isinstance(container, dict) and "model" in container:
                container["model"] = self._request.model_name
        return response


def _handle_error_response(data: bytes, deployment: Deployment, tracker: PrefillTracker | None) -> ApiError:
    error = engine_errors.parse_error_response(data, deployment.model)
    if tracker and error.code not in ("malformed_output", "engine_error"):
        tracker.mark_rejected()
    return error


def _parse_response(data: bytes) -> Body:
    raw = msgspec.json.decode(data, type=dict[str, msgspec.Raw])  # embedding vectors are not decoded
    return {key: value if key == "data" else msgspec.json.decode(value) for key, value in raw.items()}
