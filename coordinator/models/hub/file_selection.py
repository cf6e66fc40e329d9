"""Selection of the repo files that a source refers to. The rules extend those of llama.cpp's `-hf`."""

import difflib
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from coordinator.models import drafts
from coordinator.models.auxiliary_files import classify_by_name
from coordinator.models.gguf.metadata import PART_PATTERN, list_parts
from coordinator.models.source import HubSource, get_model_name, strip_segment_suffix
from worker.common.errors import ClusterError
from worker.common.units import format_size

FileSizes = Mapping[str, int]
"""The size of each file in a repo, in the hub's listing order."""

# llama.cpp tries only the first and last tags. The others substitute for Q4_K_M, at about half the size of Q8_0.
_DEFAULT_TAGS = ("Q4_K_M", "Q4_K_XL", "MXFP4", "MXFP4_MOE", "Q8_0")
# llama.cpp's draft keywords are lowercase only. Uppercase `MTP` usually marks a full model.
_DRAFT_PATTERN = re.compile(r"mtp-|eagle3-|dflash-|dspark-|(?i:\b(eagle3|dflash|dspark)\d*\b)")
_LIKELY_DRAFT_PATTERN = re.compile(r"\bdraft\b|(^|/)(mtp|speculative)/", re.IGNORECASE)
_MAX_IMATRIX_BYTES = 2 << 30


def select_file(files: FileSizes, source: HubSource) -> str | None:
    """Return the file or first part that `source` selects, or None if it names no file and the repo has no GGUF."""
    models = _list_models(files)
    if source.file:
        selected = _find_by_name(files, source.file)
    elif not any(_is_gguf(file) and not _is_projector(file) for file in files):
        return None
    elif source.quant and source.quant.lower() != "latest":
        selected = _find_by_tag(models, source.quant)
    else:
        selected = next(filter(None, (*(_find_by_tag(models, tag) for tag in _DEFAULT_TAGS), *models)), None)
    if selected and _is_complete(files, selected):
        return list_part_names(selected)[0]
    raise ClusterError(
        f"{_describe_failure(files, source, selected)} {_suggest_sources(files, models, source)}".strip()
    )


def may_match_source(source: HubSource, file: str) -> bool:
    """Return whether `file` could be a part of the model that `source` selects, without seeing the other files."""
    if source.file:
        return get_model_name(file).lower() == get_model_name(source.file).lower()
    return not source.quant or source.quant.lower() == "latest" or bool(_find_by_tag([file], source.quant))


def select_projector(files: FileSizes, model: str) -> str | None:
    """Return the projector in the directory of `model` or its nearest ancestor, preferring the closest precision."""
    if not _is_gguf(model) or classify_by_name(Path(model).name):
        return None
    projectors = [file for file in _list_complete_ggufs(files) if _is_projector(file) and not PART_PATTERN.search(file)]
    candidates = [file for file in projectors if Path(file).parent in Path(model).parents]
    # llama.cpp stops here. If all projectors are in one directory without models, they must belong to this model.
    if not candidates and len({Path(file).parent for file in projectors}) == 1:
        is_shared = not any(Path(other).parent == Path(projectors[0]).parent for other in _list_models(files))
        candidates = projectors if is_shared else []
    return min(
        candidates,
        key=lambda file: (-file.count("/"), abs(_get_quant_bits(file) - _get_quant_bits(model))),
        default=None,
    )


def select_draft(files: FileSizes, model: str) -> str | None:
    """Return the repo's best draft for `model`, ranked by name match, then kind, then closest precision."""
    models = _list_models(files)
    if model not in models:
        return None

    def is_candidate(file: str) -> bool:
        directory = Path(file).parent
        in_draft_directory = bool(drafts.DRAFT_DIRECTORY_PATTERN.fullmatch(directory.name))
        is_nearby = (directory.parent if in_draft_directory else directory) in Path(model).parents
        has_label = (
            _DRAFT_PATTERN.search(file)
            or classify_by_name(Path(file).name)
            or (in_draft_directory and "mtp" in file.lower())
        )
        for_another = not drafts.count_matching_words(file, model) and any(
            drafts.count_matching_words(file, other) for other in models
        )
        # Full models may have the same labels, so a draft must also be under half the model's size.
        return bool(is_nearby and has_label and not for_another and files[file] < _get_total_size(files, model) / 2)

    candidates = [
        file for file in _list_complete_ggufs(files) if not PART_PATTERN.search(file) and not _is_projector(file)
    ]
    return min(
        filter(is_candidate, candidates),
        key=lambda file: (drafts.get_preference_key(file, model), abs(_get_quant_bits(file) - _get_quant_bits(model))),
        default=None,
    )


def list_model_sources(files: FileSizes, repo: HubSource) -> dict[str, HubSource]:
    """Map each model's file or first part to a short source that selects it."""
    models = _list_models(files)
    return {file: _get_short_source(file, models, replace(repo, file=None)) for file in models}


def select_directory_files(files: Collection[str], source: HubSource) -> list[str]:
    """Select a Transformers or diffusers repo's config files and one copy of the weights: no variants or pickles."""
    is_pipeline = "model_index.json" in files
    weights = [f for f in files if re.fullmatch(r"[^.]*\.safetensors", f) and ("/" in f or not is_pipeline)]
    if not weights:
        raise ClusterError(f"{source.repo} has no safetensors weights. Name a file in it, or another repo.")
    return weights + [file for file in files if file.endswith((".json", ".txt", ".model"))]


def list_part_names(file: str) -> list[str]:
    return [str(part) for part in list_parts(Path(file))] or [file]


def _is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _is_projector(file: str) -> bool:
    return "mmproj" in file.lower()


def _is_complete(files: FileSizes, file: str) -> bool:
    return all(part in files for part in list_part_names(file))


def _get_total_size(files: FileSizes, file: str) -> int:
    return sum(files[part] for part in list_part_names(file))


def _get_quant_bits(file: str) -> int:
    """Return the first number in the last word of the name, which llama.cpp treats as the file's precision."""
    match = re.search(r"[-.][A-Z_]*(\d+)\w*$", get_model_name(file), re.IGNORECASE)
    return int(match[1]) if match else 0


def _list_complete_ggufs(files: FileSizes) -> list[str]:
    """Return the first part of each GGUF whose parts are all in the repo."""
    return [file for file in files if _is_gguf(file) and list_part_names(file)[0] == file and _is_complete(files, file)]


def _list_models(files: FileSizes) -> list[str]:
    """Return the GGUF files that are models, in the order in which tags are matched."""
    models, imatrix_models = [], []
    for file in _list_complete_ggufs(files):
        name = Path(file).name
        if _is_projector(file) or classify_by_name(name) or _DRAFT_PATTERN.search(name):
            continue
        if "imatrix" not in name.lower():
            models.append(file)
        elif drafts.QUANT_PATTERN.search(name) and _get_total_size(files, file) > _MAX_IMATRIX_BYTES:
            imatrix_models.append(file)
    models += imatrix_models
    # If every file is labelled as a draft, the repo contains a small standalone model.
    return [file for file in models if not _LIKELY_DRAFT_PATTERN.search(file)] or models


def _find_by_tag(models: list[str], tag: str) -> str | None:
    """Return the first model whose name contains `tag` as whole words, so that `F16` does not match `BF16`."""
    for before, after in (("[-./]", "[-.]"), ("[-./_ ]", "[-./ ]")):
        pattern = re.compile(rf"(^|{before}){re.escape(tag)}{after}", re.IGNORECASE)
        if matches := [file for file in models if pattern.search(PART_PATTERN.sub("", file))]:
            # A custom tag can be a suffix of another, as `Quality` is of `I-Quality`. Prefer the shorter name.
            return matches[0] if re.search(r"\d", tag) else min(matches, key=lambda file: len(get_model_name(file)))
    return None


def _find_by_name(files: FileSizes, name: str) -> str | None:
    """Find `name` case-insensitively. The directory may be omitted if the file name is unique."""
    if name in files:
        return name
    name = strip_segment_suffix(name).lower()
    matches = [file for file in files if file.lower() == name]
    matches = matches or [file for file in files if file.lower().endswith(f"/{name}")]
    return matches[0] if len(matches) == 1 else None


def _describe_failure(files: FileSizes, source: HubSource, selected: str | None) -> str:
    if selected:
        return f"{source.repo} lacks {next(part for part in list_part_names(selected) if part not in files)}."
    if source.file:
        return f"{source.repo} has no file {source.file}."
    if not _list_models(files):
        others = ", ".join(dict.fromkeys(PART_PATTERN.sub("", file) for file in files if _is_gguf(file)))
        return (
            f"{source.repo} has no model. Its GGUF files lack parts, or are named as drafts, projectors or importance "
            f"matrices: {others}. If one of them is a whole model, give its name after a colon."
        )
    if other := _find_by_tag([file for file in files if _is_gguf(file)], source.quant or ""):
        return f"{source.repo} has no {source.quant} model: {other} is not a whole model."
    return f"{source.repo} has no {source.quant} model."


def _suggest_sources(files: FileSizes, models: list[str], source: HubSource) -> str:
    """Return a list of valid sources, shell-quoted and one per line."""
    if source.file and not (models and ".gguf" in source.file.lower()):
        models = difflib.get_close_matches(source.file, [file for file in files if _is_complete(files, file)])
    lines = [
        f"  {shlex.quote(str(_get_short_source(file, models, source)))}  ({format_size(_get_total_size(files, file))})"
        for file in models
    ]
    return "\n".join(["Name one of these:", *lines]) if lines else ""


def _get_short_source(file: str, models: list[str], requested: HubSource) -> HubSource:
    """Return a source that selects `file` by a short tag, or else by its full name."""
    name = get_model_name(file)
    words = name.split("-")
    tags = [match[0] for match in drafts.QUANT_PATTERN.finditer(name)][::-1]
    tags += ["-".join(words[-count:]) for count in (1, 2, 3)]
    for tag in tags if not requested.file else ():
        is_valid = re.fullmatch(r"[\w.+-]+", tag) and tag.lower() != "latest" and not _is_gguf(tag)
        if is_valid and _find_by_tag(models, tag) == file:
            return replace(requested, quant=tag)
    return replace(requested, file=file, quant=None)
