"""The keys that the API accepts, and their usage. Named keys are stored as digests, in `keys.json`."""

import codecs
import hashlib
import logging
import re
import secrets
import time
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import trio

from coordinator.callers import Caller, KeyUsage
from coordinator.errors import ApiError, make_invalid_error
from p2p.auth.secrets import write_private_file
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)

MAX_KEYS = 10_000
USAGE_SAVE_SECONDS = 30.0
_NAME_PATTERN = re.compile(r"\w[\w.@-]{0,63}")
_RESERVED_NAME = re.compile(r"admin|local|settings-\d+")
_USAGE_ID_BYTES = 8


class _StoredKey(msgspec.Struct):
    name: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    """A named key has 192 random bits, so a fast hash is enough."""
    created_at: float


class _KeyFile(msgspec.Struct):
    """The contents of `keys.json`. Field names are the stored format."""

    format: Annotated[int, msgspec.Meta(le=1)] = 1
    requires_key: bool = False
    """Whether a named key has ever been added. Revoking the last one must not open the API to keyless requests."""
    keys: list[_StoredKey] = []
    usage: dict[str, KeyUsage] = {}
    """The usage of named and configured keys, by the start of their digests."""


class KeyEntry(msgspec.Struct):
    name: str
    created_at: float | None
    """None for a key that comes from the settings or from its own file, and so cannot be revoked."""
    usage: KeyUsage


def _hash_key(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _get_usage_id(caller: Caller) -> str:
    return caller.owner[:_USAGE_ID_BYTES].hex()


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _read_key_file(path: Path) -> _KeyFile:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_KeyFile)
    except FileNotFoundError:
        return _KeyFile()
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ClusterError(f"{path} is damaged: {error}. Restore it, or delete it to drop every named key.") from None


class KeyStore:
    def __init__(self, data_dir: Path, api_keys: Sequence[str], admin_keys: Sequence[str]) -> None:
        """`api_keys` and `admin_keys` come from the settings or from their own files."""
        self._path = data_dir / "keys.json"
        stored = _read_key_file(self._path)
        self._has_named_keys, self._has_configured_keys = stored.requires_key or bool(stored.keys), bool(api_keys)
        self._named_keys = {key.name.casefold(): key for key in stored.keys}
        self.keyless_caller = Caller("local")
        callers = [
            *(Caller(key.name, bytes.fromhex(key.sha256)) for key in stored.keys),
            *(Caller(f"settings-{number}", _hash_key(key.encode())) for number, key in enumerate(api_keys, 1)),
            *(Caller("admin", _hash_key(key.encode()), is_admin=True) for key in admin_keys),
        ]
        self._callers = {caller.owner: caller for caller in callers}
        for caller in callers:
            caller.usage = stored.usage.get(_get_usage_id(caller), caller.usage)
        self._saved_text = self._serialize()
        self._lock = trio.Lock()

    @property
    def requires_key(self) -> bool:
        """False if any client on this machine may use the models."""
        return self._has_named_keys or self._has_configured_keys

    def find_caller(self, key: bytes) -> Caller | None:
        """Return the holder of `key`. Only digests are compared, so the lookup's timing reveals nothing of a key."""
        return self._callers.get(_hash_key(key))

    def list_keys(self) -> list[KeyEntry]:
        entries = []
        for caller in self._callers.values():
            named = self._named_keys.get(caller.name.casefold())
            entries.append(KeyEntry(caller.name, named.created_at if named else None, caller.usage))
        return sorted(entries, key=lambda entry: (entry.created_at is not None, entry.name.casefold()))

    async def add_key(self, name: str) -> tuple[str, str]:
        """Create a key, and return its name and its secret. Raise ApiError if `name` is invalid or in use."""
        if not _NAME_PATTERN.fullmatch(name := _normalize_name(name)):
            raise make_invalid_error("A key's `name` has 1 to 64 letters, digits, and the signs . _ - and @.", "name")
        async with self._lock:
            if name.casefold() in self._named_keys or _RESERVED_NAME.fullmatch(name.casefold()):
                raise ApiError(409, "key_exists", f"The name {name} is taken. Choose another.", "name")
            if len(self._named_keys) >= MAX_KEYS:
                raise ApiError(409, "too_many_keys", f"There are already {MAX_KEYS:,} keys. Revoke one first.")
            secret = f"sk-lac-{secrets.token_urlsafe(24)}"
            caller = Caller(name, _hash_key(secret.encode()))
            key = _StoredKey(name, caller.owner.hex(), time.time())
            try:
                await self._write_file(self._serialize(key))
            except OSError as error:
                raise self._build_write_error("No key was added", error) from None
            self._has_named_keys, self._named_keys[name.casefold()], self._callers[caller.owner] = True, key, caller
        log.info("Added the key %s.", name)
        return name, secret

    async def revoke_key(self, name: str) -> str:
        """Refuse the key `name` from now on, and cancel its requests. Return its name as it was stored."""
        name = _normalize_name(name)
        async with self._lock:
            if not (key := self._named_keys.pop(name.casefold(), None)):
                if any(caller.name == name.casefold() for caller in self._callers.values()):
                    advice = "Change it in the coordinator's settings or data directory, and restart the coordinator."
                    raise ApiError(409, "key_not_revocable", f"{name} is not a named key. {advice}", "name")
                raise ApiError(404, "no_such_key", f"There is no key called {name[:64]}.", "name")
            self._callers.pop(bytes.fromhex(key.sha256)).revoke()
            log.info("Revoked the key %s.", key.name)
            try:
                await self._write_file(self._serialize())
            except OSError as error:
                raise self._build_write_error(
                    f"{key.name} is revoked, but a restart may bring it back", error
                ) from None
        return key.name

    async def run(self) -> None:
        """Save the usage periodically, and once more when cancelled. This also retries a revocation's failed write."""
        try:
            while True:
                await trio.sleep(USAGE_SAVE_SECONDS)
                await self._save_changes()
        finally:
            with trio.move_on_after(USAGE_SAVE_SECONDS, shield=True):
                await self._save_changes()

    async def _save_changes(self) -> None:
        async with self._lock:
            try:
                if (text := self._serialize()) != self._saved_text:
                    await self._write_file(text)
            except OSError as error:
                log.debug("Cannot write %s: %s.", self._path, error.strerror)

    def _serialize(self, *new_keys: _StoredKey) -> str:
        usage = {_get_usage_id(caller): caller.usage for caller in self._callers.values() if caller.usage.requests}
        keys = [*self._named_keys.values(), *new_keys]
        return msgspec.json.encode(_KeyFile(1, self._has_named_keys or bool(keys), keys, usage)).decode()

    async def _write_file(self, text: str) -> None:
        with trio.CancelScope(shield=True):  # the file and the keys in use must not diverge
            await trio.to_thread.run_sync(write_private_file, self._path, text)
        self._saved_text = text

    def _build_write_error(self, consequence: str, error: OSError) -> ApiError:
        return ApiError(507, "keys_not_saved", f"{consequence}, because {self._path} is unwritable: {error.strerror}.")
