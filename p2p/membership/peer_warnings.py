"""Warnings about peers, such as the reason for a refused join."""

import logging
import time

log = logging.getLogger(__name__)

_MAX_WARNINGS = 64
_EXPIRY_SECONDS = 60


class PeerWarnings:
    """The active warnings by subject. Each is logged once, and expires `_EXPIRY_SECONDS` after it was last added."""

    def __init__(self) -> None:
        self._warnings: dict[str, tuple[str, float]] = {}

    @property
    def active(self) -> dict[str, str]:
        self._warnings = {key: warning for key, warning in self._warnings.items() if warning[1] > time.monotonic()}
        return {subject: text for subject, (text, _) in self._warnings.items()}

    def add(self, subject: str, text: str) -> None:
        active = self.active
        is_new = text not in active.values()
        if subject in active or (is_new and len(active) < _MAX_WARNINGS):
            self._warnings[subject] = text, time.monotonic() + _EXPIRY_SECONDS
            if is_new:
                log.warning("%s", text)

    def clear(self, subject: str) -> None:
        self._warnings.pop(subject, None)
