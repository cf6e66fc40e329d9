"""Resolves a language model's effective settings: its YAML first, then the coordinator's settings, then defaults."""

from dataclasses import dataclass

from coordinator.models.model import Model
from coordinator.settings import CoordinatorSettings, SplitMode

_DEFAULT_EMBEDDING_CONTEXT = 2048


@dataclass(frozen=True)
class EffectiveSettings:
    """The settings that both a model's YAML and the coordinator can set. None or () leaves one to the planner."""

    context_size: int | None
    """The requested tokens per request. A negative value selects `Model.max_context`."""
    parallel: int | None
    tensor_split: tuple[float, ...]
    split_mode: SplitMode


def resolve_settings(model: Model, settings: CoordinatorSettings) -> EffectiveSettings:
    config = model.config
    default_context = min(model.max_context, _DEFAULT_EMBEDDING_CONTEXT) if model.is_embedding else None
    return EffectiveSettings(
        context_size=config.context_size or settings.context_size or default_context,
        parallel=config.parallel or settings.parallel,
        tensor_split=config.tensor_split or settings.tensor_split,
        split_mode=config.split_mode or settings.split_mode,
    )
