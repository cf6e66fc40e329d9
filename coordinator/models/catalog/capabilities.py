"""Model capabilities, using Ollama's names where they exist. Templates are matched as text, and not executed."""

import functools
import re

from coordinator.models.model import AnyModel, Model

_TOOLS_PATTERN = re.compile(r"\{[{%][^}]*\btools\b")
_THINKING_PATTERN = re.compile(r"think|reasoning|<\|channel", re.IGNORECASE)


def get_capabilities(model: AnyModel, has_tools: bool | None = None) -> list[str]:
    """List the model's capabilities. `has_tools` is the result of the engine's template probe, for a loaded model."""
    if not isinstance(model, Model):
        return [model.kind]
    if model.is_embedding:
        return ["rerank" if model.is_reranker else "embedding"]
    template = model.template
    capabilities = {
        "completion": True,
        "tools": _matches_template(_TOOLS_PATTERN, template) if has_tools is None else has_tools,
        "thinking": _matches_template(_THINKING_PATTERN, template),
        "vision": model.mmproj,
        "insert": model.metadata.fim_tokens,
    }
    return [name for name, is_supported in capabilities.items() if is_supported]


@functools.lru_cache(maxsize=1024)
def _matches_template(pattern: re.Pattern[str], template: str) -> bool:
    """Search `template` for `pattern`. Cached: clients may list models every few seconds, and a template be 20 KB."""
    return bool(pattern.search(template))
