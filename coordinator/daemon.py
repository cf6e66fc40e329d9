"""Startup and shutdown of a coordinator process."""

import contextlib
import functools
import logging
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

import trio

from coordinator import certificates, credentials
from coordinator.api.app import create_app
from coordinator.api.http.server import bind_sockets, serve_http
from coordinator.api.http.tls import ServerCertificate
from coordinator.cluster.nodes import Cluster
from coordinator.deployments.deployment import Deployment
from coordinator.events import EventLogHandler
from coordinator.key_store import KeyStore
from coordinator.management.manager import ModelManager
from coordinator.models.catalog.catalog import Catalog
from coordinator.models.model import AnyModel, Model
from coordinator.planning.media_planner import MediaPlanner
from coordinator.planning.model_planner import ModelPlanner
from coordinator.planning.speculative_planner import create_llama_planner
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving.metrics import Metrics
from coordinator.serving.snapshot_keys import SnapshotKeyring
from coordinator.settings import (
    CoordinatorSettings,
    HttpsAddress,
    build_dashboard_link,
    build_url,
)
from p2p.address import Address
from p2p.auth.secrets import write_private_file
from p2p.node import open_node
from worker import local_requests
from worker.common import logs
from worker.common.errors import ClusterError
from worker.common.local_nodes import LocalNodeRegistration, register_local_node
from worker.daemon import build_node_config, complete_runtime, discover_devices, run_heartbeat, wait_for_shutdown
from worker.processes.sleep_inhibitor import inhibit_sleep
from worker.protocol.failures import Failure
from worker.protocol.messages import Service
from worker.runtime import build
from worker.runtime.state import Runtime
from worker.service import Worker
from worker.storage.chunk_server import ChunkServer

log = logging.getLogger(__name__)


class _ApiEndpoint(NamedTuple):
    sockets: list[socket.socket]
    certificate: ServerCertificate | None
    keys: KeyStore
    api_keys: Sequence[str]
    stored_admin_key: str


def _load_certificate(settings: CoordinatorSettings) -> ServerCertificate | None:
    if settings.tls_cert and settings.tls_key:
        return ServerCertificate(settings.tls_cert, settings.tls_key, certificates.get_pin_path(settings.data_dir))
    if settings.tls_cert or settings.tls_key or isinstance(settings.address, HttpsAddress):
        raise ClusterError("HTTPS needs both --tls-cert and --tls-key.")
    return None


def run_coordinator(settings: CoordinatorSettings, models: list[str]) -> None:
    """Run the coordinator until it is stopped. Checks that can fail fast precede the downloads and the build."""
    events = EventLogHandler()
    logs.add_handler(events)
    credentials.get_cluster_token(settings)
    sockets = bind_sockets(settings.address)
    api_keys, admin_keys = credentials.get_api_keys(settings), credentials.get_admin_keys(settings)
    logs.register_secrets(*api_keys, *admin_keys)
    with register_local_node(settings.data_dir, "coordinator") as registration:
        keys = KeyStore(settings.data_dir, api_keys, admin_keys)
        endpoint = _ApiEndpoint(sockets, _load_certificate(settings), keys, api_keys, admin_keys[-1])
        credentials.write_start_record(settings)
        catalog = Catalog(
            models, settings.models_directory, settings.data_dir / "digests", speculation=not settings.no_speculation
        )
        trio.run(
            _serve_cluster,
            settings,
            catalog,
            build.build_initial_runtime(head=True),
            endpoint,
            events,
            registration,
        )


async def _serve_cluster(
    settings: CoordinatorSettings,
    catalog: Catalog,
    runtime: Runtime,
    endpoint: _ApiEndpoint,
    events: EventLogHandler,
    registration: LocalNodeRegistration,
) -> None:
    token = credentials.get_cluster_token(settings)
    logs.register_secrets(token.secret)
    devices = None if settings.no_worker else await discover_devices(settings, runtime)
    await catalog.refresh()
    url = build_url(
        Address(settings.address.host, endpoint.sockets[0].getsockname()[1]), has_tls=bool(settings.tls_cert)
    )
    async with open_node(build_node_config(settings, "coordinator", token)) as node, trio.open_nursery() as nursery:
        chunk_server = ChunkServer(catalog.wait_for_storage)
        node.stream_manager.register_service(Service.FILE, chunk_server.serve_stream)
        worker = Worker(node, devices, settings, chunk_server) if devices else None
        cluster = Cluster(node, worker)
        catalog.get_cluster_memory = lambda: (
            cluster.get_resources({}, excluded_ids=cluster.get_reserved_deployments()).available_bytes
        )

        def create_model_planner(model: AnyModel) -> ModelPlanner:
            if isinstance(model, Model):
                return create_llama_planner(model, settings, runtime.directory, cluster.query_operation_support)
            return MediaPlanner(model)

        create_deployment = functools.partial(Deployment, cluster, chunk_server, catalog.is_intact)
        scheduler = Scheduler(cluster, catalog, settings, create_model_planner, create_deployment)
        manager = ModelManager(scheduler, create_model_planner)
        nursery.start_soon(manager.run)
        metrics = Metrics()
        keyring = SnapshotKeyring(settings.data_dir, cluster)
        app = create_app(scheduler, metrics, events, endpoint.keys, manager, keyring)
        cluster.on_leave = functools.partial(_end_deployments, scheduler)

        def is_idle() -> bool:
            return not any(
                state.active_requests or state.loaded_at is None for state, _ in scheduler.list_deployments()
            )

        for task in (scheduler.run, catalog.run, keyring.run, endpoint.keys.run, *([worker.run] if worker else [])):
            nursery.start_soon(task)
        if devices:
            nursery.start_soon(complete_runtime, devices, runtime)
        nursery.start_soon(run_heartbeat, settings.data_dir)
        nursery.start_soon(metrics.history.run, scheduler.count_queued_requests)
        nursery.start_soon(cluster.links.run, is_idle)
        nursery.start_soon(inhibit_sleep, lambda: not is_idle())
        await nursery.start(serve_http, app, endpoint.sockets, endpoint.certificate)
        with contextlib.suppress(OSError):
            write_private_file(settings.data_dir / "address", url)
        await nursery.start(local_requests.serve_queries, registration, node, worker)
        _print_startup_message(
            settings,
            url,
            node.listen_address,
            credentials.build_worker_token(token, node.listen_address, settings.announce),
            endpoint,
        )
        await wait_for_shutdown(scheduler.drain_requests, scheduler.save_conversations)
        await scheduler.stop()
        nursery.cancel_scope.cancel()


def _end_deployments(scheduler: Scheduler, failure: Failure) -> None:
    """End the deployments on `failure.node` before their streams break, so that requests report the real cause."""
    for _, deployment in scheduler.list_deployments():
        if failure.node in deployment.nodes:
            deployment.stop(failure)


def _print_startup_message(
    settings: CoordinatorSettings, url: str, listen: Address, token: str, endpoint: _ApiEndpoint
) -> None:
    """Report the addresses and how to join. Secrets are printed only to a terminal, never to a log."""
    log.info("The API and the dashboard are at %s. Workers connect to %s and the port after it.", url, listen)
    has_generated_key = endpoint.api_keys and not settings.api_key
    if sys.stdout.isatty():
        print(f"\nTo add a machine, run this on it:\n\n    localai-worker start --token {token}\n", flush=True)
        print(
            f"This link opens the dashboard unlocked:\n\n    {build_dashboard_link(url, endpoint.stored_admin_key)}\n",
            flush=True,
        )
        if has_generated_key:
            print(f"The API key is {endpoint.api_keys[0]}\n", flush=True)
    else:
        log.info("`localai-coordinator token` prints the token that workers need.")
        log.info("The admin key, which unlocks the dashboard, is in %s.", settings.data_dir / "admin-key")
        if has_generated_key:
            log.info("The API key is in %s.", settings.data_dir / "api-key")
