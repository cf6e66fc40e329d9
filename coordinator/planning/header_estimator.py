"""Estimates a model's memory from its GGUF headers, without starting llama.cpp."""

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from coordinator.models.gguf.size_profile import SizeProfile
from coordinator.planner.inputs import ModelRequirements
from coordinator.planning.memory_estimator import MemoryEstimator
from worker.protocol.layout import ContextConfig, EngineOptions

_ACTIVATIONS_PER_TOKEN = 16  # the approximate number of activations in a compute buffer, per token of a batch
_HEAD_SIZE = 128  # typical; a size profile has no count of attention heads
_MAX_PROJECTOR_COMPUTE_BYTES = 1 << 30


def estimate_projector_compute(file_bytes: int) -> int:
    """Return a typical compute buffer size for a projector of `file_bytes`. Only a load measures it."""
    return min(file_bytes, _MAX_PROJECTOR_COMPUTE_BYTES)


class HeaderEstimator(MemoryEstimator):
    """Sizes from formulas. `auxiliary_bytes` is the memory of the model's projector, draft and adapters."""

    def __init__(self, profile: SizeProfile, engine_options: EngineOptions, auxiliary_bytes: int = 0) -> None:
        super().__init__(engine_options)
        self._profile, self._auxiliary_bytes = profile, auxiliary_bytes
        layers, blocks = profile.layers, (GGMLQuantizationType[name.upper()] for name in engine_options.cache_types)
        value_bytes = sum(size / count for count, size in map(GGML_QUANT_SIZES.__getitem__, blocks)) / 2
        self._caches = [(int(n.kv_values_per_token * value_bytes), n.sliding_window, n.state_bytes) for n in layers]
        self._slot_bytes = sum(token_bytes * window + state for token_bytes, window, state in self._caches)
        self._set_cache_kind(
            has_sliding_window=any(layer.sliding_window for layer in layers),
            is_recurrent=any(layer.state_bytes for layer in layers),
        )

    def _build_requirements(self, config: ContextConfig) -> ModelRequirements:
        profile, layers, width = self._profile, self._profile.layers, self._profile.embedding_length
        batch_size, token_count = self._build_context(config).batch_size, config.kv_cache_tokens

        def estimate_cache_bytes(token_bytes: int, window: int, state_bytes: int) -> int:
            cell_count = min(token_count, window * config.sequence_count + batch_size) if window else token_count
            return token_bytes * cell_count + state_bytes * config.sequence_count

        mask_bytes = 2 * batch_size * token_count
        score_bytes = 4 * batch_size * token_count * (width // _HEAD_SIZE) * (config.attention == "plain")
        engine_bytes = self._estimate_engine_bytes(config, profile.vocabulary_size, width, self._slot_bytes)
        return ModelRequirements(
            weight_bytes=tuple(layer.weight_bytes for layer in layers),
            expert_bytes=tuple(layer.expert_bytes for layer in layers),
            dense_read_bytes=tuple(layer.weight_bytes - layer.expert_bytes for layer in layers),
            expert_read_bytes=tuple(int(layer.expert_bytes * profile.active_expert_fraction) for layer in layers),
            cache_bytes=tuple(estimate_cache_bytes(*cache) for cache in self._caches),
            compute_bytes=4 * batch_size * _ACTIVATIONS_PER_TOKEN * width + mask_bytes + score_bytes,
            output_bytes=profile.output_bytes,
            output_extra_bytes=self._estimate_logits_bytes(config, profile.vocabulary_size) + self._auxiliary_bytes,
            host_bytes=profile.embedding_bytes + mask_bytes + engine_bytes,
            activation_bytes=4 * width,
            split_points=tuple(range(len(layers) + 1)),
            head_file_bytes=profile.embedding_bytes + profile.output_bytes + self._auxiliary_bytes,
        )
