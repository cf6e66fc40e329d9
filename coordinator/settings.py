"""The coordinator's settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import urlencode

from p2p.address import WILDCARD_HOST, Address, parse_address
from worker.common.options import declare_option
from worker.common.settings import WorkerSettings, parse_path
from worker.common.units import parse_duration

SplitMode = Literal["auto", "layer", "tensor"]
DEFAULT_ADDRESS = Address("127.0.0.1", 8080)
CLIENT_SETTINGS = ("address", "api_key", "admin_key", "tls_cert", "data_dir")
"""Names of the settings taken by a command that calls a running coordinator."""


class HttpsAddress(Address):
    """An address that was given with `https://`."""


def build_url(address: Address, *, has_tls: bool = False) -> str:
    """Return the URL at which this machine reaches an API that listens on `address`."""
    scheme = "https" if has_tls or isinstance(address, HttpsAddress) else "http"
    return f"{scheme}://{Address('127.0.0.1', address.port) if address.host in (WILDCARD_HOST, '::') else address}"


def build_dashboard_link(url: str, key: str) -> str:
    """Return a dashboard URL with `key` in its fragment, which a browser never sends to a server."""
    return f"{url}/#{urlencode({'key': key})}"


def parse_shares(text: str) -> tuple[float, ...]:
    try:
        shares = tuple(float(word) for word in text.split(","))
    except ValueError:
        shares = ()
    if not any(shares) or not all(math.isfinite(share) and 0 <= share < 1e9 for share in shares):
        raise ValueError(f"takes one share per node, like 1,1,1, not {text!r}")
    return shares


def parse_split_mode(text: str) -> str:
    if (mode := text.strip().lower()) not in get_args(SplitMode):
        raise ValueError(f"takes auto, layer or tensor, not {text!r}")
    return mode


def _parse_http_address(text: str) -> Address:
    scheme, _, location = text.strip().rstrip("/").rpartition("://")
    if scheme.lower() == "https":
        return HttpsAddress(*parse_address(location, 443))
    return parse_address(location if scheme.lower() in ("", "http") else text, DEFAULT_ADDRESS.port)


@dataclass(frozen=True)
class CoordinatorSettings(WorkerSettings):
    models: tuple[str, ...] = ()
    """The settings file's `models`. It has no flag, because `serve` takes models as arguments."""
    address: Address = declare_option(
        DEFAULT_ADDRESS,
        f"Where the HTTP API listens. Default: {DEFAULT_ADDRESS}. Any address but loopback needs a key.",
        metavar="HOST:PORT",
        parse=_parse_http_address,
        aliases=("ADDRESS",),
    )
    api_key: tuple[str, ...] = declare_option(
        (),
        "A key that callers must give. Made and stored if the address needs one.",
        metavar="KEY",
        aliases=("API_KEY",),
    )
    admin_key: str | None = declare_option(
        None,
        "The key for keys, the token, downloads, removal, logs and nodes. Default: one that is made and stored.",
        metavar="KEY",
    )
    tls_cert: Path | None = declare_option(
        None,
        "A PEM certificate chain, with which the API serves HTTPS. Other commands trust it.",
        metavar="FILE",
        parse=parse_path,
    )
    tls_key: Path | None = declare_option(None, "The certificate's private key.", metavar="FILE", parse=parse_path)
    context_size: int | None = declare_option(
        None,
        "Tokens per request. Default: 32768, within the model's limit, or less if that is faster. -1 is that limit.",
        metavar="N",
        aliases=("CONTEXT_SIZE",),
        min=-1,
    )
    parallel: int | None = declare_option(
        None,
        "Requests that a model serves at once. Default: up to 4 long or 16 short ones, as memory allows.",
        metavar="N",
        min=1,
        max=256,
    )
    tensor_split: tuple[float, ...] = declare_option(
        (),
        "One share of the model per node, the head's first. A model waits until that many are live.",
        metavar="1,1,1",
        parse=parse_shares,
        multiple=False,
    )
    split_mode: SplitMode = declare_option(
        "auto",
        "layer gives each node some layers, and tensor gives it a slice of every layer. "
        "Default: auto, which is the faster one, or layer with --tensor-split.",
        metavar="MODE",
        parse=parse_split_mode,
    )
    no_worker: bool = declare_option(False, "Hold no layers on this machine.")
    no_forwarding: bool = declare_option(False, "Send activations through the head, not from shard to shard.")
    no_speculation: bool = declare_option(False, "Turn off speculative decoding: n-grams, MTP layers and drafts.")
    recovery_timeout: float = declare_option(
        10,
        "How long a request waits for a silent node to answer again, or for a new plan after one is lost. "
        "Default: 10s; 0 fails it at once.",
        metavar="TIME",
        parse=parse_duration,
    )
    max_queue: int = declare_option(
        64, "Requests that each key may have waiting for a model. Default: 64.", metavar="N", min=1
    )
    max_replicas: int = declare_option(4, "Copies of a busy model, on spare nodes. Default: 4.", metavar="N", min=1)
    replica_idle_timeout: float = declare_option(
        120, "When an idle extra copy is unloaded. Default: 2m.", metavar="TIME", parse=parse_duration
    )
    max_active_backends: int = declare_option(
        0, "Models loaded at once. Default: as many as fit.", metavar="N", aliases=("MAX_ACTIVE_BACKENDS",), min=0
    )
    single_active_backend: bool = declare_option(
        False, "Keep one model loaded at a time.", aliases=("SINGLE_ACTIVE_BACKEND",)
    )
    watchdog_idle: bool = declare_option(False, "Unload a model that has been idle.", aliases=("WATCHDOG_IDLE",))
    watchdog_idle_timeout: float = declare_option(
        900, "After how long. Default: 15m.", metavar="TIME", parse=parse_duration, aliases=("WATCHDOG_IDLE_TIMEOUT",)
    )
    watchdog_busy: bool = declare_option(
        False, "Unload a model when a request runs too long.", aliases=("WATCHDOG_BUSY",)
    )
    watchdog_busy_timeout: float = declare_option(
        300, "After how long. Default: 5m.", metavar="TIME", parse=parse_duration, aliases=("WATCHDOG_BUSY_TIMEOUT",)
    )
    cors: bool = declare_option(False, "Let web pages on other origins call the API.", aliases=("CORS",))
    cors_allow_origins: tuple[str, ...] = declare_option(
        (), "The origins that may. Default with --cors: any.", metavar="ORIGIN", aliases=("CORS_ALLOW_ORIGINS",)
    )

    @property
    def models_directory(self) -> Path:
        return self.models_path or Path("models").absolute()
