"""The interface of a model's planner, and its implementation for llama.cpp, which also builds the engine's spec."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Protocol

import trio

from coordinator.models.config import rope
from coordinator.models.effective_settings import resolve_settings
from coordinator.models.gguf.metadata import ModelMetadata
from coordinator.models.model import FileParts, Model
from coordinator.planner import cost_model, load_time, node_selection
from coordinator.planner import plan as planning
from coordinator.planner.calibration import Calibration, Measurements, fit_calibration
from coordinator.planner.device_constraints import DeviceConstraints
from coordinator.planner.inputs import ClusterResources
from coordinator.planner.plan import NO_SIZE_LIMITS, CandidatePlan, Plan, PlanConstraints, SizeLimits
from coordinator.planning import snapshot_config
from coordinator.planning.dry_run_estimator import DryRunEstimator
from coordinator.planning.plan_validator import PlanValidator, QueryDevice
from coordinator.settings import CoordinatorSettings
from rpc.protocol.wire import SMALL_SET_BYTES
from worker.common.errors import ClusterError
from worker.protocol.failures import Failure
from worker.protocol.layout import CPU, EngineOptions
from worker.protocol.messages import LlamaEngineSpec, MediaEngineSpec, ModelFile
from worker.storage.chunk_server import ChunkServer

log = logging.getLogger(__name__)


class ModelPlanner(Protocol):
    """The interface through which the scheduler plans and starts any kind of model."""

    previous_nodes: Sequence[str]
    """The node IDs of the model's last deployment, head first."""
    has_fixed_shares: bool
    """Whether the user has set `tensor_split`."""

    async def profile_model(self) -> None:
        """Measure the model's requirements. This must be called before any other method."""

    async def find_candidate(
        self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS
    ) -> CandidatePlan | None:
        """Return an unvalidated plan without querying any device, or None if the model does not fit."""

    async def create_plan(self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS) -> Plan:
        """Return a validated plan. Raise NoFitError, with the required and available sizes, if there is none."""

    def record_out_of_memory(self, plan: Plan, failure: Failure) -> None:
        """Make later plans assign less memory to the devices that ran out of it in `failure`."""

    def record_failure(self, plan: Plan) -> None:
        """Make later plans omit the optional features of `plan`, in case one of them caused the failure."""

    def calibrate_plan(self, plan: Plan, resources: ClusterResources, measurements: Measurements) -> Plan:
        """Correct later predictions with the `measurements` of `plan`, and return it with its own times corrected."""

    def clear_failures(self) -> None:
        """Discard all recorded failures and device constraints."""

    async def build_engine_spec(self, plan: Plan, chunk_server: ChunkServer) -> LlamaEngineSpec | MediaEngineSpec: ...

    def get_load_bytes(self, plan: Plan, node: str, *, is_remote: bool) -> int:
        """Return the bytes that `node` must receive before the model is ready. `is_remote`: it lacks the files."""


def find_exhausted_devices(plan: Plan, failure: Failure) -> dict[tuple[str, str], int]:
    """Return the planned bytes of the device that `failure` names. If it names none, assume the node's GPUs."""
    planned = plan.memory.get(failure.node, {})
    names = [name for name in planned if name == failure.device] or [name for name in planned if name != CPU]
    return {(failure.node, name): planned[name] for name in names or planned}


def build_engine_options(model: Model, settings: CoordinatorSettings) -> EngineOptions:
    config = model.config
    task: Literal["generate", "embed", "rerank"] = "generate"
    if model.is_embedding:
        task = "rerank" if model.is_reranker else "embed"
    # The engine gives no embedding of a whole text without pooling. The YAML's own flag comes later, and so wins.
    pooling = [("--pooling", "mean")] if task == "embed" and not model.metadata.is_embedding else []
    return EngineOptions(
        task=task,
        flash_attention=config.flash_attention,
        cache_types=config.cache_types,
        chat_template=config.chat_template,
        use_ngrams=not (settings.no_speculation or model.is_embedding),
        speculative_config=model.speculative_config,
        arguments=(*pooling, *config.engine_args, *rope.get_context_overrides(config, model.metadata)),
    )


class LlamaPlanner:
    """The `ModelPlanner` for a GGUF model."""

    def __init__(self, model: Model, settings: CoordinatorSettings, runtime: Path, query_device: QueryDevice) -> None:
        self._model = model
        self._settings = settings
        self._effective = resolve_settings(model, settings)
        self.memory_estimator = DryRunEstimator(runtime, model, build_engine_options(model, settings))
        self._validator = PlanValidator(self.memory_estimator, query_device)
        self._tensor_split_failed = self._engines_failed = False
        self.calibration = Calibration()
        self.requested_slots = self._effective.parallel
        self.previous_nodes: Sequence[str] = ()
        self.has_fixed_shares = bool(self._effective.tensor_split)

    def _build_constraints(self, limits: SizeLimits) -> PlanConstraints:
        constraints = self.memory_estimator.build_constraints(self._effective, self._model.max_context)
        if constraints.split_mode == "auto" and self._tensor_split_failed:
            constraints = replace(constraints, split_mode="layer")
        return replace(
            constraints, previous_nodes=self.previous_nodes, size_limits=limits, allows_engines=not self._engines_failed
        )

    async def profile_model(self) -> None:
        await self.memory_estimator.measure_samples(self.memory_estimator.attention_kinds[0])

    async def _profile_tensor_split(self, resources: ClusterResources) -> None:
        """Profile how the model's tensors are sliced, unless no tensor split could be chosen on `resources`."""
        mode = self._effective.split_mode
        if mode == "layer" or (mode == "auto" and (self.has_fixed_shares or len(resources.pools) < 2)):
            return
        reason = "it is an embedding model" if self._model.is_embedding else None
        if "flash" not in self.memory_estimator.attention_kinds:
            reason = "flash_attention is off"
        if self._model.adapters:
            reason = "llama.cpp cannot slice a LoRA"
        if not reason:
            await self.memory_estimator.measure_slicing()
        if (reason := reason or self.memory_estimator.slicing_profiler.unsupported_reason) and mode == "tensor":
            name = self._model.name
            raise ClusterError(f"{name} can have no tensor split, because {reason}. Set split_mode to auto.")

    async def find_candidate(
        self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS
    ) -> CandidatePlan | None:
        resources = self.calibration.scale_speeds(node_selection.select_nodes(resources, self._model.config.nodes))
        await self._profile_tensor_split(resources)
        constraints = self._validator.extend_constraints(self._build_constraints(limits))
        return await trio.to_thread.run_sync(
            planning.find_candidate, self.memory_estimator.get_requirements, resources, constraints
        )

    async def create_plan(self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS) -> Plan:
        with node_selection.use_selected_nodes(resources, self._model.config.nodes, self._model.name) as selected:
            await self._profile_tensor_split(selected)
            return await self._validator.create_plan(
                self.calibration.scale_speeds(selected), self._build_constraints(limits)
            )

    def calibrate_plan(self, plan: Plan, resources: ClusterResources, measurements: Measurements) -> Plan:
        requirements, layout = self.memory_estimator.get_requirements(plan.context_config), plan.layout
        self.calibration = fit_calibration(self.calibration, requirements, resources, layout, measurements)
        inputs = requirements, self.calibration.scale_speeds(resources), layout
        return replace(
            plan,
            decode_seconds=cost_model.predict_decode_seconds(*inputs),
            prefill_seconds=cost_model.predict_prefill_seconds(*inputs),
            compute_seconds=cost_model.predict_compute_seconds(*inputs),
        )

    def record_failure(self, plan: Plan) -> None:
        self._tensor_split_failed |= bool(plan.layout.shares)
        self._engines_failed |= plan.context_config.engine_count > 1

    def record_out_of_memory(self, plan: Plan, failure: Failure) -> None:
        exhausted = find_exhausted_devices(plan, failure)
        self._validator.device_constraints = self._validator.device_constraints.with_out_of_memory(exhausted)

    def clear_failures(self) -> None:
        self._validator.device_constraints = DeviceConstraints()
        self._tensor_split_failed = self._engines_failed = False

    def get_load_bytes(self, plan: Plan, node: str, *, is_remote: bool) -> int:
        layout, size = plan.layout, 0
        if node == layout.head and (is_remote or layout.shards):  # even with the files, it builds a sparse copy
            size = sum(file.size for files in self._model.file_groups for file in files)
            size -= sum(self._model.metadata.tensor_locations[name][2] for name in self._find_shard_tensors(plan))
        if node in layout.rpc_nodes:
            requirements = self.memory_estimator.get_requirements(plan.context_config)
            weights = load_time.sum_weights_by_node(requirements, layout)
            size += weights[node] - requirements.head_file_bytes * (node == layout.head)
        return size

    async def build_engine_spec(self, plan: Plan, chunk_server: ChunkServer) -> LlamaEngineSpec:
        model, estimator, register_file = self._model, self.memory_estimator, chunk_server.register_file

        async def register_parts(files: FileParts, metadata: ModelMetadata) -> tuple[ModelFile, ...]:
            parts = zip(files, metadata.parts, strict=True)
            return tuple([await register_file(file, path.name) for file, path in parts])

        draft = await register_parts(model.file_groups[1], model.draft) if model.draft else ()
        projector = await register_file(model.file_groups[-1][0], model.mmproj.name) if model.mmproj else None
        # The engine's flag separates its paths with commas and colons.
        names = (re.sub('[,:"]', "_", adapter.path.name) for adapter in model.adapters)
        adapters = [await register_file(file, name) for file, name in zip(model.adapter_files, names, strict=True)]
        if (requested := self._effective.context_size or 0) > (context_size := plan.context_config.context_size):
            log.warning("%s gets a context of %d, its longest, and not %d.", model.name, context_size, requested)
        if (requested := self.requested_slots or 0) > (slots := plan.context_config.slot_count):
            log.warning(
                "With its draft, %s can run only %d requests at once, and not %d.", model.name, slots, requested
            )
        # Sending a small tensor is cheaper than sending a reference to it, so the head holds all small tensors.
        locations = model.metadata.tensor_locations
        locations = {name: location for name, location in locations.items() if location[2] > SMALL_SET_BYTES}
        partitions = await estimator.get_partitions(plan.layout, plan.context_config)
        for name in [name for name, partition in partitions.items() if partition.is_partial]:
            locations.pop(name, None)
        engine_count = plan.context_config.engine_count
        return LlamaEngineSpec(
            parts=await register_parts(model.file_groups[0], model.metadata),
            tensor_locations=locations if plan.layout.shards else {},
            tied_output=model.metadata.tied_output,
            context_config=plan.context_config.per_engine,
            engine_options=estimator.engine_options,
            draft=draft,
            projector=projector,
            trailing_layers=estimator.graph_profile.trailing_layers,
            embeddings_on_disk=estimator.embeddings_on_disk,
            forwarding=not self._settings.no_forwarding,
            token_bytes=self._sum_head_read_bytes(plan) + sum(part.size for part in draft),
            shard_tensors=tuple(name for name in self._find_shard_tensors(plan) if name in locations),
            weights_key=model.weights_key,
            slices={name: sliced.slices for name, sliced in partitions.items() if sliced.slices and name in locations},
            state_tensors=snapshot_config.select_checkpoint_tensors(
                estimator.graph_profile.cache_tensors, plan, partitions
            ),
            checkpoint_capacity={node: size // engine_count for node, size in plan.checkpoint_budgets.items()},
            engine_count=engine_count,
            adapters=tuple((file, adapter.scale) for file, adapter in zip(adapters, model.adapters, strict=True)),
            snapshot_config=estimator.build_snapshot_config(plan, partitions),
        )

    def _find_shard_tensors(self, plan: Plan) -> tuple[str, ...]:
        """Return the names of the large tensors that, according to the dry run, belong to layers on shards."""
        layers = {layer for node in plan.layout.rpc_nodes for layer in plan.layout.get_layers(node)}
        tensor_layers, locations = (
            self.memory_estimator.graph_profile.layer_tensors,
            self._model.metadata.tensor_locations,
        )
        return tuple(
            name
            for name, (_, _, size) in locations.items()
            if size > SMALL_SET_BYTES and tensor_layers.get(name) in layers
        )

    def _sum_head_read_bytes(self, plan: Plan) -> int:
        """Return the bytes that the engine's own process reads to decode one token."""
        requirements = self.memory_estimator.get_requirements(plan.context_config)
        # The head's layers come first.
        end = sum(stage.layer_count for stage in plan.layout.stages if stage.node not in plan.layout.rpc_nodes)
        return requirements.output_bytes + requirements.sum_read_bytes(0, end) + sum(requirements.cache_bytes[:end])
