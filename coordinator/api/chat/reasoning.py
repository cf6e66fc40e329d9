"""Translates each protocol's reasoning options (on or off, effort and token budget) into the engine's."""

from coordinator.api.chat.fields import get_optional
from coordinator.errors import make_invalid_error
from coordinator.models.model import Model
from coordinator.serving.engine_request import Body

_KWARGS, _ENABLE = "chat_template_kwargs", "enable_thinking"
_EFFORT, _BUDGET = "reasoning_effort", "reasoning_budget_tokens"


def pop_options(body: Body, *, effort_enables_reasoning: bool) -> Body:
    """Remove the reasoning fields from `body`, and return the equivalent engine options.

    `effort_enables_reasoning` is false for Anthropic's API, whose clients send an effort even with reasoning off.
    """
    kwargs = dict(get_optional(body, _KWARGS, dict) or {})
    anthropic, openai = get_optional(body, "thinking", dict) or {}, get_optional(body, "reasoning", dict) or {}
    if anthropic and anthropic.get("type") not in ("enabled", "adaptive", "disabled"):
        raise make_invalid_error("The type of `thinking` must be enabled, adaptive or disabled.", "thinking")
    effort = (
        get_optional(body, _EFFORT, str) or get_optional(openai, "effort", str) or get_optional(kwargs, _EFFORT, str)
    )
    budget = _get_first_non_null(
        get_optional(body, _BUDGET, int),
        get_optional(body, "thinking_budget_tokens", int),
        get_optional(anthropic, "budget_tokens", int),
        get_optional(openai, "max_tokens", int),
    )
    is_enabled = _get_first_non_null(
        get_optional(kwargs, _ENABLE, bool),
        get_optional(body, _ENABLE, bool),
        get_optional(body, "think", bool),
        anthropic["type"] != "disabled" if anthropic else None,
        get_optional(openai, "enabled", bool),
        effort != "none" if effort and effort_enables_reasoning else None,
        budget != 0 if budget is not None else None,
    )
    for name in (_KWARGS, _ENABLE, _EFFORT, _BUDGET, "thinking_budget_tokens", "thinking", "think", "reasoning"):
        body.pop(name, None)
    options: Body = {_KWARGS: kwargs if is_enabled is None else kwargs | {_ENABLE: is_enabled}}
    if is_enabled is False:
        options[_EFFORT] = "none"
    elif effort and effort != "none":
        options[_EFFORT] = effort
    return options if budget is None else options | {_BUDGET: budget}


def apply_options(body: Body, options: Body, model: Model) -> None:
    """Merge `options`, from `pop_options`, into `body`, where they override the model's defaults."""
    kwargs = body.pop(_KWARGS, {}) | options[_KWARGS]
    body.update(options | {_KWARGS: kwargs})
    if kwargs.get(_ENABLE) is False and _ENABLE not in model.template:
        body[_BUDGET] = 0  # the template lacks `enable_thinking`, so make the engine end the reasoning at once


def _get_first_non_null(*values: object) -> object:
    return next((value for value in values if value is not None), None)
