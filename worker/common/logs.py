"""Logging as text or JSON, with secrets redacted. Recent lines are buffered for `localai-coordinator logs`."""

import json
import logging
import os
import re
from collections import deque
from typing import Any, NamedTuple

from p2p.sanitization import escape_unprintable
from worker.common.errors import ClusterError

_PACKAGE_LOGGERS = ("coordinator", "p2p", "rpc", "worker")
MAX_BUFFERED_LINES = 2000
_MAX_LINE_BYTES = 1500  # with this limit, all buffered lines fit in one message between nodes
_MIN_SECRET_LENGTH = 8  # redacting shorter strings would garble ordinary words
_SECRET_PATTERN = re.compile(r"(?:lac1_|sk-lac-)[\w-]{16,}|\bhf_\w{20,}|(?<=://)[^/\s@]+(?=@)")
_REDACTED = "[secret]"
_secrets: tuple[str, ...] = ()


class LogLine(NamedTuple):
    time: float
    level: str
    text: str


def register_secrets(*secrets: str) -> None:
    """Redact `secrets` from all later log output. A child's output or a client's text may contain one."""
    global _secrets
    known = {*_secrets, *(secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH)}
    _secrets = tuple(sorted(known, key=len, reverse=True))


def redact_secrets(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, _REDACTED)
    return _SECRET_PATTERN.sub(_REDACTED, text)


def _truncate_line(text: str) -> str:
    data = escape_unprintable(text[: _MAX_LINE_BYTES + 1]).encode()
    return data[:_MAX_LINE_BYTES].decode(errors="ignore") + "…" * (len(data) > _MAX_LINE_BYTES)


class _RingBufferHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[LogLine] = deque(maxlen=MAX_BUFFERED_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        trace = logging.Formatter().formatException(record.exc_info).splitlines() if record.exc_info else []
        for text in (record.getMessage(), *trace):
            self.lines.append(LogLine(record.created, record.levelname.lower(), _truncate_line(redact_secrets(text))))


_ring_buffer = _RingBufferHandler()


def get_recent_lines(count: int) -> list[LogLine]:
    """Return the last `count` log lines of this process, oldest first."""
    return list(_ring_buffer.lines)[-count:] if count > 0 else []


class _RedactingFormatter(logging.Formatter):
    def formatException(self, exc_info: Any) -> str:
        return redact_secrets(super().formatException(exc_info))


class _TextFormatter(_RedactingFormatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        text = escape_unprintable(redact_secrets(record.message))
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{text}"


class _JsonFormatter(_RedactingFormatter):
    def format(self, record: logging.LogRecord) -> str:
        message = redact_secrets(record.getMessage())
        entry = {"time": record.created, "level": record.levelname.lower(), "message": message}
        return json.dumps(entry | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def configure_logging(level: str, *, as_json: bool) -> None:
    level = level.strip().upper()
    if level not in ("DEBUG", "INFO", "WARNING", "ERROR"):
        raise ClusterError(f"--log-level: {level.lower()!r} is not one of debug, info, warning and error.")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    handler.setLevel(level)
    # Library records are dropped, because libraries log errors that this project catches and reports itself.
    handler.addFilter(lambda record: record.name.partition(".")[0] in _PACKAGE_LOGGERS)
    logging.basicConfig(handlers=[handler], level=logging.CRITICAL, force=True)
    for name in _PACKAGE_LOGGERS:
        logging.getLogger(name).setLevel(min(logging.INFO, handler.level))
    add_handler(_ring_buffer)
    register_secrets(os.environ.get("HF_TOKEN", "").strip())


def add_handler(handler: logging.Handler) -> None:
    for name in _PACKAGE_LOGGERS:
        logging.getLogger(name).addHandler(handler)
