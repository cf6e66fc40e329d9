"""Pure functions that build upgraded versions of a cluster, so that the planner can predict the gain."""

from dataclasses import replace

from coordinator.planner.inputs import ClusterResources
from p2p.streams.link_probe import LinkStats

_GIGABIT_LINK = LinkStats(round_trip=0.0003, bytes_per_second=117e6)
_CLONE_ID = "another machine"


def with_gigabit_links(resources: ClusterResources) -> ClusterResources:
    """Return a copy of `resources` in which every link is at least as fast as gigabit Ethernet."""

    def get_link(source: str, target: str) -> LinkStats:
        current = resources.get_link(source, target)
        round_trip = min(current.round_trip, _GIGABIT_LINK.round_trip)
        return LinkStats(round_trip, max(current.bytes_per_second, _GIGABIT_LINK.bytes_per_second))

    return replace(resources, get_link=get_link)


def with_cloned_node(resources: ClusterResources, node_id: str) -> ClusterResources:
    """Return a copy of `resources` with a clone of `node_id` that has its own memory and the same links.

    The link between the clone and the original equals the original's best link, or gigabit Ethernet if it has none.
    """
    original = resources.nodes[node_id]
    devices = tuple(replace(device, pool=f"{_CLONE_ID} {device.pool}") for device in original.devices)
    pools = {f"{_CLONE_ID} {device.pool}": resources.pools[device.pool] for device in original.devices}
    links = [resources.get_link(node_id, other_id) for other_id in resources.nodes if other_id != node_id]
    link_to_original = min(links, key=lambda stats: stats.round_trip, default=_GIGABIT_LINK)

    def get_link(*ends: str) -> LinkStats:
        source, target = (node_id if end == _CLONE_ID else end for end in ends)
        return link_to_original if source == target else resources.get_link(source, target)

    nodes = {**resources.nodes, _CLONE_ID: replace(original, id=_CLONE_ID, devices=devices)}
    return replace(resources, nodes=nodes, pools={**resources.pools, **pools}, get_link=get_link)
