"""Translates llama-server's errors to API errors."""

import re
from typing import Any

import msgspec

from coordinator.errors import ApiError, ComputeError, make_invalid_error, make_unsupported_error
from coordinator.models.model import AnyModel, Model
from coordinator.serving.engine_request import Body

_MALFORMED = re.compile(r"^The model produced output|^Invalid diff|Unexpected empty grammar stack")
_JINJA_TRACE = re.compile(r"While executing \w+ at line|Error executing \w+ at position \d+: |Jinja Exception: ")
_GRAMMAR_FAILURE = re.compile(r"JSON schema conversion failed:\n(?P<cause>.*)|failed to parse grammar")


def make_context_length_error(
    token_count: int, context_length: int, model: AnyModel | None, *, exact: bool = True
) -> ApiError:
    """Return the error for a prompt of `token_count` tokens, which is a lower bound unless `exact`.

    Agents match this wording and then compact their history. Claude Code also parses the two numbers.
    """
    at_limit = isinstance(model, Model) and context_length >= model.max_context
    message = (
        f"The prompt is too long: {'' if exact else 'at least '}{token_count} tokens > {context_length} maximum. "
        f"This model's maximum context length is {context_length} tokens. "
        f"Shorten the prompt{'' if at_limit else ', or raise context_size'}."
    )
    return make_invalid_error(message, code="context_length_exceeded")


def translate_error(error: Any, model: AnyModel | None = None) -> ApiError:
    """Return the API error for `error`, the error object in an engine response or stream event."""
    error = error if isinstance(error, dict) else {}
    message = str(error.get("message") or "The engine gave no reason.")
    too_large = re.search(r"input \((\d+) tokens\) is too large.*size: (\d+)", message)
    if "n_prompt_tokens" in error or too_large:
        token_count, context_length = too_large.groups() if too_large else (error["n_prompt_tokens"], error["n_ctx"])
        return make_context_length_error(int(token_count), int(context_length), model)
    if _MALFORMED.search(message):  # the request was valid, and a retry may succeed
        return ApiError(502, "malformed_output", f"The model's answer could not be read. Try again. ({message[:200]})")
    if message == "Compute error.":
        return ComputeError(503, "engine_error", message)
    if re.search("compute error|context size has been exceeded|loading model", message, re.IGNORECASE):
        return ApiError(503, "engine_error", message)
    if cause := _get_template_cause(message):
        subject = f"The chat template of {model.name}" if model else "The chat template"
        return make_invalid_error(f"{subject} cannot render this request: {cause}", "messages", "template_error")
    if failure := _GRAMMAR_FAILURE.search(message):
        cause = (failure["cause"] or "it is left-recursive, too repetitive or malformed")[:500]
        return make_invalid_error(
            f"The request's grammar or JSON schema cannot be compiled: {cause}.", code="invalid_grammar"
        )
    if message == "Failed to initialize samplers: std::exception":  # the grammar rejected the generation prompt
        cause = "llama.cpp cannot apply a JSON schema with this chat template, or after this prefilled turn"
        return make_unsupported_error("response_format", cause)
    # The engine reports every other invalid request, such as one that a template rejects, with status 500.
    return make_invalid_error(message)


def _get_template_cause(message: str) -> str | None:
    """Return the last line of a Jinja trace. The lines before it quote the template's source."""
    if not (trace := _JINJA_TRACE.search(message)):
        return None
    cause = message[trace.end() :].rpartition("\nError: ")[2].removeprefix("Jinja Exception: ")
    return " ".join(cause.split())[:500]


def add_tool_name(error: ApiError, tools: list[Body]) -> ApiError:
    """Add the name of the tool whose regular expression an `invalid_grammar` error quotes. The engine omits it."""
    if match := re.search(r"Invalid pattern (.*): ", str(error)):
        for function in (tool["function"] for tool in tools):
            if msgspec.json.encode(match[1]) in msgspec.json.encode(function["parameters"]):
                return make_invalid_error(f"{error} It is in the tool {function['name'][:200]}.", "tools", error.code)
    return error


def parse_error_response(body: bytes, model: AnyModel | None = None) -> ApiError:
    try:
        return translate_error(msgspec.json.decode(body)["error"], model)
    except msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError:
        return translate_error({"message": body[:500].decode(errors="replace")})
