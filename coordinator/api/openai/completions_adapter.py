"""Translates text completion and fill-in-the-middle (infill) requests."""

from collections.abc import Sequence

from coordinator.api.chat import parameters, response_format
from coordinator.api.chat.fields import get_objects, get_optional, get_required
from coordinator.errors import make_unsupported_error
from coordinator.models.model import Model
from coordinator.serving.engine_request import EngineRequest


def translate_completion(request: EngineRequest) -> None:
    body = request.body
    if suffix := body.pop("suffix", None):
        prefixes = body["prompt"]
        if not all(isinstance(prompt, str) for prompt in (prefixes if isinstance(prefixes, list) else ())):
            raise make_unsupported_error("suffix", "the prompt must be text, not tokens")
        prompts = [
            _build_infill_prompt(request.model, prefix, suffix, "suffix")
            for prefix in ([prefixes] if isinstance(prefixes, str) else prefixes)
        ]
        body["prompt"] = prompts[0] if len(prompts) == 1 else prompts
    _finalize_completion(request)
    if isinstance(request.body.get("logprobs"), int):
        request.body["logprobs"] = max(1, request.body["logprobs"])


def translate_infill(request: EngineRequest) -> None:
    """Translate an /infill request into a completion, because llama-server's /infill truncates text to one batch."""
    body = request.body
    files = [
        (get_optional(file, "filename", str), get_required(file, "text", str))
        for file in get_objects(body, "input_extra")
    ]
    prefix = body.pop("input_prefix") + (body.get("prompt") or "")
    body["prompt"] = _build_infill_prompt(request.model, prefix, body.pop("input_suffix"), "input_suffix", files)
    if body.get("n") not in (None, 1):
        raise make_unsupported_error("n", "use /v1/completions with `suffix`")
    if body.pop("id_slot", None) is not None:  # llama.vim sends this field
        request.ignored_fields.add("id_slot")
    fields = body.pop("response_fields", None)
    body.pop("input_extra", None)
    _finalize_completion(request)
    if fields:
        request.body["response_fields"] = fields


def _finalize_completion(request: EngineRequest) -> None:
    response_format.resolve_json_schema(request.body)
    parameters.resolve_generation_parameters(request, ["prompt"])


def _build_infill_prompt(
    model: Model, prefix: str, suffix: str, param: str, files: Sequence[tuple[str | None, str]] = ()
) -> str:
    """Return an infill prompt in the layout of format_prompt_infill, in the engine's tools/server/server-common.cpp."""
    fim_tokens = model.metadata.fim_tokens
    if not fim_tokens:
        raise make_unsupported_error(param, f"{model.name} has no tokens for filling in the middle")
    context = [f"{fim_tokens['repository']}myproject\n"] if files and "repository" in fim_tokens else []
    for name, text in files:
        context.append(
            f"{fim_tokens['file']}{name or 'tmp'}\n{text}" if "file" in fim_tokens else f"\n\n--- snippet ---\n\n{text}"
        )
    if files and "file" in fim_tokens:
        context.append(f"{fim_tokens['file']}filename\n")
    return "".join([*context, fim_tokens["prefix"], prefix, fim_tokens["suffix"], suffix, fim_tokens["middle"]])
