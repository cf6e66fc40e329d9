"""The API's TLS certificate. A renewed one is used without a restart, which would reload every model."""

import contextlib
import logging
import ssl
from pathlib import Path

from coordinator.certificates import read_leaf_certificate
from p2p.auth.secrets import write_private_file
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)


class ServerCertificate:
    def __init__(self, certificate_path: Path, key_path: Path, pin_path: Path) -> None:
        """Load the files, or raise ClusterError. Local commands trust only the copy of the leaf at `pin_path`."""
        self._paths, self._pin_path = (certificate_path, key_path), pin_path
        self._modified_times = self._get_modified_times()
        self._context = self._load_context()

    def get_context(self) -> ssl.SSLContext:
        """Return the context for a new connection, after reloading the files if they have changed."""
        if (modified_times := self._get_modified_times()) != self._modified_times:
            self._modified_times = modified_times
            try:
                self._context = self._load_context()
                log.info("Loaded the changed certificate %s.", self._paths[0])
            except ClusterError as error:
                log.warning("%s The previous certificate stays in use.", error)
        return self._context

    def _get_modified_times(self) -> list[int]:
        with contextlib.suppress(OSError):
            return [path.stat().st_mtime_ns for path in self._paths]
        return []

    def _load_context(self) -> ssl.SSLContext:
        certificate_path, key_path = self._paths

        def reject_passphrase() -> str:
            raise ClusterError(f"--tls-key: {key_path} is encrypted. Remove its passphrase with `openssl pkey`.")

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            key_path.read_bytes()  # OpenSSL's error would not name the file
            leaf = read_leaf_certificate(certificate_path)
            context.load_cert_chain(certificate_path, key_path, reject_passphrase)
            write_private_file(self._pin_path, leaf)
        except ssl.SSLError as error:
            cause = error.reason or "it cannot be parsed"
            raise ClusterError(f"--tls-key: {key_path} is not the PEM key of {certificate_path}: {cause}.") from None
        except OSError as error:
            raise ClusterError(f"Cannot use {error.filename} for HTTPS: {error.strerror}.") from None
        return context
