"""Simulated clusters, and model requirements that match real large models."""

from coordinator.planner.inputs import (
    ClusterResources,
    DeviceResources,
    ModelRequirements,
    NodeResources,
    SlicingProfile,
)
from p2p.streams.link_probe import LinkStats
from worker.protocol.layout import CPU, CPU_OVERHEAD_BYTES
from worker.protocol.queries import SupportQuery, SupportResult

MIB, GIB = 1 << 20, 1 << 30
_Q4_K, _Q6_K, _Q8_0, _MXFP4 = 144 / 256, 210 / 256, 34 / 32, 17 / 32  # bytes per weight


def _compute_llama_layer_bytes(is_high_precision: bool) -> int:
    """Return the size of a layer of width 8192, with 8 KV heads and a feed-forward width of 28672.

    Q4_K_M stores half of the layers at a higher precision.
    """
    return int(
        8192 * ((2 * 8192 + 1024 + 2 * 28672) * _Q4_K + (1024 + 28672) * (_Q6_K if is_high_precision else _Q4_K))
    )


_LLAMA_ATTENTION = int(80 * 8192 * (2 * 8192 + 2 * 1024) * _Q4_K)
_LLAMA_LAYERS = tuple(_compute_llama_layer_bytes(n < 10 or n >= 70 or n % 3 == 0) for n in range(80))
LLAMA_70B = ModelRequirements(
    weight_bytes=_LLAMA_LAYERS,
    expert_bytes=(0,) * 80,
    dense_read_bytes=_LLAMA_LAYERS,
    expert_read_bytes=(0,) * 80,
    cache_bytes=(16 * MIB,) * 80,
    compute_bytes=300 * MIB,
    output_bytes=int(128256 * 8192 * _Q6_K),
    output_extra_bytes=64 * MIB,
    host_bytes=int(128256 * 8192 * _Q4_K) + 128 * MIB,
    activation_bytes=4 * 8192,
    split_points=tuple(range(81)),
    multiply_count=80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672),
    slicing=SlicingProfile(
        read_groups=((8, _LLAMA_ATTENTION), (16, sum(_LLAMA_LAYERS) - _LLAMA_ATTENTION)),
        max_ranks=8,
        mirrored_weight_bytes=5 * MIB,
        mirrored_cache_fraction=0,
        allreduce_count=160,
        max_allreduce_bytes=512 * 4 * 8192,
        splits_output=True,
        logits_bytes=4 * 128256,
    ),
)

_EXPERTS = int(128 * 3 * 2880 * 2880 * _MXFP4)
_ATTENTION = int(2880 * (2 * 4096 + 2 * 512) * _Q8_0)
GPT_OSS_120B = ModelRequirements(
    weight_bytes=(_EXPERTS + _ATTENTION,) * 36,
    expert_bytes=(_EXPERTS,) * 36,
    dense_read_bytes=(_ATTENTION,) * 36,
    expert_read_bytes=(_EXPERTS * 4 // 128,) * 36,
    cache_bytes=(8 * MIB,) * 36,
    compute_bytes=400 * MIB,
    output_bytes=int(201088 * 2880 * _Q8_0),
    output_extra_bytes=64 * MIB,
    host_bytes=int(201088 * 2880 * _Q8_0) + 128 * MIB,
    activation_bytes=4 * 2880,
    split_points=tuple(range(37)),
    multiply_count=36 * 2880 * (2 * 4096 + 2 * 512 + 4 * 3 * 2880),
    slicing=SlicingProfile(
        read_groups=((8, 36 * _ATTENTION), (16, 36 * _EXPERTS * 4 // 128)),
        max_ranks=8,
        mirrored_weight_bytes=54 * MIB,
        mirrored_cache_fraction=0,
        allreduce_count=72,
        max_allreduce_bytes=4 * 512 * 4 * 2880,
        splits_output=True,
        logits_bytes=4 * 201088,
    ),
)


def get_overhead_bytes(device_name: str) -> int:
    """Return the overhead of a process on a device of `make_node`."""
    return CPU_OVERHEAD_BYTES if device_name == CPU else 600 * MIB


def make_node(name: str, ram: float, *gpus: tuple[float, float], ram_speed: float = 50) -> NodeResources:
    """Return a node with `ram` GiB of RAM. Each GPU is a pair of a size in GiB and a speed in GB/s."""
    devices = [(CPU, ram, ram_speed), *((f"CUDA{index}", *gpu) for index, gpu in enumerate(gpus))]
    return NodeResources(
        name,
        name,
        tuple(
            DeviceResources(
                device_name,
                int(size * GIB),
                speed * 1e9,
                f"{name}/{device_name}",
                multiplies_per_second=speed * (8e9 if device_name == CPU else 80e9),
                overhead_bytes=get_overhead_bytes(device_name),
            )
            for device_name, size, speed in devices
        ),
    )


def make_cluster(*nodes: NodeResources, round_trip: float = 0.001) -> ClusterResources:
    """Return a cluster whose first node has the model's files."""
    pools, link = (
        {device.pool: device.available_bytes for node in nodes for device in node.devices},
        LinkStats(round_trip, 1e8),
    )
    return ClusterResources({node.id: node for node in nodes}, pools, lambda *_: link, nodes[0].id, nodes[0].id)


async def reject_flash_attention(_node_id: str, query: SupportQuery) -> list[SupportResult]:
    """Answer a support query like a GPU that supports every operation except flash attention."""
    operations = [[op for op in graph if op.label.startswith("FLASH_ATTN_EXT")] for graph in query.graphs]
    return [SupportResult(rejected[0].label, True) if rejected else SupportResult() for rejected in operations]
