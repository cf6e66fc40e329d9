"""A running plan: the control stream to its head, and its engine requests. The scheduler starts and stops it."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

import trio

from coordinator.cluster.nodes import Cluster
from coordinator.deployments import step_breakdown
from coordinator.deployments.engine_streams import EngineStreams
from coordinator.deployments.request_tracker import RequestTracker
from coordinator.deployments.timings import TimingWindows
from coordinator.errors import ApiError, ComputeError, DeploymentLostError
from coordinator.models.model import AnyModel
from coordinator.planner.plan import Plan
from coordinator.planning.model_planner import ModelPlanner
from p2p.channel import Channel
from p2p.errors import unwrap_exception_group
from p2p.network_errors import NETWORK_ERRORS, describe_network_error
from p2p.streams import link_probe
from worker.common.errors import ClusterError
from worker.protocol.failures import Failure, convert_to_failure
from worker.protocol.http import HttpExchange
from worker.protocol.messages import (
    AttachRequest,
    EngineStatusUpdate,
    LlamaEngineSpec,
    MediaEngineSpec,
    ReservationStatus,
    Service,
    StartEngineRequest,
    StartEngineResponse,
)
from worker.storage.chunk_server import ChunkServer

log = logging.getLogger(__name__)

_FAILURE_REPORT_TIMEOUT_SECONDS = 4
_CALIBRATION_INTERVAL_SECONDS = 2
_MIN_EXTRAPOLATION_SECONDS = 2  # earlier progress reflects process startup more than the load rate


class StateSaver(Protocol):
    """Saves the conversations in a deployment's slots."""

    @property
    def has_unsaved_state(self) -> bool: ...

    def save_state(self) -> None: ...


class Deployment:
    def __init__(
        self,
        cluster: Cluster,
        chunk_server: ChunkServer,
        is_intact: Callable[[AnyModel], Awaitable[bool]],
        id: str,
        model: AnyModel,
        model_planner: ModelPlanner,
        plan: Plan,
        on_change: Callable[[], None],
    ) -> None:
        self.id = id
        self.model = model
        self.plan = plan
        self.nodes = [plan.layout.head, *plan.layout.shards]
        self.peer_infos = {node: cluster.get_peer_info(node) for node in (*self.nodes, cluster.node.id)}
        self.is_loaded = self.has_ended = self.is_head_unresponsive = False
        self.failure: Failure | None = None
        self.can_copy_slots = not plan.has_sliding_window and plan.context_config.engine_count == 1
        """Whether the engine can serve `n` above 1, for which it copies a slot. One of several has too few slots.

        The engine does not copy the pending state of an EAGLE-3 draft, and it never reuses the KV cells that two slots
        share, which can be all of a sliding-window cache. In both cases a later batch fails every running request.
        """
        self.capabilities: dict[str, bool] = {}
        self.tokens_per_second: float | None = None
        self.timings = TimingWindows()
        self._breakdown_tracker = step_breakdown.StepBreakdownTracker(plan.layout)
        self.model_planner = model_planner
        self.engine_spec: LlamaEngineSpec | MediaEngineSpec | None = None
        self.state_saver: StateSaver | None = None
        self._nursery: trio.Nursery | None = None
        self._cluster = cluster
        self._chunk_server = chunk_server
        self._is_intact = is_intact
        self.notify_change = on_change
        self._is_head_remote = plan.layout.head != cluster.node.id
        self._start_time: float | None = None
        self._requests = RequestTracker()
        self._cancel_scope = trio.CancelScope()
        self._slots_per_engine = plan.context_config.per_engine.sequence_count
        self.ready_engines: dict[int, EngineStreams] = {}
        self.on_engine_change: Callable[[int], None] = lambda _: None

    def get_reservation(self, node: str) -> ReservationStatus | None:
        view = self._cluster.nodes.get(node)
        reservations = view.worker_status.reservations if view else ()
        return next((reservation for reservation in reservations if reservation.deployment == self.id), None)

    def get_load_progress(self, node: str) -> tuple[int, int]:
        """Return the loaded and total bytes of weights on `node`."""
        total_bytes = self.model_planner.get_load_bytes(self.plan, node, is_remote=self._is_head_remote)
        if self.is_loaded:
            return total_bytes, total_bytes
        reservation = self.get_reservation(node)
        return min(total_bytes, reservation.loaded_bytes if reservation else 0), total_bytes

    def estimate_remaining_seconds(self) -> float | None:
        loaded_bytes, total_bytes = map(sum, zip(*map(self.get_load_progress, self.nodes), strict=True))
        elapsed = 0 if self._start_time is None else trio.current_time() - self._start_time
        if not loaded_bytes or elapsed <= _MIN_EXTRAPOLATION_SECONDS:
            return None
        return elapsed * (total_bytes - loaded_bytes) / loaded_bytes

    def describe_plan(self) -> str:
        context_config, names = self.plan.context_config, self._cluster.get_display_names()
        if not self.plan.layout.stages:
            return f"on {names[self.nodes[0]]} ({self.plan.layout.output_device})."
        stages = [
            f"layers {s.first_layer}-{s.first_layer + s.layer_count - 1} on {names[s.node]} ({s.device})"
            for s in self.plan.layout.stages
        ]
        if shares := self.plan.layout.shares:
            ranks = zip(self.plan.layout.stages, shares, strict=True)
            stages = [f"{share / sum(shares):.0%} of every layer on {names[s.node]} ({s.device})" for s, share in ranks]
        slots = f"{context_config.slot_count} slots of {context_config.context_size} tokens"
        slots += f" in {context_config.engine_count} engines" * (context_config.engine_count > 1)
        return f"{', '.join(stages)}; head {names[self.nodes[0]]}; {slots}."

    async def run(self) -> None:
        """Start the engine, and return when the deployment has ended. Closing the head's stream frees all resources."""
        self._start_time = trio.current_time()
        self.peer_infos |= {
            node: self._cluster.get_peer_info(node) for node in self.peer_infos.keys() & self._cluster.nodes.keys()
        }
        head, stream_manager = self.peer_infos[self.plan.layout.head], self._cluster.node.stream_manager
        try:
            with self._cancel_scope:
                engine = self.engine_spec = await self.model_planner.build_engine_spec(self.plan, self._chunk_server)
                if isinstance(engine, LlamaEngineSpec) and engine.engine_options.speculative_config:
                    self.can_copy_slots &= engine.engine_options.speculative_config.kind != "eagle3"
                memory = dict(self.plan.memory)
                request = StartEngineRequest(
                    self.id, self._cluster.node.id, self.plan.layout, memory, self.peer_infos, engine
                )
                async with (
                    await stream_manager.open_stream(head, Service.HEAD, request) as stream,
                    trio.open_nursery() as nursery,
                ):
                    self._nursery = nursery
                    if self._is_head_remote:
                        nursery.start_soon(link_probe.monitor_peer, stream_manager, head, self._set_head_unresponsive)
                    message_types = StartEngineResponse | EngineStatusUpdate | Failure
                    while not isinstance(message := await Channel(stream).receive(message_types), Failure):
                        self._handle_engine_status(message, self._start_time)
                    self.stop(message)
        except* (ClusterError, *NETWORK_ERRORS) as errors:
            self.stop(convert_to_failure(errors, head.id))
        finally:
            self._nursery = None
            self.stop()

    def start_task(self, function: Callable[[], Awaitable[None]]) -> bool:
        """Run `function` until the deployment ends. Return False, and do not run it, if that has already happened."""
        if self._nursery and not self.has_ended and not self._nursery.cancel_scope.cancel_called:
            self._nursery.start_soon(function)
            return True
        return False

    def _set_head_unresponsive(self, is_unresponsive: bool) -> None:
        if is_unresponsive != self.is_head_unresponsive:
            self.is_head_unresponsive = is_unresponsive
            self.notify_change()

    def _handle_engine_status(self, message: StartEngineResponse | EngineStatusUpdate, start_time: float) -> None:
        engine, failure = (
            (message.engine_index, message.failure) if isinstance(message, EngineStatusUpdate) else (0, None)
        )
        if previous := self.ready_engines.pop(engine, None):
            previous.cancel_scope.cancel()
        if failure:
            cause = failure.format_message(self._cluster.get_display_names()).rstrip(".")
            log.warning("An engine of %s failed and will be restarted, because %s.", self.model.name, cause)
            self._requests.cancel_requests(self._make_lost_error(failure), engine)
        else:
            self.ready_engines[engine] = streams = EngineStreams(functools.partial(self._open_stream, engine))
            self.start_task(streams.preopen_streams)
        self.on_engine_change(engine)
        if isinstance(message, StartEngineResponse):
            self.is_loaded, self.capabilities = True, message.capabilities
            self.start_task(self._calibrate_periodically)
            self.start_task(self._sample_load_periodically)
            log.info("%s is ready, after %.1f s.", self.model.name, trio.current_time() - start_time)
            self.notify_change()

    async def _calibrate_periodically(self) -> None:
        layout = self.plan.layout
        while True:
            await trio.sleep(_CALIBRATION_INTERVAL_SECONDS)
            reservations = {node: self.get_reservation(node) for node in layout.rpc_nodes if not layout.shares}
            shard_times = {node: reservation.step_times for node, reservation in reservations.items() if reservation}
            is_complete = self._cluster.nodes.keys() >= set(self.nodes) and len(shard_times) == len(reservations)
            if is_complete and (measurements := self.timings.take_measurements(shard_times)):
                self.plan = self.model_planner.calibrate_plan(self.plan, self._cluster.get_resources({}), measurements)
                self.notify_change()

    async def _sample_load_periodically(self) -> None:
        while self.plan.layout.rpc_nodes:
            await trio.sleep(step_breakdown.SAMPLE_INTERVAL_SECONDS)
            reports = {node: reservation.load for node in self.nodes if (reservation := self.get_reservation(node))}
            self._breakdown_tracker.record_reports(reports)

    def get_step_breakdown(self) -> step_breakdown.StepBreakdown:
        """Return the measured times of a decode step, or the predicted ones until there are enough measurements."""
        if self.tokens_per_second and not self.plan.layout.rpc_nodes:  # without a shard, no proxy sees the steps
            return step_breakdown.StepBreakdown({self.nodes[0]: 1 / self.tokens_per_second}, 0, is_measured=True)
        return self._breakdown_tracker.breakdown or step_breakdown.predict_breakdown(self.plan)

    def locate_slot(self, slot: int) -> tuple[int, int]:
        """Return the engine that has `slot`, and its number there."""
        return divmod(slot, self._slots_per_engine)

    @property
    def has_unsaved_state(self) -> bool:
        return self.state_saver is not None and self.state_saver.has_unsaved_state

    def save_state(self) -> None:
        """Start to save the conversations, without blocking."""
        if self.state_saver:
            self.state_saver.save_state()

    def interrupt_requests(self, failure: Failure) -> None:
        """Fail all requests until `resume_requests` is called. Another deployment may retry them."""
        self._requests.cancel_requests(self._make_lost_error(failure))

    def resume_requests(self) -> None:
        if not self.has_ended:
            self._requests.rejection_error = None

    def stop(self, failure: Failure | None = None) -> None:
        failure = failure and self._cluster.attribute_to_suspend(failure)
        self._terminate(failure, self._make_lost_error(failure or Failure("fault", self.nodes[0], "it was unloaded")))

    def abort(self, code: str, reason: str) -> None:
        """Stop the deployment, and fail its requests with `code`. No other deployment retries them."""
        if not self.has_ended and self._requests.count_by_engine():
            log.warning("The requests to %s are ended, because %s.", self.model.name, reason)
        self._terminate(None, ApiError(503, code, f"{self.model.name} was unloaded, because {reason}."))

    async def check_files(self) -> None:
        """Abort if a model file was overwritten. The engine memory-maps the files, so its output could be wrong."""
        if not self._is_head_remote and not await self._is_intact(self.model):
            self.abort("model_changed", "its file was overwritten")

    def _terminate(self, failure: Failure | None, error: ApiError) -> None:
        if not self.has_ended:
            self.has_ended, self.failure = True, failure
            self._cancel_scope.cancel()
            self._requests.cancel_requests(error)
            self.notify_change()

    def _make_lost_error(self, failure: Failure) -> DeploymentLostError:
        cause = failure.format_message(self._cluster.get_display_names()).rstrip(".")
        return DeploymentLostError(f"{self.model.name} stopped, because {cause}.", failure)

    async def _open_stream(self, engine: int, service: Service) -> trio.abc.Stream:
        return await self._cluster.node.stream_manager.open_stream(
            self.peer_infos[self.plan.layout.head], service, AttachRequest(self.id, engine)
        )

    @contextlib.asynccontextmanager
    async def open_head_stream(
        self, service: Service = Service.ENGINE, engine: int | None = None
    ) -> AsyncIterator[trio.abc.Stream]:
        """Yield a stream for one request to `engine`, or to any. The block raises once that engine has failed."""
        if engine is None:
            engine = min(self.ready_engines, key=self._requests.count_by_engine().__getitem__, default=0)
        with self._requests.track_request(engine), unwrap_exception_group():
            if not (streams := self.ready_engines.get(engine)):
                raise self._make_lost_error(Failure("fault", self.nodes[0], "one of its engines failed"))
            try:
                stream = await streams.take_stream(service)
                try:
                    yield stream
                finally:
                    await trio.aclose_forcefully(stream)
            except ComputeError:
                with contextlib.suppress(*NETWORK_ERRORS):
                    async with await self._open_stream(engine, Service.COMPUTE_ERROR):
                        await trio.sleep(_FAILURE_REPORT_TIMEOUT_SECONDS)  # the head's report cancels this
                raise
            except NETWORK_ERRORS as error:
                # The head reports its own failure on the control stream, which cancels this wait with the real cause.
                await trio.sleep(_FAILURE_REPORT_TIMEOUT_SECONDS)
                failure = Failure("fault", self.nodes[0], f"it did not answer: {describe_network_error(error)}")
                raise self._make_lost_error(failure) from None
            await self.check_files()
            await trio.lowlevel.checkpoint_if_cancelled()

    @contextlib.asynccontextmanager
    async def post_request(self, path: str, body: bytes, engine: int | None = None) -> AsyncIterator[HttpExchange]:
        """POST the JSON `body` to `path` on the engine, and yield the exchange for reading the response."""
        async with self.open_head_stream(engine=engine) as stream:
            exchange = HttpExchange(stream)
            await exchange.send_request(path, body, [("content-type", "application/json")])
            yield exchange
