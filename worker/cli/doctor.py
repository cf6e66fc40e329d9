"""The `doctor` command, which checks this machine and its connections to other nodes, and suggests fixes."""

import sys
from collections.abc import Iterable

import trio

from p2p.address import WILDCARD_HOST, Address, find_free_ports
from p2p.auth.token import Token
from p2p.discovery.diagnostics import NetworkDiagnostics, Reachability, open_diagnostics
from p2p.errors import P2pError
from p2p.sanitization import escape_unprintable
from worker.common import logs
from worker.common.errors import ClusterError
from worker.common.local_nodes import LOOPBACK, LocalNodeStatus, find_local_nodes, query_statuses
from worker.common.settings import WorkerSettings
from worker.common.units import format_size
from worker.hardware.devices import DeviceManager
from worker.protocol.messages import VERSION
from worker.runtime import build, gpu, toolchain
from worker.runtime.state import Runtime
from worker.stored_token import find_token
from worker.system import machine, nvidia

_BUILD_HINT = "A node installs it when it starts, and so does `localai-worker runtime`."


class HealthChecker:
    def __init__(self, settings: WorkerSettings, role: str, token: Token | None) -> None:
        logs.configure_logging("error", as_json=False)
        self._settings = settings
        self._token = token
        self._failed = False
        self._statuses: list[LocalNodeStatus] = []
        self.is_starting = False
        try:
            nodes = find_local_nodes(settings.data_dir)
            self.is_starting = any(node.role == role and node.is_starting for node in nodes)
            self._statuses = query_statuses(nodes)
        except ClusterError as error:
            self.report_result("FAIL", "node", str(error))
        self.node_status = next((status for status in self._statuses if status.role == role), None)
        """Status of the local node with this `role`, if one is running. Its settings serve as defaults."""
        self._listen = (
            self.node_status.listen if self.node_status and not settings.listen else settings.get_listen_address(role)
        )

    def report_result(self, level: str, subject: str, text: str) -> None:
        self._failed |= level == "FAIL"
        print(f"{level:5}{subject}: {escape_unprintable(text)}", flush=True)

    def exit_with_status(self) -> None:
        sys.exit(int(self._failed))

    async def check_machine(self) -> None:
        runtime = build.get_current_runtime()
        try:
            self.report_result("ok", "compiler", toolchain.require_compiler())
        except ClusterError as error:
            if build.needs_compiler():
                self.report_result("FAIL", "compiler", str(error))
            else:
                self.report_result("ok", "compiler", "none, which matters only if a prebuilt llama.cpp cannot be used")
        if not runtime.can_head:
            self.report_result("warn", "runtime", f"llama.cpp is not all installed yet. {_BUILD_HINT}")
            return self._report_gpu_problems(runtime, runtime.problems, in_use=False)
        devices = DeviceManager(runtime, machine.count_usable_cores())
        try:
            await devices.discover_devices()
        except ClusterError as error:
            return self.report_result("FAIL", "runtime", f"{error} Delete that directory to install it again.")
        self.report_result("ok", "runtime", f"{VERSION}, in {runtime.directory}")
        for name, device in devices.by_name.items():
            self.report_result("ok", name, f"{device.description}, {format_size(devices.get_memory(name)[0])} free")
        self._report_gpu_problems(runtime, devices.problems, in_use=len(devices.by_name) > 1)
        if len(devices.by_name) == 1 and not devices.problems and not runtime.gpu_pending:
            self.report_result("ok", "GPU", "none is in use, so the CPU does the work")

    def _report_gpu_problems(self, runtime: Runtime, problems: Iterable[str], *, in_use: bool) -> None:
        """Report GPU problems. An unused Intel GPU is only a warning, because most Intel processors include one."""
        is_warning = in_use or runtime.gpu_pending or nvidia.get_display_vendors() == {gpu.INTEL}
        for problem in problems:
            self.report_result("warn" if is_warning else "FAIL", "GPU", problem)
        if runtime.gpu_pending:
            self.report_result("warn", "GPU", f"its module is not installed yet. {_BUILD_HINT}")

    async def check_ports(self) -> None:
        listen = self._listen
        try:
            find_free_ports(listen)
        except P2pError as error:
            if owner := await self._find_port_owner():
                self.report_result("ok", "ports", f"{listen} and the next are in use by {owner}, which is running here")
            else:
                self.report_result("FAIL", "ports", str(error))
        else:
            self.report_result(
                "ok", "ports", f"{listen} and the next are free" if listen.port else "any free pair will be used"
            )

    async def _find_port_owner(self) -> str:
        """Return the name of the node that uses the ports. One with another data directory is identified by token."""
        host, port = self._listen
        name = next((status.name for status in self._statuses if status.listen.port == port), "")
        if not name and self._token:
            async with open_diagnostics(LOOPBACK, self._settings.name, VERSION, self._token) as diagnostics:
                name = (
                    await diagnostics.check_reachability(
                        Address(LOOPBACK if host in (WILDCARD_HOST, "::") else host, port)
                    )
                ).name
        return name

    def check_membership(self) -> list[Address]:
        """Report whether the running worker has joined, and return its coordinator's address."""
        coordinator = self.node_status and self.node_status.coordinator
        if self.node_status and coordinator and not coordinator.is_silent:
            self.report_result("ok", "worker", f"{self.node_status.name} is running, and has joined {coordinator.name}")
        elif self.node_status:
            problem = f"{coordinator.name} is silent" if coordinator else "it has not joined"
            self.report_result(
                "FAIL",
                "worker",
                " ".join([f"{self.node_status.name} is running, but {problem}.", *self.node_status.problems]),
            )
        return [coordinator.address] if coordinator and coordinator.address else []

    async def check_network(self, addresses: Iterable[Address], *, browse: bool) -> None:
        """Probe each address. A node may have several, so an unreachable one is only a warning if another responds."""
        listen = self._listen
        uses_mdns = not self._settings.no_mdns and (not self.node_status or self.node_status.uses_mdns)
        async with open_diagnostics(listen.host, self._settings.name, VERSION, self._token) as diagnostics:
            browse = browse and uses_mdns and not listen.is_loopback
            discovered = await diagnostics.browse_mdns() if browse else []
            results = await _probe_addresses(diagnostics, [*addresses, *discovered])
        is_reachable = any(result.tcp_error is None or result.quic_error is None for result in results.values())
        if discovered:
            self.report_result("ok", "multicast", f"a coordinator answers mDNS at {discovered[0]}")
        elif browse:
            cause = "multicast is dropped on the way" if is_reachable else "none is running, or multicast is dropped"
            fix = "Allow UDP port 5353, or use the full token or --peer, which need no multicast."
            self.report_result(
                "warn" if is_reachable else "FAIL", "multicast", f"no coordinator answers mDNS: {cause}. {fix}"
            )
        for address, result in results.items():
            self._report_reachability(address, result, "warn" if is_reachable else "FAIL")

    def _report_reachability(self, address: Address, result: Reachability, unreachable_level: str) -> None:
        subject, port = str(address), address.port
        if result.tcp_error and result.quic_error:
            if "refused" in result.tcp_error.lower():
                return self.report_result(
                    unreachable_level, subject, f"nothing listens there. Start the node, or check port {port}."
                )
            fix = f"Allow TCP and UDP port {port}, and TCP port {port + 1}, in that machine's firewall."
            return self.report_result(
                unreachable_level, subject, f"the port is blocked or the machine is off ({result.tcp_error}). {fix}"
            )
        for problem, name, effect in (
            (result.tcp_error, f"TCP port {port}", "QUIC is used, which is slower to notice a loss"),
            (result.quic_error, f"UDP port {port}", "TCP is used"),
            (
                result.stream_error,
                f"TCP port {port + 1}",
                "models load far more slowly, unless that node can reach this one",
            ),
        ):
            if problem:
                self.report_result(
                    "warn", subject, f"{name} is blocked, so {effect}. Allow it in that machine's firewall."
                )
        if result.admission_error:
            self.report_result("FAIL", subject, f"refused: {result.admission_error}.")
        elif result.name:
            self.report_result("ok", subject, f"{result.name} accepts the token")
        else:
            self.report_result("warn", subject, "a node answers. Give --token to check the rest.")


async def _probe_addresses(diagnostics: NetworkDiagnostics, addresses: list[Address]) -> dict[Address, Reachability]:
    results = dict.fromkeys(addresses, Reachability())

    async def probe_address(address: Address) -> None:
        results[address] = await diagnostics.check_reachability(address)

    async with trio.open_nursery() as nursery:
        for address in results:
            nursery.start_soon(probe_address, address)
    return results


def diagnose_worker(settings: WorkerSettings) -> None:
    token = find_token(settings)
    checker = HealthChecker(settings, "worker", token)

    async def run_checks() -> None:
        await checker.check_machine()
        await checker.check_ports()
        addresses = [*checker.check_membership(), *(token.addresses if token else ()), *settings.peer]
        await checker.check_network(addresses, browse=True)

    trio.run(run_checks)
    checker.exit_with_status()
