"""Parses and validates a request's body."""

import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgspec
import pydantic
import trio
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request

from coordinator.api.http import json_limits
from coordinator.api.http.upload import MAX_BODY_BYTES, open_upload
from coordinator.errors import make_invalid_error
from coordinator.serving.offload import MAX_INLINE_BODY_BYTES, offload_if_large

_parse_lock = trio.Lock()
"""Large bodies are parsed and validated one at a time."""


async def read_body(request: Request) -> bytes:
    """Return a body of up to `MAX_INLINE_BODY_BYTES`, for routes whose requests are always small."""
    with open_upload(request, MAX_INLINE_BODY_BYTES) as upload:
        return b"".join([chunk async for chunk in upload.iter_chunks()])


@contextlib.asynccontextmanager
async def read_form(request: Request) -> AsyncIterator[FormData]:
    async with contextlib.AsyncExitStack() as exit_stack:
        chunks = exit_stack.enter_context(open_upload(request, MAX_BODY_BYTES)).iter_chunks()
        exit_stack.push_async_callback(chunks.aclose)

        async def receive() -> dict[str, Any]:
            chunk = await anext(chunks, None)
            return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

        try:
            form = await Request(request.scope, receive).form(max_files=1, max_fields=64)
        except (HTTPException, ValueError) as error:
            raise make_invalid_error(
                f"The body is not a valid multipart form: {getattr(error, 'detail', error)}"
            ) from None
        exit_stack.push_async_callback(form.close)
        yield form


@dataclass
class PromptBody:
    """The body of a request that may hold a long prompt."""

    content: dict[str, Any]
    size: int
    is_complete: bool = True
    """False if the body has too many values to parse. `content` then has only its first values and its `model`."""


class _ModelField(msgspec.Struct):
    model: str | None = None


@contextlib.asynccontextmanager
async def read_prompt_body(request: Request) -> AsyncIterator[PromptBody]:
    """Read and parse a JSON body. A large body holds `_parse_lock` until the block ends, so the block must be quick."""
    async with contextlib.AsyncExitStack() as exit_stack:
        data = bytearray()
        async for chunk in exit_stack.enter_context(open_upload(request, MAX_BODY_BYTES)).iter_chunks():
            data += chunk
        body = PromptBody({}, len(data))
        if body.size <= MAX_INLINE_BODY_BYTES:
            body.content = parse_json(data)
        else:
            await exit_stack.enter_async_context(_parse_lock)
            truncated = await offload_if_large(body.size, lambda: json_limits.truncate_to_limits(data))
            body.content, body.is_complete = _decode_json(truncated or data), truncated is None
            if truncated and "model" not in body.content:
                await trio.sleep(0.01)  # let other tasks run between two blocking parses
                body.content["model"] = _decode_json(data, _ModelField).model
        data = bytearray()
        try:
            yield body
        except BaseException:
            body.content.clear()  # the traceback would retain the body until the next full GC
            raise


def parse_json(data: bytes | bytearray) -> dict[str, Any]:
    """Parse a small body as a JSON object. Content-Type is ignored, because curl sends a form type by default."""
    if data.count(b"[") + data.count(b"{") > json_limits.MAX_DEPTH:
        json_limits.truncate_to_limits(data)
    content: dict[str, Any] = _decode_json(data)
    return content


def _decode_json(data: bytes | bytearray, target_type: Any = dict) -> Any:
    try:
        return msgspec.json.decode(memoryview(data)[3 * data.startswith(b"\xef\xbb\xbf") :], type=target_type)
    except msgspec.ValidationError as error:
        raise make_invalid_error(
            f"The body must be a JSON object with valid values: {error}.", code="invalid_json"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise make_invalid_error(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def validate_body[Schema: pydantic.BaseModel](
    content: dict[str, Any], schema: type[Schema], *, strict: bool = True
) -> Schema:
    """Validate `content` against `schema`, because llama-server replaces a value of the wrong type with its default."""
    try:
        return schema.model_validate(content, strict=strict)
    except pydantic.ValidationError as errors:
        # Each member of a union type has its own error. The member that the client intended has the deepest location.
        error = max(errors.errors()[:20], key=lambda error: (error["type"] == "too_long", len(error["loc"])))
        message = error["msg"].replace(" after validation", "")
        path = [
            str(part)
            for part in error["loc"]
            if isinstance(part, int) or not re.search(r"\[|^(str|int|float|bool)$", part)
        ]
        raise make_invalid_error(f"`{'.'.join(path)[:200]}`: {message}.", path[0] if path else None) from None


async def read_json_body[Schema: pydantic.BaseModel](request: Request, schema: type[Schema]) -> Schema:
    """Read, parse and validate a body that is always small."""
    return validate_body(parse_json(await read_body(request)), schema)
