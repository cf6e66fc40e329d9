"""Hides the cluster's paths, log and account from a caller that has only an API key."""

import re
from collections.abc import Iterable

import msgspec
from starlette.types import Scope

from coordinator.errors import ApiError
from coordinator.management.cluster_responses import ClusterStatus, CoordinatorCommands
from coordinator.management.responses import ModelEntry

# An absolute path that is no route of the API, and no part of a URL or a JSON pointer. Its directories may have spaces.
_PATH = re.compile(r"(?<![^\s'\"`(\[=])/(?!v1/|api/)((?:(?:[^/\s.:,]+ ){0,3}[^/\s]+/)+)([^/\s]*)")


def redact_paths(text: str) -> str:
    """Return `text` with each absolute path reduced to its file name. The name of a home directory is hidden too."""

    def replace_path(match: re.Match[str]) -> str:
        return "…" if match[1] in ("home/", "Users/") else f"…/{match[2]}"

    return _PATH.sub(replace_path, text)


def redact_error(error: ApiError, scope: Scope) -> ApiError:
    """Return `error` as the caller of the request `scope` may see it."""
    return error.with_message(redact_paths(str(error))) if scope["state"]["caller"].is_restricted else error


def redact_cluster_status(status: ClusterStatus) -> ClusterStatus:
    status.events, status.coordinator.commands = [], CoordinatorCommands("localai-coordinator", "", "")
    for node in status.nodes:
        node.problems = tuple(map(redact_paths, node.problems))
    for model in status.models:
        model.problem = model.problem and redact_paths(model.problem)
    return status


def redact_model_entries(entries: Iterable[ModelEntry]) -> None:
    for entry in entries:
        entry.problem = entry.problem and redact_paths(entry.problem)
        if entry.fit and entry.fit.reason:
            entry.fit = msgspec.structs.replace(entry.fit, reason=redact_paths(entry.fit.reason))  # it may be cached
