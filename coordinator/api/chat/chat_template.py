"""Adapts a request to the chat template and the tokenizer of a running engine."""

from coordinator.api.chat.templates import probing
from coordinator.api.chat.templates.rules import normalize_chat
from coordinator.deployments.deployment import Deployment
from coordinator.errors import make_unsupported_error
from coordinator.serving import engine_client
from coordinator.serving.engine_request import CHAT_ROUTES, Body, EngineRequest
from coordinator.serving.offload import offload_if_large

_MAX_SPECIAL_TOKENS = 8
"""An upper bound on the special tokens that a tokenizer adds to a text."""
_MAX_TOKEN_LENGTH = 32
"""The assumed maximum of characters per token. The few longer tokens are runs of spaces or dashes."""


async def adapt_to_template(request: EngineRequest, deployment: Deployment) -> Body:
    """Return the body to send to `deployment`, which is `request.body` itself if no change is needed."""
    body, capabilities = request.body, deployment.capabilities
    if request.is_too_long:
        return body | {"input": [await _truncate_text(text, deployment) for text in body["input"]]}
    if request.path not in CHAT_ROUTES:
        return body
    if body["tools"] and body["tool_choice"] != "none" and not capabilities.get("supports_tools"):
        param = "tools" if body["tool_choice"] == "auto" else "tool_choice"  # the model would write plain text
        raise make_unsupported_error(param, f"the chat template of {request.model.name} has no tools")
    first_turns = [(turn["role"], type(turn["content"])) for turn in body["messages"][:2]]
    if first_turns == [("user", str)] and not body["tools"]:
        return body  # no rule changes a single user turn, so skip the template probes
    rules = await probing.get_required_rules(deployment, has_tools=bool(body["tools"]))
    return await offload_if_large(request.body_bytes, lambda: normalize_chat(body, rules))


async def _truncate_text(text: str, deployment: Deployment) -> str | list[int]:
    """Return `text`, or as many of its tokens as fit the context. An EOS token that the tokenizer adds is kept."""
    limit = deployment.plan.context_config.context_size - 1
    if len(text.encode()) + _MAX_SPECIAL_TOKENS <= limit:
        return text
    tokens = await engine_client.tokenize_text(deployment, text[: limit * _MAX_TOKEN_LENGTH])
    if len(tokens) <= limit:
        return tokens
    eos_tokens = tokens[-1:] if tokens[-1:] == (await engine_client.tokenize_text(deployment, ""))[-1:] else []
    return tokens[: limit - len(eos_tokens)] + eos_tokens
