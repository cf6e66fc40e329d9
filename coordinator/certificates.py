"""The API's certificate as commands trust it. This module imports quickly."""

import re
import ssl
from pathlib import Path

from worker.common.errors import ClusterError

_CERTIFICATE_PATTERN = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def get_pin_path(data_dir: Path) -> Path:
    """Return the path of the coordinator's copy of its certificate, which commands on its machine trust."""
    return data_dir / "certificate.pem"


def read_leaf_certificate(path: Path) -> str:
    if not (match := _CERTIFICATE_PATTERN.search(path.read_text(errors="replace"))):
        raise ClusterError(f"--tls-cert: {path} has no certificate in PEM format.")
    return match[0]


def create_pinned_context(path: Path) -> ssl.SSLContext:
    """Return a client context that trusts only the first certificate in `path`, under any host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=read_leaf_certificate(path))
    except OSError as error:
        raise ClusterError(f"Cannot read the certificate {path}: {error.strerror}.") from None
    return context
