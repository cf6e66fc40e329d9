"""A worker's settings. The coordinator inherits them for its embedded worker."""

import socket
from dataclasses import dataclass
from pathlib import Path

from p2p.address import DEFAULT_PORT, WILDCARD_HOST, Address, parse_address
from worker.common.options import declare_option
from worker.common.paths import get_default_data_dir
from worker.common.units import ByteSize, parse_duration, parse_quota, parse_size

HEARTBEAT_SECONDS = 10


def _parse_peer_address(text: str) -> Address:
    return parse_address(text, DEFAULT_PORT)


def _parse_listen_address(text: str) -> Address:
    """Parse HOST[:PORT]. A missing port becomes -1, because its default depends on the node's role."""
    return parse_address(text, -1)


def _is_cluster_token(text: str) -> bool:
    """Return whether `text` is a token of this project or of LocalAI, whose tokens are base64 of YAML "otp:..."."""
    return text.strip().strip("\"'").startswith(("lac1_", "b3RwOg"))


def _parse_node_name(text: str) -> str:
    name = text.strip()
    if not 0 < len(name) <= 64 or not name.isprintable():
        raise ValueError("a name has 1 to 64 printable characters")
    return name


def _parse_external_backend(text: str) -> tuple[str, str]:
    name, _, target = text.partition(":")
    if not name.strip() or not target.strip():
        raise ValueError(f"{text!r} is neither NAME:HOST:PORT nor NAME:/path/run.sh")
    return name.strip().lower(), target.strip()


def _parse_log_level(text: str) -> str:
    """Map LocalAI's level names `warn` and `trace` to Python's."""
    return {"warn": "warning", "trace": "debug"}.get(text.strip().lower(), text)


def parse_path(text: str) -> Path:
    return Path(text.strip()).expanduser().absolute()


def get_pause_path(data_dir: Path) -> Path:
    return data_dir / "paused"


def get_snapshots_dir(data_dir: Path) -> Path:
    return data_dir / "prefix-cache"


def get_snapshot_secrets_dir(data_dir: Path) -> Path:
    """Return the directory in which a coordinator keeps the secrets that decrypt every node's snapshots."""
    return data_dir / "prefix-cache-keys"


def get_heartbeat_path(data_dir: Path) -> Path:
    """Return the file that a running node touches every HEARTBEAT_SECONDS, and that `healthcheck` checks."""
    return data_dir / "pulse"


@dataclass(frozen=True)
class WorkerSettings:
    token: str | None = declare_option(
        None,
        "The coordinator's token, or any secret of 20 characters or more. A coordinator makes and stores one.",
        aliases=("LOCALAI_P2P_TOKEN", "P2P_TOKEN", "TOKEN"),
        accepts_alias=_is_cluster_token,
    )
    name: str = declare_option(
        socket.gethostname()[:64], "This node's name. Default: the host name.", parse=_parse_node_name
    )
    memory: ByteSize | None = declare_option(
        None, "The most memory to use on each device: 8GB, 512MiB, 80%.", metavar="SIZE", parse=parse_size
    )
    threads: int | None = declare_option(
        None,
        "CPU threads. Default, and most: the physical cores, less efficiency cores.",
        metavar="N",
        aliases=("THREADS",),
        min=0,
    )
    models_path: Path | None = declare_option(
        None,
        "The models directory. A worker reads weights from it, not the network. Coordinator's default: ./models.",
        metavar="DIR",
        parse=parse_path,
        aliases=("MODELS_PATH",),
    )
    data_dir: Path = declare_option(
        get_default_data_dir(),
        "Holds the identity, stored secrets, weight cache and prefix cache.",
        metavar="DIR",
        parse=parse_path,
    )
    cache_size: ByteSize | None = declare_option(
        None, "The weight cache's quota. Default: 50% of the available disk space.", metavar="SIZE", parse=parse_size
    )
    prefix_cache_size: ByteSize | None = declare_option(
        None,
        "The disk quota for encrypted conversations. 0 keeps none. Default: 10% of the available disk space.",
        metavar="SIZE",
        parse=parse_quota,
    )
    listen: Address | None = declare_option(
        None,
        f"Where other nodes connect: PORT (TCP and UDP) and PORT+1 (TCP). Default: all interfaces; port {DEFAULT_PORT} "
        "for a coordinator and any for a worker.",
        metavar="HOST[:PORT]",
        parse=_parse_listen_address,
    )
    announce: tuple[Address, ...] = declare_option(
        (),
        "An address that leads here through Docker or a port forward.",
        metavar="HOST[:PORT]",
        parse=_parse_listen_address,
    )
    peer: tuple[Address, ...] = declare_option(
        (), "The address of any node of the cluster.", metavar="HOST:PORT", parse=_parse_peer_address
    )
    bootstrap: tuple[Address, ...] = declare_option(
        (),
        "A libp2p DHT server, outside the cluster, at which nodes meet.",
        metavar="HOST:PORT",
        parse=_parse_peer_address,
    )
    no_mdns: bool = declare_option(False, "Do not use mDNS.")
    no_dht: bool = declare_option(False, "Do not use the DHT.")
    external_grpc_backends: tuple[tuple[str, str], ...] = declare_option(
        (),
        "A LocalAI backend for speech or images: NAME:HOST:PORT, or NAME:/path/run.sh.",
        metavar="BACKEND",
        parse=_parse_external_backend,
        aliases=("EXTERNAL_GRPC_BACKENDS",),
    )
    drain_timeout: float = declare_option(
        30, "How long running requests may go on after SIGTERM. Default: 30s.", metavar="TIME", parse=parse_duration
    )
    log_level: str = declare_option(
        "info", "debug, info, warning or error. Default: info.", metavar="LEVEL", parse=_parse_log_level
    )
    log_json: bool = declare_option(False, "Log one JSON object per line.")

    def get_listen_address(self, role: str) -> Address:
        host, port = self.listen or (WILDCARD_HOST, -1)
        return Address(host, port if port >= 0 else DEFAULT_PORT if role == "coordinator" else 0)
