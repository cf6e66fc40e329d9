"""The coordinator's token and keys, which are either configured, or generated once and stored."""

import contextlib
import logging
import secrets
from pathlib import Path

import msgspec

from coordinator.settings import CoordinatorSettings
from p2p.address import Address, get_advertised_addresses
from p2p.auth.secrets import load_or_create_secret, write_private_file
from p2p.auth.token import Token
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)

CONFIGURED_TOKEN_MESSAGE = (
    "The token was not changed, because it comes from --token, the environment or a settings file, and a restart "
    "would bring it back. Change it there and restart the coordinator. Or remove it there, so that the coordinator "
    "keeps a token of its own, which this command can change."
)


class StartRecord(msgspec.Struct):
    """Settings of the coordinator's last start, which the `token` command reads while no coordinator responds."""

    listen: Address
    announce: tuple[Address, ...]
    token_was_given: bool
    format: int = 1


def write_start_record(settings: CoordinatorSettings) -> None:
    record = StartRecord(settings.get_listen_address("coordinator"), settings.announce, bool(settings.token))
    path = settings.data_dir / "last-start.json"
    if record != read_start_record(settings.data_dir):
        try:
            write_private_file(path, msgspec.json.encode(record).decode())
        except OSError as error:
            path.unlink(missing_ok=True)
            log.warning("Cannot write %s: %s. `token` works only while this coordinator runs.", path, error.strerror)


def read_start_record(data_dir: Path) -> StartRecord | None:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((data_dir / "last-start.json").read_bytes(), type=StartRecord)
    return None


def get_token_path(data_dir: Path) -> Path:
    return data_dir / "token"


def get_cluster_token(settings: CoordinatorSettings) -> Token:
    return Token.parse(
        settings.token or load_or_create_secret(get_token_path(settings.data_dir), lambda: Token.generate().secret)
    )


def store_new_token(settings: CoordinatorSettings) -> Token:
    if settings.token:
        raise ClusterError(CONFIGURED_TOKEN_MESSAGE)
    token, path = Token.generate(), get_token_path(settings.data_dir)
    try:
        write_private_file(path, token.secret)
    except OSError as error:
        raise ClusterError(f"The token was not changed, because {path} cannot be written: {error.strerror}.") from None
    return token


def build_worker_token(token: Token, listen: Address, announce: tuple[Address, ...]) -> str:
    """Return `token` as text, with this machine's current addresses. Addresses with port 0 are omitted."""
    return Token(
        token.secret, tuple(address for address in get_advertised_addresses(listen, announce) if address.port)
    ).serialize()


def _load_or_store_key(path: Path, new_key: str) -> str:
    """Return the key at `path`, storing `new_key` if there is no file. An empty key would match keyless requests."""
    if not (key := load_or_create_secret(path, lambda: new_key)):
        raise ClusterError(f"{path} is empty. Put a key in it, or delete it so that a new one is made.")
    return key


def get_api_keys(settings: CoordinatorSettings) -> tuple[str, ...]:
    if settings.api_key or settings.address.is_loopback:
        return settings.api_key
    return (_load_or_store_key(settings.data_dir / "api-key", f"sk-{secrets.token_urlsafe(24)}"),)


def get_admin_keys(settings: CoordinatorSettings) -> tuple[str, ...]:
    """Return the valid admin keys. One is always stored, because local commands read it from the data directory."""
    path, new_key = settings.data_dir / "admin-key", f"admin-{secrets.token_urlsafe(24)}"
    if settings.admin_key:  # configuring a key must invalidate the previously stored one
        write_private_file(path, new_key)
    keys = tuple(filter(None, (settings.admin_key, _load_or_store_key(path, new_key))))
    if set(keys) & set(settings.api_key):
        raise ClusterError("The admin key is also given as an API key, which every client holds. Choose another.")
    return keys
