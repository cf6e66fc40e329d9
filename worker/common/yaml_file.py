"""Loader for user-written YAML. Scalars stay strings, so that `name: no` and `token: 0123…` are not coerced."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from worker.common.errors import ClusterError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
_MAX_NODES = 100_000


class YamlMapping(dict[str, Any]):
    """A YAML mapping with line numbers. Keys are normalized to lower case, with underscores for dashes."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.spellings: dict[str, str] = {}
        """The original spelling of each key."""

    def get_line_number(self, key: str) -> int:
        return self.lines.get(key, 1)

    def flatten_sections(self, sections: Collection[str]) -> YamlMapping:
        """Return a copy in which each key inside one of `sections` is moved to the top level, as `section.key`."""
        flat = YamlMapping()
        for key, value in self.items():
            if key in sections and isinstance(value, YamlMapping):
                for inner_key, item in value.items():
                    flat[f"{key}.{inner_key}"], flat.lines[f"{key}.{inner_key}"] = (
                        item,
                        value.get_line_number(inner_key),
                    )
            else:
                flat[key], flat.lines[key] = value, self.get_line_number(key)
        return flat


def load_mapping(path: Path) -> YamlMapping:
    """Load the mapping in `path`. Values are mappings, lists and strings, and null becomes the empty string."""
    return _require_mapping(_parse_file(path), path)


def load_mappings(path: Path) -> list[YamlMapping]:
    """Load a file that contains one mapping, or a list of mappings."""
    content = _parse_file(path)
    return [_require_mapping(item, path) for item in (content if isinstance(content, list) and content else [content])]


def _parse_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ClusterError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB.")
        return _NodeConverter(path).convert_node(yaml.compose(data, yaml.SafeLoader), 0)
    except OSError as error:
        raise ClusterError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if (offset := data.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            line_number = data.count(b"\n", 0, offset) + 1
            hint += f" Line {line_number} has a no-break space, which YAML does not take for a space."
        raise ClusterError(f"{path}, line {line}: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise ClusterError(f"{path} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    except RecursionError:
        raise ClusterError(f"{path} is nested more than {MAX_DEPTH} deep.") from None


class _NodeConverter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._node_count = 0

    def convert_node(self, node: yaml.Node | None, depth: int) -> Any:
        self._node_count += 1
        if depth > MAX_DEPTH or self._node_count > _MAX_NODES:  # YAML aliases can form a cycle, or expand exponentially
            raise RecursionError
        if node is None or node.tag.endswith(":null"):
            return ""
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        result = YamlMapping()
        for key_node, value_node in node.value:
            key, line = str(key_node.value).strip().lower().replace("-", "_"), key_node.start_mark.line + 1
            value = self.convert_node(value_node, depth + 1)
            if key == "<<":
                for merged in value if isinstance(value, list) else [value]:
                    result.update({k: v for k, v in _require_mapping(merged, self._path).items() if k not in result})
            elif key in result.lines:
                raise ClusterError(f"{self._path}, line {line}: {key} is already set on line {result.lines[key]}.")
            else:
                result[key], result.lines[key], result.spellings[key] = value, line, str(key_node.value).strip()
        return result


def _require_mapping(content: Any, path: Path) -> YamlMapping:
    if content == "":
        return YamlMapping()
    if not isinstance(content, YamlMapping):
        raise ClusterError(f"{path}: expected lines of the form `name: value`, with a space after the colon.")
    return content
