"""The planner for a speech or image model, which runs unsplit on the fastest device with the memory and backend."""

from collections import Counter
from collections.abc import Sequence

from coordinator.models.model import MediaModel
from coordinator.planner import node_selection
from coordinator.planner.calibration import Measurements
from coordinator.planner.device_constraints import DeviceConstraints
from coordinator.planner.inputs import ClusterResources, DeviceResources, NodeResources
from coordinator.planner.load_time import predict_transfer_seconds
from coordinator.planner.plan import NO_SIZE_LIMITS, CandidatePlan, NoFitError, Plan, SizeLimits, compute_overcommit
from coordinator.planning.model_planner import find_exhausted_devices
from worker.common.units import format_size
from worker.protocol import backends
from worker.protocol.failures import Failure
from worker.protocol.layout import CPU, ContextConfig, Layout
from worker.protocol.messages import MediaEngineSpec
from worker.storage.chunk_server import ChunkServer

_EXTERNAL_BACKEND = backends.BuiltinBackend("media", (), uses_gpu=True, base_bytes=512 << 20)
_HOST_BYTES = 1 << 30  # the RAM of a process that computes on a GPU
_NOMINAL_BYTES = 1e11  # media jobs have no token time, so devices are compared on reading this many bytes


class MediaPlanner:
    has_fixed_shares = False

    def __init__(self, model: MediaModel) -> None:
        self._model = model
        self._backend = backends.BUILTIN_BACKENDS.get(model.config.backend, _EXTERNAL_BACKEND)
        self.previous_nodes: Sequence[str] = ()
        self._device_constraints = DeviceConstraints()

    async def profile_model(self) -> None:
        """Do nothing: the memory estimate comes from the file sizes."""

    def _estimate_memory(self, device: DeviceResources) -> dict[str, int]:
        """Return the bytes needed by device name."""
        size = self._estimate_model_bytes(device.name)
        return {CPU: size} if device.name == CPU else {CPU: _HOST_BYTES, device.name: size + device.overhead_bytes}

    def _estimate_model_bytes(self, device: str) -> int:
        """Return the model's bytes on `device`. A CPU computes in 32 bits, which may double the file size."""
        return self._model.config.memory or self._backend.base_bytes + self._model.size * (2 if device == CPU else 1)

    def _list_eligible_devices(self, resources: ClusterResources) -> list[tuple[NodeResources, DeviceResources]]:
        kinds = (CPU, "CUDA", "MTL") if self._backend.uses_gpu else (CPU,)
        eligible = [node for node in resources.nodes.values() if self._model.config.backend in node.backends]
        return [(node, device) for node in eligible for device in node.devices if device.name.startswith(kinds)]

    async def find_candidate(
        self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS
    ) -> CandidatePlan | None:
        model, selected = self._model, node_selection.select_nodes(resources, self._model.config.nodes)
        resources, candidates = self._device_constraints.apply_memory_limits(selected), []
        for node, device in self._list_eligible_devices(resources):
            is_cached = node.id == resources.local_node_id or model.weights_key in node.cached_layers
            assigned, missing = Counter({node.id: model.size}), Counter({node.id: model.size * (not is_cached)})
            memory = {node.id: self._estimate_memory(device)}
            if missing.total() <= node.disk_available_bytes and not compute_overcommit(memory, resources):
                layout, seconds = Layout(node.id, (), device.name), _NOMINAL_BYTES / device.bytes_per_second
                load_seconds = predict_transfer_seconds(resources, assigned, missing)
                candidates.append(
                    CandidatePlan(layout, ContextConfig(0), seconds, load_seconds, estimated_memory=memory)
                )
        speedups = dict.fromkeys((resources.local_node_id, *self.previous_nodes), 1.1)  # these nodes have the files
        return min(candidates, key=lambda plan: plan.decode_seconds / speedups.get(plan.layout.head, 1), default=None)

    async def create_plan(self, resources: ClusterResources, limits: SizeLimits = NO_SIZE_LIMITS) -> Plan:
        with node_selection.use_selected_nodes(resources, self._model.config.nodes, self._model.name) as selected:
            return await self._build_plan(selected)

    async def _build_plan(self, resources: ClusterResources) -> Plan:
        name, backend = self._model.name, self._model.config.backend
        if candidate := await self.find_candidate(resources):
            return Plan(**vars(candidate), memory=candidate.estimated_memory, compute_seconds={})
        if not (devices := self._list_eligible_devices(resources)):
            hint = backends.format_install_hint(backend)
            raise NoFitError(f"{name} needs the {backend} backend, and no live worker has it. {hint}")
        required_size = format_size(self._estimate_model_bytes(CPU))
        max_size = format_size(max(device.available_bytes for _, device in devices))
        message = f"{name} needs {required_size} on one device; the most on a worker with {backend} is {max_size}."
        notes = self._device_constraints.describe_restrictions(resources, ContextConfig(0))
        raise NoFitError(" ".join([message, *notes]))

    def record_out_of_memory(self, plan: Plan, failure: Failure) -> None:
        self._device_constraints = self._device_constraints.with_out_of_memory(find_exhausted_devices(plan, failure))

    def record_failure(self, plan: Plan) -> None:
        """Do nothing: a media plan has no optional features."""

    def calibrate_plan(self, plan: Plan, resources: ClusterResources, measurements: Measurements) -> Plan:
        return plan  # a media backend reports no timings

    def clear_failures(self) -> None:
        self._device_constraints = DeviceConstraints()

    def get_load_bytes(self, plan: Plan, node: str, *, is_remote: bool) -> int:
        return self._model.size if is_remote else 0

    async def build_engine_spec(self, plan: Plan, chunk_server: ChunkServer) -> MediaEngineSpec:
        model, config = self._model, self._model.config
        files = [
            await chunk_server.register_file(file, name)
            for (name, _), (file,) in zip(model.files, model.file_groups, strict=True)
        ]
        options = {"PipelineType": config.pipeline_type, "SchedulerType": config.scheduler_type}
        options |= {"CFGScale": config.cfg_scale, "Options": list(config.options)}  # type: ignore[dict-item]
        set_options = {name: value for name, value in options.items() if value}
        return MediaEngineSpec(config.backend, model.entry_path, tuple(files), set_options, model.weights_key)
