"""One scan of the models directory, which assigns a name to each model. All functions block."""

import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from coordinator.models.catalog import file_discovery
from coordinator.models.catalog.file_readers import load_entries
from coordinator.models.catalog.model_factory import ModelFactory, get_auxiliary_kind
from coordinator.models.config.schema import ModelConfig
from coordinator.models.config.yaml_loader import ConfigEntry
from coordinator.models.gguf.metadata import list_parts
from coordinator.models.model import AnyModel, Model
from coordinator.models.source import SEGMENT_PATTERN, HubSource, get_model_name, parse_source
from worker.common.errors import ClusterError

ModelSource = Path | HubSource


def _get_file_id(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        stat = os.stat(path)
        return stat.st_dev, stat.st_ino
    return None


class CatalogScan:
    """The result of one scan. On a name conflict, arguments of `serve` precede YAML files, which precede GGUF files."""

    def __init__(
        self, startup_sources: Sequence[ModelSource], root: Path, factory: ModelFactory, *, speculation: bool
    ) -> None:
        self.models: dict[str, AnyModel] = {}
        self.problems: dict[str, str] = {}
        self.disabled: set[str] = set()
        self.origins: dict[str, ModelSource] = {}
        self._root, self._factory, self._speculation = root, factory, speculation
        self._named_files: set[Path] = set()
        """The files that already belong to a named model, and are therefore not listed under their own names."""
        self._aliases: dict[str, ModelConfig] = {}

        files = file_discovery.discover_files(root)
        for source in dict.fromkeys([*startup_sources, *files.configs]):
            # A subdirectory may be a downloaded repo that contains YAML files for other programs.
            is_explicit = source in startup_sources or (isinstance(source, Path) and source.parent == root)
            for entry in load_entries(source):
                if is_explicit or entry.is_model:
                    self._add_entry(entry, source)
        self._add_weights(
            [path for path in files.weights if path not in self._named_files and path not in startup_sources]
        )
        for path, segments in files.segments.items():
            self._add_segments(path, segments)
        if files.first_skipped:
            limit = file_discovery.MAX_DIRECTORIES
            problem = f"{root} has over {limit} directories, so some were not searched. Move the others out."
            self._add_entry(ConfigEntry(self._get_qualified_name(files.first_skipped), problem=problem), root)
        self._resolve_aliases()

    def _reserve_name(self, name: str, source: ModelSource) -> bool:
        if name not in self.origins:
            self.origins[name] = source
            return True
        self.problems[str(source)] = f"{self.origins[name]} already has the name {name}."
        self.origins[str(source)] = source
        return False

    def _add_entry(self, entry: ConfigEntry, source: ModelSource) -> None:
        if not self._reserve_name(entry.name, source):
            return
        if entry.problem:
            self.problems[entry.name] = entry.problem
        elif entry.config is None:
            self.disabled.add(entry.name)
        elif not entry.config.model:
            self._aliases[entry.name] = entry.config
        else:
            self._add_model(entry.config, source)
        if entry.model and entry.name not in self.models and isinstance(source, Path):
            # A file referenced by an invalid YAML entry is still served, unless it would get the entry's name.
            path = parse_source(entry.model, source.parent)
            if isinstance(path, Path) and (entry.name in self.disabled or get_model_name(path.name) == entry.name):
                self._named_files.update(list_parts(path))

    def _add_model(self, config: ModelConfig, source: ModelSource) -> None:
        for name in config.alias:
            if name != config.name and self._reserve_name(name, source):
                self._aliases[name] = ModelConfig(name, alias=(config.name,))
        try:
            model = self._factory.create_model(config, source)
        except ClusterError as error:
            self.problems[config.name] = str(error)
            return
        self._named_files.update(
            model.metadata.parts if isinstance(model, Model) else (path for _, path in model.files)
        )
        self.models[config.name] = (
            model.without_draft() if isinstance(model, Model) and not self._speculation else model
        )

    def _add_weights(self, paths: Sequence[Path]) -> None:
        """Add bare GGUF files. A file in a subdirectory is named by its file name if unique, else by its path."""
        nested_paths = []
        for path in paths:
            if path.parent != self._root:
                nested_paths.append(path)
            elif get_model_name(path.name) not in self.origins and not get_auxiliary_kind(path):
                self._add_entry(load_entries(path)[0], path)
        served_ids = set(map(_get_file_id, self._named_files)) if nested_paths else set()
        distinct = []
        for path in nested_paths:  # a symlink, such as one from `pull`, may already serve the file
            if ((file_id := _get_file_id(path)) is None or file_id not in served_ids) and not get_auxiliary_kind(path):
                served_ids.add(file_id)
                distinct.append(path)
        name_counts = Counter(get_model_name(path.name) for path in distinct)
        for path in distinct:
            name = get_model_name(path.name)
            name = name if name_counts[name] == 1 and name not in self.origins else self._get_qualified_name(path)
            self._add_entry(ConfigEntry(name, ModelConfig(name, str(path))), path)

    def _get_qualified_name(self, path: Path) -> str:
        return str(path.parent.relative_to(self._root) / get_model_name(path.name))

    def _add_segments(self, path: Path, segments: Sequence[str]) -> None:
        numbered = sorted(
            (int(match["number"]), int(match["count"]), match[0])
            for match in map(SEGMENT_PATTERN.fullmatch, segments)
            if match
        )
        count, names = numbered[0][1], [name for _, _, name in numbered]
        if len(names) < count:
            advice = f"Only {len(names)} of them are there. Get the others, and join them with `cat`."
        else:
            advice = f"Join them in that directory: cat {shlex.join(names)} > {shlex.quote(path.name)}"
        name = get_model_name(path.name)
        problem = f"{path} is in {count} parts, which llama.cpp cannot read apart. {advice}"
        self._add_entry(
            ConfigEntry(
                name if name not in self.origins else self._get_qualified_name(path) + ".gguf", problem=problem
            ),
            path.with_name(names[0]),
        )

    def _resolve_aliases(self) -> None:
        for name, config in self._aliases.items():
            target, visited = config.alias[0], {name}
            while target in self._aliases and target not in visited:
                visited.add(target)
                target = self._aliases[target].alias[0]
            if model := self.models.get(target) if target not in visited else None:
                alias_config = replace(model.config, name=name, alias=(), pinned=config.pinned or model.config.pinned)
                self.models[name] = replace(model, config=alias_config)
                continue
            reason = "is disabled." if target in self.disabled else "is not the name of a model."
            if target in visited:
                reason = "leads round in a circle."
            elif target in self.problems:
                reason = f"is not available: {self.problems[target]}"
            self.problems[name] = f"{self.origins[name]} makes {name} an alias of {target}, which {reason}"
