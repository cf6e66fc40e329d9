"""Pure functions that compute available memory and disk space from worker statuses and reservations."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import msgspec

from coordinator.planner.inputs import ClusterResources, DeviceResources, NodeResources
from p2p.auth.admission import PeerInfo
from worker.protocol.layout import CPU
from worker.protocol.messages import WorkerStatus

# RAM that is never planned. The system, the RPC proxies and other programs grow, and would cause thrashing.
_MIN_HEADROOM_BYTES, _MAX_HEADROOM_BYTES = 256 << 20, 2 << 30
# The same for a GPU with its own memory, where a desktop or a browser grows, and a process aborts when it is full.
_GPU_HEADROOM_BYTES = 512 << 20
ReservationMap = Mapping[str, Mapping[str, Mapping[str, int]]]
"""Reserved bytes by deployment ID, node ID and device name."""


# members.json stores this struct, so `rename` keeps the names that its fields have in that file.
class NodeView(msgspec.Struct, frozen=True, rename={"peer_info": "card", "worker_status": "advert"}):
    """The coordinator's record of one node."""

    peer_info: PeerInfo
    state: str
    """One of "live", "paused", "draining", "silent" (unresponsive), "left" and "lost"."""
    worker_status: WorkerStatus

    @property
    def id(self) -> str:
        return self.peer_info.id

    @property
    def name(self) -> str:
        return self.peer_info.name


def compute_available_resources(
    nodes: Iterable[NodeView], reservations: ReservationMap, excluded_ids: Collection[str] = ()
) -> ClusterResources:
    """Return the resources available on live nodes, as if the deployments in `excluded_ids` were unloaded.

    A deployment counts from the time it is planned until its workers report it released. The memory that it has
    allocated so far is added back to the free memory, so it counts exactly once at every stage of a load.
    """
    free_bytes: dict[str, int] = {}
    unallocated_bytes: Counter[str] = Counter()
    headroom_bytes: defaultdict[str, int] = defaultdict(lambda: _GPU_HEADROOM_BYTES)
    node_resources = {}
    for node in nodes:
        status = node.worker_status
        reserved = {id: Counter(nodes.get(node.id, {})) for id, nodes in reservations.items()}
        for reservation in status.reservations:
            reserved.setdefault(reservation.deployment, Counter())
            reserved[reservation.deployment] |= Counter(reservation.bytes)
        device_resources = []
        for device in status.devices:
            reserved_bytes = sum(sizes[device.name] for id, sizes in reserved.items() if id not in excluded_ids)
            available_bytes, speed = max(0, device.limit_bytes - reserved_bytes), device.bytes_per_second
            device_resources.append(
                DeviceResources(
                    device.name,
                    available_bytes,
                    speed,
                    device.pool,
                    multiplies_per_second=device.products_per_second,
                    overhead_bytes=device.overhead_bytes,
                    host_overhead_bytes=device.host_overhead_bytes,
                )
            )
            if node.state != "silent":
                # An integrated GPU may reach more of the pool than the CPU, whose `limit_bytes` excludes the rest.
                pool_bytes = max(other.free_bytes for other in status.devices if other.pool == device.pool)
                free_bytes[device.pool] = min(free_bytes.get(device.pool, pool_bytes), pool_bytes)
                unallocated_bytes[device.pool] += reserved_bytes - device.used_bytes
                if device.name == CPU:
                    headroom = _MIN_HEADROOM_BYTES + device.total_bytes // 50
                    headroom_bytes[device.pool] = min(_MAX_HEADROOM_BYTES, headroom)
        if node.state == "live":
            # An excluded deployment's weights can be evicted from the disk, and are most of its memory.
            disk_bytes = status.available_disk_bytes + sum(
                sum(reservation.bytes.values())
                for reservation in status.reservations
                if reservation.deployment in excluded_ids
            )
            node_resources[node.id] = NodeResources(
                node.id,
                node.name,
                tuple(device_resources),
                status.backends,
                status.can_head,
                status.cached,
                disk_bytes,
            )
    pools = {pool: max(0, size - unallocated_bytes[pool] - headroom_bytes[pool]) for pool, size in free_bytes.items()}
    return ClusterResources({id: _limit_to_pools(resources, pools) for id, resources in node_resources.items()}, pools)


def _limit_to_pools(node_resources: NodeResources, pools: Mapping[str, int]) -> NodeResources:
    return replace(
        node_resources,
        devices=tuple(
            replace(device, available_bytes=min(device.available_bytes, pools[device.pool]))
            for device in node_resources.devices
        ),
    )
