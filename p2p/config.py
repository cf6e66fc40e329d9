"""The configuration of a node's peer-to-peer layer."""

from dataclasses import dataclass
from pathlib import Path

from p2p.address import Address
from p2p.auth.admission import Role
from p2p.auth.token import Token


@dataclass(frozen=True)
class NodeConfig:
    role: Role
    name: str
    version: str
    """Nodes can join each other only if their versions are equal."""
    token: Token
    data_dir: Path
    listen: Address
    announce: tuple[Address, ...] = ()
    peers: tuple[Address, ...] = ()
    bootstrap: tuple[Address, ...] = ()
    mdns: bool = True
    dht: bool = True
