"""Parses and translates a language model request in any protocol, and forwards it to an engine."""

import functools
import logging
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import trio
from fastapi import Request, Response

from coordinator.api.chat import chat_template, images, remote_media
from coordinator.api.http.json_limits import MAX_CONTAINERS, MAX_VALUES
from coordinator.api.http.request_body import read_prompt_body, validate_body
from coordinator.api.http.request_memory import RequestMemory
from coordinator.api.http.request_schemas import ModelRequest
from coordinator.api.http.streaming_response import Emit, make_json_response
from coordinator.api.http.upload import make_too_large_error
from coordinator.errors import ApiError, make_invalid_error
from coordinator.models.model import AnyModel, Model
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving import context_length
from coordinator.serving.engine_request import COUNT_TOKENS, EngineRequest, RequestAdapter
from coordinator.serving.metrics import Metrics
from coordinator.serving.offload import MAX_INLINE_BODY_BYTES, offload_if_large
from coordinator.serving.request_forwarder import RequestForwarder
from coordinator.serving.slot_manager import SlotManagerRegistry
from coordinator.serving.snapshot_keys import SnapshotKeyring

log = logging.getLogger(__name__)

_MAX_UNCHECKED_COUNT_BYTES = 2 << 20
"""A token count request up to this size skips the context check, as clients use it to learn whether a prompt fits."""
_MAX_UNUSED_NAMES = 20

ModelFinder = Callable[[str | None], Awaitable[AnyModel]]


class InferenceHandler:
    """The request pipeline that the OpenAI, Anthropic and Ollama routes share."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, keyring: SnapshotKeyring) -> None:
        self.scheduler = scheduler
        self._metrics = metrics
        self._memory = RequestMemory()
        self._slot_managers = SlotManagerRegistry(keyring, metrics.prometheus.count_snapshot)

    async def parse_request(
        self,
        request: Request,
        path: str,
        schema: type[ModelRequest],
        translate: RequestAdapter,
        find_model: ModelFinder,
    ) -> EngineRequest:
        """Read the body, validate it against `schema`, and translate it into an engine request.

        `path` is the engine's route, unless `translate` sets another. Raises ApiError if the request is invalid or its
        prompt cannot fit the model's context.
        """
        async with read_prompt_body(request) as body:
            name = validate_body(body.content, schema if body.is_complete else ModelRequest).model
            model = await find_model(name)
            if not isinstance(model, Model):
                raise make_invalid_error(f"{model.name} is a model for {model.kind}, not a language model.", "model")
            max_context = context_length.get_context_upper_bound(model, self.scheduler.settings)
            if "vocabulary" not in vars(model.metadata):  # the cached property's first access reads the model file
                await trio.to_thread.run_sync(getattr, model.metadata, "vocabulary")
            must_fit = path != COUNT_TOKENS or body.size > _MAX_UNCHECKED_COUNT_BYTES
            engine_request = EngineRequest(
                model, path, body.content, name or model.name, body.size, request.state.caller
            )

            def translate_and_check() -> None:
                if must_fit and body.size > MAX_INLINE_BODY_BYTES:  # avoids translating a prompt that is far too long
                    context_length.check_prompt_length(path, body.content, model, max_context)
                if not body.is_complete:
                    raise make_too_large_error(f"{MAX_VALUES:,} JSON values, or {MAX_CONTAINERS:,} objects and lists")
                translate(engine_request)
                if must_fit:
                    try:
                        context_length.check_prompt_length(engine_request.path, engine_request.body, model, max_context)
                    except ApiError as error:
                        _allow_truncation(engine_request, error)

            try:
                await offload_if_large(body.size, translate_and_check)
            except BaseException:
                engine_request.body.clear()  # the traceback would retain the body until the next full GC
                raise
            return engine_request

    async def generate_response(self, engine_request: EngineRequest, emit: Emit) -> Response | bytes | None:
        """Fetch and convert the request's media, and forward the request. See `Producer` for the return value."""
        owner = engine_request.caller.owner
        with self._memory.reserve(engine_request.model, owner, engine_request.body_bytes) as add_bytes:
            for prepare_media in (remote_media.inline_remote_media, images.convert_images):
                add_bytes(added_size := await prepare_media(engine_request))
                engine_request.body_bytes += added_size
            while True:
                try:
                    forwarder = RequestForwarder(
                        self.scheduler,
                        self._metrics,
                        self._slot_managers,
                        engine_request,
                        chat_template.adapt_to_template,
                    )
                    result = await forwarder.produce_response(emit)
                    return make_json_response(result) if isinstance(result, dict) else result
                except ApiError as error:
                    _allow_truncation(engine_request, error)


def _allow_truncation(engine_request: EngineRequest, error: ApiError) -> None:
    """Mark the request for truncation if `error` is its first context overflow and it allows that. Else re-raise."""
    if error.code != "context_length_exceeded" or not engine_request.should_truncate or engine_request.is_too_long:
        raise error
    engine_request.is_too_long = True


def build_unused_header(engine_request: EngineRequest) -> dict[str, str]:
    """Return the header that lists ignored fields. Rejecting them would break a client whenever it gains an option."""
    if not engine_request.ignored_fields:
        return {}
    names = ", ".join(quote(name[:60]) for name in sorted(engine_request.ignored_fields)[:_MAX_UNUSED_NAMES])
    _log_unused_once(names)
    return {"x-unused-parameters": names}


@functools.lru_cache(maxsize=256)
def _log_unused_once(names: str) -> None:
    log.info("These parts of a request have no effect here: %s.", names)
