"""Request and response schemas of the management routes. Those that the commands use are in `management`."""

from typing import Annotated

from msgspec import Struct, field
from pydantic import BaseModel, Field, StringConstraints

from coordinator.api.http.request_schemas import ModelRequest
from coordinator.management.cluster_responses import LogEntry
from coordinator.management.responses import DownloadStatus
from worker.common import logs

_TrimmedText = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096, pattern=r"^[^\x00]*$")
]


class SourceRequest(BaseModel, extra="forbid"):
    source: _TrimmedText
    hf_token: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~]{1,500}$")] | None = None


class LoadRequest(ModelRequest):
    wait: bool = Field(True, description="If this is false, the reply is 202 at once, and the work goes on.")


class RemovalRequest(BaseModel, extra="forbid"):
    models: list[_TrimmedText] = []
    unused: bool = False
    dry_run: bool = False


class NodeRequest(BaseModel):
    node: Annotated[str, Field(max_length=200, description="A name as it is shown, or the start of an ID.")]


class NodeLogQuery(NodeRequest):
    lines: Annotated[int, Field(ge=1, le=logs.MAX_BUFFERED_LINES, description="How many of the last lines.")] = 100


class HealthResponse(Struct):
    status: str


class ModelStateResponse(Struct):
    model: str
    state: str


class DownloadList(Struct):
    downloads: list[DownloadStatus]


class JoinResponse(Struct):
    command: str
    complete: bool


class TokenResponse(Struct):
    token: str
    command: str
    can_change: bool


class TokenChangeResponse(TokenResponse):
    disconnected: list[str]


class P2pNode(Struct):
    name: str = field(name="Name")
    id: str = field(name="ID")
    last_seen: str = field(name="LastSeen")


class P2pNodeList(Struct):
    llama_cpp_nodes: list[P2pNode]
    federated_nodes: list[P2pNode] = []


class NodeReference(Struct):
    id: str
    name: str


class NodeLogResponse(NodeReference):
    lines: list[LogEntry]
