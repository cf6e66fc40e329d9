"""Models of real sizes, and planners for them that run the real search with no dry run."""

from dataclasses import dataclass, replace

import trio
import trio.testing

from coordinator.planner import search
from coordinator.planner.inputs import ModelRequirements
from coordinator.planner.plan import NO_SIZE_LIMITS, CandidatePlan, NoFitError, Plan, PlanConstraints, find_candidate
from tests.support.simulated_clusters import GIB, GPT_OSS_120B, LLAMA_70B, MIB, get_overhead_bytes
from worker.protocol.layout import CPU, ContextConfig


def scale_requirements(requirements, key, factor):
    sizes = {
        name: getattr(requirements, name)
        for name in ("weight_bytes", "expert_bytes", "dense_read_bytes", "expert_read_bytes")
    }
    return replace(
        requirements,
        weights_key=key,
        **{name: tuple(int(n * factor) for n in values) for name, values in sizes.items()},
    )


MODELS = {
    "70B": scale_requirements(LLAMA_70B, "70B", 1),
    "120B": scale_requirements(GPT_OSS_120B, "120B", 1),
    "405B": scale_requirements(LLAMA_70B, "405B", 5.8),
    "700B": scale_requirements(GPT_OSS_120B, "700B", 6.3),
}


def compute_memory(requirements, layout):
    """Return the bytes that `layout` needs by node and device, computed independently of the planner."""
    memory = {}

    def add_allocation(node, device, size):
        devices = memory.setdefault(node, {})
        devices[device] = devices.get(device, get_overhead_bytes(device)) + size

    add_allocation(layout.head, CPU, requirements.host_bytes)
    add_allocation(layout.head, layout.output_device, requirements.output_bytes + requirements.output_extra_bytes)
    for stage in layout.stages:
        experts = sum(requirements.expert_bytes[stage.first_layer :][: stage.experts_in_ram])
        weights = sum(requirements.weight_bytes[stage.first_layer :][: stage.layer_count])
        cache = sum(requirements.cache_bytes[stage.first_layer :][: stage.layer_count])
        add_allocation(stage.node, stage.device, weights - experts + cache + requirements.compute_bytes)
        if stage.experts_in_ram:
            add_allocation(stage.node, CPU, experts)
    return memory


@dataclass(frozen=True)
class SimulatedModel:
    """A model whose context and slots the real planner chooses. `cache_gib` is the KV cache of 32,768 tokens."""

    weights_gib: float
    cache_gib: float
    is_generative: bool = True
    context_size: int | None = None
    parallel: int | None = None


class FakeModelPlanner:
    has_fixed_shares = _is_profiled = False

    def __init__(self, cluster, requirements):
        self.previous_nodes, self._cluster, self._requirements, self._cache = (), cluster, requirements, {}

    async def profile_model(self):
        if not self._is_profiled:
            await trio.sleep(self._cluster.random.uniform(0.1, 1))
        self._is_profiled = True

    async def find_candidate(self, resources, limits=NO_SIZE_LIMITS):
        nodes = resources.nodes.values()
        key = (
            tuple(self.previous_nodes),
            *(
                (node.id, node.available_bytes, node.cached_layers.get(self._requirements.weights_key))
                for node in nodes
            ),
        )
        if key not in self._cache:
            self._cache[key] = search.find_layer_split(self._requirements, resources, self.previous_nodes)
        candidate = self._cache[key]
        return candidate and CandidatePlan(
            candidate.layout,
            ContextConfig(32768, 2),
            candidate.decode_seconds,
            candidate.load_seconds,
            estimated_memory=compute_memory(self._requirements, candidate.layout),
        )

    def get_requirements(self, config):
        return self._requirements

    async def create_plan(self, resources, limits=NO_SIZE_LIMITS):
        if (candidate := await self.find_candidate(resources, limits)) is None:
            raise NoFitError("It does not fit.")
        await trio.sleep(self._cluster.random.uniform(0.1, 1))
        memory = compute_memory(self.get_requirements(candidate.context_config), candidate.layout)
        return Plan(**vars(candidate), memory=memory, compute_seconds={})

    def record_failure(self, plan):
        pass

    def clear_failures(self):
        pass


class SizedModelPlanner(FakeModelPlanner):
    """A planner for a `SimulatedModel`, which has 20 equal layers."""

    def __init__(self, cluster, name, model):
        weights, empty = (int(model.weights_gib * GIB / 20),) * 20, (0,) * 20
        sizes = weights, empty, weights, empty, empty, 64 * MIB, MIB, MIB, 64 * MIB
        super().__init__(cluster, ModelRequirements(*sizes, 16384, tuple(range(21)), weights_key=name))
        self._model = model

    def get_requirements(self, config):
        if config not in self._cache:
            layer_bytes = int(self._model.cache_gib * GIB * config.kv_cache_tokens / 32768 / 20)
            self._cache[config] = replace(self._requirements, cache_bytes=(layer_bytes,) * 20)
        return self._cache[config]

    async def find_candidate(self, resources, limits=NO_SIZE_LIMITS):
        context_size = self._model.context_size or (None if self._model.is_generative else 2048)
        constraints = PlanConstraints(
            131072, context_size, self._model.parallel, previous_nodes=self.previous_nodes, size_limits=limits
        )
        return find_candidate(self.get_requirements, resources, constraints)
