"""The network paths to one peer, and path selection. This module does no I/O."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from p2p.address import Address

Route = Literal["local", "direct", "libp2p", "relayed"]
"""In order: within the process, TLS dialled by either end, a libp2p stream, or relayed by the coordinator."""

FAILOVER_RESPONSE_COUNT = 3
"""The number of responses on another path, with none on the selected path, that triggers a failover."""
_TYPICAL_MESSAGE_BYTES = 64 << 10
_MIN_GAIN_FACTOR = 1.5
_MIN_GAIN_SECONDS = 0.0002


class PathTarget(NamedTuple):
    """A connection method and the address that it uses."""

    method: Literal["dial", "callback", "libp2p", "relayed"]
    address: Address | None = None
    """The peer's address for "dial", and this node's for "callback"."""

    @property
    def route(self) -> Route:
        return "direct" if self.method == "dial" or self.method == "callback" else self.method


@dataclass(eq=False)
class NetworkPath:
    """The probe results for one target.

    `round_trip` and `bytes_per_second` are the best values ever measured. Recent values would include the queueing
    delay of this node's own traffic, and so would make a model load oscillate between two paths.
    """

    target: PathTarget
    endpoints: Hashable = None
    """A key that is equal for two connections on the same network."""
    is_up: bool | None = None
    """None until a probe has first succeeded or failed."""
    failure_count: int = 0
    round_trip: float = math.inf
    bytes_per_second: float = 0
    needs_measurement: bool = True
    lead_count: int = 0
    """The number of probe responses on this path since the last response on the selected path."""

    @property
    def cost(self) -> float:
        """The seconds for a typical request and its response, or infinity until that is known."""
        return self.round_trip + _TYPICAL_MESSAGE_BYTES / self.bytes_per_second if self.bytes_per_second else math.inf


def _is_clearly_better(candidate: NetworkPath, selected: NetworkPath) -> bool:
    if candidate.target.route != "direct" or selected.target.route != "direct":
        return candidate.target.route == "direct"
    if candidate.endpoints == selected.endpoints or selected.cost == math.inf:
        return False
    return candidate.cost * _MIN_GAIN_FACTOR < selected.cost and candidate.cost + _MIN_GAIN_SECONDS < selected.cost


def select_path(selected: NetworkPath, responder: NetworkPath, paths: Collection[NetworkPath]) -> NetworkPath:
    """Return the path that streams should use after a probe response on `responder`.

    A failure is detected by comparison with other paths and not by a timeout, so a frozen or busy node causes no
    migration.
    """
    if responder is selected:
        return selected
    if responder.lead_count >= FAILOVER_RESPONSE_COUNT:
        working = [path for path in paths if path.lead_count >= FAILOVER_RESPONSE_COUNT - 1]
        return min(working, key=lambda path: (path.target.route != "direct", path.cost, path.round_trip))
    return responder if _is_clearly_better(responder, selected) else selected
