"""Limits of particular devices for one model, found by validation and by failed loads. Later plans respect them."""

from dataclasses import dataclass, field, replace

from coordinator.planner.inputs import ClusterResources, DeviceResources
from coordinator.planner.packing import DeviceKey
from worker.common.units import format_size
from worker.protocol.layout import ContextConfig

_OOM_SHRINK_FACTOR = 0.9


@dataclass(frozen=True)
class UnsupportedOperation:
    """A record that `device` cannot run the model's graphs with a KV cache of `min_tokens` or more.

    It applies to plain attention or to flash attention, according to `plain_attention`.
    """

    device: DeviceKey
    plain_attention: bool
    min_tokens: int
    reason: str
    applies_on_head: bool

    def applies_to(self, config: ContextConfig) -> bool:
        return (
            self.plain_attention == (config.attention == "plain")
            and config.per_engine.kv_cache_tokens >= self.min_tokens
        )


@dataclass(frozen=True)
class DeviceConstraints:
    unsupported: tuple[UnsupportedOperation, ...] = ()
    memory_limits: dict[DeviceKey, int] = field(default_factory=dict)
    """The maximum bytes to plan on each device that has run out of memory."""

    def with_unsupported(self, unsupported: list[UnsupportedOperation]) -> DeviceConstraints:
        return replace(self, unsupported=tuple(dict.fromkeys([*self.unsupported, *unsupported])))

    def with_out_of_memory(self, planned: dict[DeviceKey, int]) -> DeviceConstraints:
        """Return a copy with lower limits for devices that reported `planned` bytes free but failed to allocate."""
        limits = {key: int(size * _OOM_SHRINK_FACTOR) for key, size in planned.items()}
        return replace(self, memory_limits=self.memory_limits | limits)

    def apply_memory_limits(self, resources: ClusterResources) -> ClusterResources:
        def limit_memory(node_id: str, device: DeviceResources) -> DeviceResources:
            limit = self.memory_limits.get((node_id, device.name), device.available_bytes)
            return device.with_available_bytes(min(device.available_bytes, limit))

        return resources.map_devices(limit_memory) if self.memory_limits else resources

    def restrict_resources(self, resources: ClusterResources, config: ContextConfig) -> ClusterResources:
        """Return `resources` without the devices and memory that are unusable with `config`."""
        unsupported = [operation for operation in self.unsupported if operation.applies_to(config)]

        def restrict_device(node_id: str, device: DeviceResources) -> DeviceResources:
            matching = [operation for operation in unsupported if operation.device == (node_id, device.name)]
            size = 0 if any(operation.applies_on_head for operation in matching) else device.available_bytes
            return replace(device, available_bytes=size, head_only=bool(matching))

        return self.apply_memory_limits(resources.map_devices(restrict_device) if unsupported else resources)

    def describe_restrictions(self, resources: ClusterResources, config: ContextConfig) -> list[str]:
        """Return one sentence for each device of a live node that is excluded or has a memory limit."""
        notes: dict[DeviceKey, str] = {}
        for key, limit in self.memory_limits.items():
            notes[key] = f"ran out of memory, so it gets at most {format_size(limit)}"
        for operation in self.unsupported:
            if operation.applies_to(config):
                exclusion = "is left out" if operation.applies_on_head else "is left out unless its node is the head"
                notes[operation.device] = f"{exclusion}, because {operation.reason}"
        nodes = resources.nodes
        return [f"{device} on {nodes[id].name} {note}." for (id, device), note in notes.items() if id in nodes]
