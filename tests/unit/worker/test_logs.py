"""Secret redaction and size limits of the log buffer."""

import logging

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2p import channel
from p2p.auth.token import Token
from worker.common import logs
from worker.protocol.messages import LogResponse

TOKEN, OTHER_TOKEN = Token("the secret that was given away"), Token("the secret that takes its place")


@pytest.fixture
def logger(monkeypatch):
    monkeypatch.setattr(logs, "_secrets", ())
    monkeypatch.setattr(logs, "_ring_buffer", logs._RingBufferHandler())
    log = logging.Logger("worker.test")
    log.addHandler(logs._ring_buffer)
    return log


def test_log_buffer_redacts_secrets(logger):
    logs.register_secrets(TOKEN.secret, "a")
    logger.info("%s from http://me:pass@proxy/a with %s", TOKEN.secret, OTHER_TOKEN.serialize())
    logger.info("x" * 1490 + TOKEN.secret)
    try:
        raise ValueError(TOKEN.secret)
    except ValueError:
        logger.exception("It failed")
    texts = [line.text for line in logs.get_recent_lines(100)]
    assert texts[0] == "[secret] from http://[secret]@proxy/a with [secret]"
    assert texts[1].endswith("x[secret]") and texts[-1] == "ValueError: [secret]"


@pytest.mark.parametrize("formatter", [logs._TextFormatter(), logs._JsonFormatter()], ids=["text", "json"])
def test_traceback_redacts_secrets(logger, formatter):
    logs.register_secrets(TOKEN.secret)
    error = ValueError(TOKEN.secret)
    record = logging.makeLogRecord({"msg": "It failed", "levelname": "ERROR", "exc_info": (ValueError, error, None)})
    assert "ValueError: [secret]" in formatter.format(record)


@given(st.text(st.characters(exclude_categories=())))
def test_log_line_is_printable(text):
    assert logs._truncate_line(text).isprintable()


def test_full_log_fits_one_message(logger):
    for index in range(logs.MAX_BUFFERED_LINES + 5):
        logger.warning("%d %s", index, "😀" * 3000)
    lines = logs.get_recent_lines(10**6)
    assert len(lines) == logs.MAX_BUFFERED_LINES and lines[0].text.startswith("5 😀") and lines[0].text.endswith("…")
    assert len(msgspec.msgpack.encode(LogResponse(lines))) < channel.MAX_MESSAGE_BYTES
