"""A peer whose identity is a secp256k1 or ECDSA key is rejected, and the host goes on serving other peers."""

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from localai_vendor.libp2p.crypto import ed25519
from localai_vendor.libp2p.crypto.keys import KeyPair, KeyType, PublicKey

from p2p.errors import P2pError
from tests.support.unauthenticated_clients import open_loopback_host


class EllipticCurveKey(PublicKey):
    """Both halves of a key pair, encoded as libp2p specifies. Its signatures are valid."""

    def __init__(self, key_type: KeyType) -> None:
        self._key_type = key_type
        self._key = ec.generate_private_key(ec.SECP256K1() if key_type == KeyType.Secp256k1 else ec.SECP256R1())

    def get_type(self) -> KeyType:
        return self._key_type

    def get_public_key(self) -> PublicKey:
        return self

    def to_bytes(self) -> bytes:
        if self._key_type == KeyType.Secp256k1:
            return self._key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
        return self._key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)

    def sign(self, data: bytes) -> bytes:
        r, s = utils.decode_dss_signature(self._key.sign(data, ec.ECDSA(hashes.SHA256())))
        return utils.encode_dss_signature(r, min(s, self._key.curve.group_order - s))  # secp256k1 requires a low S

    def verify(self, data: bytes, signature: bytes) -> bool:
        raise AssertionError("a host verifies only with the key that it has deserialized")


@pytest.mark.parametrize("key_type", [KeyType.Secp256k1, KeyType.ECDSA], ids=lambda key_type: key_type.name)
@pytest.mark.parametrize("transport", ["tcp", "quic"])
async def test_unsupported_key_type_is_rejected(monkeypatch, key_type, transport):
    async with open_loopback_host() as (host, host_address), open_loopback_host() as (member, _):
        host.set_stream_handler("/test", lambda _, stream: stream.receive_some())
        key = EllipticCurveKey(key_type)
        monkeypatch.setattr(ed25519, "create_new_key_pair", lambda _seed: KeyPair(key, key))
        async with open_loopback_host() as (peer, peer_address):
            with pytest.raises(P2pError, match=r"secp256k1 is not supported|'key_type': 3"):
                await getattr(host, f"dial_{transport}")(peer_address)
            with pytest.raises(P2pError):  # over QUIC, a client's handshake ends before the server has verified it
                connection = await getattr(peer, f"dial_{transport}")(host_address)
                await connection.open_stream("/test")
            assert not host.get_connections()

            assert (await getattr(member, f"dial_{transport}")(host_address)).peer_id == host.id
