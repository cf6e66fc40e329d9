"""Guards for the security advisories of py-libp2p 0.8.1. Delete this module on an upgrade to 0.8.3 or later.

- GHSA-hrfr-7729-443m: QUIC ignores the result of `PublicKey.verify`, so a peer can claim any ID.
- GHSA-hmjq-g7pp-rw3x: multistream-select buffers a message of any declared length.
- GHSA-xx4q-fj82-qjp5: yamux buffers DATA frames beyond a stream's receive window.
"""

import functools
import struct
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from localai_vendor.libp2p.abc import ISecureConn
from localai_vendor.libp2p.io.utils import read_exactly
from localai_vendor.libp2p.peer.id import ID
from localai_vendor.libp2p.stream_muxer.exceptions import MuxedConnError
from localai_vendor.libp2p.stream_muxer.yamux import yamux
from localai_vendor.libp2p.transport.quic import security
from localai_vendor.libp2p.transport.quic.exceptions import QUICPeerVerificationError
from localai_vendor.libp2p.utils import varint

_MAX_NEGOTIATION_BYTES = 4096
_SIGNATURE_PREFIX = b"libp2p-tls-handshake:"

_unguarded_verify = security.PeerAuthenticator.verify_peer_certificate
_unguarded_handle_incoming = yamux.Yamux.handle_incoming


def _verify_peer_certificate(
    self: security.PeerAuthenticator, certificate: x509.Certificate, expected_peer_id: ID | None = None
) -> ID:
    """Return the peer's ID if its identity key signed the certificate's key. Dial and accept both call this."""
    peer_id = _unguarded_verify(self, certificate, expected_peer_id)
    extension = certificate.extensions.get_extension_for_oid(security.LIBP2P_TLS_EXTENSION_OID)
    identity_key, signature = self.extension_handler.parse_signed_key_extension(extension)
    certificate_key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    if not identity_key.verify(_SIGNATURE_PREFIX + certificate_key, signature):
        raise QUICPeerVerificationError(f"its certificate has an invalid signature for peer ID {peer_id}")
    return peer_id


class _WindowCheckedConnection:
    """A yamux session's connection, which checks each frame against the window. A failed read ends the session."""

    def __init__(self, session: yamux.Yamux) -> None:
        self._session = session
        self._connection: ISecureConn = session.secured_conn
        self._remaining_body_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    async def read(self, byte_count: int) -> bytes:
        if self._remaining_body_bytes:
            body = await self._connection.read(byte_count)
            self._remaining_body_bytes -= len(body)
            return body
        header = await read_exactly(self._connection, yamux.HEADER_SIZE)
        _, frame_type, flags, stream_id, length = struct.unpack(yamux.YAMUX_HEADER_FORMAT, header)
        if frame_type == yamux.TYPE_DATA:
            window = self._get_receive_window(stream_id, flags)
            if length > window:
                raise MuxedConnError(f"DATA frame of {length} bytes exceeds stream {stream_id}'s window of {window}")
            self._remaining_body_bytes = length
        return header

    def _get_receive_window(self, stream_id: int, flags: int) -> int:
        if stream := self._session.streams.get(stream_id):
            return stream.recv_window
        # A frame may still be in flight when its stream is reset. Its body is discarded.
        return yamux.DEFAULT_WINDOW_SIZE if flags & yamux.FLAG_SYN else yamux.MAX_WINDOW_SIZE


async def _handle_incoming(self: yamux.Yamux) -> None:
    self.secured_conn = _WindowCheckedConnection(self)  # type: ignore[assignment]
    await _unguarded_handle_incoming(self)


def install_guards() -> None:
    """Patch py-libp2p for the whole process. The call is idempotent."""
    security.PeerAuthenticator.verify_peer_certificate = _verify_peer_certificate  # type: ignore[method-assign]
    varint.read_varint_prefixed_bytes = functools.partial(
        varint.read_varint_prefixed_bytes_limited, max_length=_MAX_NEGOTIATION_BYTES
    )
    yamux.Yamux.handle_incoming = _handle_incoming  # type: ignore[method-assign]
