"""The admission handshake: peers prove that they hold the token before they reveal their names and addresses."""

import hmac
import secrets
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from p2p.address import Address
from p2p.auth.token import Token
from p2p.channel import Channel, Message
from p2p.errors import RefusedError
from p2p.sanitization import escape_unprintable

PROTOCOL = "/localai-cluster/session/1"
MAX_HANDSHAKE_MESSAGE_BYTES = 4096
Role = Literal["coordinator", "worker"]


class PeerInfo(msgspec.Struct, frozen=True):
    """A node's ID, name and addresses, which are sufficient to open a stream to the node."""

    id: str
    name: Annotated[str, msgspec.Meta(max_length=128)]
    """A configured name has at most 64 characters. The coordinator appends a suffix to duplicate names."""
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=16)]


class Challenge(Message, frozen=True):
    nonce: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class Proof(Message, frozen=True):
    mac: bytes


class Hello(Message, frozen=True, tag="Introduction"):
    """A node's identity, role and version.

    The wire tag and field names must never change, so that any two versions can report a version mismatch to each
    other.
    """

    peer_info: PeerInfo = msgspec.field(name="card")
    role: Role
    version: str
    incarnation: str
    """A random value that changes at each process start."""


class JoinAccepted(Message, frozen=True):
    pass


class DuplicateCoordinator(Message, frozen=True):
    """A worker's report to a coordinator that the coordinator `peer_info` has the same token."""

    peer_info: PeerInfo


class Refusal(Message, frozen=True):
    reason: Annotated[str, msgspec.Meta(max_length=500)]


async def refuse_peer(channel: Channel, reason: str) -> NoReturn:
    await channel.send(Refusal(reason))
    raise RefusedError(reason)


async def expect_message(channel: Channel, message_type: Any) -> Message:
    message: Message = await channel.receive(message_type | Refusal)
    if isinstance(message, Refusal):
        raise RefusedError(escape_unprintable(message.reason))
    return message


async def authenticate_peer(
    channel: Channel, token: Token, local_hello: Hello, peer_id: str, *, is_initiator: bool
) -> Hello:
    """Run the handshake and return the peer's `Hello`. On refusal both ends raise RefusedError with the same reason.

    A proof covers both peer IDs, which the connection has authenticated, and a fresh nonce from each end. So it cannot
    be replayed, reflected or forwarded.
    """
    nonce = secrets.token_bytes(32)
    await channel.send(Challenge(nonce))
    remote_nonce = (await channel.receive(Challenge)).nonce

    def compute_mac(*parts: object) -> bytes:
        return hmac.digest(token.derive_key("admission"), msgspec.msgpack.encode(parts), "sha256")

    local_proof = Proof(compute_mac(is_initiator, local_hello.peer_info.id, peer_id, nonce, remote_nonce))
    if is_initiator:
        await channel.send(local_proof)
    remote_proof = await expect_message(channel, Proof)
    assert isinstance(remote_proof, Proof)
    expected_mac = compute_mac(not is_initiator, peer_id, local_hello.peer_info.id, remote_nonce, nonce)
    if not hmac.compare_digest(remote_proof.mac, expected_mac):
        advice = "Give every node the one that `localai-coordinator token` prints"
        await refuse_peer(channel, f"wrong token, or one that has since been changed. {advice}")
    if not is_initiator:
        await channel.send(local_proof)

    await channel.send(local_hello)
    remote_hello = await channel.receive(Hello)
    if remote_hello.peer_info.id != peer_id or not remote_hello.peer_info.name.isprintable():
        raise RefusedError("its introduction is not valid")
    if remote_hello.version != local_hello.version:
        versions = sorted(
            f"{hello.peer_info.name} runs {escape_unprintable(hello.version)}" for hello in (local_hello, remote_hello)
        )
        raise RefusedError(f"different versions: {', and '.join(versions)}. Install the same release on both")
    return remote_hello
