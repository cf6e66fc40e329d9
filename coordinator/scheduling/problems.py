"""The reasons that a model cannot serve requests. Rules use a problem's fields; its message is only for users."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from coordinator.errors import ApiError, DeploymentLostError
from worker.common.units import format_duration
from worker.protocol.failures import Failure

ProblemKind = Literal[
    "no_memory", "failed", "stopped", "recovery_timeout", "missing_nodes", "offline", "unloaded", "changed", "closing"
]


@dataclass(frozen=True)
class ModelProblem:
    kind: ProblemKind
    failure: Failure | None = None
    """The failure that ended the model's previous deployment."""
    detail: str = ""
    """The message from the planner or from llama.cpp."""
    seconds_to_ready: float | None = None
    """The estimated time until the model is ready again, if it is known."""
    nodes: tuple[str, ...] = ()
    pinned_models: tuple[str, ...] = ()
    """The names of the pinned models whose memory was unavailable to the plan."""

    def format_message(self, model_name: str, node_names: Mapping[str, str]) -> str:
        messages = {
            "recovery_timeout": "It cannot be ready again within the recovery timeout.",
            "missing_nodes": f"{model_name} is waiting for {', '.join(self.nodes)} to come back.",
            "offline": f"{model_name} cannot be loaded, because {self.detail}.",
            "unloaded": f"{model_name} was unloaded before it could answer.",
            "changed": f"{model_name} has changed on disk.",
            "closing": "The coordinator is shutting down.",
        }
        sentences = [messages.get(self.kind, self.detail)]
        if self.failure:
            sentences.insert(0, f"{model_name} stopped, because {self.failure.format_message(node_names).rstrip('.')}.")
        if pinned := ", ".join(self.pinned_models):
            sentences.append(f"Pinned models keep their memory until they are unloaded: {pinned}.")
        if self.seconds_to_ready:
            sentences.append(f"It is loading, and should be ready in about {format_duration(self.seconds_to_ready)}.")
        return " ".join(filter(None, sentences))

    def to_api_error(self, model_name: str, node_names: Mapping[str, str]) -> ApiError:
        text = self.format_message(model_name, node_names)
        if self.failure and (self.kind != "failed" or self.failure.kind == "lost"):
            return DeploymentLostError(text, self.failure)
        codes = {"no_memory": "insufficient_memory", "failed": "model_failed", "closing": "shutting_down"}
        return ApiError(503, codes.get(self.kind, "model_unavailable"), text)
