"""The environment variables that select a download's proxy, endpoint and cache. This module imports quickly."""

import hashlib
import os

_DOWNLOAD_VARIABLES = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "HF_ENDPOINT", "LOCALAI_CACHE_DIR")


def hash_download_variables() -> dict[str, str]:
    """Return a digest of each variable that is set. Values are hashed because a proxy URL may contain a password."""
    values = {name: os.environ.get(name.lower()) or os.environ.get(name) for name in _DOWNLOAD_VARIABLES}
    return {name: hashlib.sha256(os.fsencode(value)).hexdigest()[:16] for name, value in values.items() if value}
