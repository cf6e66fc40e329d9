"""Turns a candidate into a plan: the devices confirm that they support its graphs, and llama.cpp measures its memory.

An RPC device reports support for every operation, and a backend that gets an unsupported one may abort or compute wrong
results. So each GPU is queried with the exact graphs that the engine will build, before any weights are sent.
"""

import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import trio
from msgspec.structs import replace

from coordinator.planner import cost_model
from coordinator.planner.device_constraints import DeviceConstraints, UnsupportedOperation
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.layout_memory import add_overheads, count_processes
from coordinator.planner.packing import DeviceKey
from coordinator.planner.plan import (
    MIN_CHECKPOINTS,
    CandidatePlan,
    Plan,
    PlanConstraints,
    compute_overcommit,
    find_candidate,
)
from coordinator.planner.refusal import build_no_fit_error
from coordinator.planning.dry_run_estimator import DryRunEstimator
from worker.common.errors import ClusterError
from worker.engines.llama.speculative_flags import get_local_server_device
from worker.protocol.layout import CPU, ContextConfig, Layout
from worker.protocol.queries import GraphOperation, SupportQuery, SupportResult

QueryDevice = Callable[[str, SupportQuery], Awaitable[list[SupportResult]]]
"""A function that sends a query to the node with the given ID. It raises ClusterError if there is no response."""

_MAX_MEMORY_CHECKS = 6
_CHECKPOINT_MARGIN = 1.25  # for checkpoints that the engine has dropped and the shard has not freed yet
_MAX_RPC_STRIDE = 1 << 32  # llama.cpp's RPC sends strides in 32 bits


@dataclass
class _SupportReport:
    """The combined results of querying every device of a candidate."""

    unsupported: list[UnsupportedOperation] = field(default_factory=list)
    unresponsive: list[UnsupportedOperation] = field(default_factory=list)
    """Devices that did not respond. They are excluded from this plan only."""
    supports_rows: bool = True
    """Whether every shard supports attention over listed rows of the KV cache."""
    scratch_bytes: Counter[DeviceKey] = field(default_factory=Counter)
    """The scratch space of one engine on each device, with the candidate's own attention."""
    rows_scratch_bytes: Counter[DeviceKey] = field(default_factory=Counter)
    """The same with attention over rows."""
    draft_error: str | None = None
    """Why the MTP layers cannot run in the head's local RPC server, which has no CPU to fall back to."""


class PlanValidator:
    """Creates validated plans for one model, and accumulates the device constraints that it finds."""

    def __init__(self, estimator: DryRunEstimator, query_device: QueryDevice) -> None:
        self._estimator = estimator
        self._attentions = estimator.attention_kinds
        self._query_device = query_device
        self.device_constraints = DeviceConstraints()

    def extend_constraints(self, constraints: PlanConstraints) -> PlanConstraints:
        """Add the device constraints. Allow slower attention kinds only once some operation is unsupported."""
        attentions = self._attentions if self.device_constraints.unsupported else constraints.attentions
        return dataclasses.replace(constraints, attentions=attentions, device_constraints=self.device_constraints)

    async def create_plan(self, resources: ClusterResources, constraints: PlanConstraints) -> Plan:
        """Search and validate, repeating without each unsupported device and without each overcommitted amount."""
        estimator, reduced, overcommit_count = self._estimator, resources, 0
        unresponsive: list[UnsupportedOperation] = []
        while True:
            limits = self.device_constraints.with_unsupported(unresponsive)
            current = dataclasses.replace(self.extend_constraints(constraints), device_constraints=limits)
            candidate = await trio.to_thread.run_sync(find_candidate, estimator.get_requirements, reduced, current)
            if candidate is None or overcommit_count == _MAX_MEMORY_CHECKS:
                raise build_no_fit_error(estimator.model.name, estimator.get_requirements, resources, current)
            report = await self._check_devices(candidate, constraints)
            if report.unsupported or report.unresponsive:
                for attention in self._attentions:
                    await estimator.measure_samples(attention)
                self.device_constraints = self.device_constraints.with_unsupported(report.unsupported)
                unresponsive += report.unresponsive
                continue
            if report.draft_error:
                raise ClusterError(report.draft_error)
            usable = limits.restrict_resources(resources, candidate.context_config)
            plan = await self._measure_plan(candidate, report, usable, limits)
            if not (excess := compute_overcommit(plan.memory, usable)):
                return self._reserve_checkpoints(plan, usable)
            reduction = Counter({key: size << overcommit_count for key, size in excess.items()})
            reduced = _limit_below_estimate(reduced, candidate.estimated_memory, reduction)
            overcommit_count += 1

    async def _measure_plan(
        self, candidate: CandidatePlan, report: _SupportReport, resources: ClusterResources, limits: DeviceConstraints
    ) -> Plan:
        """Return `candidate` as a plan, with the best attention that is affordable and its measured memory."""
        estimator, layout, config = self._estimator, candidate.layout, candidate.context_config
        compute_seconds = cost_model.predict_compute_seconds(estimator.get_requirements(config), resources, layout)
        memory = None
        if report.supports_rows:
            # For attention over rows, Metal allocates a copy of one layer's whole KV cache for each slot. That gains
            # only speed, so like spare slots it may take half of the memory that is left: it must fit twice.
            rows_config, scratch_bytes = replace(config, attention="rows"), report.rows_scratch_bytes
            doubled_bytes = scratch_bytes + (scratch_bytes - report.scratch_bytes)
            if doubled_bytes == scratch_bytes or not compute_overcommit(
                await self._measure_memory(layout, rows_config, doubled_bytes, resources), resources
            ):
                config, memory = rows_config, await self._measure_memory(layout, rows_config, scratch_bytes, resources)
        return Plan(
            **vars(dataclasses.replace(candidate, context_config=config)),
            memory=memory or await self._measure_memory(layout, config, report.scratch_bytes, resources),
            compute_seconds=compute_seconds,
            notes=tuple(limits.describe_restrictions(resources, config)),
            has_sliding_window=estimator.graph_profile.sliding_window > 0,
            is_recurrent=estimator.graph_profile.is_recurrent,
        )

    async def _measure_memory(
        self, layout: Layout, config: ContextConfig, scratch_bytes: Counter[DeviceKey], resources: ClusterResources
    ) -> dict[str, dict[str, int]]:
        """Return the bytes that `layout` needs by node ID and device name. Each engine has `scratch_bytes`."""
        sizes = await self._estimator.measure_layout(layout, config)
        sizes.update({device: size * config.engine_count for device, size in scratch_bytes.items()})
        process_counts = count_processes(layout, config.engine_count)
        if name := get_local_server_device(layout, self._estimator.engine_options):
            process_counts[layout.head, name] += config.engine_count
        return add_overheads(sizes, process_counts, resources)

    def _reserve_checkpoints(self, plan: Plan, resources: ClusterResources) -> Plan:
        """Return `plan` with RAM reserved on each shard for its part of the checkpoints.

        Checkpoints that do not fit a shard would cross the network to the head, so the count is lowered until they fit
        in half of each shard's remaining RAM.
        """
        layout, config = plan.layout, plan.context_config
        sizes = {node: self._estimator.estimate_checkpoint_bytes(layout, config, node) for node in layout.shards}
        sizes = {
            node: int(size * _CHECKPOINT_MARGIN) for node, size in sizes.items() if size and config.checkpoint_count
        }
        pools = Counter(resources.get_device(node, CPU).pool for node in sizes)
        used = Counter[str]()
        for node, devices in plan.memory.items():
            for name, size in devices.items():
                used[resources.get_device(node, name).pool] += size
        free = {}
        for node in sizes:
            cpu = resources.get_device(node, CPU)
            in_pool = (resources.pools[cpu.pool] - used[cpu.pool]) // pools[cpu.pool]
            free[node] = max(0, min(cpu.available_bytes - plan.memory[node].get(CPU, 0), in_pool))
        max_count = min((free[node] // 2 // size for node, size in sizes.items()), default=config.checkpoint_count)
        count = min(config.checkpoint_count, max(MIN_CHECKPOINTS, max_count))
        budgets = {node: min(count * size, free[node]) for node, size in sizes.items()}
        memory = {id: dict(Counter(usage) + Counter({CPU: budgets.get(id, 0)})) for id, usage in plan.memory.items()}
        config = replace(config, checkpoint_count=count)
        return dataclasses.replace(plan, context_config=config, memory=memory, checkpoint_budgets=budgets)

    async def _check_devices(self, candidate: CandidatePlan, constraints: PlanConstraints) -> _SupportReport:
        layout, config = candidate.layout, candidate.context_config.per_engine
        report = _SupportReport(supports_rows=config.attention != "plain")
        configs = [config, replace(config, attention="rows")] if report.supports_rows else [config]
        graphs = [profile.graph_profile.operations for profile in await self._estimator.get_exact_profiles(configs)]

        async def check_device(device: DeviceKey) -> None:
            as_shard = device[0] in layout.rpc_nodes
            try:
                results = await self._query_support(device, graphs, as_shard=as_shard)
                if _is_unsupported(results[0], as_shard=as_shard):
                    report.unsupported += await self._find_unsupported(
                        device, config, results[0], constraints, as_shard=as_shard
                    )
            except ClusterError as error:
                reason = f"it could not say what it can run: {error}"
                report.unresponsive += [UnsupportedOperation(device, plain, 0, reason, True) for plain in (False, True)]
                return
            has_local_server = device == (layout.head, get_local_server_device(layout, self._estimator.engine_options))
            if has_local_server and results[0].unsupported_operation:
                report.draft_error = f"the head's {device[1]} cannot run {results[0].unsupported_operation}"
            if as_shard or has_local_server:  # the engine queries its local GPUs itself
                report.supports_rows &= not results[-1].unsupported_operation
            report.scratch_bytes[device] = results[0].scratch_bytes
            report.rows_scratch_bytes[device] = max(result.scratch_bytes for result in results)

        async with trio.open_nursery() as nursery:
            for device in dict.fromkeys(layout.engine_devices):
                nursery.start_soon(check_device, device)
        return report

    async def _query_support(
        self, device: DeviceKey, graphs: list[tuple[GraphOperation, ...]], *, as_shard: bool
    ) -> list[SupportResult]:
        node, name = device
        query = SupportQuery(name, tuple(graphs))
        results = [SupportResult()] * len(graphs) if name == CPU else await self._query_device(node, query)
        return list(map(_apply_rpc_limits, results, graphs, strict=True)) if as_shard else results

    async def _find_unsupported(
        self,
        device: DeviceKey,
        config: ContextConfig,
        result: SupportResult,
        constraints: PlanConstraints,
        *,
        as_shard: bool,
    ) -> list[UnsupportedOperation]:
        """Return the records for a `device` that rejected `config` with `result`.

        The cause may be only the cache size or only flash attention, so the minimal configurations are queried too.
        """
        minimal = [constraints.get_minimal_config(attention) for attention in self._attentions]
        graphs = [profile.graph_profile.operations for profile in await self._estimator.get_exact_profiles(minimal)]
        results = await self._query_support(device, graphs, as_shard=as_shard)
        return [
            UnsupportedOperation(
                device,
                queried.attention == "plain",
                queried.kv_cache_tokens,
                f"it cannot run {support.unsupported_operation}",
                support.is_pinned,
            )
            for queried, support in zip([*minimal, config], [*results, result], strict=True)
            if support.unsupported_operation
        ]


def _is_unsupported(result: SupportResult, *, as_shard: bool) -> bool:
    return result.unsupported_operation is not None and (as_shard or result.is_pinned)


def _apply_rpc_limits(result: SupportResult, graph: tuple[GraphOperation, ...]) -> SupportResult:
    if not result.unsupported_operation and (oversized := next(filter(_exceeds_rpc_stride, graph), None)):
        return replace(result, unsupported_operation=f"{oversized.label}, which is too large for RPC")
    return result


def _exceeds_rpc_stride(operation: GraphOperation) -> bool:
    """Return whether a stride overflows RPC's 32 bits.

    The last stride of a weight tensor is never used, but the kernels check every stride of a result.
    """
    operands = filter(None, operation.sources)
    strides = (
        stride for operand in operands for size, stride in zip(operand.sizes, operand.strides, strict=True) if size > 1
    )
    return max(*operation.result.strides, *strides) >= _MAX_RPC_STRIDE


def _limit_below_estimate(
    resources: ClusterResources, estimated_memory: Mapping[str, dict[str, int]], reduction: Counter[object]
) -> ClusterResources:
    """Limit each device and pool in `reduction` to that many bytes less than the search has assumed for it.

    Subtracting from the available bytes instead would give the same candidate again, if it had memory to spare.
    """
    estimated = Counter[object]()
    for node, devices in estimated_memory.items():
        for name, size in devices.items():
            estimated.update({(node, name): size, resources.get_device(node, name).pool: size})

    def limit_size(key: object, size: int) -> int:
        return max(0, min(size, estimated[key]) - reduction[key]) if key in reduction else size

    pools = {pool: limit_size(pool, size) for pool, size in resources.pools.items()}
    return dataclasses.replace(resources, pools=pools).map_devices(
        lambda node, device: device.with_available_bytes(limit_size((node, device.name), device.available_bytes))
    )
