"""Handling of two coordinators with one token. A worker would lose its loaded models at each switch between them."""

from p2p.auth.admission import PeerInfo
from p2p.membership.peer_warnings import PeerWarnings
from p2p.sanitization import escape_unprintable

AFFINITY_TIMEOUT_SECONDS = 120
"""The time that a worker waits for a lost coordinator before it joins another. It should exceed a reboot."""


class CoordinatorAffinity:
    """The coordinator that a worker belongs to, and when that coordinator was lost."""

    def __init__(self) -> None:
        self._coordinator: PeerInfo | None = None
        self._lost_at: float | None = None

    def set_coordinator(self, coordinator: PeerInfo, lost_at: float | None) -> None:
        self._coordinator, self._lost_at = coordinator, lost_at

    def find_conflict(self, candidate: PeerInfo, now: float) -> PeerInfo | None:
        """Return the worker's current coordinator if that prevents joining `candidate`, or else None."""
        current = self._coordinator
        has_expired = self._lost_at is not None and now - self._lost_at > AFFINITY_TIMEOUT_SECONDS
        if current is None or current.id == candidate.id or has_expired:
            return None
        # A new identity at the old address is a replacement, such as a container that has lost its data directory.
        return None if candidate.addresses[:1] == current.addresses[:1] else current


def warn_duplicate_coordinator(
    peer_warnings: PeerWarnings, current: PeerInfo, duplicate: PeerInfo, *, is_worker: bool = False
) -> None:
    names = " and ".join(f"{peer.name} at {next(iter(peer.addresses), 'no address')}" for peer in (current, duplicate))
    effect = f"This worker stays with {current.name}" if is_worker else "Each worker serves only one of them"
    text = f"Two coordinators have the same token: {names}. {effect}. Stop one, or give it another token."
    subject = f"duplicate {duplicate.id}"
    # The first text is kept, because workers may report different addresses for the same coordinator.
    peer_warnings.add(subject, peer_warnings.active.get(subject, escape_unprintable(text)))
