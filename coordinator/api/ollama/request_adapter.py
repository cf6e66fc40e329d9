"""Translates Ollama's requests into OpenAI's formats, and passes them to the adapters for those formats."""

from coordinator.api.chat import adapter, content_parts, tools
from coordinator.api.chat.fields import drop_nulls, get_optional
from coordinator.api.chat.parameters import GENERATION_PARAMETERS
from coordinator.api.http.request_body import validate_body
from coordinator.api.ollama import durations, response_adapter
from coordinator.api.openai import completions_adapter, embeddings_adapter
from coordinator.api.openai.protocol import OpenAiGeneration
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.models.catalog.capabilities import get_capabilities
from coordinator.serving.engine_request import CHAT, COMPLETION, EMBEDDINGS, Body, EngineRequest

LOAD_ONLY = ""
"""The path of a request without a prompt, which loads its model or, with a `keep_alive` of 0, unloads it."""
_SAMPLING_OPTIONS = GENERATION_PARAMETERS - {"stream", "stream_options", "n", "logprobs", "n_probs"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


def translate_chat(request: EngineRequest) -> None:
    fields = _translate_generation_fields(request, is_chat=True)
    if messages := fields.pop("messages", None):
        request.body |= {
            "messages": [_convert_message(request, message) for message in messages],
            "tools": fields.pop("tools", None),
        }
        _finalize_chat(request, fields)


def translate_generate(request: EngineRequest) -> None:
    fields = _translate_generation_fields(request, is_chat=False)
    for name, reason in (("template", "set `chat_template` in the model's YAML"), ("context", "use /api/chat")):
        if fields.pop(name, None):
            raise make_unsupported_error(name, reason)
    prompt, is_raw = fields.pop("prompt", ""), fields.pop("raw", False)
    if not (prompt or fields.get("suffix") or fields.get("images")):
        return
    has_template = request.model.metadata.has_template or request.model.config.chat_template
    if is_raw or fields.get("suffix") or not has_template:
        if fields.pop("images", None):
            raise make_unsupported_error("images", "they need the model's template, so not with `raw` or `suffix`")
        request.body |= {"prompt": prompt, "suffix": fields.pop("suffix", None)}
        if request.body.pop("logprobs", None):
            request.body["logprobs"] = request.body.pop("top_logprobs", 1)
        _set_path(request, fields, COMPLETION)
        completions_adapter.translate_completion(request)
    else:
        system = [{"role": "system", "content": fields.pop("system")}] if fields.get("system") else []
        user_message = {"role": "user", "content": prompt, "images": fields.pop("images", None)}
        request.body["messages"] = [*system, _convert_message(request, user_message)]
        _finalize_chat(request, fields)


def translate_legacy_embed(request: EngineRequest) -> None:
    translate_embed(request, is_legacy=True)


def translate_embed(request: EngineRequest, *, is_legacy: bool = False) -> None:
    fields = _extract_options(request)
    texts = fields.pop("prompt" if is_legacy else "input", None) or []
    request.should_truncate = fields.pop("truncate", True)
    request.ignored_fields.update(f"options.{name}" for name in request.body)
    dimensions = fields.pop("dimensions", None) or None  # 0 also means the whole vector
    request.body = {
        "input": [texts] if isinstance(texts, str) else texts,
        "encoding_format": "base64",
        "dimensions": dimensions,
    }
    _set_path(request, fields, EMBEDDINGS if texts else LOAD_ONLY)
    embeddings_adapter.translate_embeddings(request)
    request.rewriter = response_adapter.EmbedRewriter(request, dimensions, is_legacy=is_legacy)


def _extract_options(request: EngineRequest) -> Body:
    """Replace `request.body` with its `options` field, and return its other fields."""
    fields = drop_nulls(request.body)
    request.path, request.keep_alive = LOAD_ONLY, durations.parse_duration(fields.pop("keep_alive", None))
    request.body = drop_nulls(fields.pop("options", {}))
    request.requested_context = request.body.pop("num_ctx", 0)
    return fields


def _translate_generation_fields(request: EngineRequest, *, is_chat: bool) -> Body:
    """Translate the fields that /api/chat and /api/generate share, and return the remaining fields."""
    fields = _extract_options(request)
    options = request.body
    if (limit := options.pop("num_predict", None)) is not None:
        options["max_tokens"] = limit if limit > 0 else -1
    if options.get("repeat_last_n") == -1:
        options["repeat_last_n"] = request.model.metadata.trained_context
    request.ignored_fields.update(f"options.{name}" for name in options.keys() - _SAMPLING_OPTIONS)
    body = request.body = {name: value for name, value in options.items() if name in _SAMPLING_OPTIONS}
    validate_body(body, OpenAiGeneration)
    if fields.pop("stream", True):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if output_format := fields.pop("format", None):
        body["response_format"] = {"type": "json_object", "schema": None if output_format == "json" else output_format}
    top_logprobs = fields.pop("top_logprobs", 0)
    if fields.pop("logprobs", False):
        body |= {"logprobs": True, "top_logprobs": top_logprobs or 1}
    elif top_logprobs:
        raise make_invalid_error("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    request.rewriter = response_adapter.GenerationRewriter(request, is_chat=is_chat, top_logprobs=top_logprobs)
    return fields


def _finalize_chat(request: EngineRequest, fields: Body) -> None:
    think = fields.pop("think", None)
    if think and "thinking" not in get_capabilities(request.model):
        raise make_unsupported_error("think", f"{request.model.name} does not support thinking")
    request.body["reasoning_effort" if isinstance(think, str) else "think"] = think
    _set_path(request, fields, CHAT)
    adapter.finalize_chat(request)


def _set_path(request: EngineRequest, remaining_fields: Body, path: str) -> None:
    """Set the engine's route, and record `remaining_fields` as ignored."""
    request.path = path
    request.ignored_fields.update(name for name, value in remaining_fields.items() if value and name != "model")


def _convert_message(request: EngineRequest, original: Body) -> Body:
    role = original["role"].lower()
    if role not in _ROLES:
        raise make_invalid_error("A message's `role` must be system, user, assistant or tool.", "messages")
    message: Body = {"role": role, "content": original.get("content") or ""}
    if images := original.get("images"):
        urls = [
            image if image.startswith("data:") else f"data:image/*;base64,{''.join(image.split())}" for image in images
        ]
        image_parts = [content_parts.make_media_part(request, "image_url", {"url": url}, "images") for url in urls]
        message["content"] = [*image_parts, *content_parts.to_parts(message["content"])]
    extras = {
        "reasoning_content": get_optional(original, "thinking", str),
        "tool_calls": tools.parse_tool_calls(original),
        "name": get_optional(original, "tool_name", str),
        "tool_call_id": get_optional(original, "tool_call_id", str),
    }
    return message | {name: value for name, value in extras.items() if value}
