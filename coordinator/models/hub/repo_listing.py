"""The file listing of a Hugging Face repo at one commit."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

import huggingface_hub as hf
from huggingface_hub.hf_api import RepoSibling

from coordinator.models.source import SEGMENT_PATTERN
from worker.common.errors import ClusterError

READ_TIMEOUT_SECONDS = 60
"""The maximum time without data from the hub. It does not limit a download's total duration."""


@dataclass(frozen=True)
class HubFile:
    """One file as the hub stores it."""

    name: str
    size: int
    sha256: str | None
    """None for small text files, for which the hub provides no SHA-256."""


@dataclass(frozen=True)
class RepoListing:
    repo: str
    commit: str
    files: dict[str, tuple[HubFile, ...]]
    """The segments of each file, usually one. A GGUF stored as `m.gguf.part1of2` and so on is listed as `m.gguf`."""
    token: str | None = field(default=None, repr=False)
    """The Hugging Face token used for the listing, which its downloads must also use."""

    def get_size(self, name: str) -> int:
        return sum(segment.size for segment in self.files[name])

    def get_url(self, segment: HubFile) -> str:
        return hf.hf_hub_url(self.repo, segment.name, revision=self.commit)


def read_listing(repo: str, revision: str | None, token: str | None = None) -> RepoListing:
    """Fetch the listing of `repo` at `revision`. Blocking; propagates huggingface_hub exceptions."""
    info = hf.model_info(repo, revision=revision, files_metadata=True, timeout=READ_TIMEOUT_SECONDS, token=token)
    commit = str(info.sha)
    segments = {sibling.rfilename: _build_hub_file(repo, commit, sibling, token) for sibling in info.siblings or []}
    files: dict[str, tuple[HubFile, ...]] = {}
    for name, segment in segments.items():
        if (match := SEGMENT_PATTERN.fullmatch(name)) is None:
            files[name] = (segment,)
            continue
        names = [f"{match['whole']}.part{n}of{match['count']}" for n in range(1, int(match["count"]) + 1)]
        if all(other in segments for other in names):
            files.setdefault(match["whole"], tuple(segments[other] for other in names))
    return RepoListing(repo, commit, files, token)


def _build_hub_file(repo: str, commit: str, sibling: RepoSibling, token: str | None) -> HubFile:
    name, size = sibling.rfilename, sibling.size
    if (path := PurePosixPath(commit, name)).is_absolute() or ".." in path.parts:
        raise ClusterError(f"{repo} has a file with an unsafe name, {name!r}.")
    if size is None:  # some mirrors list no sizes
        url = hf.hf_hub_url(repo, name, revision=commit)
        size = hf.get_hf_file_metadata(url, token=token, timeout=READ_TIMEOUT_SECONDS).size
    return HubFile(name, size or 0, sibling.lfs.sha256 if sibling.lfs else None)
