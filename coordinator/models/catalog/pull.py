"""The `pull` operation, which adds a model to the models directory. All functions block."""

import contextlib
import logging
import os
from pathlib import Path

from coordinator.models.auxiliary_files import get_projector_path
from coordinator.models.catalog.digest_cache import DigestCache
from coordinator.models.catalog.model_factory import ModelFactory, download_model, get_auxiliary_kind, load_model
from coordinator.models.catalog.scan import CatalogScan
from coordinator.models.drafts import get_draft_path
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.hub import download_cache
from coordinator.models.hub.download_progress import DownloadContext
from coordinator.models.model import Model
from coordinator.models.source import YAML_SUFFIXES, HubSource, get_model_name, parse_source
from worker.common.errors import ClusterError

log = logging.getLogger(__name__)


def pull_model(text: str, directory: Path, context: DownloadContext | None = None) -> list[str]:
    """Download or link the source `text` into `directory`. Return the API names under which it is served."""
    source, context, directory = parse_source(text, Path()), context or DownloadContext(), directory.absolute()
    directory.mkdir(parents=True, exist_ok=True)  # fail before a download that may take hours
    is_config = isinstance(source, Path) and source.suffix.lower() in YAML_SUFFIXES
    added_path = (
        _add_config(Path(str(source)), directory, context) if is_config else _add_weights(source, directory, context)
    )
    names = _get_served_names(added_path, directory)
    log.info("%s is in %s.", ", ".join(names), directory)
    return names


def _is_served_from(directory: Path, path: Path) -> bool:
    location, root = path.parent.resolve() / path.name, directory.resolve()
    return location.is_relative_to(root) and not any(part.startswith(".") for part in location.relative_to(root).parts)


def _get_cached_path(source: HubSource) -> Path:
    if (path := download_cache.find_download(source)) is None:
        raise ClusterError(f"{source} has yet to be downloaded.")
    return path


def _get_served_names(added_path: Path, directory: Path) -> list[str]:
    """Return the names of `added_path`, or else of the YAML entries that reference it. Raises ClusterError if none."""
    scan = CatalogScan([], directory, ModelFactory(_get_cached_path, DigestCache(None)), speculation=False)

    def is_added_file(path: Path | HubSource) -> bool:
        return isinstance(path, Path) and os.path.realpath(path) == os.path.realpath(added_path)

    own_names = [
        name for name, origin in scan.origins.items() if is_added_file(origin) and origin.name == added_path.name
    ]
    yaml_names = [
        name
        for name, model in scan.models.items()
        if isinstance(model, Model) and is_added_file(model.metadata.parts[0])
    ]
    if names := [name for name in own_names if name in scan.models] or yaml_names:
        return names
    name = next(iter(own_names), get_model_name(added_path.name))
    reason = scan.problems.get(name) if own_names else None
    if name in scan.origins and not reason:
        reason = f"{scan.origins[name]} {'disables' if name in scan.disabled else 'already has'} the name {name}."
    raise ClusterError(
        f"{added_path} is there, but is not served. {reason or 'A YAML file in the directory disables it.'}"
    )


def _add_config(path: Path, directory: Path, context: DownloadContext) -> Path:
    """Download the files that the YAML file at `path` references, and link the YAML file into `directory`.

    The link is kept only if the YAML's relative paths resolve to the same files from `directory`.
    """
    factory = ModelFactory(lambda source: download_model(source, context), DigestCache(None))

    def list_file_ids(config_path: Path) -> list[object]:
        return [
            file.file_id
            for model in factory.create_models(config_path)
            for files in model.file_groups
            for file in files
        ]

    file_ids = list_file_ids(path)
    if _is_served_from(directory, path):
        return path
    link = directory / path.name.lstrip(".")
    if os.path.exists(link) and not link.samefile(path):
        raise ClusterError(f"{link} already exists, and was left as it is. Rename {path}, or remove that model.")
    _create_links({link: path})
    with contextlib.suppress(ClusterError):
        if list_file_ids(link) == file_ids:
            return link
    link.unlink()
    advice = f"Move it into {directory} with those files, or write their whole paths."
    raise ClusterError(f"{path} was not added, because it names files that lie beside it. {advice}")


def _add_weights(source: Path | HubSource, directory: Path, context: DownloadContext) -> Path:
    if isinstance(source, HubSource):
        from coordinator.models.hub import client  # slow to import

        path = client.fetch_model(source, context, refresh=True)
    else:
        path = source
    if kind := get_auxiliary_kind(path):
        raise ClusterError(f"{path} is {kind}, not a model, so it was not added to {directory}.")
    model = load_model(path, download_model)
    assert isinstance(model, Model)
    if path.suffix.lower() == ".gguf" and _is_served_from(directory, path):
        return model.metadata.parts[0]
    links = _link_weights(model.metadata.parts[0], model.draft.parts[0] if model.draft else None, directory)
    if isinstance(source, HubSource):
        download_cache.record_links(download_cache.get_repo_directory(source.repo), links)
    return links[-1]


def _link_weights(model: Path, draft: Path | None, directory: Path) -> list[Path]:
    """Symlink the model's files into `directory`, so that the weights are stored once. Return the links."""

    def get_link_path(file: Path) -> Path:
        """Return the link path for `file`. The catalog serves only non-hidden names that end in `.gguf`."""
        return directory / (file.name.lstrip(".") + ".gguf" * (file.suffix.lower() != ".gguf"))

    projector, first_link = get_projector_path(model), get_link_path(model)
    auxiliary_links = {
        get_link_path(projector): projector if projector.exists() else None,
        get_link_path(get_draft_path(model)): draft,
    }
    # Link the first part last, so that a running coordinator discovers the model only when it is complete.
    links = {link: file for link, file in auxiliary_links.items() if file}
    links |= {get_link_path(part): part for part in reversed(list_parts(model))}
    replaced = (
        first_link.readlink()
        if first_link.is_symlink() and first_link.exists() and not first_link.samefile(model)
        else None
    )
    _create_links(links)
    if replaced:
        log.warning("%s replaces %s.", model, replaced)
        for link, file in auxiliary_links.items():
            if file is None and link.is_symlink():
                link.unlink()
    return list(links)


def _create_links(links: dict[Path, Path]) -> None:
    """Create each symlink in `links`. An existing symlink is replaced; a regular file raises ClusterError."""
    links = {link: file for link, file in links.items() if link.resolve() != file.resolve()}
    for link, file in links.items():
        if link.exists() and not link.is_symlink():
            raise ClusterError(f"{link} already exists, and was left as it is. The new one is at {file}.")
    for link, file in links.items():
        download_cache.replace_symlink(link, file)
