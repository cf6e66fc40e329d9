"""Startup and shutdown of a worker process. The coordinator reuses some of these steps."""

import contextlib
import dataclasses
import functools
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from p2p.auth.admission import Role
from p2p.auth.token import Token
from p2p.config import NodeConfig
from p2p.membership.member import Member, MemberState
from p2p.node import open_node
from worker import local_requests
from worker.common import logs
from worker.common.errors import ClusterError
from worker.common.local_nodes import LocalNodeRegistration
from worker.common.settings import HEARTBEAT_SECONDS, WorkerSettings, get_heartbeat_path
from worker.common.units import format_size
from worker.hardware.devices import DeviceManager
from worker.processes.sleep_inhibitor import inhibit_sleep
from worker.protocol.messages import VERSION
from worker.runtime import build
from worker.runtime.state import Runtime
from worker.runtime.steps import BuildRunner
from worker.service import Worker
from worker.storage.chunk_server import ChunkServer
from worker.stored_token import store_token
from worker.system import machine

log = logging.getLogger(__name__)


def build_node_config(settings: WorkerSettings, role: Role, token: Token) -> NodeConfig:
    return NodeConfig(
        role=role,
        name=settings.name,
        version=VERSION,
        token=token,
        data_dir=settings.data_dir,
        listen=settings.get_listen_address(role),
        announce=settings.announce,
        peers=settings.peer,
        bootstrap=settings.bootstrap,
        mdns=not settings.no_mdns,
        dht=not settings.no_dht,
    )


async def discover_devices(settings: WorkerSettings, runtime: Runtime) -> DeviceManager:
    core_count = machine.count_usable_cores()
    if settings.threads and settings.threads > core_count:
        log.warning("Using %d threads, not %d: more threads than cores are far slower.", core_count, settings.threads)
    devices = DeviceManager(runtime, min(settings.threads or core_count, core_count))
    await devices.discover_devices()
    _log_devices(devices)
    return devices


def _log_devices(devices: DeviceManager) -> None:
    for name, device in devices.by_name.items():
        free = format_size(devices.get_memory(name)[0])
        log.info("%s: %s, %s free, %.0f GB/s.", name, device.description, free, devices.decode_speeds[name] / 1e9)
    for problem in devices.problems:
        log.warning("%s", problem)


async def complete_runtime(devices: DeviceManager, runtime: Runtime) -> None:
    """Build the rest of the runtime while the node serves, and pass each finished stage to `devices`.

    This task is cancelled only when the process is about to exit, which also terminates the compilers.
    """
    build_stages = build.build_remaining_runtime(BuildRunner(background=True))
    while not runtime.can_head or runtime.gpu_pending:
        try:
            updated = await trio.to_thread.run_sync(next, build_stages, abandon_on_cancel=True)
        except (ClusterError, OSError) as error:
            problem = f"This node can only be a shard, until it is started again. {error}"
            await devices.update_runtime(
                dataclasses.replace(runtime, gpu_pending=False, problems=(*runtime.problems, problem))
            )
            return log.warning("%s", problem)
        await devices.update_runtime(updated)
        if updated.can_head and not runtime.can_head:
            log.info("This node can now be a head as well as a shard.")
        if runtime.gpu_pending and not updated.gpu_pending:
            _log_devices(devices)
        runtime = updated


async def run_heartbeat(data_dir: Path) -> None:
    while True:
        with contextlib.suppress(OSError):
            get_heartbeat_path(data_dir).touch()
        await trio.sleep(HEARTBEAT_SECONDS)


async def wait_for_shutdown(
    drain: Callable[[], Awaitable[None]], interrupt: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
) -> None:
    """Return when `drain` has finished after SIGTERM, or `interrupt` after SIGINT. A second signal cancels either."""
    # Exclude all existing objects from garbage collection. Traversing the imported modules would otherwise delay a
    # token by tens of milliseconds.
    gc.freeze()
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        shut_down = interrupt if await anext(signals) == signal.SIGINT else drain
        async with trio.open_nursery() as nursery:

            async def shut_down_and_cancel() -> None:
                await shut_down()
                nursery.cancel_scope.cancel()

            nursery.start_soon(shut_down_and_cancel)
            await anext(signals)
            nursery.cancel_scope.cancel()


def _log_state_change(last_states: dict[str, MemberState], member: Member) -> None:
    name, previous_state = member.peer_info.name, last_states.get(member.peer_info.id)
    last_states[member.peer_info.id] = member.state
    if member.state == previous_state:
        return
    if member.state == "live":
        log.info("Joined %s over %s.", name, member.connection.transport.upper())
    elif member.disconnect_reason == "stopped":
        log.info("The coordinator %s has stopped. Waiting for it to come back.", name)
    elif member.disconnect_reason == "token_changed":
        advice = "Start it again with the one that `localai-coordinator token` prints."
        log.warning("The coordinator %s has changed the token, so this worker is disconnected. %s", name, advice)
    else:
        log.warning("The coordinator %s is %s. Looking for it.", name, member.state)


async def run_worker(
    settings: WorkerSettings, token: Token, runtime: Runtime, registration: LocalNodeRegistration
) -> None:
    logs.register_secrets(token.secret)
    devices = await discover_devices(settings, runtime)
    async with open_node(build_node_config(settings, "worker", token)) as node, trio.open_nursery() as nursery:
        worker = Worker(node, devices, settings, ChunkServer())
        node.member_listeners.append(functools.partial(_log_state_change, {}))
        node.member_listeners.append(lambda member: store_token(settings) if member.state == "live" else None)
        log.info("Worker %s listens on %s, and is looking for its coordinator.", settings.name, node.listen_address)
        nursery.start_soon(worker.run)
        nursery.start_soon(inhibit_sleep, worker.poll_activity)
        nursery.start_soon(complete_runtime, devices, runtime)
        nursery.start_soon(run_heartbeat, settings.data_dir)
        await nursery.start(local_requests.serve_queries, registration, node, worker)
        await wait_for_shutdown(lambda: worker.drain(settings.drain_timeout))
        nursery.cancel_scope.cancel()
