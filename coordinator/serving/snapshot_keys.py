"""Derives the key of a deployment's snapshots for each API key, and has nodes delete those that no key can open."""

import contextlib
import logging
from pathlib import Path

import msgspec
import trio
from blake3 import blake3

from coordinator import snapshot_secrets
from coordinator.cluster.nodes import Cluster
from coordinator.deployments.deployment import Deployment
from coordinator.models.model import Model
from p2p.network_errors import NETWORK_ERRORS
from worker.protocol.layout import Layout
from worker.protocol.messages import LLAMA_VERSION, LlamaEngineSpec, Service
from worker.protocol.snapshots import RetainNamespacesRequest, SnapshotKey

log = logging.getLogger(__name__)

_KEY_CONTEXT = "localai-cluster snapshot key, version 1"
_REFRESH_SECONDS = 2
_REQUEST_TIMEOUT_SECONDS = 30


def describe_state_inputs(spec: LlamaEngineSpec, layout: Layout, *, has_long_rope: bool) -> bytes:
    """Serialize everything besides the tokens that determines a conversation's state, or the node that has each part.

    The context size and the slot counts are not among them, except that LongRoPE chooses its factors by the former.
    """
    options, config = spec.engine_options, spec.context_config
    return msgspec.msgpack.encode(
        (
            LLAMA_VERSION,
            [[file.key for file in files] for files in (spec.parts, spec.draft)],
            [(file.key, scale) for file, scale in spec.adapters],
            (options.cache_types, options.flash_attention, options.speculative_config, options.arguments),
            (config.attention == "plain", has_long_rope and (config.kv_cache_tokens, config.context_size)),
            (layout.shares, [layout.get_layers(node) for node in layout.rpc_nodes]),
        )
    )


class SnapshotKeyring:
    def __init__(self, data_dir: Path, cluster: Cluster) -> None:
        self._data_dir, self._cluster = data_dir, cluster
        self._secret_paths: dict[Path, Path] = {}
        self._secrets: dict[Path, str] = {}
        self._lock = trio.Lock()
        self._synced_nodes: dict[str, tuple[str, ...]] = {}
        """The namespaces in which each live node may have snapshots."""

    async def get_key(self, deployment: Deployment, owner: bytes) -> SnapshotKey | None:
        """Return the key for the conversations of `owner`, or None if the secret cannot be stored."""
        model, spec = deployment.model, deployment.engine_spec
        assert isinstance(model, Model)
        assert isinstance(spec, LlamaEngineSpec)
        model_path = model.metadata.parts[0]
        if not (secret := self._secrets.get(self._secret_paths.get(model_path, model_path))):
            with contextlib.suppress(OSError), trio.move_on_after(_REQUEST_TIMEOUT_SECONDS):
                secret = await self._load_secret(model_path)
        if not secret:
            return None
        has_long_rope = "rope_factors_long.weight" in model.metadata.tensor_locations
        inputs = describe_state_inputs(spec, deployment.plan.layout, has_long_rope=has_long_rope)
        key = blake3(msgspec.msgpack.encode((secret, owner, inputs)), derive_key_context=_KEY_CONTEXT).digest()
        return SnapshotKey(snapshot_secrets.get_namespace(secret), key)

    def is_current(self, key: SnapshotKey) -> bool:
        """Return whether the secret of `key` still exists."""
        return key.namespace in map(snapshot_secrets.get_namespace, self._secrets.values())

    async def _load_secret(self, model_path: Path) -> str:
        def load_secret() -> tuple[Path, str]:
            path = snapshot_secrets.get_secret_path(self._data_dir, model_path)
            return path, snapshot_secrets.load_secret(path)

        async with self._lock:
            path, secret = await trio.to_thread.run_sync(load_secret, abandon_on_cancel=True)
            self._secret_paths[model_path], self._secrets[path] = path, secret
            # The secret may be deleted before the next refresh, which must still count its namespace as removed.
            namespace = snapshot_secrets.get_namespace(secret)
            self._synced_nodes = {node: (*namespaces, namespace) for node, namespaces in self._synced_nodes.items()}
        return secret

    async def run(self) -> None:
        """Follow the secrets on disk, which commands in other processes delete, and keep the nodes up to date."""
        async with trio.open_nursery() as nursery:
            while True:
                with contextlib.suppress(OSError):
                    async with self._lock:
                        self._secrets = await trio.to_thread.run_sync(
                            snapshot_secrets.read_secrets, self._data_dir, abandon_on_cancel=True
                        )
                    namespaces = tuple(sorted(map(snapshot_secrets.get_namespace, self._secrets.values())))
                    previous, self._synced_nodes = self._synced_nodes, dict.fromkeys(self._cluster.nodes, namespaces)
                    for node in self._synced_nodes:
                        # A new secret deletes nothing, and its namespace may already be in use.
                        if node not in previous or set(previous[node]) - set(namespaces):
                            nursery.start_soon(self._send_namespaces, node, namespaces)
                await trio.sleep(_REFRESH_SECONDS)

    async def _send_namespaces(self, node: str, namespaces: tuple[str, ...]) -> None:
        peer, stream_manager = self._cluster.get_peer_info(node), self._cluster.node.stream_manager
        try:
            with trio.fail_after(_REQUEST_TIMEOUT_SECONDS):
                request = RetainNamespacesRequest(namespaces)
                async with await stream_manager.open_stream(peer, Service.SNAPSHOT_NAMESPACES, request) as stream:
                    await stream.receive_some()
        except NETWORK_ERRORS:
            self._synced_nodes.pop(node, None)
