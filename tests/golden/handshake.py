"""A peer that speaks the admission handshake in raw bytes, over plain py-libp2p. It uses no code of the product."""

import hashlib
import hmac
import secrets

import msgspec
import trio
from localai_vendor.libp2p import new_host
from localai_vendor.libp2p.crypto import ed25519
from localai_vendor.libp2p.peer.id import ID
from localai_vendor.libp2p.peer.peerinfo import PeerInfo
from localai_vendor.multiaddr import Multiaddr

_PROTOCOL = "/localai-cluster/session/1"
_TIMEOUT_SECONDS = 30


def derive_peer_id(key_file_text):
    return ID.from_pubkey(ed25519.create_new_key_pair(bytes.fromhex(key_file_text)).public_key)


def _compute_mac(secret, *parts):
    stretched = hashlib.scrypt(secret.strip().encode(), salt=b"localai-cluster", n=2**14, r=8, p=1)
    return hmac.digest(hmac.digest(stretched, b"admission", "sha256"), msgspec.msgpack.encode(parts), "sha256")


async def _read_exactly(stream, size):
    data = b""
    while len(data) < size:
        data += await stream.read(size - len(data))
    return data


async def _send_payload(stream, payload):
    """Send one flow-control frame that holds one message. The frame and the message each begin with their size."""
    await stream.write((len(payload) + 4).to_bytes(4) + len(payload).to_bytes(4) + payload)


async def _receive_payload(stream):
    frame = await _read_exactly(stream, int.from_bytes(await _read_exactly(stream, 4)))
    assert int.from_bytes(frame[:4]) == len(frame) - 4
    return frame[4:]


async def run_handshake(address, own_key, remote_key, secret, introduction=None):
    """Dial the node at `address`, and return the payloads that it sends: its challenge, proof and introduction.

    The keys are the texts of identity files. If `secret` is wrong, the second and last payload is a refusal. Without
    `introduction`, the peer only listens to the node's introduction. The node's proof is verified.
    """
    host = new_host(key_pair=ed25519.create_new_key_pair(bytes.fromhex(own_key)))
    host._should_identify_peer = lambda _: False  # nodes refuse Identify, and py-libp2p would log each refusal
    own_id, remote_id, nonce = host.get_id(), derive_peer_id(remote_key), secrets.token_bytes(32)
    with trio.fail_after(_TIMEOUT_SECONDS):
        async with host.run([]):
            await host.connect(PeerInfo(remote_id, [Multiaddr(f"/ip4/{address.host}/tcp/{address.port}")]))
            stream = await host.new_stream(remote_id, [_PROTOCOL])
            await _send_payload(stream, msgspec.msgpack.encode({"type": "Challenge", "nonce": nonce}))
            challenge = await _receive_payload(stream)
            remote_nonce = msgspec.msgpack.decode(challenge)["nonce"]
            mac = _compute_mac(secret, True, str(own_id), str(remote_id), nonce, remote_nonce)
            await _send_payload(stream, msgspec.msgpack.encode({"type": "Proof", "mac": mac}))
            proof = await _receive_payload(stream)
            if (remote_mac := msgspec.msgpack.decode(proof).get("mac")) is None:
                return [challenge, proof]
            assert remote_mac == _compute_mac(secret, False, str(remote_id), str(own_id), remote_nonce, nonce)
            if introduction:
                await _send_payload(stream, introduction)
            return [challenge, proof, await _receive_payload(stream)]
