"""The token with which a worker last joined, so that later starts need none."""

import contextlib
import logging
from pathlib import Path

from p2p.auth.secrets import write_private_file
from p2p.auth.token import Token
from p2p.errors import P2pError
from worker.common.errors import ClusterError
from worker.common.settings import WorkerSettings

log = logging.getLogger(__name__)


def _get_token_path(data_dir: Path) -> Path:
    return data_dir / "worker-token"


def _read_token_text(data_dir: Path) -> str:
    with contextlib.suppress(FileNotFoundError):
        return _get_token_path(data_dir).read_text(encoding="utf-8-sig", errors="replace").strip()
    return ""


def find_token(settings: WorkerSettings) -> Token | None:
    """Return the token in `settings`, or else the stored one."""
    if settings.token:
        return Token.parse(settings.token)
    try:
        return Token.parse(text) if (text := _read_token_text(settings.data_dir)) else None
    except P2pError as error:
        raise ClusterError(f"{_get_token_path(settings.data_dir)} is damaged, so give --token. {error}") from None


def require_token(settings: WorkerSettings) -> Token:
    if (token := find_token(settings)) is None:
        raise ClusterError("A worker needs --token the first time. `localai-coordinator token` prints it.")
    return token


def store_token(settings: WorkerSettings) -> None:
    """Store the token in `settings`. Call this once it has been accepted, so that a typo replaces nothing."""
    try:
        if settings.token and settings.token.strip() != _read_token_text(settings.data_dir):
            write_private_file(_get_token_path(settings.data_dir), settings.token.strip())
    except OSError as error:
        log.warning("The token cannot be stored, so the next start needs --token too: %s.", error)
