from hypothesis import given
from hypothesis import strategies as st

from coordinator.serving import sse

EVENTS = [
    sse.ServerSentEvent(b"", {"text": "é\u2028\n\ndata: [DONE]"}),
    sse.ServerSentEvent(b"error", {"message": "event: a"}),
]
STREAM = sse.KEEP_ALIVE + EVENTS[0].encode() + sse.KEEP_ALIVE + EVENTS[1].encode() + sse.DONE


@given(st.sets(st.integers(1, len(STREAM) - 1)))
def test_parsing_ignores_chunk_boundaries(cuts):
    ends = sorted(cuts)
    chunks = [STREAM[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    assert list(sse.iter_payloads(chunks)) == [event.data for event in EVENTS]


async def test_only_complete_events_are_yielded():
    remaining = iter(STREAM + b'data: {"text": "cut"}\n')

    class ByteByByte:
        async def read_chunk(self):
            return next((bytes([byte]) for byte in remaining), b"")

    assert [event async for event in sse.iter_events(ByteByByte())] == EVENTS
