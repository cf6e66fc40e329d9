"""Responses of the model management routes, which the commands also use. It imports quickly.

Field names are public JSON, and those of `ModelListing` are also stored in `models.json`.
"""

from typing import Literal

from msgspec import Struct

from coordinator.management.cluster_responses import DeploymentSummary, ShardPlacement


class FitEstimate(Struct):
    """How a model would run if it shared the live nodes only with pinned models."""

    fits: bool | None
    """None if no cluster is running."""
    needs_bytes: int | None = None
    """The memory needed on one machine at the shortest context. It is always estimated from the header."""
    basis: Literal["header", "scaled", "dry_run"] = "header"
    """`scaled` means the header of another quantisation of the same model."""
    context_size: int | None = None
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    load_seconds: float | None = None
    nodes: list[str] = []
    split_mode: str | None = None
    shards: list[ShardPlacement] = []
    """Empty unless `basis` is `dry_run`."""
    reason: str | None = None
    """Why the model does not fit."""


class ModelEntry(Struct):
    """One name in the catalog."""

    name: str
    state: str = "unloaded"
    """The model's state, as in /api/cluster."""
    problem: str | None = None
    kind: str | None = None
    capabilities: list[str] = []
    """The model's capabilities, as in /v1/models."""
    size_bytes: int | None = None
    quantisation: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    trained_context: int | None = None
    context_size: int | None = None
    """The context size that the model's YAML file requests."""
    pinned: bool = False
    alias_of: str | None = None
    defined_by: str | None = None
    """The YAML or GGUF file, or the source passed to `serve`. This field and `files` require the admin key."""
    files: list[str] = []
    fit: FitEstimate | None = None
    progress: float | None = None
    """The fraction loaded, from 0 to 1, while the model is loading."""
    deployments: list[DeploymentSummary] = []


class DownloadedFile(Struct):
    path: str
    size_bytes: int
    total_bytes: int
    """The size of the complete file."""


class DownloadStatus(Struct):
    id: str
    source: str
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    stage: str = ""
    """The current stage, such as `Downloading qwen` or `Checking qwen`. `progress` and `total_bytes` refer to it."""
    progress: float = 0
    total_bytes: int | None = None
    models: list[str] = []
    """The model names that the finished download is served under."""
    error: str | None = None
    notes: list[str] = []
    joined: bool = False
    """True in the response to a start request if the same download was already running."""
    stalled: bool = False
    """True while a running download makes no progress. It keeps retrying until it fails."""
    files: list[DownloadedFile] = []
    """The files that an unfinished download has on disk. Only `GET /api/admin/downloads` and one download's route
    fill this in."""


class ModelListing(Struct):
    models: list[ModelEntry]
    folder: str | None = None
    """The models directory. This field and the following ones require the admin key."""
    downloads: list[DownloadStatus] = []
    """The running downloads."""
    unused_bytes: int = 0
    """The size of the cached downloads that no model uses."""
    download_variables: dict[str, str] = {}
    """Digests with which a command checks that the coordinator has the same proxy, endpoint and cache settings."""


class QuantisationEntry(Struct):
    source: str
    """The source to pass to `pull`."""
    name: str
    quantisation: str | None
    size_bytes: int
    is_default: bool
    is_downloaded: bool
    fit: FitEstimate | None = None


class RepoSummary(Struct):
    repo: str
    models: list[QuantisationEntry]
    disk_free_bytes: int
    notes: list[str] = []


class RetainedFile(Struct):
    path: str
    reason: str


class RemovalResult(Struct):
    models: list[str]
    deleted: list[str]
    kept: list[RetainedFile]
    freed_bytes: int


class UpgradeEstimate(Struct):
    speed: float
    """The decode speed, as a multiple of the prediction for the current cluster."""
    context: int | None = None
    """The context size that the model would get, if it is longer than the current one."""
    like: str | None = None
    """The name of the node that the additional machine is assumed to match."""


class UpgradeOptions(Struct):
    """The predicted gains for a deployment. `another` is None if the user has fixed the model's nodes or shares."""

    wired: UpgradeEstimate | None = None
    another: UpgradeEstimate | None = None
