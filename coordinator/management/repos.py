"""Lists the quantisations in a Hugging Face repo, with a fit estimate for each. These functions block."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from coordinator.management.estimates import EstimateInputs, estimate_fit
from coordinator.management.model_entries import detect_quantisation
from coordinator.management.responses import QuantisationEntry, RepoSummary
from coordinator.models.gguf import header
from coordinator.models.gguf.size_profile import SizeProfile, build_size_profile
from coordinator.models.hub import client, download_cache, file_selection, transfer
from coordinator.models.hub.repo_listing import RepoListing
from coordinator.models.source import HubSource, get_model_name, parse_source
from coordinator.planner.inputs import ClusterResources
from coordinator.settings import CoordinatorSettings
from worker.common.errors import ClusterError

_PARAMETER_COUNT = re.compile(r"(?<![a-z0-9.])[ae]?(?:\d+x)?\d+(?:\.\d+)?[mbt](?![a-z0-9])", re.IGNORECASE)
_MAX_FAMILIES = 4
# The first part's header includes the vocabulary, of up to about 16 MiB. Later parts have small headers.
_HEADER_BYTES = (256 << 10, 8 << 20, 16 << 20, 64 << 20)


def describe_repo(
    text: str, settings: CoordinatorSettings, resources: ClusterResources | None, token: str | None
) -> RepoSummary:
    """Summarize the repo named by `text`.

    A repo may have thirty quantisations, so one header is read per parameter count and scaled to the other files.
    """
    if not isinstance(source := parse_source(text, settings.data_dir), HubSource):
        raise ClusterError(f"{text[:200]!r} is neither a model here nor a repo. Write a repo like owner/repo.")
    listing = client.fetch_listing(source, token)
    sizes = {name: listing.get_size(name) for name in listing.files}
    if not (sources := file_selection.list_model_sources(sizes, source)):
        advice = "`pull` imports small Llama models. For others, such repos are usually called"
        raise ClusterError(f"{source.repo} has no GGUF model. {advice} {source.repo.split('/')[1]}-GGUF.")
    default = file_selection.select_file(sizes, HubSource(source.repo))
    directory = download_cache.get_repo_directory(source.repo) / listing.commit
    weights = {file: sum(sizes[part] for part in file_selection.list_part_names(file)) for file in sources}
    families: dict[tuple[str, ...], list[str]] = {}
    for file in sorted(sources, key=lambda file: (file != default, len(file_selection.list_part_names(file)))):
        families.setdefault(tuple(_PARAMETER_COUNT.findall(get_model_name(file).upper())), []).append(file)

    profiles, notes = {}, []
    for first, *others in list(families.values())[:_MAX_FAMILIES]:
        try:
            with client.translate_hub_errors(source):
                profiles[first] = _read_profile(listing, file_selection.list_part_names(first))
        except ClusterError as error:
            notes.append(f"There is no estimate for {get_model_name(first)} and its other quantisations. {error}")
            continue
        profiles |= {file: profiles[first].scale_weights(weights[file] / weights[first]) for file in others}
    if len(families) > _MAX_FAMILIES:
        notes.append(f"It has {len(families)} sizes of model, and only {_MAX_FAMILIES} of them are estimated.")

    models = []
    for file in sorted(sources, key=weights.__getitem__):
        projector_bytes = sizes.get(file_selection.select_projector(sizes, file) or "", 0)
        fit = None
        if profile := profiles.get(file):
            fit = estimate_fit(EstimateInputs.from_profile(profile, settings, projector_bytes), resources)
            if not any(file == family[0] for family in families.values()):
                fit = msgspec.structs.replace(fit, basis="scaled")
        is_downloaded = all((directory / part).exists() for part in file_selection.list_part_names(file))
        name, label = get_model_name(file), detect_quantisation(Path(file), profile)
        size = weights[file] + projector_bytes
        models.append(QuantisationEntry(str(sources[file]), name, label, size, file == default, is_downloaded, fit))
    existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
    return RepoSummary(source.repo, models, shutil.disk_usage(existing_directory).free, notes)


def _read_profile(listing: RepoListing, parts: Sequence[str]) -> SizeProfile:
    return build_size_profile([_read_header(listing, part) for part in parts])


def _read_header(listing: RepoListing, name: str) -> header.GgufHeader:
    data = b""
    for end in _HEADER_BYTES:
        data += transfer.read_range(listing, name, len(data), end)
        try:
            return header.parse_header(data, name, listing.get_size(name))
        except header.TruncatedHeaderError:
            continue
    raise ClusterError(f"The header of {name} has no end.")
