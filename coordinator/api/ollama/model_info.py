"""Describes models as Ollama's /api/tags, /api/show and /api/ps do."""

import datetime
import hashlib

import msgspec
import trio

from coordinator.api.ollama import protocol
from coordinator.api.ollama.durations import CENTURY_SECONDS
from coordinator.api.openai.model_routes import get_model_features
from coordinator.errors import ApiError
from coordinator.models.gguf.header import read_header
from coordinator.models.model import Model
from coordinator.scheduling.scheduler import Scheduler
from worker.common.errors import ClusterError
from worker.protocol.layout import CPU

_OMITTED_KEY_PREFIXES = tuple(
    f"tokenizer.{key}" for key in ("chat_template", "huggingface", "ggml.precompiled", "ggml.merges")
)


def list_models(scheduler: Scheduler) -> protocol.OllamaTagsResponse:
    entries = [
        protocol.OllamaStoredModel(
            *_identify_model(name, model),
            size=sum(file.size for files in model.file_groups for file in files),
            modified_at=_get_modified_time(model),
            capabilities=get_model_features(scheduler, model).capabilities,
        )
        for name, model in scheduler.models.items()
        if isinstance(model, Model)
    ]
    return protocol.OllamaTagsResponse(entries)


def list_loaded_models(scheduler: Scheduler) -> protocol.OllamaPsResponse:
    """Return one /api/ps entry for each loaded model, with the total memory of its replicas."""
    entries: dict[str, protocol.OllamaLoadedModel] = {}
    for state, deployment in scheduler.list_deployments():
        model = deployment.model
        if not isinstance(model, Model) or state.loaded_at is None or state.ended:
            continue
        previous = entries.get(model.name)
        sizes = [entry for devices in deployment.plan.memory.values() for entry in devices.items()]
        idle_seconds = 0 if state.active_requests else trio.current_time() - state.idle_since
        remaining_seconds = min(scheduler.get_idle_timeout(state) - idle_seconds, CENTURY_SECONDS)
        entries[model.name] = protocol.OllamaLoadedModel(
            *_identify_model(model.name, model),
            size=sum(size for _, size in sizes) + (previous.size if previous else 0),
            size_vram=sum(size for name, size in sizes if name != CPU) + (previous.size_vram if previous else 0),
            expires_at=datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=remaining_seconds),
            context_length=deployment.plan.context_config.context_size,
        )
    return protocol.OllamaPsResponse(list(entries.values()))


async def describe_model(scheduler: Scheduler, model: Model) -> protocol.OllamaShowResponse:
    """Return the /api/show response.

    Apps size their prompts by the architecture's `context_length`, so that key reports the effective context size.
    """
    try:
        header = await trio.to_thread.run_sync(read_header, model.metadata.parts[0])
    except ClusterError as error:
        raise ApiError(503, "model_unavailable", str(error), "model") from None
    config, features = model.config, get_model_features(scheduler, model)
    settings = [
        ("num_ctx", features.context_length),
        *config.defaults.items(),
        *(("stop", stop) for stop in config.stopwords),
    ]
    info = {
        **{key: value for key, value in header.metadata.items() if not key.startswith(_OMITTED_KEY_PREFIXES)},
        "general.parameter_count": model.metadata.size_profile.parameter_count,
        f"{model.metadata.speculative.architecture}.context_length": features.context_length,
    }
    return protocol.OllamaShowResponse(
        modelfile="",
        parameters="\n".join(f"{name} {msgspec.json.encode(value).decode()}" for name, value in settings),
        template=model.template,
        system=config.system_prompt or "",
        details=_build_details(model),
        model_info=info,
        capabilities=features.capabilities,
        modified_at=_get_modified_time(model),
    )


def _identify_model(name: str, model: Model) -> tuple[str, str, str, protocol.OllamaModelDetails]:
    """Return the first four fields of an `OllamaModel`."""
    return name, name, hashlib.sha256(f"{name}\0{model.weights_key}".encode()).hexdigest(), _build_details(model)


def _build_details(model: Model) -> protocol.OllamaModelDetails:
    family, parameter_count = model.metadata.speculative.architecture, model.metadata.size_profile.parameter_count
    parameter_size = f"{parameter_count / 1e9:.1f}B" if parameter_count >= 1e9 else f"{parameter_count / 1e6:.2f}M"
    return protocol.OllamaModelDetails(
        parent_model="",
        format="gguf",
        family=family,
        families=[family],
        parameter_size=parameter_size,
        quantization_level=model.metadata.size_profile.quantisation or "unknown",
    )


def _get_modified_time(model: Model) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(model.created, datetime.UTC)
