"""Resolution of the config fields that depend on a language model's files. All functions block."""

import functools
import os
from dataclasses import replace
from pathlib import Path

from coordinator.models.config import rope
from coordinator.models.config.schema import ModelConfig
from coordinator.models.file_signature import FileSignature, read_signature
from coordinator.models.gguf.metadata import ModelMetadata
from worker.common.errors import ClusterError

_MAX_TEMPLATE_BYTES = 120_000  # passed as one argument, which Linux limits to 128 KiB


def resolve_config(config: ModelConfig, metadata: ModelMetadata, origin: Path, *, is_embedding: bool) -> ModelConfig:
    """Return `config` with `context_size` and `chat_template` resolved.

    `origin` is the YAML file. Raises ClusterError for an unsupported value.
    """
    context_size, limit = config.context_size, rope.get_context_limit(config, metadata)
    # An embedding model rejects longer inputs, so an oversized context_size does not change its output.
    if context_size and context_size > limit and not is_embedding:
        advice = "Lower it, set it to -1 for the longest, or stretch the model with parameters.rope_freq_scale."
        raise ClusterError(
            f"{origin}: context_size is {context_size}, but the model's longest context is {limit}. {advice}"
        )
    template = config.chat_template and _resolve_template(config.chat_template, origin)
    context_size = limit if context_size and context_size < 0 else context_size
    return replace(config, context_size=context_size, chat_template=template)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _resolve_template(value: str, origin: Path) -> str:
    """Return the template for `value`, which is Jinja source, a file path or `chatml`.

    `chatml` is llama.cpp's only built-in template name; it would use any other word as the literal prompt.
    """
    text = value.strip() if value.strip() == "chatml" else value
    if text != "chatml" and not _is_jinja(text):
        path = origin.parent / os.path.expanduser(text.strip())
        if not os.path.isfile(path):
            raise ClusterError(f"{origin}: chat_template is not Jinja, and there is no file {str(path)[:300]!r}.")
        text = _read_template(path, read_signature([path]))
        if not _is_jinja(text) or path.suffix.lower() == ".json":
            raise ClusterError(f"{origin}: chat_template names {path}, which is not a Jinja template.")
    if "\0" in text or len(text.encode(errors="replace")) > _MAX_TEMPLATE_BYTES:
        raise ClusterError(f"{origin}: chat_template must be UTF-8 text of at most {_MAX_TEMPLATE_BYTES:,} bytes.")
    return text


@functools.lru_cache(maxsize=256)
def _read_template(path: Path, _signature: FileSignature) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MAX_TEMPLATE_BYTES + 1)
    except OSError as error:
        raise ClusterError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ClusterError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
