"""Keeps the daemon's most recent log messages, which the API reports as events."""

import logging
from collections import deque

from coordinator.management.cluster_responses import LogEntry
from worker.common.logs import redact_secrets


class EventLogHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.recent_events: deque[LogEntry] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        text = redact_secrets(record.getMessage())
        self.recent_events.append(LogEntry(record.created, record.levelname.lower(), text))
