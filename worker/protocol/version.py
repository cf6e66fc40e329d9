"""The output of `--version`. Both commands import this module at startup, so its own imports are lazy."""

import functools


@functools.cache
def get_package_version() -> str:
    from importlib.metadata import version

    return version("localai-cluster")


def format_version() -> str:
    """Return the version string. Nodes are compatible if the part in parentheses is equal."""
    from worker.protocol.messages import VERSION

    return f"localai-cluster {get_package_version()} ({VERSION})"
