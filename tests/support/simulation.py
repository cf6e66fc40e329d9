"""Simulates a cluster with large models on a mock clock, with the real scheduler loop, rules and plan search."""

import functools
import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest import mock

import trio
import trio.testing

from coordinator.cluster.resources import NodeView, compute_available_resources
from coordinator.scheduling.interfaces import ModelRegistration
from coordinator.scheduling.loop import SchedulerLoop
from coordinator.scheduling.problems import ModelProblem
from coordinator.scheduling.saving_rules import SAVE_TIMEOUT_SECONDS
from coordinator.scheduling.state import SchedulerConfig
from p2p.auth.admission import PeerInfo
from p2p.membership.member import LOSS_TIMEOUT_SECONDS, UNRESPONSIVE_TIMEOUT_SECONDS
from p2p.streams.link_probe import LinkStats
from tests.support.fake_planners import MODELS, FakeModelPlanner, SizedModelPlanner
from tests.support.simulated_clusters import GIB
from worker.protocol.failures import Failure
from worker.protocol.layout import CPU
from worker.protocol.messages import HEAD_TENSORS, DeviceStatus, ReservationStatus, WorkerStatus


@dataclass
class SimulatedMachine:
    """A simulated machine. `memory_speed` and `link_speed` are in GB/s."""

    name: str
    memory_gib: float
    memory_speed: float = 100
    link_speed: float = 0.11
    reservations: dict = field(default_factory=dict)
    cached: dict = field(default_factory=dict)
    reachable: bool = True
    total_gib: float = 0
    """The physical memory, if `memory_gib` is a limit that `--memory` has set."""


class SimulatedCluster:
    """A fake `ClusterView` that injects faults, sends requests and records their outcomes."""

    def __init__(self, nursery, machines, seed=0, **config):
        self.nursery, self.random = nursery, random.Random(seed)
        self.machines = {machine.name: machine for machine in machines}
        self.nodes, self.epoch = {}, 0
        self.loop = SchedulerLoop(self, SchedulerConfig(**config))
        self.loads, self.outcomes, self.max_waits = [], Counter(), Counter()
        self.active_counts, self.last_request_at, self.persistent_models = Counter(), {}, set()
        self.success_counts = Counter()
        self.save_seconds, self.resized_models = 5, set()
        for name, requirements in MODELS.items():
            model_planner = FakeModelPlanner(self, requirements)
            self.loop.register_model(
                name, ModelRegistration(name, model_planner, functools.partial(FakeDeployment, self, name))
            )
        for machine in machines:
            self.publish_status(machine, "live")
        nursery.start_soon(self.loop.run)

    def add_model(self, name, model):
        planner, create_deployment = SizedModelPlanner(self, name, model), functools.partial(FakeDeployment, self, name)
        self.loop.register_model(name, ModelRegistration(name, planner, create_deployment, model.is_generative))

    def pin_model(self, model):
        self.persistent_models.add(model)
        self.loop.set_pinned(model, pinned=True)

    def get_display_names(self):
        return {name: name for name in self.machines}

    async def wait_for_link_probes(self):
        pass

    def get_resources(self, reservations, excluded_ids, absent_nodes):
        def get_link_stats(*names):
            return LinkStats(0.001, 1e9 * min(self.machines[name].link_speed for name in names if name))

        return replace(
            compute_available_resources(self.nodes.values(), reservations, excluded_ids), get_link=get_link_stats
        )

    def publish_status(self, machine, state=None):
        """Report the status of `machine` to the scheduler, and set its node state if `state` is given."""
        previous = self.nodes.get(machine.name)
        if state is None and (previous is None or not machine.reachable):
            return
        limit, used = int(machine.memory_gib * GIB), sum(machine.reservations.values())
        total = max(limit, int(machine.total_gib * GIB))
        device = DeviceStatus(CPU, "", machine.name, total, total - used, limit, used, machine.memory_speed * 1e9)
        reservations = tuple(ReservationStatus(id, {CPU: size}) for id, size in machine.reservations.items())
        worker_status = WorkerStatus(
            (device,), 1, reservations=reservations, cached=dict(machine.cached), available_disk_bytes=1 << 50
        )
        self.nodes[machine.name] = NodeView(
            PeerInfo(machine.name, machine.name, ()), state or previous.state, worker_status
        )
        self.epoch += bool(state) and (previous is None or previous.state != state)
        self.loop.wake_up()

    def kill_node(self, name):
        self.machines[name].reservations.clear()
        self.machines[name].reachable = False
        if self.nodes.pop(name, None):
            self.epoch += 1
        for deployment in list(self.loop.handles.values()):
            if name in deployment.plan.memory and deployment.start_time is not None:
                deployment.stop(Failure("lost", name))
        self.loop.wake_up()

    def join_node(self, name):
        self.machines[name].reachable = True
        self.publish_status(self.machines[name], "live")

    async def disconnect_node(self, name, seconds):
        self.machines[name].reachable = False
        await trio.sleep(min(seconds, UNRESPONSIVE_TIMEOUT_SECONDS))
        if seconds > UNRESPONSIVE_TIMEOUT_SECONDS:
            self.publish_status(self.machines[name], "silent")
            await trio.sleep(min(seconds, LOSS_TIMEOUT_SECONDS["tcp"]) - UNRESPONSIVE_TIMEOUT_SECONDS)
        if seconds > LOSS_TIMEOUT_SECONDS["tcp"]:
            self.kill_node(name)
            await trio.sleep(seconds - LOSS_TIMEOUT_SECONDS["tcp"])
        self.join_node(name)

    def keep_loaded(self, model):
        self.persistent_models.add(model)
        self.loop.keep_loaded(model, load_now=True)

    async def send_request(self, model, seconds=30, timeout=math.inf, token_count=100):
        """Send a request of `token_count` tokens that runs for `seconds`, retrying as the API does.

        Return "completed", "cancelled" if `timeout` expires, "too_long", or the `ModelProblem`.
        """
        outcome, last_failure = "cancelled", None
        self.active_counts[model] += 1
        with trio.move_on_after(timeout):
            for _ in range(4):
                handle, start_time = self.loop.enqueue_request(model, None, last_failure), trio.current_time()
                try:
                    await handle.resolved.wait()
                    if isinstance(handle.result, ModelProblem):
                        outcome = handle.result
                        break
                    self.max_waits[model] = max(self.max_waits[model], trio.current_time() - start_time)
                    deployment = self.loop.handles.get(handle.result)
                    if deployment and token_count >= deployment.plan.context_config.context_size:
                        outcome = "too_long"
                        if await self.loop.grow_context(handle, token_count):
                            continue
                        break
                    last_failure = await deployment.serve_request(seconds) if deployment else last_failure
                    if deployment and last_failure is None:
                        outcome = "completed"
                        self.success_counts[model] += 1
                        self.loop.record_context_use(model, token_count)
                        break
                    outcome = ModelProblem("stopped", last_failure)
                finally:
                    self.loop.release_request(handle, completed=outcome == "completed")
                    if last_failure and handle.result is None:
                        assert trio.current_time() - start_time <= self.loop.state.config.recovery_timeout
        self.active_counts[model] -= 1
        self.last_request_at[model] = trio.current_time()
        self.outcomes[getattr(outcome, "kind", outcome)] += 1
        return outcome

    def get_phases(self, model):
        return sorted(
            deployment.phase for deployment in self.loop.state.deployments.values() if deployment.model == model
        )

    def get_config(self, model):
        return self.loop.state.get_primary_deployment(self.loop.state.models[model]).plan.context_config

    def count_loads(self):
        return Counter(load._model for load in self.loads)

    async def wait_until_ready(self, model):
        while "ready" not in self.get_phases(model):
            await self.loop.idle_waiters.park()


class FakeDeployment:
    """A fake `DeploymentHandle` that asserts that no load, eviction or request cancellation is unnecessary."""

    is_head_unresponsive = is_loaded = has_ended = has_unsaved_state = False
    failure = start_time = stop_time = None

    def __init__(self, cluster, model, id, plan):
        self._cluster, self._model, self._id, self.plan = cluster, model, id, plan
        self._machines = [cluster.machines[node] for node in plan.memory]
        self._cancel_scope, self._requests, self._interruption = trio.CancelScope(), [], None
        self.save_times, self._save_scope = [], trio.CancelScope()
        self._load_seconds = plan.load_seconds * cluster.random.uniform(0.7, 1.5)
        state, now = cluster.loop.state, trio.current_time()
        others = [other for other in state.deployments.values() if other.model == model and other.id != id]
        in_demand = cluster.active_counts[model] or now - cluster.last_request_at.get(model, -math.inf) < 900
        interrupted = any(
            other._model == model and not other.is_loaded and other.failure for other in cluster.loads[-50:]
        )
        is_upgrade = state.deployments[id].purpose == "upgrade" and all(
            other.plan.decode_seconds > 1.2 * plan.decode_seconds or other.loaded_at is None for other in others
        )
        is_resize = state.deployments[id].purpose == "grow" or model in cluster.resized_models
        cluster.resized_models.discard(model)
        assert in_demand or interrupted or is_resize or is_upgrade or model in cluster.persistent_models, (
            f"{model} was loaded unnecessarily"
        )

    async def run(self):
        cluster, self.start_time = self._cluster, trio.current_time()
        cluster.loads.append(self)
        for machine in self._machines:
            machine.reservations[self._id] = self.plan.memory[machine.name][CPU]
            assert sum(machine.reservations.values()) <= machine.memory_gib * GIB, f"{machine.name} is overcommitted"
            cluster.publish_status(machine)
        with self._cancel_scope:
            await self._simulate_work(self._load_seconds)
            for stage in self.plan.layout.stages:
                cached = cluster.machines[stage.node].cached
                layers = {
                    HEAD_TENSORS,
                    *cached.get(self._model, ()),
                    *range(stage.first_layer, stage.first_layer + stage.layer_count),
                }
                cached[self._model] = tuple(sorted(layers))
                cluster.publish_status(cluster.machines[stage.node])
            self.is_loaded = True
            cluster.loop.wake_up()
            await trio.sleep_forever()
        await trio.sleep(cluster.random.uniform(0, 3))
        for machine in self._machines:
            machine.reservations.pop(self._id, None)
            cluster.publish_status(machine)

    async def _simulate_work(self, seconds):
        await trio.sleep(seconds)
        while not all(machine.reachable for machine in self._machines):
            await trio.sleep(1)

    async def serve_request(self, seconds):
        """Run a request for `seconds`. Return the failure that interrupted it, or None if it completed."""
        self.has_unsaved_state = True
        self._save_scope.cancel()
        with trio.CancelScope() as scope:
            self._requests.append(scope)
            try:
                if not self._interruption:
                    await self._simulate_work(seconds)
                    return None
            finally:
                self._requests.remove(scope)
        return self._last_failure

    def save_state(self):
        async def save(scope):
            with scope:
                await self._simulate_work(self._cluster.save_seconds)
                self.has_unsaved_state = False
                self._cluster.loop.wake_up()

        assert self.is_loaded and not self.has_ended
        self.save_times.append(trio.current_time())
        self._save_scope = trio.CancelScope()
        self._cluster.nursery.start_soon(save, self._save_scope)

    def abort(self, code, reason):
        self.stop(Failure("fault", self.plan.layout.head, reason))

    def estimate_remaining_seconds(self):
        elapsed = 0 if self.start_time is None else trio.current_time() - self.start_time
        return max(0, self._load_seconds - elapsed) if elapsed > 2 else None

    def describe_plan(self):
        return ""

    def interrupt_requests(self, failure):
        self._interruption = self._last_failure = failure
        for scope in self._requests:
            scope.cancel()

    def resume_requests(self):
        self._interruption = self._interruption if self.has_ended else None

    def stop(self, failure=None):
        if self.has_ended:
            return
        assert failure or not self._requests, "a request was cancelled without a failure"
        state = self._cluster.loop.state.deployments[self._id]
        deployments = self._cluster.loop.state.deployments.values()
        if self._cluster.loop.state.is_resized(state):
            self._cluster.resized_models.add(self._model)
        if state.evicted and not failure and not any(other.purpose == "grow" for other in deployments):
            assert any(self._cluster.active_counts.values()), f"{self._model} was evicted with no pending request"
        if self.has_unsaved_state and not failure and not state.stall:
            assert trio.current_time() >= self.save_times[-1] + SAVE_TIMEOUT_SECONDS, "conversations were not saved"
        self.has_ended, self.failure, self.stop_time = True, failure, trio.current_time()
        self._save_scope.cancel()
        self.interrupt_requests(failure)
        self._cancel_scope.cancel()
        self._cluster.loop.wake_up()


def run_simulation(scenario, machines, **options):
    """Run `scenario(cluster)` on a mock clock, and return the cluster."""

    async def main():
        async with trio.open_nursery() as nursery:
            cluster = SimulatedCluster(nursery, machines, **options)
            await scenario(cluster)
            nursery.cancel_scope.cancel()
        return cluster

    # trio randomizes its task order. These are the two hooks with which Hypothesis makes a run deterministic.
    with mock.patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True):
        trio._core._run._r.seed(options.get("seed", 0))
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
