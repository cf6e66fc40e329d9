"""Default locations of the cache and data directories."""

import os
from pathlib import Path

import platformdirs

from worker.common.errors import ClusterError

APP_NAME = "localai-cluster"


def get_cache_dir() -> Path:
    """Return the directory for reproducible files that all of this user's nodes share: runtime and imported models."""
    return Path(os.environ.get("LOCALAI_CACHE_DIR") or platformdirs.user_cache_dir(APP_NAME)).absolute()


def get_default_data_dir() -> Path:
    return platformdirs.user_data_path(APP_NAME)


def require_data_dir(data_dir: Path) -> None:
    """Raise ClusterError if `data_dir` does not exist, so that a command fails on a mistyped --data-dir."""
    if not data_dir.is_dir():
        raise ClusterError(f"No worker has used {data_dir}. Give the worker's --data-dir.")
