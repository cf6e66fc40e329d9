"""The response of /api/requests, which the `requests` command also uses. Field names are public JSON."""

from typing import Literal

from msgspec import Struct

RequestPhase = Literal["queued", "loading", "prefill", "decode", "done"]
"""`loading` is a wait in the queue of a model that is loading."""


class RequestEntry(Struct):
    id: int
    key: str
    """The name of the request's key."""
    model: str
    phase: RequestPhase
    outcome: str | None
    """`ok`, `cancelled` or an error's code, once the request has ended."""
    started_at: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    queue_seconds: float
    prefill_seconds: float
    """This includes the restore of a cached prefix, and all the time of an embedding, speech or image request."""
    decode_seconds: float
    prefilled_tokens: int | None = None
    """The prompt tokens that are cached or computed. It and the next field are set only during the prefill."""
    predicted_seconds_left: float | None = None


class RequestList(Struct):
    running: list[RequestEntry]
    recent: list[RequestEntry]
