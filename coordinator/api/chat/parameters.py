"""Classifies a request's top-level parameters as supported by the engine, rejected, or ignored."""

from collections.abc import Collection

from coordinator.api.chat.fields import drop_nulls
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.serving.engine_request import SEED_COUNT, EngineRequest, get_token_limit, replace_token_limit

_ENGINE_CONTROLS = ("id_slot", "lora", "backend_sampling", "response_fields", "extra_params", "verbose", "n_cmpl")
_OTHER_CONSTRAINTS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")
_STATELESS_REASON = "this server stores no conversations; send the whole input"
_UNSUPPORTED_PARAMETERS: dict[str, tuple[tuple[object, ...], str]] = {
    # Each entry has the values that disable the parameter, and the reason for rejecting any other value.
    "audio": ((), "models answer in text"),
    "modalities": ((["text"],), "models answer in text"),
    "web_search_options": ((), "there is no web search"),
    "moderation": ((), "there is no moderation"),
    "verbosity": (("medium",), "ask for a length in the prompt"),
    "best_of": ((1,), "use `n`"),
    "suffix": (("",), "only a text completion can fill in the middle"),
    "echo": ((False,), "the prompt is not repeated"),
    "previous_response_id": (("",), _STATELESS_REASON),
    "conversation": ((), _STATELESS_REASON),
    "background": ((False,), _STATELESS_REASON),
    "truncation": (("disabled",), "a prompt is never truncated"),
    "mcp_servers": (([],), "the server calls no tools itself"),
    "container": ((), "the server runs no code"),
    **dict.fromkeys(_OTHER_CONSTRAINTS, ((), "use `response_format` or `grammar`")),
    **dict.fromkeys(_ENGINE_CONTROLS, ((), "the cluster manages the engine")),
}
_METADATA_PARAMETERS = {
    *("model", "user", "metadata", "client_metadata", "safety_identifier", "service_tier"),
    *("cache_control", "prompt_cache_key"),
}
"""Parameters that do not affect the output, and so are not reported as ignored."""

GENERATION_PARAMETERS = {
    # This follows the engine's tools/server/server-schema.cpp. `n_cache_reuse` is left out: it shifts cached tokens to
    # other positions, which changes the output of this request and of every later one that reuses the slot.
    *("stream", "stream_options", "max_tokens", "n", "stop", "seed", "ignore_eos", "logit_bias", "cache_prompt"),
    *("temperature", "dynatemp_range", "dynatemp_exponent", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma"),
    *("repeat_last_n", "repeat_penalty", "frequency_penalty", "presence_penalty", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "adaptive_target", "adaptive_decay", "samplers", "min_keep"),
    *("json_schema", "grammar", "grammar_lazy", "grammar_triggers", "preserved_tokens"),
    *("logprobs", "n_probs", "post_sampling_probs", "timings_per_token", "return_tokens", "return_progress"),
    *("n_indent", "t_max_predict_ms", "reasoning_budget_tokens", "reasoning_budget_message"),
    *("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"),
}  # fmt: skip


def filter_parameters(request: EngineRequest, supported: Collection[str]) -> None:
    """Keep only the `supported` parameters in the body. Reject known unsupported ones, and mark others as ignored."""
    body = drop_nulls(request.body)
    for name, (defaults, reason) in _UNSUPPORTED_PARAMETERS.items():
        if name in body and body.pop(name) not in defaults:
            raise make_unsupported_error(name, reason)
    request.ignored_fields.update(
        name for name in body.keys() - {*supported, *_METADATA_PARAMETERS} if body[name] not in (False, [], {}, "")
    )
    request.body = {name: value for name, value in body.items() if name in supported}


def resolve_generation_parameters(request: EngineRequest, extra_supported: Collection[str]) -> None:
    """Filter the parameters of a text generation request, and apply the defaults and stop words of the model config."""
    model = request.model
    if model.is_embedding:
        raise make_invalid_error(f"{model.name} is an embedding model, and does not generate text.", "model")
    request.body = replace_token_limit(request.body, get_token_limit(request.body))
    if (penalty := request.body.pop("repetition_penalty", None)) is not None:  # the name in vLLM and Transformers
        request.body.setdefault("repeat_penalty", penalty)
    filter_parameters(request, {*GENERATION_PARAMETERS, *extra_supported})
    body = request.body = model.config.defaults | request.body
    if "json_schema" in body:  # the request's schema overrides a grammar in the model config
        body.pop("grammar", None)
    if model.config.stopwords:
        stop = body.get("stop", [])
        body["stop"] = [*(stop if isinstance(stop, list) else [stop]), *model.config.stopwords]
    if isinstance(body.get("seed"), int) and body["seed"] != -1:
        body["seed"] %= SEED_COUNT
