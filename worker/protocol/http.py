"""One HTTP exchange on an existing stream. HTTP client libraries insist on opening their own connections."""

from collections.abc import Sequence

import h11
import trio

from p2p.errors import ClosedError


class HttpExchange:
    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.CLIENT)
        self.status = 0
        self.content_type = ""

    async def send_request(self, path: str, body: bytes | None = None, headers: Sequence[tuple[str, str]] = ()) -> None:
        """Send a GET, or a POST if `body` is given, and wait for the response headers."""
        all_headers = [
            ("host", "localhost"),
            ("connection", "close"),
            ("content-length", str(len(body or b""))),
            *headers,
        ]
        request = h11.Request(method="GET" if body is None else "POST", target=path, headers=all_headers)
        events = (request, h11.Data(body or b""), h11.EndOfMessage())
        await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))
        while not isinstance(response := await self._read_event(), h11.Response):
            pass
        self.status = response.status_code
        self.content_type = dict(response.headers).get(b"content-type", b"").decode("latin-1")

    async def read_chunk(self) -> bytes:
        """Return the next chunk of the body, or b"" at its end. Raise ClosedError if the body is truncated."""
        event = await self._read_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def read_body(self) -> bytes:
        chunks = []
        while chunk := await self.read_chunk():
            chunks.append(chunk)
        return b"".join(chunks)

    async def _read_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(bytes(await self._stream.receive_some()))
        except h11.RemoteProtocolError:
            raise ClosedError("the engine's answer was cut off") from None
        return event
