"""The test that downloaded programs or a downloaded GPU module must pass before they are installed."""

import functools
from collections.abc import Mapping
from pathlib import Path

from p2p.network_errors import describe_network_error
from rpc.protocol.wire import RpcError
from rpc.shard.device_check import check_arithmetic
from worker.common.errors import ClusterError
from worker.engines.llama.native.client import run_query
from worker.engines.llama.rpc_server import open_rpc_server
from worker.processes import children
from worker.protocol.layout import CPU
from worker.protocol.queries import BackendDevice, ListDevicesQuery
from worker.runtime.steps import extract_first_error, run_command

_WATCHDOG_BANDWIDTH = 1e8


async def check_programs(directory: Path) -> None:
    """Raise ClusterError unless both programs start, and each of their devices computes correctly."""
    succeeded, output = run_command([directory / "llama-server", "--version"], cwd=directory)
    if not succeeded:
        raise ClusterError(f"llama-server does not run on this machine: {extract_first_error(output)}")
    env = children.build_child_env({})
    devices = await run_query(directory, env, ListDevicesQuery(), list[BackendDevice])
    if CPU not in (device.name for device in devices):
        raise ClusterError("it has no module for this CPU")
    await _check_devices(directory, env, devices)


async def check_module(program_dir: Path, module_env: Mapping[str, str]) -> None:
    """Raise ClusterError unless the module that `module_env` loads has a GPU, and each GPU computes correctly."""
    env = children.build_child_env(module_env)
    devices = await run_query(program_dir, env, ListDevicesQuery(), list[BackendDevice])
    if not (gpus := [device for device in devices if device.name != CPU]):
        raise ClusterError("it finds no GPU")
    await _check_devices(program_dir, env, gpus)


async def _check_devices(directory: Path, env: Mapping[str, str], devices: list[BackendDevice]) -> None:
    for device in devices:
        speeds, failure = {device.name: _WATCHDOG_BANDWIDTH}, None
        try:
            async with open_rpc_server(directory, [device.name], speeds, 1, env) as (server, _, _):
                await server.poller.run(functools.partial(check_arithmetic, server, 0))
        except* (ClusterError, RpcError) as errors:
            failure = describe_network_error(errors)
        if failure:
            raise ClusterError(f"{device.name} fails the self-test: {failure}")
