"""The cluster token, and the keys derived from its secret."""

import base64
import functools
import hashlib
import hmac
import secrets
import zlib
from dataclasses import dataclass, field

import msgspec

from p2p.address import Address
from p2p.errors import P2pError

PREFIX = "lac1_"
MIN_LENGTH = 20
MAX_LENGTH = 8192


@dataclass(frozen=True)
class Token:
    """A secret, and address hints for the coordinator. Tokens with the same secret belong to the same cluster."""

    secret: str = field(repr=False)
    addresses: tuple[Address, ...] = ()

    @classmethod
    def generate(cls) -> Token:
        return cls(secrets.token_hex(16))

    @classmethod
    def parse(cls, text: str) -> Token:
        text = text.strip().strip("'\"").strip()
        if not MIN_LENGTH <= len(text) <= MAX_LENGTH:
            raise P2pError(
                f"The token has {len(text)} characters, and needs {MIN_LENGTH} to {MAX_LENGTH}. "
                "`localai-coordinator token` prints the cluster's."
            )
        if not text.startswith(PREFIX):
            return cls(text)
        try:
            body = "".join(text.removeprefix(PREFIX).split())  # terminals and email wrap long lines
            packed = base64.urlsafe_b64decode(body + "===")
            if _compute_checksum(packed[4:]) == packed[:4]:
                return cls(*msgspec.msgpack.decode(packed[4:], type=tuple[str, tuple[Address, ...]]))
        except ValueError, msgspec.DecodeError:
            pass
        raise P2pError("The token is cut short or mistyped. Copy it again from `localai-coordinator token`.")

    def serialize(self) -> str:
        packed = msgspec.msgpack.encode((self.secret, self.addresses))
        return PREFIX + base64.urlsafe_b64encode(_compute_checksum(packed) + packed).decode().rstrip("=")

    def derive_key(self, purpose: str) -> bytes:
        """Return the 32-byte key for `purpose`, which only holders of the secret can compute."""
        return hmac.digest(self._master_key, purpose.encode(), "sha256")

    @functools.cached_property
    def _master_key(self) -> bytes:
        # Users may choose weak secrets, so scrypt makes a brute-force search expensive.
        return hashlib.scrypt(self.secret.encode(errors="surrogateescape"), salt=b"localai-cluster", n=2**14, r=8, p=1)


def _compute_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
