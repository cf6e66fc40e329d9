"""Authenticates requests by API key, and checks the Host and Origin headers of requests that have no key."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from coordinator.errors import ApiError
from coordinator.key_store import KeyStore
from p2p.address import Address

ADMIN_PREFIX = "/api/admin"
"""Every route under this path needs the admin key."""
_PUBLIC_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json")


def make_error_response(error: ApiError) -> Response:
    return JSONResponse(error.build_body(), error.status, error.headers)


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return Address(name, 0).is_loopback or name.endswith(".localhost")


class AuthMiddleware:
    """Rejects unauthorized requests. Sets `caller`, and `trusted` (may use the models), in the request's state."""

    def __init__(self, app: ASGIApp, keys: KeyStore, origins: Sequence[str]) -> None:
        self._app = app
        self._keys = keys
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers, path = Headers(scope=scope), scope["path"]
            client_key = (headers.get("x-api-key") or headers.get("authorization", "").partition(" ")[2]).strip()
            key_holder = self._keys.find_caller(client_key.encode("latin-1"))
            caller, is_trusted = (
                key_holder or self._keys.keyless_caller,
                bool(key_holder) or not self._keys.requires_key,
            )
            scope.setdefault("state", {}).update(caller=caller, trusted=is_trusted)
            error = None if key_holder else self._check_keyless_request(path, headers)
            if not error and not caller.is_admin and f"{path}/".startswith(f"{ADMIN_PREFIX}/"):
                advice = "It is in the file `admin-key` in the coordinator's data directory."
                error = ApiError(403, "admin_key_required", f"This needs the admin key, not an API key. {advice}")
            if error:
                return await make_error_response(error)(scope, receive, send)
        await self._app(scope, receive, send)

    def _check_keyless_request(self, path: str, headers: Headers) -> ApiError | None:
        """Return the error for a request without a valid key, or None if the request is allowed.

        A web page cannot guess a key, so a request with a valid key skips these Host and Origin checks.
        """
        host, origin = headers.get("host", ""), headers.get("origin")
        is_public = path in _PUBLIC_PATHS or path.startswith("/static/")
        if self._keys.requires_key:
            advice = "Give the API key, as `Authorization: Bearer KEY`."
            return None if is_public else ApiError(401, "invalid_api_key", advice)
        if not _is_loopback(host):  # with DNS rebinding, any hostname can resolve to this server
            return ApiError(403, "forbidden_host", "With no API key, only localhost may be the Host. Set --api-key.")
        # A GET from another site's image or script tag has no Origin.
        is_cross_origin = (
            origin.partition("://")[2] != host
            if origin
            else headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_public
        )
        if is_cross_origin and origin not in self._origins and "*" not in self._origins:
            advice = "Set --api-key and give the page that key, or see --cors."
            return ApiError(403, "forbidden_origin", f"Pages on other origins may not call this API. {advice}")
        return None
