"""Lookup of the cluster token for commands: from the running coordinator, or else from its data directory."""

import contextlib
import sys

from coordinator import credentials
from coordinator.cli.client import CoordinatorClient
from coordinator.settings import DEFAULT_ADDRESS, CoordinatorSettings, build_url
from p2p.address import get_announced_addresses
from p2p.auth.token import Token
from p2p.sanitization import escape_unprintable
from worker.common.errors import ClusterError
from worker.common.local_nodes import LocalNode, find_local_nodes
from worker.common.paths import get_default_data_dir

_ROUTE = "/api/admin/token"


def _print_notice(text: str) -> None:
    """Print `text` to standard error, so that a script that captures standard output gets only the token."""
    print(escape_unprintable(text), file=sys.stderr)


def _find_local_coordinator(settings: CoordinatorSettings) -> LocalNode | None:
    return next((node for node in find_local_nodes(settings.data_dir) if node.role == "coordinator"), None)


def _find_client(settings: CoordinatorSettings, local_node: LocalNode | None) -> CoordinatorClient | None:
    """Return a client for the running coordinator that `settings` refers to, or None if there is none."""
    if local_node:
        return None if local_node.is_starting else CoordinatorClient.from_settings(settings)
    # With default settings, use any coordinator at the default address, even if it has another data directory.
    if settings.address == DEFAULT_ADDRESS and (settings.token or settings.data_dir != get_default_data_dir()):
        return None
    url = build_url(settings.address, has_tls=bool(settings.tls_cert))
    client = CoordinatorClient(url, settings.admin_key or next(iter(settings.api_key), None), settings.tls_cert)
    try:
        client.get("/healthz")
    except ClusterError:
        if settings.admin_key and not credentials.get_token_path(settings.data_dir).exists():
            raise
        return None
    if not settings.admin_key:
        raise ClusterError(
            f"The coordinator at {client.url} does not use the data directory {settings.data_dir}, so its token is not "
            f"known here. Add {_get_coordinator_options(client)}, or set LOCALAI_ADMIN_KEY to its admin key."
        )
    return client


def _get_coordinator_options(client: CoordinatorClient) -> str:
    with contextlib.suppress(ClusterError, KeyError, TypeError):  # the request may need an API key
        if options := client.get("/api/cluster")["coordinator"]["commands"]["options"]:
            return f"`{escape_unprintable(options)}` on its machine"
    return "its --data-dir on its machine"


def _read_stored_token(settings: CoordinatorSettings, local_node: LocalNode | None, *, new: bool) -> str:
    directory, last_start = settings.data_dir, credentials.read_start_record(settings.data_dir)
    was_configured = last_start is not None and last_start.token_was_given
    if new and (was_configured or settings.token):
        raise ClusterError(credentials.CONFIGURED_TOKEN_MESSAGE)
    if new and local_node:
        raise ClusterError("The token was not changed, because the coordinator is still starting. Try again later.")
    if was_configured and not settings.token:
        state = "is still starting" if local_node else "is not running"
        raise ClusterError(
            f"The coordinator with the data directory {directory} {state}, and "
            "its token came from --token, the environment or a settings file. Give this command the same, or run it "
            "again once the coordinator serves."
        )
    if not settings.token and not credentials.get_token_path(directory).exists():
        raise ClusterError(
            f"No coordinator has used the data directory {directory}, so there is no token in it. "
            "Run `localai-coordinator serve` first. If a coordinator is running already, give this command the same "
            "--data-dir."
        )
    token = credentials.store_new_token(settings) if new else credentials.get_cluster_token(settings)
    listen = last_start.listen if last_start and not settings.listen else settings.get_listen_address("coordinator")
    return credentials.build_worker_token(
        token, listen, settings.announce or (last_start.announce if last_start else ())
    )


def _add_announced_addresses(text: str, settings: CoordinatorSettings) -> str:
    """Return token `text` with this command's --announce addresses placed before the coordinator's own."""
    token = Token.parse(text)
    extra_addresses = get_announced_addresses(token.addresses[-1].port, settings.announce)
    return Token(token.secret, tuple(dict.fromkeys((*extra_addresses, *token.addresses)))).serialize()


def get_token(settings: CoordinatorSettings) -> Token:
    """Return the cluster token. Raise ClusterError, with advice, if it cannot be determined."""
    local_node = _find_local_coordinator(settings)
    client = _find_client(settings, local_node)
    return Token.parse(client.get(_ROUTE)["token"] if client else _read_stored_token(settings, local_node, new=False))


def show_token(settings: CoordinatorSettings, *, new: bool) -> None:
    local_node = _find_local_coordinator(settings)
    if client := _find_client(settings, local_node):
        response = client.post(_ROUTE, {}) if new else client.get(_ROUTE)
        print(_add_announced_addresses(response["token"], settings))
        if new:
            names = ", ".join(response["disconnected"])
            effect = f" These workers were disconnected, and must be started with the new one: {names}." * bool(names)
            _print_notice(f"The old token no longer works.{effect}")
        return
    print(_read_stored_token(settings, local_node, new=new))
    if not local_node and not settings.token:
        _print_notice(
            f"No coordinator is running with the data directory {settings.data_dir}. This is the token for its next "
            "start. For one that runs with another directory, give its --data-dir."
        )
