"""Pure functions that choose a model's context size and slot counts, and search for a layout at each choice."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from coordinator.planner import engines
from coordinator.planner.device_constraints import DeviceConstraints
from coordinator.planner.inputs import ClusterResources, ModelRequirements
from coordinator.planner.layout_memory import estimate_memory
from coordinator.planner.packing import MAX_DEVICES
from coordinator.planner.search import ScoredLayout
from coordinator.planner.split_selection import select_split
from coordinator.settings import SplitMode
from worker.common.errors import ClusterError
from worker.protocol.layout import ContextConfig, Layout
from worker.protocol.queries import AttentionKind

CONTEXT_SIZES = (32768, 16384, 8192, 4096)
"""The default context size, and those that it may shrink to."""
DEFAULT_SLOTS = 4
MAX_SLOWDOWN = 1.05
_TOTAL_SLOT_COUNTS = (16, 8, 4, 2)
MIN_CHECKPOINTS, _MAX_CHECKPOINTS = 3, 8  # the engine creates up to three for each prompt
_PLAIN_ATTENTION_PENALTY = 1.25  # candidates are compared on decode time, but plain attention loses most in prefill


LayoutSearch = Callable[
    [ModelRequirements, ClusterResources, SplitMode, Sequence[float], Sequence[str]], ScoredLayout | None
]
"""The signature of `select_split` and `estimate_placement`."""


class NoFitError(ClusterError):
    """The live nodes cannot hold the model."""


@dataclass(frozen=True)
class SizeLimits:
    """The scheduler's limits for a model that shares memory. They apply to values that the user has not set."""

    min_context: int = 0
    max_context: int = CONTEXT_SIZES[0]
    allows_spare_slots: bool = True
    """Whether the plan may have more slots and checkpoints than the minimum."""
    ignores_context_size: bool = False
    ignores_slot_count: bool = False
    """With `ignores_context_size`, whether the user's value may shrink too. Such a plan only serves as advice."""


NO_SIZE_LIMITS = SizeLimits()


@dataclass(frozen=True)
class PlanConstraints:
    """The values that the user and the model fix. The planner chooses those that are None."""

    max_context: int
    context_size: int | None = None
    slot_count: int | None = None
    max_slots: int = DEFAULT_SLOTS
    """The upper limit of the slot count when `slot_count` is None."""
    shares: tuple[float, ...] = ()
    needs_checkpoints: bool = False
    """Whether the model has recurrent or sliding-window layers, which cannot roll back to an arbitrary token."""
    is_generative: bool = False
    runs_short_requests_in_idle_slots: bool = False
    attentions: tuple[AttentionKind, ...] = ("flash",)
    allows_engines: bool = True
    """Whether a deployment may have more than one engine."""
    previous_nodes: Sequence[str] = ()
    device_constraints: DeviceConstraints = field(default_factory=DeviceConstraints)
    split_mode: SplitMode = "auto"
    size_limits: SizeLimits = NO_SIZE_LIMITS

    @property
    def context_sizes(self) -> list[int]:
        """The context sizes to try, longest first."""
        preferred = min(self.context_size or CONTEXT_SIZES[0], self.max_context)
        preferred = preferred if preferred > 0 else self.max_context  # -1 requests the maximum
        limits = self.size_limits
        fallbacks = () if self.context_size and not limits.ignores_context_size else CONTEXT_SIZES
        sizes = [preferred, *(size for size in fallbacks if limits.min_context <= size < preferred)]
        return [size for size in sizes if size <= limits.max_context] or sizes[-1:]

    def get_minimal_config(self, attention: AttentionKind) -> ContextConfig:
        """Return the configuration that needs the least memory with `attention`."""
        checkpoints = MIN_CHECKPOINTS if self.needs_checkpoints else 0
        slot_count = 1 if self.size_limits.ignores_slot_count else self.slot_count or 1
        return ContextConfig(self.context_sizes[-1], slot_count, attention=attention, checkpoint_count=checkpoints)


@dataclass(frozen=True)
class CandidatePlan:
    """A layout and a context configuration with their predicted times, before validation."""

    layout: Layout
    context_config: ContextConfig
    decode_seconds: float
    """The time to decode one token."""
    load_seconds: float
    prefill_seconds: float = field(default=0, kw_only=True)
    """The prefill time per prompt token."""
    uses_extra_nodes: bool = field(default=False, kw_only=True)
    """Whether the layout uses more nodes than its memory requires, to gain speed."""
    estimated_memory: Mapping[str, dict[str, int]] = field(default_factory=dict, kw_only=True)
    """The bytes that the search has assumed, by node ID and device name."""

    def get_required_memory(self) -> Mapping[str, dict[str, int]]:
        """Return the bytes that must be free, by node ID and device name, for the planner to produce this plan."""
        return self.estimated_memory


@dataclass(frozen=True)
class Plan(CandidatePlan):
    """A candidate that llama.cpp's dry run and the devices have validated."""

    memory: Mapping[str, dict[str, int]]
    """The bytes to reserve, by node ID and device name."""
    compute_seconds: Mapping[str, float]
    notes: tuple[str, ...] = ()
    """Messages for the user that explain why a device or a draft is not used."""
    checkpoint_budgets: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each shard's RAM that are reserved for checkpoints."""
    has_sliding_window: bool = False
    is_recurrent: bool = False

    def get_required_memory(self) -> Mapping[str, dict[str, int]]:
        """Return the larger of the estimated and the measured bytes, since a plan must pass both checks."""
        estimated = self.estimated_memory
        return {id: dict(Counter(sizes) | Counter(estimated.get(id, {}))) for id, sizes in self.memory.items()}


def find_candidate(
    get_requirements: Callable[[ContextConfig], ModelRequirements],
    resources: ClusterResources,
    constraints: PlanConstraints,
    find_layout: LayoutSearch = select_split,
) -> CandidatePlan | None:
    """Return the best candidate that fits `resources`, or None if the minimal configuration does not fit.

    The minimal configuration is upgraded in this order: context size, slots, idle slots, checkpoints, short requests
    and engines. An upgrade is kept only if decoding stays within `MAX_SLOWDOWN` of the minimal configuration.
    """

    def try_config(config: ContextConfig) -> CandidatePlan | None:
        if config.attention == "plain" and constraints.split_mode == "tensor":
            return None  # llama.cpp's tensor split needs flash attention
        usable = constraints.device_constraints.restrict_resources(resources, config)
        mode = "layer" if config.attention == "plain" or config.engine_count > 1 else constraints.split_mode
        requirements = get_requirements(config)
        if (choice := find_layout(requirements, usable, mode, constraints.shares, constraints.previous_nodes)) is None:
            return None
        memory = estimate_memory(requirements, usable, choice.layout)
        return CandidatePlan(context_config=config, estimated_memory=memory, **vars(choice))

    def compute_score(candidate: CandidatePlan) -> float:
        is_plain = candidate.context_config.attention == "plain"
        return candidate.decode_seconds * (_PLAIN_ATTENTION_PENALTY if is_plain else 1)

    baselines = filter(None, map(try_config, map(constraints.get_minimal_config, constraints.attentions)))
    if (baseline := min(baselines, key=compute_score, default=None)) is None:
        return None
    ring_bytes = resources.sum_available_bytes([baseline.layout.head, *baseline.layout.shards])

    def try_upgrades(
        current: CandidatePlan, field_name: str, values: Iterable[int], *, leaves_memory: bool = True
    ) -> CandidatePlan:
        """Return the candidate for the first of `values` that fits and is fast enough, or else `current`."""
        current_bytes = get_requirements(current.context_config).min_bytes
        for value in values:
            config = replace(current.context_config, **{field_name: value})
            added_bytes = get_requirements(config).min_bytes - current_bytes
            if leaves_memory and added_bytes > (ring_bytes - current_bytes) / 2:
                continue  # leave memory for other models
            if (upgraded := try_config(config)) and upgraded.decode_seconds <= baseline.decode_seconds * MAX_SLOWDOWN:
                return upgraded
        return current

    best = try_upgrades(baseline, "context_size", constraints.context_sizes[:-1], leaves_memory=False)
    if not constraints.size_limits.allows_spare_slots:
        return best
    if constraints.slot_count is None:
        best = try_upgrades(best, "slot_count", dict.fromkeys((constraints.max_slots, 2)))
    if constraints.is_generative:
        active = best.context_config.slot_count
        best = try_upgrades(best, "idle_slot_count", [total - active for total in _TOTAL_SLOT_COUNTS if total > active])
    if best.context_config.checkpoint_count:
        best = try_upgrades(best, "checkpoint_count", [_MAX_CHECKPOINTS])
    if not constraints.is_generative:
        return best
    if constraints.slot_count is None and constraints.runs_short_requests_in_idle_slots:
        best = try_upgrades(best, "max_requests", [best.context_config.sequence_count])

    def list_engine_counts(candidate: CandidatePlan) -> list[int]:
        config = replace(candidate.context_config, engine_count=1)
        return list(
            engines.rank_engine_counts(get_requirements(config), resources, candidate.layout, config.slot_count)
        )

    for engine_count in list_engine_counts(best) if constraints.allows_engines else ():
        upgraded = try_upgrades(best, "engine_count", [engine_count], leaves_memory=False)
        layout = replace(upgraded.layout, has_head_shard=True)
        if (
            upgraded is not best
            and engine_count in list_engine_counts(upgraded)
            and len(layout.engine_devices) <= MAX_DEVICES
        ):
            best = dataclasses.replace(upgraded, layout=layout)
            break
    return best


def compute_overcommit(memory: Mapping[str, dict[str, int]], resources: ClusterResources) -> Counter[object]:
    """Return the bytes by which `memory` exceeds each device, keyed by (node ID, name), and each pool."""
    excess: Counter[object] = Counter({pool: -available_bytes for pool, available_bytes in resources.pools.items()})
    for node, devices in memory.items():
        for name, size in devices.items():
            device = resources.get_device(node, name)
            excess[node, name] = size - device.available_bytes
            excess[device.pool] += size
    return +excess
