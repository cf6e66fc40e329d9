"""Subcommands that manage nodes. Each imports its dependencies when it runs, so that `--help` stays fast."""

import json
import time
from urllib.parse import urlencode

import click

from coordinator.settings import CLIENT_SETTINGS, CoordinatorSettings
from p2p.sanitization import escape_unprintable
from worker.common.command import CommandGroup, with_settings
from worker.common.logs import MAX_BUFFERED_LINES

group = CommandGroup()
_node_argument = click.argument("node", help="A name as `status` shows it, or the start of an ID.")


@group.command("token")
@click.option("--new", is_flag=True, help="Change it first. Every worker is disconnected at once.")
@with_settings(CoordinatorSettings, only=("token", "listen", "announce", *CLIENT_SETTINGS))
def print_token(settings: CoordinatorSettings, new: bool) -> None:
    """Print the token that workers need, with the coordinator's addresses in it."""
    from coordinator.cli.token import show_token

    show_token(settings, new=new)


@group.command("forget")
@_node_argument
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def forget_node(settings: CoordinatorSettings, node: str) -> None:
    """Take a node that has left or is lost off the list. With the token, it can still join again."""
    from coordinator.cli.client import CoordinatorClient

    client = CoordinatorClient.from_settings(settings)
    response = client.post("/api/admin/nodes/forget", {"node": escape_unprintable(node)})
    print(escape_unprintable(f"Forgot {response['name']}."))


@group.command("logs")
@_node_argument
@click.option(
    "--lines",
    "-n",
    type=click.IntRange(1, MAX_BUFFERED_LINES),
    default=100,
    show_default=True,
    metavar="N",
    help="How many of the last lines.",
)
@click.option("--json", "as_json", is_flag=True, help="One JSON object per line.")
@with_settings(CoordinatorSettings, only=CLIENT_SETTINGS)
def print_logs(settings: CoordinatorSettings, node: str, lines: int, as_json: bool) -> None:
    """Print the end of a node's log, from whichever machine it runs on."""
    from coordinator.cli.client import CoordinatorClient

    query = urlencode({"node": escape_unprintable(node), "lines": lines})
    for line in CoordinatorClient.from_settings(settings).get(f"/api/admin/nodes/logs?{query}")["lines"]:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
        level = "" if line["level"] == "info" else f"{line['level']}: "
        print(json.dumps(line) if as_json else escape_unprintable(f"{timestamp} {level}{line['text']}"))
