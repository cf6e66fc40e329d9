"""Model downloads from the Hugging Face Hub. All functions block."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

import filelock
import safetensors
from huggingface_hub import errors

from coordinator.models import drafts
from coordinator.models.auxiliary_files import get_projector_path
from coordinator.models.gguf.metadata import read_metadata
from coordinator.models.hub import download_cache, file_selection, safetensors_converter
from coordinator.models.hub.download_progress import DownloadContext
from coordinator.models.hub.repo_listing import RepoListing, read_listing
from coordinator.models.hub.snapshot import RepoSnapshot
from coordinator.models.hub.transfer import summarize_error
from coordinator.models.source import HubSource, get_model_name
from worker.common.errors import ClusterError
from worker.common.units import format_size

log = logging.getLogger(__name__)

_CONFIG_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def fetch_model(
    source: HubSource, context: DownloadContext | None = None, *, refresh: bool = False, with_draft: bool = True
) -> Path:
    """Download `source` and return its path. A cached download needs no network access unless `refresh` is True."""
    if not refresh and (path := download_cache.find_download(source)):
        return path
    context, directory = context or DownloadContext(), download_cache.get_repo_directory(source.repo)
    with translate_hub_errors(source), _lock_repo(directory, source.repo, context):
        if not refresh and (path := download_cache.find_download(source)):  # fetched by the last lock holder
            return path
        snapshot = RepoSnapshot(fetch_listing(source, context.hub_token), directory, context)
        path = _fetch_model_files(source, snapshot, context)
        if with_draft:
            _fetch_draft(source, snapshot, path)
        download_cache.replace_symlink(download_cache.get_record_path(source), path)
        return path


def fetch_listing(source: HubSource, token: str | None) -> RepoListing:
    _normalize_socks_proxies()
    with translate_hub_errors(source):
        return read_listing(source.repo, source.revision, token)


@contextlib.contextmanager
def translate_hub_errors(source: HubSource) -> Iterator[None]:
    """Convert huggingface_hub exceptions to ClusterErrors with advice for the user."""
    try:
        yield
    except errors.GatedRepoError:
        page = f"https://huggingface.co/{source.repo}"
        raise ClusterError(f"{source.repo} is gated. Accept its terms at {page}, and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        hint = "Check the spelling, or set HF_TOKEN if it is private."
        raise ClusterError(f"{source.repo} is neither a file here nor a repo on Hugging Face. {hint}") from None
    except errors.RevisionNotFoundError:
        raise ClusterError(f"{source.repo} has no branch, tag or commit {source.revision or 'main'}.") from None
    except ClusterError:
        raise
    except Exception as error:  # huggingface_hub propagates the exceptions of whichever HTTP library it uses
        raise ClusterError(f"Cannot fetch {source.repo}: {summarize_error(error)}.") from error


@contextlib.contextmanager
def _lock_repo(directory: Path, repo: str, context: DownloadContext) -> Iterator[None]:
    """Hold the repo's file lock. The wait may take hours, but the holder aborts if its download makes no progress."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / download_cache.LOCK_FILE)

    def try_acquire() -> bool:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=1)
        return lock.is_locked

    try:
        if not try_acquire():
            with context.track_progress(f"Waiting for another download from {repo}") as report:
                report(0)
                while not try_acquire():
                    report(0)
        yield
    finally:
        lock.release()


def _normalize_socks_proxies() -> None:
    """Rewrite `socks://` proxy variables to `socks5://`. Desktops set the former, which the HTTP client rejects."""
    for name, value in list(os.environ.items()):
        if name.lower() in ("all_proxy", "http_proxy", "https_proxy") and value.startswith("socks://"):
            os.environ[name] = value.replace("socks://", "socks5://", 1)


def _fetch_model_files(source: HubSource, snapshot: RepoSnapshot, context: DownloadContext) -> Path:
    files = {name: snapshot.listing.get_size(name) for name in snapshot.listing.files}
    if source.is_directory:
        snapshot.download_files(file_selection.select_directory_files(files, source), source.name)
        return snapshot.directory
    if (selected := file_selection.select_file(files, source)) is None:
        return _import_safetensors(source, files, snapshot, context)
    projector = file_selection.select_projector(files, selected)
    voice_config = f"{selected}.json"  # the config file of a Piper voice
    extras = [name for name in (projector, voice_config) if name in files]
    snapshot.download_files(
        [*file_selection.list_part_names(selected), *filter(None, extras)], get_model_name(selected)
    )
    path = snapshot.directory / selected
    if projector and str(get_projector_path(Path(selected))) not in files:
        download_cache.replace_symlink(get_projector_path(path), snapshot.directory / projector)
    return path


def _fetch_draft(source: HubSource, snapshot: RepoSnapshot, model: Path) -> None:
    """Download the repo's draft and link it beside `model`, unless the model has its own MTP layers.

    Errors are only logged, because the draft is optional.
    """
    files = {name: snapshot.listing.get_size(name) for name in snapshot.listing.files}
    if (name := file_selection.select_draft(files, str(model.relative_to(snapshot.directory)))) is None:
        return
    try:
        with translate_hub_errors(source):
            if (speculative := read_metadata(model).speculative).mtp_layer_count:
                return
            snapshot.download_files([name], get_model_name(name))
            draft = read_metadata(snapshot.directory / name).speculative
            if reason := "it is a whole model" if draft.kind == "simple" else drafts.find_mismatch(speculative, draft):
                log.warning("%s is not used as a draft for %s: %s.", name, get_model_name(model.name), reason)
            elif (link := drafts.get_draft_path(model)) != snapshot.directory / name:
                download_cache.replace_symlink(link, snapshot.directory / name)
    except ClusterError as error:
        log.warning("%s The model will run without its draft until `localai-coordinator pull %s`.", error, source)


def _import_safetensors(
    source: HubSource, files: file_selection.FileSizes, snapshot: RepoSnapshot, context: DownloadContext
) -> Path:
    """Convert a safetensors repo to GGUF. An unsupported repo is rejected before its weights are downloaded."""
    weights = [name for name in files if re.fullmatch(r"model[^/]*\.safetensors", name)]
    size = sum(files[name] for name in weights)
    if not weights or "config.json" not in files:
        reason: str | None = "it has no safetensors model either"
    elif size > safetensors_converter.MAX_BYTES:
        reason = f"its {format_size(size)} are over the limit of {format_size(safetensors_converter.MAX_BYTES)}"
    elif (source.quant or "Q8_0").upper() not in ("Q8_0", "LATEST"):
        reason = "an import is always Q8_0"
    else:
        snapshot.download_files([name for name in _CONFIG_FILES if name in files], f"the settings of {source.name}")
        reason = safetensors_converter.find_unsupported_feature(snapshot.directory)
    if reason:
        advice = f"Name a GGUF of it instead; such repos are usually called {source.name}-GGUF."
        raise ClusterError(f"{source.repo} has no GGUF file, and cannot be imported: {reason}. {advice}")
    target = snapshot.directory / f"{source.name}.gguf"
    if not target.exists():
        snapshot.download_files(weights, source.name)
        try:
            with context.track_progress(f"Importing {source.name}") as report:
                safetensors_converter.convert_model(
                    snapshot.directory, target.with_suffix(".part"), source.name, report
                )
        except (KeyError, ValueError, safetensors.SafetensorError) as error:
            raise ClusterError(f"{source.repo} cannot be imported ({error}). Name a GGUF of it instead.") from None
        target.with_suffix(".part").rename(target)
    return target
