"""Validates a JSON Schema, and rewrites valid constructs that the engine rejects into equivalents that it accepts.

This follows the engine's common/json-schema.cpp.
"""

import re
from typing import Any
from urllib.parse import unquote

import msgspec

from coordinator.serving.engine_request import Body

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf")
_COUNT_KEYWORDS = ("minItems", "maxItems", "minLength", "maxLength")
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_RANGE_KEYWORDS = frozenset((*_COUNT_KEYWORDS, *_BOUND_KEYWORDS))
_NUMBER = (int, float)
_KEYWORD_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_SCHEMA_MAPS, ((dict,), "an object")),
    **dict.fromkeys((*_SCHEMA_LISTS, "prefixItems", "enum", "required"), ((list,), "a list")),
    **dict.fromkeys((*_COUNT_KEYWORDS, *_BOUND_KEYWORDS), (_NUMBER, "a number")),
    **dict.fromkeys(("$ref", "pattern", "format"), ((str,), "a string")),
    "type": ((str, list), "a string or a list"),
}
_MAX_COUNT = 2**31 - 1
_MAX_REPETITIONS = 2000
"""The engine's limit on a grammar rule's repetitions. It ignores a larger maximum, but fails on a close `maxItems`."""
_MAX_COPIED_BYTES = 1 << 20
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


class SchemaError(ValueError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path[:200]} {problem}")


def normalize_schema(schema: object) -> Body:
    """Return the rewritten schema, with the order of its keys kept. Raise SchemaError if it is invalid."""
    normalizer = _SchemaNormalizer(schema)
    if (normalized := normalizer.normalize_subschema(schema, "#")) is None:
        raise SchemaError("#", "accepts no value")
    return normalizer.resolve_references(normalized)


class _SchemaNormalizer:
    def __init__(self, root: object) -> None:
        self._root = root
        self._references: list[tuple[Body, str]] = []
        """Each rewritten schema that has a `$ref`, with its path."""
        self._by_reference: dict[str, Body] = {}
        """Each rewritten schema, by its JSON pointer and by any anchor."""

    def normalize_subschema(self, schema: Any, path: str) -> Body | None:
        """Return the rewritten `schema`, whose JSON pointer is `path`, or None if it accepts no value."""
        if isinstance(schema, bool):
            return {} if schema else None
        if not isinstance(schema, dict):
            raise SchemaError(path, "must be a schema, which is an object or a boolean")
        result = _check_keywords(schema, path)
        self._by_reference[path] = result
        for keyword in result.keys() & ("$anchor", "$id"):
            self._by_reference[f"{'#' * (keyword == '$anchor')}{result[keyword]}"] = result
        if "$ref" in result:
            self._references.append((result, path))
        for keyword in _SCHEMA_MAPS:
            if keyword in result:
                children = {
                    key: self.normalize_subschema(child, f"{path}/{keyword}/{key}")
                    for key, child in result[keyword].items()
                }
                result[keyword] = {key: child for key, child in children.items() if child is not None}
        for keyword in _SCHEMA_LISTS:
            if keyword in result:
                options = self._normalize_list(result[keyword], f"{path}/{keyword}")
                result[keyword] = [option for option in options if option is not None]
                if not result[keyword] or (keyword == "allOf" and None in options):
                    return None
        if not isinstance(additional := result.get("additionalProperties", True), bool):
            child = self.normalize_subschema(additional, f"{path}/additionalProperties")
            result["additionalProperties"] = False if child is None else child
        if "items" in result or "prefixItems" in result:
            self._normalize_items(result, path)
        return None if result.get("enum") == [] else result

    def _normalize_list(self, schemas: list[Any], path: str) -> list[Body | None]:
        return [self.normalize_subschema(schema, f"{path}/{index}") for index, schema in enumerate(schemas)]

    def _normalize_items(self, result: Body, path: str) -> None:
        if "prefixItems" in result and isinstance(result.get("items"), bool):  # the engine would ignore the prefix
            del result["items"]
        for keyword in ("prefixItems", "items"):
            if isinstance(result.get(keyword), list):
                items = self._normalize_list(result[keyword], f"{path}/{keyword}")
                result[keyword] = items[: items.index(None)] if None in items else items
            elif keyword in result:
                child = self.normalize_subschema(result[keyword], f"{path}/{keyword}")
                result.update({"items": {}, "maxItems": 0} if child is None else {"items": child})

    def resolve_references(self, root: Body) -> Body:
        """Copy each target into `$defs`, unless it is a definition with a plain name.

        The engine follows neither `#`, anchors nor escapes, and a template's rules may move any other subschema.
        """
        copies: dict[int, tuple[str, Body]] = {}
        for schema, path in self._references:  # the list grows as targets are normalised
            target, tokens = self._find_target(schema["$ref"], path), schema["$ref"].split("/")
            is_definition = len(tokens) == 3 and tokens[1] in ("$defs", "definitions")
            if not (is_definition and _follow_pointer(root, tokens) is target):
                name, _ = copies.setdefault(id(target), (f"_ref{len(copies)}", target))
                schema["$ref"] = f"#/$defs/{name}"
        definitions: Body = {}
        copied_size = 0
        for name, target in copies.values():
            definitions[name] = {keyword: value for keyword, value in target.items() if keyword != "$defs"}
            copied_size += len(msgspec.json.encode(definitions[name]))
            if copied_size > _MAX_COPIED_BYTES:
                raise SchemaError("#", f"refers to over {_MAX_COPIED_BYTES >> 20} MiB of schemas outside `$defs`")
        return root | {"$defs": root.get("$defs", {}) | definitions} if definitions else root

    def _find_target(self, reference: str, path: str) -> Body:
        tokens = [token.replace("~1", "/").replace("~0", "~") for token in unquote(reference).split("/")]
        for key in (reference, pointer := "/".join(tokens)):
            if key in self._by_reference:
                return self._by_reference[key]
        original = self._root if reference == "#" else _follow_pointer(self._root, tokens)
        if original is None or (target := self.normalize_subschema(original, pointer)) is None:
            raise SchemaError(f"{path}/$ref", f"is {reference[:200]!r}, which is not a usable schema in this document")
        return target


def _follow_pointer(document: Any, tokens: list[str]) -> Any:
    """Return the value at the JSON pointer `tokens`, or None unless that is `#` and the path of a non-root value."""
    if tokens[0] != "#" or len(tokens) == 1:
        return None
    for token in tokens[1:]:
        if isinstance(document, list) and _INDEX.fullmatch(token) and int(token) < len(document):
            document = document[int(token)]
        elif isinstance(document, dict) and token in document:
            document = document[token]
        else:
            return None
    return document


def _check_keywords(schema: Body, path: str) -> Body:
    """Return a copy without null keywords, which typed clients send for absent ones, or older drafts' booleans."""
    result: Body = {}
    for keyword, value in schema.items():
        if value is None and keyword not in ("const", "default"):
            continue
        if keyword in _KEYWORD_TYPES:
            if isinstance(value, bool) and keyword in ("required", "exclusiveMinimum", "exclusiveMaximum"):
                continue
            if keyword == "properties" and value == []:  # PHP and Lua encode an empty object as a list
                value = {}
            types, description = _KEYWORD_TYPES[keyword]
            if type(value) not in types:
                raise SchemaError(f"{path}/{keyword}", f"must be {description}")
            if keyword == "type" and value not in _TYPES:
                if isinstance(value, str) or not value or any(name not in _TYPES for name in value):
                    raise SchemaError(f"{path}/type", f"is {str(value)[:60]!r}; expected one of {', '.join(_TYPES)}")
            elif keyword in _COUNT_KEYWORDS:
                if value < 0 or value != int(value):
                    raise SchemaError(f"{path}/{keyword}", f"is {value}; expected a non-negative integer")
                value = min(int(value), _MAX_COUNT)
            elif keyword == "required" and not all(isinstance(name, str) for name in value):
                raise SchemaError(f"{path}/required", "must be a list of strings")
            elif keyword in _SCHEMA_LISTS and not value:
                raise SchemaError(f"{path}/{keyword}", "must not be empty")
        result[keyword] = value
    if not _RANGE_KEYWORDS.isdisjoint(result):
        _normalize_ranges(result, path)
    return result


def _normalize_ranges(schema: Body, path: str) -> None:
    for lower, upper in (("minLength", "maxLength"), ("minItems", "maxItems")):
        if schema.get(lower, 0) > (limit := min(schema.get(upper, _MAX_REPETITIONS), _MAX_REPETITIONS)):
            raise SchemaError(f"{path}/{lower}", f"is {schema[lower]}; expected at most {limit}")
    if abs(schema.get("maxItems", 0) - _MAX_REPETITIONS) <= 2:
        del schema["maxItems"]
    # Schema generators write the range of a double or an unsigned integer, which overflows the engine's int64.
    for keyword in _BOUND_KEYWORDS:
        if abs(schema.get(keyword, 0)) >= 2**63 and schema.get("type") != "number":
            del schema[keyword]
