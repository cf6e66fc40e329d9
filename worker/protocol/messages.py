"""The messages between workers and the coordinator."""

import enum
from typing import Annotated, Any, Literal

import msgspec

from p2p.auth.admission import PeerInfo
from p2p.channel import Message
from p2p.streams.link_probe import LinkStats
from rpc.head.weight_resolver import TensorLocation
from rpc.load_meter import LoadReport
from rpc.protocol.weight_refs import StridedRange
from rpc.shard.step_times import StepTimes
from rpc.transport.server_connection import RpcDeviceInfo
from worker.common.logs import LogLine
from worker.protocol.failures import Failure
from worker.protocol.layout import CPU_OVERHEAD_BYTES, ContextConfig, EngineOptions, Layout
from worker.protocol.queries import SupportQuery, SupportResult
from worker.protocol.snapshots import SnapshotConfig

LLAMA_VERSION = "0.3.38"
"""The release of llama-cpp-python whose llama.cpp every node runs."""
LLAMA_BUILD = "b12651"
"""The release of llama.cpp itself that has the same commit, f5e6915c2."""
REVISION = 12
"""The protocol revision. Increment it with any change to a message or to the proxies' operations."""
VERSION = f"llama-cpp-python {LLAMA_VERSION} with protocol {REVISION}"
MAX_MEDIA_BYTES = 256 << 20
HEAD_TENSORS = -1
"""A pseudo layer index for the data that only a head needs: the header, the embeddings and the output layer."""


class Service(enum.StrEnum):
    """The stream types. Each comment lists the messages that start the stream."""

    HEAD = "head"  # StartEngineRequest; StartEngineResponse, each EngineStatusUpdate; Failure. Closing it ends them
    SHARD = "shard"  # StartShardRequest; StartShardResponse or Failure; the first engine's proxy packets
    SHARD_ENGINE = "shard-engine"  # AttachRequest; as SHARD, for a later engine. The shard ends with its last stream
    ENGINE = "engine"  # AttachRequest; then HTTP, or MediaJobRequest and MediaJobResponse or MediaJobRejection
    COMPUTE_ERROR = "compute-error"  # AttachRequest. The head ends that engine, and reports it as any other failure
    ACTIVATIONS = "activations"  # AttachRequest; the rank of the dialing shard; tensors
    FILE = "file"  # FetchRequest; packed ChunkRefs, and their bytes or digests in response
    LINK_PROBE = "survey"  # ProbeLinkRequest; ProbeLinkResponse
    SUPPORT = "support"  # SupportRequest; SupportResponse or Failure
    LOG = "log"  # LogRequest; LogResponse
    SNAPSHOTS = "snapshots"  # AttachRequest; one of the head's requests in snapshots.py, and its responses
    SHARD_SNAPSHOTS = "shard-snapshots"  # AttachRequest; a shard's requests in snapshots.py, each with a response
    SNAPSHOT_NAMESPACES = "snapshot-namespaces"  # RetainNamespacesRequest. The worker closes the stream when done


class DeviceStatus(msgspec.Struct, frozen=True):
    name: str
    description: str
    pool: str
    """The ID of the physical memory. Devices that share memory, in any worker, have the same pool."""
    total_bytes: int
    free_bytes: int
    limit_bytes: int
    """The limit on the sum of this worker's reservations."""
    used_bytes: int
    """The memory that this worker's reservations have allocated, which `free_bytes` therefore excludes."""
    bytes_per_second: float
    """The rate at which the device reads weights during decode."""
    products_per_second: float = 0
    """The number of multiplications per second during prefill."""
    overhead_bytes: int = CPU_OVERHEAD_BYTES
    """The memory that each process that uses the device needs on it, beside llama.cpp's buffers."""
    host_overhead_bytes: int = 0
    """The RAM that each such process needs for a GPU's driver."""


class ReservationStatus(msgspec.Struct, frozen=True):
    """The memory that a worker has reserved for a deployment, with its load progress and statistics."""

    deployment: str
    bytes: dict[str, int]
    loaded_bytes: int = 0
    step_times: StepTimes = msgspec.field(default_factory=StepTimes)
    unresponsive_peers: tuple[str, ...] = ()
    forwarded_count: int = 0
    checkpoint_bytes: int = 0
    load: LoadReport = LoadReport()


class WorkerStatus(msgspec.Struct, frozen=True):
    devices: tuple[DeviceStatus, ...]
    threads: int
    state: Literal["ready", "paused", "draining"] = "ready"
    reservations: tuple[ReservationStatus, ...] = msgspec.field(default=(), name="claims")
    problems: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    can_head: bool = True
    """False while llama-server is still being built."""
    gpu_pending: bool = False
    """Whether a GPU will become available once its backend is built."""
    cached: dict[str, tuple[int, ...]] = {}
    """The layers that this node can load without the network, by weights key. This is only a hint."""
    available_disk_bytes: int = msgspec.field(default=0, name="disk_room")
    """The disk space for a new deployment, including cache entries that can be evicted."""
    path_changes: dict[str, LinkStats] = {}
    """The statistics of the path that this node's streams last migrated to, by peer ID."""
    version: str = ""

    def get_reserved_bytes(self, device: DeviceStatus) -> int:
        return sum(reservation.bytes.get(device.name, 0) for reservation in self.reservations)

    def get_available_bytes(self, device: DeviceStatus) -> int:
        """Return the free memory of `device` that is also within the worker's limit, such as --memory."""
        return max(0, min(device.free_bytes, device.limit_bytes - self.get_reserved_bytes(device)))


class ModelFile(msgspec.Struct, frozen=True):
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """A content key, which is equal for two files only if their bytes are equal."""
    name: str
    size: int


class LlamaEngineSpec(Message, frozen=True):
    """The specification of a llama-server process."""

    parts: tuple[ModelFile, ...]
    tensor_locations: dict[str, TensorLocation]
    tied_output: bool
    context_config: ContextConfig
    engine_options: EngineOptions = EngineOptions()
    draft: tuple[ModelFile, ...] = ()
    """The files of the draft model."""
    projector: ModelFile | None = None
    trailing_layers: int = 0
    embeddings_on_disk: bool = False
    forwarding: bool = True
    token_bytes: int = 0
    """The bytes that the head reads per token with a full KV cache. The watchdog's timeouts derive from this."""
    shard_tensors: tuple[str, ...] = ()
    """The tensors that only shards use, which the head's files may omit."""
    weights_key: str = ""
    slices: dict[str, list[list[StridedRange]]] = msgspec.field(default_factory=dict)
    """Each rank's byte ranges of each tensor that tensor parallelism partitions."""
    state_tensors: tuple[str, ...] = ()
    """The cache tensors whose checkpoints stay on the shards."""
    checkpoint_capacity: dict[str, int] = msgspec.field(default_factory=dict)
    """The RAM for those checkpoints in bytes, by node ID."""
    adapters: tuple[tuple[ModelFile, float], ...] = ()
    """Each LoRA adapter, with its scale."""
    snapshot_config: SnapshotConfig = SnapshotConfig()
    engine_count: int = 1
    """The number of such processes. `context_config` and `checkpoint_capacity` apply to each."""


class MediaEngineSpec(Message, frozen=True):
    """The specification of a speech or image backend."""

    backend: str
    model: str
    files: tuple[ModelFile, ...]
    options: dict[str, Any]
    """Additional fields of the backend protocol's ModelOptions."""
    weights_key: str = ""


class MediaJobRequest(Message, frozen=True):
    method: Literal["TTS", "AudioTranscription", "GenerateImage"]
    fields: dict[str, Any]
    media: bytes = b""
    audio_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = None


class MediaJobResponse(Message, frozen=True):
    fields: dict[str, Any]
    media: bytes


class StartEngineRequest(Message, frozen=True):
    deployment: str
    coordinator: str
    layout: Layout
    memory: dict[str, dict[str, int]]
    """The bytes to reserve, by node and device."""
    peers: dict[str, PeerInfo]
    engine: LlamaEngineSpec | MediaEngineSpec


class StartShardRequest(Message, frozen=True):
    deployment: str
    devices: tuple[str, ...]
    memory: dict[str, int]
    parts: tuple[ModelFile, ...]
    weights_key: str
    coordinator: PeerInfo
    head: PeerInfo
    rpc_nodes: tuple[PeerInfo, ...]
    """Every node that runs an RPC server for the deployment, in order."""
    rank: int
    """This node's index in `rpc_nodes`."""
    peer_ranks: tuple[int, ...]
    """The ranks that this node sends tensors to."""
    engine_count: int = 1


class StartShardResponse(Message, frozen=True):
    devices: tuple[RpcDeviceInfo, ...]


class StartEngineResponse(Message, frozen=True):
    capabilities: dict[str, bool]
    """The capabilities of the model's chat template."""


class EngineStatusUpdate(Message, frozen=True):
    """Reports that one of a deployment's several engines has become ready, or has failed."""

    engine_index: int
    failure: Failure | None = None


class MediaJobRejection(Message, frozen=True):
    """A backend's rejection of one job."""

    reason: str


class AttachRequest(Message, frozen=True):
    deployment: str
    engine_index: int = 0


class FetchRequest(Message, frozen=True):
    keys: tuple[str, ...]
    """The file keys, in the order of the indices in `ChunkRef.part`."""
    content: Literal["bytes", "digests"]


class ProbeLinkRequest(Message, frozen=True):
    peer: PeerInfo


class ProbeLinkResponse(Message, frozen=True):
    link_stats: LinkStats


class SupportRequest(Message, frozen=True):
    query: SupportQuery


class SupportResponse(Message, frozen=True):
    results: list[SupportResult]


class LogRequest(Message, frozen=True):
    line_count: int


class LogResponse(Message, frozen=True):
    lines: list[LogLine]
