"""The messages that save and restore snapshots: from the coordinator to a head, and from a head to its shards."""

from typing import Annotated, Literal

import msgspec

from p2p.channel import Message
from rpc.protocol.paged import PagedTensor

BLOCK_TOKENS = 256
"""The tokens in one stored block. A large model's block is 10 to 100 MB, which its nodes divide among them."""
MAX_MESSAGE_BYTES = 64 << 20
Namespace = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
EntryName = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}-[0-9a-f]{32}\Z")]


class SnapshotConfig(msgspec.Struct, frozen=True):
    """The properties of a model's caches that snapshots depend on."""

    paged_count: int = 0
    """The number of paged tensors on all nodes."""
    shard_tensors: dict[str, bool] = {}
    """Whether each paged tensor that a shard can store is transposed, by name."""
    token_bytes: int = 0
    """The size of one token's rows in all paged tensors."""
    slot_bytes: int = 0
    """The size of the rest of a slot's state, which is also the size of a checkpoint."""


class SnapshotKey(msgspec.Struct, frozen=True):
    namespace: Namespace
    """The directory of one model's entries, on every node."""
    secret: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    """The key for the entries' names and contents. It is specific to one API key, model and layout."""


class LookupRequest(Message, frozen=True):
    """Asks for the length of the longest stored prefix of `tokens`, which is an array of 32-bit IDs."""

    key: SnapshotKey
    tokens: bytes


class RestoreRequest(Message, frozen=True):
    """Asks for the longest stored prefix of `tokens` to replace the content of `slot`. A miss leaves it empty."""

    key: SnapshotKey
    tokens: bytes
    slot: int


class SaveRequest(Message, frozen=True):
    """Asks for the idle `slot` to be stored. Each `SaveProgress` is a response. Closing the stream cancels the save."""

    key: SnapshotKey
    slot: int


class EraseRequest(Message, frozen=True):
    slot: int


class SaveProgress(Message, frozen=True):
    released: Literal["engine", "slot"]
    """What the save no longer needs. A request in the slot, before the slot is released, makes the save fail."""


class SnapshotResponse(Message, frozen=True):
    token_count: int
    problem: str = ""
    """Why a save stored nothing, if later saves are likely to fail too."""


class RetainNamespacesRequest(Message, frozen=True):
    """Asks a worker to delete the snapshots in all other namespaces, whose secrets no longer exist."""

    namespaces: tuple[Namespace, ...]


class FindEntriesRequest(Message, frozen=True):
    key: SnapshotKey
    names: list[EntryName]


class FindEntriesResponse(Message, frozen=True):
    is_present: list[bool]
    is_enabled: bool


class ShardEntry(msgspec.Struct, frozen=True):
    name: EntryName
    version: bytes
    """A value that all nodes' parts of the entry must share."""
    cells: list[bytes]
    """For each group of tensors, the 32-bit cell index of each of the entry's tokens."""
    checkpoint_id: int = 0
    checkpoint_parts: list[int] = []


class StoreEntriesRequest(Message, frozen=True):
    """Asks a shard to write entries, in order. They become visible only if a `CommitRequest` follows."""

    key: SnapshotKey
    tensor_groups: list[list[PagedTensor]]
    entries: list[ShardEntry]


class StoreEntriesResponse(Message, frozen=True):
    names: list[EntryName]


class LoadEntriesRequest(Message, frozen=True):
    """Asks a shard to get ready to restore entries. A `CommitRequest` follows once the engine has done its part."""

    key: SnapshotKey
    names: list[EntryName]
    last_version: bytes
    restore_id: int


class CommitRequest(Message, frozen=True):
    pass


class ShardResult(Message, frozen=True):
    is_success: bool
