"""Errors that the API returns to clients."""

from typing import Any, Literal, Self

import msgspec

from worker.common.errors import ClusterError
from worker.protocol.failures import Failure


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(msgspec.Struct):
    """An error in OpenAI's format. The outer `type` makes it valid in Anthropic's format too."""

    type: Literal["error"]
    error: ErrorDetail


class ApiError(ClusterError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def headers(self) -> dict[str, str]:
        return {429: {"retry-after": "1"}, 503: {"retry-after": "2"}, 401: {"www-authenticate": "Bearer"}}.get(
            self.status, {}
        )

    def with_message(self, message: str) -> Self:
        """Return a copy with another message. Several requests may share the original."""
        error = type(self).__new__(type(self), message)
        error.__dict__.update(self.__dict__)
        return error

    def build_body(self) -> dict[str, Any]:
        error_types = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        error_type = "server_error" if self.status >= 500 else error_types.get(self.status, "invalid_request_error")
        detail = ErrorDetail(str(self), error_type, self.param, self.code)
        return dict(msgspec.to_builtins(ErrorResponse("error", detail)))


class DeploymentLostError(ApiError):
    """The error for a request whose deployment has ended or stalled. Another deployment may retry the request."""

    def __init__(self, reason: str, failure: Failure) -> None:
        super().__init__(503, "node_lost", reason)
        self.failure = failure


class ComputeError(ApiError):
    """The error for a request whose engine's device has failed. That engine must be replaced."""


def make_invalid_error(message: str, param: str | None = None, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, message, param)


def make_unsupported_error(param: str, reason: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"`{param}` is not supported: {reason}.", param)
