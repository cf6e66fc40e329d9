"""The identity of a request's sender, which follows the request from authentication to the engine."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import trio

from coordinator.errors import ApiError


class KeyUsage(msgspec.Struct):
    """A key's totals. Field names are public JSON, and are stored in `keys.json`."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    last_used_at: float | None = None

    def add_request(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        self.requests += 1
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.output_tokens += output_tokens
        self.last_used_at = time.time()


@dataclass(eq=False)
class Caller:
    """One key, or all requests that have no valid key."""

    name: str
    owner: bytes = b""
    """The key's SHA-256 digest, or b"" without a key. Queues and cached prefixes are separate for each owner."""
    is_admin: bool = False
    usage: KeyUsage = field(default_factory=KeyUsage)
    _is_revoked: bool = False
    _scopes: set[trio.CancelScope] = field(default_factory=set)

    @property
    def is_restricted(self) -> bool:
        """Whether this is an API key, whose holder may be someone other than the cluster's operator."""
        return bool(self.owner) and not self.is_admin

    def revoke(self) -> None:
        self._is_revoked = True
        for scope in self._scopes:
            scope.cancel()

    @contextlib.contextmanager
    def cancel_on_revocation(self) -> Iterator[None]:
        """Cancel the block, and raise ApiError with status 401, if the key has been revoked or is revoked meanwhile."""
        if not self._is_revoked:
            with trio.CancelScope() as scope:
                self._scopes.add(scope)
                try:
                    yield
                    return
                finally:
                    self._scopes.remove(scope)
        raise ApiError(401, "invalid_api_key", "This API key has been revoked.")
