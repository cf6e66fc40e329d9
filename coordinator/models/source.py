"""Parsing of model sources: local paths and Hugging Face references."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from coordinator.models.gguf.metadata import PART_PATTERN

YAML_SUFFIXES = (".yaml", ".yml")
SEGMENT_PATTERN = re.compile(r"(?P<whole>.+\.gguf)\.part(?P<number>\d+)of(?P<count>\d{1,3})", re.IGNORECASE)
"""Matches one segment of a byte-split GGUF file, such as `m.gguf.part1of2`. Only the concatenated file can load."""
_SITE = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_SCHEME = r"(?:huggingface|hf)://"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>[\w.-]+)"
_AT_REVISION = rf"(?:@{_REVISION}(?<!\.gguf))?"
_GGUF = r".+\.gguf(?:\.part\d+of\d+)?"
_FILE_URL_PATTERN = re.compile(rf"{_SITE}{_REPO}/(?:resolve|blob)/{_REVISION}/(?P<file>[^?]+)(?:\?.*)?", re.IGNORECASE)
_SOURCE_PATTERNS = (
    _FILE_URL_PATTERN,
    re.compile(rf"{_SITE}{_REPO}/tree/{_REVISION}/?", re.IGNORECASE),
    re.compile(rf"{_SCHEME}{_REPO}/(?P<file>.+?\.\w+){_AT_REVISION}", re.IGNORECASE),
    re.compile(rf"(?:{_SCHEME}|{_SITE})?{_REPO}\s*:\s*(?P<file>{_GGUF}){_AT_REVISION}", re.IGNORECASE),
    re.compile(rf"(?:{_SCHEME}|{_SITE})?{_REPO}(?:\s*:\s*(?P<quant>[\w.+-]+)?)?/?{_AT_REVISION}", re.IGNORECASE),
)


def strip_segment_suffix(file: str) -> str:
    """Return `file` without its `.partNofM` suffix, if it has one."""
    return match["whole"] if (match := SEGMENT_PATTERN.fullmatch(file)) else file


def get_model_name(file: str) -> str:
    return re.sub(r"\.gguf$", "", PART_PATTERN.sub("", strip_segment_suffix(Path(file).name)), flags=re.IGNORECASE)


@dataclass(frozen=True)
class HubSource:
    repo: str
    file: str | None = None
    quant: str | None = None
    """The tag after the colon: usually a quantisation, but any word of a file name is allowed."""
    revision: str | None = None
    is_directory: bool = False
    """Whether to download the repo as a directory, for a backend other than llama.cpp."""

    @property
    def name(self) -> str:
        return get_model_name(self.file) if self.file else self.repo.split("/")[1]

    def __str__(self) -> str:
        """Format the source in the syntax that `parse_source` accepts."""
        revision_suffix = f"@{self.revision}" if self.revision else ""
        if self.file and not self.file.lower().endswith(".gguf"):
            return f"hf://{self.repo}/{self.file}{revision_suffix}"
        tag = self.file or self.quant
        return f"{self.repo}:{tag}{revision_suffix}" if tag else f"{self.repo}{revision_suffix}"


def parse_source(text: str, base_directory: Path) -> Path | HubSource:
    """Parse `text` as a path relative to `base_directory` or as a hub source. An existing file takes precedence."""
    text = text.strip()
    path = base_directory / os.path.expanduser(text)
    # `directory/model.gguf` matches the repo syntax, but denotes a file even if that file is missing.
    is_file_name = (
        text.lower().endswith((".gguf", *YAML_SUFFIXES)) and ":" not in text and not _FILE_URL_PATTERN.fullmatch(text)
    )
    if "://" in text or not (os.path.exists(path) or is_file_name):
        for pattern in _SOURCE_PATTERNS:
            if match := pattern.fullmatch(text):
                groups = match.groupdict()
                file = unquote(groups["file"]) if pattern is _FILE_URL_PATTERN else groups.get("file")
                return HubSource(groups["repo"], file, groups.get("quant"), groups.get("revision"))
    return path.absolute()
