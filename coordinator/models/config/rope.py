"""Context extension by RoPE scaling. Follows llama.cpp's src/llama-context.cpp."""

from coordinator.models.config.schema import ModelConfig
from coordinator.models.gguf.metadata import ModelMetadata
from worker.engines.llama.arguments import EngineArgument, get_flag_value


def get_context_limit(config: ModelConfig, metadata: ModelMetadata) -> int:
    """Return the maximum context length that the model supports with the RoPE settings in `config`."""
    arguments, scale = config.engine_args, None
    for flag, *values in arguments:
        if flag in ("--rope-freq-scale", "--rope-scale"):
            scale = float(values[0]) if flag == "--rope-freq-scale" else 1 / float(values[0])
    scaling_type = get_flag_value(arguments, "--rope-scaling") or metadata.rope_scaling
    if scale and scaling_type == "yarn":
        return max(1, round(int(get_flag_value(arguments, "--yarn-orig-ctx") or metadata.unscaled_context) / scale))
    if scale and scaling_type != "none":
        return max(1, round(metadata.trained_context / metadata.rope_factor / scale))
    if get_flag_value(arguments, "--rope-freq-base"):
        # No formula gives the context length for a custom base, so the configured context_size is trusted.
        return max(metadata.trained_context, config.context_size or 0)
    return metadata.trained_context


def get_context_overrides(config: ModelConfig, metadata: ModelMetadata) -> list[EngineArgument]:
    """Return the arguments that raise llama-server's per-slot limit, which defaults to the trained context length.

    YaRN's original context also defaults to the trained length, so it is set explicitly to keep it unchanged.
    """
    if (limit := get_context_limit(config, metadata)) <= metadata.trained_context:
        return []
    original_context = get_flag_value(config.engine_args, "--yarn-orig-ctx") or str(metadata.unscaled_context)
    override = f"{metadata.speculative.architecture}.context_length=int:{min(limit, 1 << 30)}"
    return [("--override-kv", override), ("--yarn-orig-ctx", original_context)]
