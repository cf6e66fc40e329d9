"""The routes that manage the cluster token and the nodes."""

import datetime

import trio
from fastapi import APIRouter, Request, Response

from coordinator import credentials
from coordinator.api.admin import protocol
from coordinator.api.admin.protocol import NodeLogQuery, NodeRequest
from coordinator.api.http.auth import ADMIN_PREFIX
from coordinator.api.http.openapi import describe_body, describe_query
from coordinator.api.http.request_body import read_json_body, validate_body
from coordinator.api.http.streaming_response import make_json_response, make_no_store_response
from coordinator.cluster.nodes import Cluster
from coordinator.errors import ApiError
from coordinator.management.cluster_responses import LogEntry
from coordinator.settings import CoordinatorSettings
from worker.common.errors import ClusterError

_START_COMMAND = "localai-worker start --token"


def create_node_router(cluster: Cluster, settings: CoordinatorSettings) -> APIRouter:
    router = APIRouter(tags=["Nodes"])
    token_lock = trio.Lock()

    def describe_token() -> tuple[str, str, bool]:
        """Return the fields of a `TokenResponse`."""
        node = cluster.node
        token = credentials.build_worker_token(node.config.token, node.listen_address, settings.announce)
        return token, f"{_START_COMMAND} {token}", not settings.token

    @router.get("/api/join", name="join", summary="The command for a new worker. Only the admin key gets the token")
    async def get_join_command(request: Request) -> Response:
        is_admin = request.state.caller.is_admin
        command = protocol.TokenResponse(*describe_token()).command if is_admin else f"{_START_COMMAND} TOKEN"
        return make_no_store_response(protocol.JoinResponse(command, complete=is_admin))

    @router.get("/api/p2p", name="p2p", summary="The workers, in LocalAI's form")
    async def list_p2p_nodes() -> Response:
        now = datetime.datetime.now(datetime.UTC).isoformat()
        views = [view for view in cluster.nodes.values() if view.state != "silent"]
        nodes = [protocol.P2pNode(view.name, view.id, now) for view in views]
        return make_json_response(protocol.P2pNodeList(nodes))

    @router.get(f"{ADMIN_PREFIX}/token", name="token", summary="The token that workers need")
    async def get_token() -> Response:
        return make_no_store_response(protocol.TokenResponse(*describe_token()))

    @router.post(f"{ADMIN_PREFIX}/token", summary="Change the token, and disconnect every worker")
    async def change_token() -> Response:
        async with token_lock:
            with trio.CancelScope(shield=True):  # the stored token and the one in use must not diverge
                try:
                    new_token = await trio.to_thread.run_sync(credentials.store_new_token, settings)
                except ClusterError as error:
                    raise ApiError(409, "token_not_changed", str(error)) from None
                disconnected = await cluster.change_token(new_token)
            return make_no_store_response(protocol.TokenChangeResponse(*describe_token(), disconnected))

    @router.post(
        f"{ADMIN_PREFIX}/nodes/forget",
        name="forget",
        summary="Forget a node that has left or is lost",
        openapi_extra=describe_body(NodeRequest),
    )
    async def forget_node(request: Request) -> Response:
        body = await read_json_body(request, NodeRequest)
        node_id = cluster.resolve_node_id(body.node, preferred_ids=cluster.departed)
        name = cluster.get_display_names()[node_id]
        cluster.forget_node(node_id)
        return make_json_response(protocol.NodeReference(node_id, name))

    @router.get(
        f"{ADMIN_PREFIX}/nodes/logs",
        name="node_logs",
        summary="The end of a node's log",
        openapi_extra=describe_query(NodeLogQuery),
    )
    async def get_node_logs(request: Request) -> Response:
        query = validate_body(dict(request.query_params), NodeLogQuery, strict=False)
        node_id = cluster.resolve_node_id(query.node, preferred_ids={cluster.node.id, *cluster.nodes})
        lines = [LogEntry(line.time, line.level, line.text) for line in await cluster.fetch_log(node_id, query.lines)]
        return make_no_store_response(protocol.NodeLogResponse(node_id, cluster.get_display_names()[node_id], lines))

    return router
