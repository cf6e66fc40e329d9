"""Registration and lookup of the nodes that run with a data directory, so that local commands can query them.

Each node holds a lock on a file in `running/` while it lives, so a killed node is never mistaken for a running one.
After startup the file contains a loopback port and a key, which only the directory's owner can read. A Unix socket
would need no key, but its path must be shorter than that of many data directories.
"""

import contextlib
import fcntl
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from p2p.address import Address
from worker.common.errors import ClusterError
from worker.common.full_disk import DISK_FULL_ERRNOS, describe_full_disk

LOOPBACK = "127.0.0.1"
_RESPONSE_TIMEOUT_SECONDS = 10
LocalQuery = Literal["status", "pinned", "recount"]


class DeviceMemoryStatus(msgspec.Struct):
    device: str
    description: str
    available_bytes: int
    limit_bytes: int


class CoordinatorConnection(msgspec.Struct):
    """A worker's connection to its coordinator."""

    name: str
    address: Address | None
    transport: str
    is_silent: bool


class LocalNodeStatus(msgspec.Struct):
    role: str
    name: str
    id: str
    pid: int
    version: str
    listen: Address
    uses_mdns: bool
    coordinator: CoordinatorConnection | None
    problems: list[str]
    state: str | None = None
    """ready, paused or draining. For a coordinator with --no-worker, this and the following fields are empty."""
    memory: list[DeviceMemoryStatus] = []
    holdings: list[tuple[str, dict[str, int]]] = []
    """For each reservation, the model name and the reserved bytes per device."""
    cache_quota: int | None = None


class _LocalEndpoint(msgspec.Struct):
    port: int
    key: str


@dataclass(frozen=True)
class LocalNodeRegistration:
    """A node's handle on its own locked file in `running/`."""

    file: BinaryIO
    key: str
    data_dir: Path

    def publish_port(self, port: int) -> str | None:
        """Write `port` and the key to the file. If the disk is full, return a message; the caller should retry."""
        try:
            os.pwrite(self.file.fileno(), msgspec.json.encode(_LocalEndpoint(port, self.key)), 0)
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS:
                raise
            return describe_full_disk(error, self.data_dir)
        return None


@dataclass(frozen=True)
class LocalNode:
    """A running node, as seen by a command on the same machine."""

    role: str
    endpoint: _LocalEndpoint | None

    @property
    def is_starting(self) -> bool:
        """Whether the node has no endpoint yet. A first start is slow: it builds llama.cpp and may download a model."""
        return self.endpoint is None

    def send_query[T](self, query: LocalQuery, response_type: type[T]) -> T:
        assert self.endpoint is not None
        try:
            with socket.create_connection((LOOPBACK, self.endpoint.port), _RESPONSE_TIMEOUT_SECONDS) as connection:
                connection.sendall(f"{self.endpoint.key} {query}".encode())
                connection.shutdown(socket.SHUT_WR)
                with connection.makefile("rb") as response:
                    return msgspec.json.decode(response.read(), type=response_type)
        except (OSError, msgspec.DecodeError) as error:
            advice = "It may be frozen, or in a container, where this command must then run too."
            raise ClusterError(
                f"A {self.role} has this data directory, but does not answer ({error}). {advice}"
            ) from None


def _read_registrations(data_dir: Path) -> Iterator[tuple[Path, bytes | None]]:
    """Yield the path and content of each file in `running/`. The content is None if the node has exited."""
    with contextlib.suppress(FileNotFoundError):
        for path in sorted((data_dir / "running").iterdir()):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield path, file.read()
                else:
                    yield path, None


def find_local_nodes(data_dir: Path) -> list[LocalNode]:
    nodes = []
    try:
        for path, content in _read_registrations(data_dir):
            if content is not None:
                endpoint = None
                with contextlib.suppress(msgspec.DecodeError):
                    endpoint = msgspec.json.decode(content, type=_LocalEndpoint)
                nodes.append(LocalNode(path.name.partition("-")[0], endpoint))
    except PermissionError:
        raise ClusterError(f"{data_dir} belongs to another account. Run this as that one, with `sudo -u`.") from None
    return nodes


def query_statuses(nodes: list[LocalNode]) -> list[LocalNodeStatus]:
    """Return the status of each of `nodes` that has finished starting."""
    return [node.send_query("status", LocalNodeStatus) for node in nodes if not node.is_starting]


@contextlib.contextmanager
def register_local_node(data_dir: Path, role: str) -> Iterator[LocalNodeRegistration]:
    """Register this process as a running node with `role` until the block exits."""
    for directory in (data_dir, data_dir / "running"):
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    for path, content in _read_registrations(data_dir):
        if content is None:
            path.unlink(missing_ok=True)
    name = f"{role}-{secrets.token_hex(4)}"
    # The file is locked before it is moved into place, or a node starting concurrently could delete it as stale.
    temporary_path, path = data_dir / f".{name}", data_dir / "running" / name
    with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        temporary_path.rename(path)
        try:
            yield LocalNodeRegistration(file, secrets.token_hex(16), data_dir)
        finally:
            path.unlink(missing_ok=True)
