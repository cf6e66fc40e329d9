"""The coordinator's own requests to llama-server: slot status, templates, tokenization and prefill."""

from array import array
from collections.abc import Sequence
from typing import Any

import msgspec
import trio

from coordinator.deployments.deployment import Deployment
from coordinator.serving import engine_errors
from coordinator.serving.engine_request import Body
from coordinator.serving.prompt import Prompt
from worker.protocol.http import HttpExchange
from worker.protocol.slots import EngineSlotStatus, parse_slots

_POLL_SECONDS = 0.05


async def fetch_slot_states(deployment: Deployment, engine: int) -> tuple[EngineSlotStatus, ...]:
    """Return the status of each slot of `engine`, which responds even in the middle of a batch."""
    async with deployment.open_head_stream(engine=engine) as stream:
        exchange = HttpExchange(stream)
        await exchange.send_request("/slots")
        response = await exchange.read_body()
    if exchange.status != 200:
        raise engine_errors.parse_error_response(response)
    return parse_slots(response)


async def fetch_slot_state(deployment: Deployment, slot: int) -> EngineSlotStatus:
    engine, engine_slot = deployment.locate_slot(slot)
    return (await fetch_slot_states(deployment, engine))[engine_slot]


async def wait_for_idle_slot(deployment: Deployment, slot: int) -> EngineSlotStatus:
    """Poll until `slot` is idle. The engine detects a cancellation within a second, and then finishes its batch."""
    while (state := await fetch_slot_state(deployment, slot)).is_processing:
        await trio.sleep(_POLL_SECONDS)
    return state


async def _post_json(deployment: Deployment, path: str, body: bytes, engine: int | None = None) -> Any:
    """POST `body` to `path`, and return the decoded response, or None if the status is not 200."""
    async with deployment.post_request(path, body, engine) as exchange:
        response = await exchange.read_body()
    return msgspec.json.decode(response) if exchange.status == 200 else None


async def tokenize_prompt(deployment: Deployment, prompt: Prompt) -> array[int]:
    """Return the tokens of `prompt`, which are empty if it declines the cache or the engine rejects it."""
    source = None if prompt.tokens else prompt.tokenize_body
    if source and prompt.is_chat:
        rendered = await _post_json(deployment, "/apply-template", source)
        source = rendered and msgspec.json.encode({"content": rendered["prompt"], "add_special": True})
    if source and (response := await _post_json(deployment, "/tokenize", source)) and not prompt.tokens:
        prompt.tokens.extend(response["tokens"])
    return prompt.tokens


async def apply_chat_template(deployment: Deployment, chat: Body) -> str:
    """Return the prompt that the chat template renders for `chat`, or "" if the template rejects it."""
    response = await _post_json(deployment, "/apply-template", msgspec.json.encode(chat))
    return response["prompt"] if response else ""


async def tokenize_text(deployment: Deployment, text: str) -> list[int]:
    response = await _post_json(deployment, "/tokenize", msgspec.json.encode({"content": text, "add_special": True}))
    return response["tokens"] if response else []


async def prefill_slot(deployment: Deployment, slot: int, prefix: Sequence[int]) -> dict[str, float] | None:
    """Leave exactly the tokens of `prefix` in `slot`. Return the engine's timings, or None if it rejects them."""
    engine, engine_slot = deployment.locate_slot(slot)
    body = {
        "prompt": list(prefix),
        "id_slot": engine_slot,
        "n_predict": 0,
        "temperature": 0,
        "response_fields": ["timings"],
    }
    response = await _post_json(deployment, "/completion", msgspec.json.encode(body), engine)
    return response["timings"] if response else None
