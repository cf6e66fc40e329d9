"""The coordinator's `doctor` command: a worker's checks of this machine, then checks of the running cluster."""

import contextlib
from typing import Any

import trio

from coordinator.cli.client import CoordinatorClient
from coordinator.cli.token import get_token
from coordinator.settings import CoordinatorSettings
from p2p.address import DEFAULT_PORT, Address, bind_socket, parse_address
from p2p.auth.token import Token
from worker.cli.doctor import HealthChecker
from worker.common.errors import ClusterError


def _report_nodes(checker: HealthChecker, cluster: Any) -> list[Address]:
    """Report the state of each node in `cluster`, and return the addresses of nodes with no direct stream."""
    addresses = []
    for notice in cluster["notices"]:
        checker.report_result("FAIL", "peers", notice)
    for node in cluster["nodes"]:
        name, state = node["name"], node["state"]
        if state == "left":
            checker.report_result("ok", name, "it has left")
            continue
        if state in ("silent", "lost"):
            forget_hint = ", or `localai-coordinator forget` if it is gone for good" * (state == "lost")
            checker.report_result("FAIL", name, f"it is {state}. Run `localai-worker doctor` on it{forget_hint}.")
        elif node["id"] != cluster["coordinator"]["id"]:
            checker.report_result("ok", name, f"joined over {node['transport']}; its peer streams are {node['lane']}")
            if node["lane"] != "direct":
                addresses += [parse_address(text, DEFAULT_PORT) for text in node["addresses"]]
        for problem in node["problems"]:
            checker.report_result("FAIL", name, problem)
    return addresses


def diagnose_coordinator(settings: CoordinatorSettings) -> None:
    token = Token.parse(settings.token) if settings.token else None
    with contextlib.suppress(ClusterError):  # the checks that need the token report that it is missing
        token = get_token(settings)
    checker = HealthChecker(settings, "coordinator", token)
    client, addresses = CoordinatorClient.from_settings(settings), list(settings.peer)
    trio.run(checker.check_machine)
    try:
        cluster = client.get("/api/cluster")
    except ClusterError as request_error:
        cluster = None
        trio.run(checker.check_ports)
        if checker.is_starting:
            checker.report_result("warn", "API", "the coordinator is still starting")
        elif checker.node_status:
            checker.report_result("FAIL", "API", str(request_error))
        else:
            try:
                bind_socket(settings.address).close()
            except OSError as error:
                advice = "Choose another with --address. If a coordinator has it, give this command its --data-dir."
                checker.report_result("FAIL", "API", f"{settings.address}: {error.strerror}. {advice}")
    else:
        checker.report_result("ok", "API", f"a coordinator is serving at {client.url}")
        addresses += _report_nodes(checker, cluster)
    trio.run(lambda: checker.check_network(addresses, browse=cluster is not None))
    checker.exit_with_status()
