"""The coordinator's registry of nodes and the status that each one reports."""

import logging
import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import trio
from msgspec import structs

from coordinator import node_names
from coordinator.cluster.links import LinkMonitor
from coordinator.cluster.resources import NodeView, ReservationMap, compute_available_resources
from coordinator.errors import ApiError
from coordinator.planner.inputs import ClusterResources
from p2p import channel
from p2p.auth.admission import PeerInfo
from p2p.auth.token import Token
from p2p.errors import P2pError
from p2p.membership.member import DisconnectReason, Member
from p2p.network_errors import NETWORK_ERRORS, describe_network_error
from p2p.node import Node
from p2p.sanitization import escape_unprintable
from worker.common import logs
from worker.common.errors import ClusterError
from worker.common.units import format_duration
from worker.engines.llama.native import client
from worker.protocol.failures import Failure
from worker.protocol.layout import CPU
from worker.protocol.messages import LogRequest, LogResponse, Service, SupportRequest, SupportResponse, WorkerStatus
from worker.protocol.queries import SupportQuery, SupportResult
from worker.service import Worker

log = logging.getLogger(__name__)

_MAX_DEPARTED_NODES = 32
_LOG_TIMEOUT_SECONDS = 10


class Cluster:
    """The registry of nodes. Each `PeerInfo` that it returns has the node's unique display name."""

    def __init__(self, node: Node, worker: Worker | None) -> None:
        self.node = node
        self.worker = worker
        self.nodes: dict[str, NodeView] = {}
        self.departed: dict[str, NodeView] = {}
        """The nodes that have left or been lost."""
        self.expected: dict[str, NodeView] = {}
        """The members from before a restart, until they rejoin or the rejoin timeout expires."""
        self._lost_during_suspend: set[str] = set()
        self.run_id = secrets.token_hex(8)
        """A random ID that is regenerated at each start and each token change."""
        self._base_names = {node.id: node.config.name}
        self._display_names = dict(self._base_names)
        self.links = LinkMonitor(node, self._list_live_peers, self._on_link_change)
        self.epoch = 0
        """A counter that increases when a node joins, leaves or changes state, or a link changes significantly."""
        self.on_change: Callable[[], None] = lambda: None
        self.on_leave: Callable[[Failure], None] = lambda _: None
        """The callback for a deliberate departure. It receives the failure for any deployment still on that node."""
        node.member_listeners.append(self._on_member_change)
        if worker is not None:
            worker.on_status_change = lambda: self._update_node(
                NodeView(node.get_peer_info(), _get_node_state("live", worker.status), worker.status)
            )
            worker.on_status_change()

    def _list_live_peers(self) -> list[PeerInfo]:
        return [view.peer_info for view in self.nodes.values() if view.state == "live"]

    def _on_link_change(self) -> None:
        self.epoch += 1
        self.on_change()

    async def wait_for_link_probes(self) -> None:
        await self.links.wait_for_link_probes()

    def get_peer_info(self, node_id: str) -> PeerInfo:
        if node_id == self.node.id:
            return structs.replace(self.node.get_peer_info(), name=self._display_names[node_id])
        if view := self.nodes.get(node_id) or self.departed.get(node_id):
            return view.peer_info
        return PeerInfo(node_id, self._display_names[node_id], ())  # the node was forgotten during planning

    def get_reserved_deployments(self) -> set[str]:
        """Return the IDs of the deployments for which any node has reserved memory."""
        return {
            reservation.deployment for view in self.nodes.values() for reservation in view.worker_status.reservations
        }

    def get_resources(
        self, reservations: ReservationMap, excluded_ids: Collection[str] = (), absent_nodes: Iterable[NodeView] = ()
    ) -> ClusterResources:
        resources = compute_available_resources([*self.nodes.values(), *absent_nodes], reservations, excluded_ids)
        local_id = self.node.id
        return replace(
            resources,
            get_link=self.links.get_link_stats,
            local_node_id=local_id if self.worker else None,
            coordinator_id=local_id,
        )

    def get_display_names(self) -> dict[str, str]:
        """Return the display name of each node ID, including forgotten nodes, which a model's problem may name."""
        return self._display_names

    def _update_display_names(self) -> None:
        """Recompute the display names after the set of listed nodes has changed."""
        tables = (self.nodes, self.departed, self.expected)
        listed_ids = {self.node.id}.union(*tables)
        self._base_names = {id: name for id, name in self._base_names.items() if id in listed_ids}
        self._display_names = self._display_names | node_names.disambiguate_names(self._base_names)
        for table in tables:
            table |= {id: self._with_display_name(view) for id, view in table.items()}

    def _with_display_name(self, view: NodeView) -> NodeView:
        return structs.replace(view, peer_info=structs.replace(view.peer_info, name=self._display_names[view.id]))

    def set_expected_nodes(self, views: Iterable[NodeView]) -> None:
        self.expected = {view.id: view for view in views if view.id not in self._base_names}
        self._base_names |= {id: node_names.strip_tag(id, view.name) for id, view in self.expected.items()}
        self._update_display_names()

    def list_returning_nodes(self) -> list[NodeView]:
        """Return the workers that the coordinator's recent suspend disconnected, as they will be after rejoining."""
        if not self.node.suspend_detector.get_remaining_grace():
            self._lost_during_suspend.clear()
            return []
        views = [view for view in self.nodes.values() if view.state == "silent"]
        views += [view for id, view in self.departed.items() if id in self._lost_during_suspend]
        ready = [view for view in views if view.worker_status.state == "ready"]
        return [
            NodeView(view.peer_info, "live", structs.replace(view.worker_status, reservations=())) for view in ready
        ]

    def attribute_to_suspend(self, failure: Failure) -> Failure:
        """Return `failure`, with the coordinator's recent suspend as its cause if the suspend can explain it."""
        view, detector = self.departed.get(failure.node), self.node.suspend_detector
        if failure.kind != "lost" or not detector.get_remaining_grace() or (view and view.state == "left"):
            return failure
        duration = format_duration(detector.duration_seconds)
        cause = f"the coordinator was asleep for {duration}, and lost its connection to the model"
        return structs.replace(failure, detail=cause)

    def resolve_node_id(self, query: str, preferred_ids: Collection[str]) -> str:
        """Return the ID of the one node that matches `query`. If several match, `preferred_ids` breaks the tie."""
        display_names = {id: self._display_names[id] for id in self._base_names}
        matches = node_names.find_matching_ids(query, display_names)
        matches = [id for id in matches if id in preferred_ids] or matches
        if len(matches) == 1:
            return matches[0]
        names = ", ".join(sorted(display_names[id] for id in matches or display_names))
        if matches:
            raise ApiError(400, "ambiguous_node", f"{query!r} could be any of these nodes: {names}.", "node")
        raise ApiError(404, "node_not_found", f"There is no node {query!r}. The nodes are: {names}.", "node")

    def forget_node(self, node_id: str) -> None:
        name = self._display_names[node_id]
        if not (self.departed.pop(node_id, None) or self.expected.pop(node_id, None)):
            advice = "is the coordinator" if node_id == self.node.id else "is still a member. Stop its worker first"
            if node_id in self.nodes and self.nodes[node_id].state == "silent":
                advice = "is silent. It can be forgotten once it is lost, which takes up to a minute"
            raise ApiError(409, "node_present", f"{name} {advice}.", "node")
        log.info("%s is forgotten.", name)
        self._update_display_names()
        self.on_change()

    async def change_token(self, token: Token) -> list[str]:
        """Replace the cluster token, and return the names of the workers that this disconnects."""
        names = sorted(self._display_names.get(id, member.peer_info.name) for id, member in self.node.members.items())
        logs.register_secrets(token.secret)
        log.info("The token has been changed. Each worker must be started with the new one.")
        self.run_id = secrets.token_hex(8)
        self.set_expected_nodes([])
        await self.node.change_token(token)
        return names

    async def fetch_log(self, node_id: str, line_count: int) -> list[logs.LogLine]:
        if node_id == self.node.id:
            return logs.get_recent_lines(line_count)
        name, advice = self._display_names[node_id], "Read its log on that machine."
        if node_id not in self.nodes:
            raise ApiError(409, "node_absent", f"{name} is not connected. {advice}", "node")
        try:
            with trio.fail_after(_LOG_TIMEOUT_SECONDS):
                async with await self.node.stream_manager.open_stream(
                    self.get_peer_info(node_id), Service.LOG, LogRequest(line_count)
                ) as stream:
                    log_lines = (await channel.Channel(stream).receive(LogResponse)).lines
        except NETWORK_ERRORS as error:
            raise ApiError(
                503, "node_lost", f"{name} did not give its log: {describe_network_error(error)}. {advice}"
            ) from None
        # A worker cannot redact secrets that only the coordinator knows.
        return [
            line._replace(text=escape_unprintable(logs.redact_secrets(line.text))) for line in log_lines[-line_count:]
        ]

    async def query_operation_support(self, node_id: str, query: SupportQuery) -> list[SupportResult]:
        try:
            with trio.fail_after(client.QUERY_TIMEOUT_SECONDS + 10):
                stream = await self.node.stream_manager.open_stream(
                    self.get_peer_info(node_id), Service.SUPPORT, SupportRequest(query)
                )
                async with stream:
                    response: SupportResponse | Failure = await channel.Channel(stream).receive(
                        SupportResponse | Failure
                    )
        except NETWORK_ERRORS as error:
            raise ClusterError(describe_network_error(error)) from None
        if isinstance(response, Failure):
            raise ClusterError(response.format_cause())
        return response.results

    def _record_departure(self, view: NodeView, reason: DisconnectReason | None) -> None:
        id, name, is_deliberate = view.id, view.name, reason is not None or view.state == "draining"
        self.departed[id] = structs.replace(view, state="left" if is_deliberate else "lost")
        if len(self.departed) > _MAX_DEPARTED_NODES:
            del self.departed[next(iter(self.departed))]
            self._update_display_names()
        self.links.remove_node(id)
        if is_deliberate:
            description = "was disconnected when the token was changed" if reason == "token_changed" else "left"
            log.info("%s %s.", name, description)
            self.on_leave(Failure("lost", id, f"node {name} {description}"))
        elif self.node.suspend_detector.get_remaining_grace():
            self._lost_during_suspend.add(id)
            log.warning("%s left while this node slept.", name)
        else:
            log.warning("%s was lost.", name)
        self.epoch += 1
        self.on_change()

    def _on_member_change(self, member: Member) -> None:
        if member.state == "gone":
            if view := self.nodes.pop(member.peer_info.id, None):
                self._record_departure(view, member.disconnect_reason)
        elif member.status:
            try:
                worker_status: WorkerStatus = channel.decode_message(member.status, WorkerStatus)
            except P2pError as error:
                log.warning("From %s, %s.", self._display_names.get(member.peer_info.id, member.peer_info.name), error)
                return
            if any(device.name == CPU for device in worker_status.devices):
                self._update_node(
                    NodeView(member.peer_info, _get_node_state(member.state, worker_status), worker_status)
                )

    def _update_node(self, view: NodeView) -> None:
        """Store `view`, whose name must be the node's base name and not its display name."""
        id, previous = view.id, self.nodes.get(view.id)
        self.nodes[id] = view
        if previous is None:
            self._base_names[id] = view.name
            self._lost_during_suspend.discard(id)
            self.departed.pop(id, None)
            self.expected.pop(id, None)
            self._update_display_names()
        self.nodes[id] = view = self._with_display_name(view)
        for peer, link in view.worker_status.path_changes.items():
            if previous and previous.worker_status.path_changes.get(peer) != link:
                self.links.record_path_change(id, peer, link)
        if previous is not None and _get_capabilities(previous.worker_status) != _get_capabilities(view.worker_status):
            self.epoch += 1
        if previous is None or previous.state != view.state:
            self.epoch += 1
            if previous is None and view.id != self.node.id:
                log.info(
                    "%s joined, with %s.", view.name, ", ".join(device.name for device in view.worker_status.devices)
                )
                for problem in view.worker_status.problems:
                    log.warning("On %s: %s", view.name, problem)
            elif previous is not None:
                log.log(logging.WARNING if view.state == "silent" else logging.INFO, "%s is %s.", view.name, view.state)
        self.on_change()


def _get_node_state(membership_state: str, worker_status: WorkerStatus) -> str:
    return worker_status.state if membership_state == "live" and worker_status.state != "ready" else membership_state


def _get_capabilities(worker_status: WorkerStatus) -> object:
    """Return the fields of `worker_status` that change as more of the node's runtime is built."""
    return worker_status.can_head, worker_status.gpu_pending, [device.name for device in worker_status.devices]
