"""Latency and bandwidth between nodes: measured by link probes, or estimated from heartbeats until then."""

import contextlib
import itertools
import math
from collections.abc import Callable

import trio
from msgspec import structs

from coordinator.planner.inputs import DEFAULT_LINK_STATS
from p2p.auth.admission import PeerInfo
from p2p.channel import Channel
from p2p.network_errors import NETWORK_ERRORS
from p2p.node import Node
from p2p.streams import link_probe
from p2p.streams.link_probe import LinkStats
from worker.protocol.messages import ProbeLinkRequest, ProbeLinkResponse, Service

_PROBED_PEER_COUNT = 6  # probed peers per worker, so that the probe count grows linearly with the cluster
_MEASUREMENT_TTL_SECONDS = 900
_PROBE_TIMEOUT_SECONDS = 30
_MAX_PROBE_WAIT_SECONDS = 3
_SIGNIFICANT_RATIO = 1.5


class LinkMonitor:
    def __init__(
        self, node: Node, list_live_peers: Callable[[], list[PeerInfo]], on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when a measurement differs from the previous value by `_SIGNIFICANT_RATIO` or more."""
        self._on_change = on_change
        self._is_network_idle: Callable[[], bool] = lambda: False
        self._node = node
        self._list_live_peers = list_live_peers
        self.measurements: dict[frozenset[str], LinkStats] = {}
        self._probe_times: dict[frozenset[str], float] = {}
        self._network_signatures: dict[str, object] = {}
        """The addresses and session of each node, as of the last time that its links were scheduled for a probe."""
        self._change_count = 0
        node.stream_manager.path_listeners.append(
            lambda peer, path: self.record_path_change(node.id, peer, LinkStats.from_path(path))
        )

    def get_link_stats(self, first_id: str, second_id: str) -> LinkStats:
        if link := self.measurements.get(frozenset((first_id, second_id))):
            return link
        if self._node.id in (first_id, second_id):
            member = self._node.members.get(second_id if first_id == self._node.id else first_id)
            if member and member.round_trip:
                return LinkStats(member.round_trip, DEFAULT_LINK_STATS.bytes_per_second)
            return DEFAULT_LINK_STATS
        legs = [self.get_link_stats(self._node.id, node_id) for node_id in (first_id, second_id)]
        return LinkStats(max(leg.round_trip for leg in legs), min(leg.bytes_per_second for leg in legs))

    def remove_node(self, node_id: str) -> None:
        for table in (self.measurements, self._probe_times):
            for pair in [pair for pair in table if node_id in pair]:
                del table[pair]

    def record_path_change(self, first_id: str, second_id: str, link: LinkStats) -> None:
        """Record the stats of the path that two nodes have migrated to. They apply until the next link probe."""
        pair = frozenset((first_id, second_id))
        if pair <= {self._node.id, *self._node.members}:
            self._probe_times.pop(pair, None)
            self._change_count += 1
            bandwidth = link.bytes_per_second or self.get_link_stats(first_id, second_id).bytes_per_second
            self._record_measurement(pair, structs.replace(link, bytes_per_second=bandwidth))

    def _expire_changed_networks(self) -> None:
        """Schedule new probes of a node's links if its addresses have changed or its session has been replaced."""
        networks: dict[str, object] = {
            id: (member.peer_info.addresses, member.connection) for id, member in self._node.members.items()
        }
        networks[self._node.id] = self._node.get_peer_info().addresses
        changed_ids = {id for id, network in networks.items() if self._network_signatures.get(id, network) != network}
        if changed_ids:
            self._probe_times = {pair: time for pair, time in self._probe_times.items() if not pair & changed_ids}
        self._network_signatures = networks

    async def wait_for_link_probes(self) -> None:
        """Wait briefly for new links to be probed. Return at once if the network is busy, which prevents probes."""
        with trio.move_on_after(_MAX_PROBE_WAIT_SECONDS):
            while self._is_network_idle() and any(
                frozenset((a.id, b.id)) not in self._probe_times for a, b in self._list_probe_pairs()
            ):
                await trio.sleep(0.02)

    def _list_probe_pairs(self) -> list[tuple[PeerInfo, PeerInfo]]:
        workers = [peer for peer in self._list_live_peers() if peer.id != self._node.id]
        probed_pairs = [
            (a, b) for (i, a), (j, b) in itertools.combinations(enumerate(workers), 2) if j - i <= _PROBED_PEER_COUNT
        ]
        local_peer = self._node.get_peer_info()
        return [(local_peer, worker) for worker in workers] + probed_pairs

    async def run(self, is_network_idle: Callable[[], bool]) -> None:
        """Probe one link at a time, and only while `is_network_idle`, because other traffic distorts the results."""
        self._is_network_idle = is_network_idle
        while True:
            await trio.sleep(0.25)
            self._expire_changed_networks()
            for source, target in self._list_probe_pairs():
                pair = frozenset((source.id, target.id))
                age_seconds = trio.current_time() - self._probe_times.get(pair, -math.inf)
                if is_network_idle() and age_seconds > _MEASUREMENT_TTL_SECONDS:
                    link, change_count = None, self._change_count
                    with contextlib.suppress(*NETWORK_ERRORS), trio.fail_after(_PROBE_TIMEOUT_SECONDS):
                        link = await self._probe_link(source, target)
                    is_valid = is_network_idle() and change_count == self._change_count
                    if is_valid and pair <= {self._node.id, *(peer_info.id for peer_info in self._list_live_peers())}:
                        self._probe_times[pair] = trio.current_time()
                        if link:
                            self._record_measurement(pair, link)

    def _record_measurement(self, pair: frozenset[str], link: LinkStats) -> None:
        previous, self.measurements[pair] = self.get_link_stats(*pair), link
        ratios = (link.round_trip / previous.round_trip, link.bytes_per_second / previous.bytes_per_second)
        if not all(1 / _SIGNIFICANT_RATIO < ratio < _SIGNIFICANT_RATIO for ratio in ratios):
            self._on_change()

    async def _probe_link(self, source: PeerInfo, target: PeerInfo) -> LinkStats:
        if source.id == self._node.id:
            return await link_probe.measure_link(self._node.stream_manager, target)
        request = ProbeLinkRequest(target)
        async with await self._node.stream_manager.open_stream(source, Service.LINK_PROBE, request) as stream:
            return (await Channel(stream).receive(ProbeLinkResponse)).link_stats
