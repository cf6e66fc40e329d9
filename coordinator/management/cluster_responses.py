"""The response of /api/cluster, which the commands also use. It imports quickly. Field names are public JSON."""

from msgspec import Struct


class ShardPlacement(Struct):
    """A device's part of a model."""

    node: str
    device: str
    first_layer: int
    last_layer: int
    experts_in_ram: int = 0
    share: float = 1


class DeploymentShard(ShardPlacement, kw_only=True):
    node_id: str


class DeploymentPart(Struct):
    """One node's load progress and counters for a deployment."""

    node: str
    node_id: str
    loaded_bytes: int
    weight_bytes: int
    steps: int
    passed_on: int
    """The number of activations that the node has sent directly to the next shard."""
    checkpoint_bytes: int
    busy_fraction: float = 0
    """The measured fraction of the last 10 seconds in which the node computed for this deployment."""
    busy_seconds: float = 0
    """The measured total of that time since the deployment started."""


class TokenTimePart(Struct, omit_defaults=True):
    part: str
    """A node's name, or `network`, which has no `node_id`."""
    ms: float
    measured: bool
    node_id: str | None = None


class TokenTime(Struct):
    """The time of one decode step, by node. Either all parts are measured, or all are predicted."""

    parts: list[TokenTimePart]
    bottleneck: str
    """The part with the longest time."""


class DeploymentSummary(Struct):
    id: str
    model: str
    models: list[str]
    """Every model name that this deployment serves."""
    state: str
    split_mode: str
    head: str
    head_id: str
    context_size: int
    slots: int
    """The number of requests of any length that can run at once."""
    max_requests: int
    """The number of short requests that can."""
    engines: int
    ready_engines: int
    active_requests: int
    predicted_tokens_per_second: float | None
    predicted_prompt_tokens_per_second: float | None
    measured_tokens_per_second: float | None
    seconds_left: int | None
    """The estimated remaining load time, or None once the deployment has loaded."""
    predicted_load_seconds: float
    shards: list[DeploymentShard]
    notes: list[str]
    parts: list[DeploymentPart]
    token_time: TokenTime


class ActivitySample(Struct):
    """The requests of one second."""

    tokens_per_second: float
    first_token_seconds: float | None
    """The longest time to first token."""
    queue: int


class LogEntry(Struct):
    time: float
    level: str
    text: str


class CoordinatorCommands(Struct):
    """`PROGRAM COMMAND OPTIONS` reaches the coordinator from any shell of `account` on its machine."""

    program: str
    options: str
    account: str


class CoordinatorSummary(Struct):
    id: str
    name: str
    run_id: str
    version: str
    commands: CoordinatorCommands


class ReservationSummary(Struct):
    model: str | None
    """None while the deployment is being unloaded."""
    bytes: int


class DeviceSummary(Struct):
    name: str
    description: str
    free_bytes: int
    available_bytes: int
    total_bytes: int
    limit_bytes: int
    bytes_per_second: int
    claims: list[ReservationSummary]


class NodeSummary(Struct):
    id: str
    name: str
    state: str
    addresses: list[str]
    transport: str | None
    rtt_ms: float | None
    lane: str | None
    """The route of the last stream to the node."""
    backends: tuple[str, ...]
    threads: int
    problems: tuple[str, ...]
    devices: list[DeviceSummary]
    version: str


class LinkSummary(Struct):
    between: list[str]
    rtt_ms: float
    lane: str | None
    mbit_per_second: int


class ModelSummary(Struct, omit_defaults=True):
    name: str
    kind: str | None
    queue: int
    state: str
    problem: str | None
    problem_node: str | None = None
    """The node whose log may have details of `problem`."""


class ClusterStatus(Struct):
    coordinator: CoordinatorSummary
    nodes: list[NodeSummary]
    links: list[LinkSummary]
    deployments: list[DeploymentSummary]
    models: list[ModelSummary]
    notices: list[str]
    events: list[LogEntry] = []
    history: list[ActivitySample] = []
    latest_tokens_per_second: float | None = None
    queue: int = 0
