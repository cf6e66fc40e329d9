"""The `keys` subcommands. Each imports its dependencies when it runs, so that `--help` stays fast."""

import json
import sys
import time

import click

from coordinator.settings import CLIENT_SETTINGS, CoordinatorSettings
from p2p.sanitization import escape_unprintable
from worker.common.command import CommandGroup, json_option, with_settings

group = CommandGroup("keys", help="Add, list and revoke API keys while the coordinator runs.")
_ROUTE = "/api/admin/keys"


@group.command("add")
@click.argument("name", help="Whose key it is, as `keys list` and `requests` will show it.")
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def add_key(settings: CoordinatorSettings, name: str) -> None:
    """Make an API key, and print it. It is stored only as a hash, so it cannot be shown again."""
    from coordinator.cli.client import CoordinatorClient

    response = CoordinatorClient.from_settings(settings).post(_ROUTE, {"name": escape_unprintable(name.strip())})
    print(response["key"])
    if response["is_first"]:
        print("From now on every client needs a key, even on this machine.", file=sys.stderr)


@group.command("list")
@json_option
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def list_keys(settings: CoordinatorSettings, as_json: bool) -> None:
    """Show each key's name and usage."""
    from coordinator.cli.client import CoordinatorClient
    from coordinator.cli.plain_table import print_table

    listing = CoordinatorClient.from_settings(settings).get(_ROUTE)
    if as_json:
        return print(json.dumps(listing, indent=2))
    rows = []
    for key in listing["keys"]:
        counts = [key["usage"][name] for name in ("requests", "prompt_tokens", "cached_tokens", "output_tokens")]
        rows.append([key["name"], _format_time(key["created_at"]), _format_time(key["usage"]["last_used_at"]), *counts])
    print_table(["Name", "Added", "Last used", "Requests", "Prompt tokens", "Cached", "Output tokens"], rows)


@group.command("revoke")
@click.argument("name", help="A name as `keys list` shows it.")
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def revoke_key(settings: CoordinatorSettings, name: str) -> None:
    """Refuse a key from now on, and end its running requests."""
    from coordinator.cli.client import CoordinatorClient

    client = CoordinatorClient.from_settings(settings)
    response = client.post(f"{_ROUTE}/revoke", {"name": escape_unprintable(name.strip())})
    print(escape_unprintable(f"Revoked {response['name']}."))


def _format_time(timestamp: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp)) if timestamp else ""
