"""Replaces `libp2p.crypto.secp256k1`, which imports coincurve. Nodes have Ed25519 keys, so these keys are rejected."""

from typing import NoReturn

from localai_vendor.libp2p.crypto.exceptions import MissingDeserializerError


class _UnsupportedKey:
    @classmethod
    def from_bytes(cls, data: bytes) -> NoReturn:
        """Raise the error that py-libp2p raises for any other key type that it lacks, such as ECDSA."""
        raise MissingDeserializerError("key type secp256k1 is not supported")


Secp256k1PrivateKey = Secp256k1PublicKey = _UnsupportedKey
