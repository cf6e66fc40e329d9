"""Rewrites the subschemas of a tool's parameters that a template fails on. The engine's grammar stays as permissive.

Each function is pure, and takes one subschema as `chat/json_schemas.py` leaves it. The engine reads `$ref`, `anyOf`
and `oneOf` before `type`, which lets a schema show a template one type and the grammar another.
"""

from collections.abc import Callable, Iterator

from coordinator.serving.engine_request import Body

Rewrite = Callable[[Body], Body]

_ANNOTATIONS = ("title", "description", "default")
_OVERRIDE_TYPE = ("$ref", "anyOf", "oneOf")
_NESTING_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPE_OF_KEYWORD = {
    **dict.fromkeys(("properties", "required", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems"), "array"),
}


def rewrite_subschemas(schema: Body, rewrite: Rewrite) -> Body:
    """Apply `rewrite` to every schema below `schema`, innermost first."""

    def rewrite_child(child: Body) -> Body:
        return rewrite(rewrite_subschemas(child, rewrite))

    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions"):
            result[keyword] = {name: rewrite_child(child) for name, child in value.items()}
        elif keyword in _NESTING_KEYWORDS and not isinstance(value, bool):
            result[keyword] = list(map(rewrite_child, value)) if isinstance(value, list) else rewrite_child(value)
    return result


def _convert_to_union(schema: Body) -> Body:
    """Return an equivalent schema that has no `type` of its own."""
    if schema.keys() & _OVERRIDE_TYPE:
        return {keyword: value for keyword, value in schema.items() if keyword != "type"}
    constraints = {keyword: value for keyword, value in schema.items() if keyword not in _ANNOTATIONS}
    options = list(_split_by_type(constraints)) if isinstance(schema.get("type"), list) else [constraints]
    return {"anyOf": options} | {keyword: schema[keyword] for keyword in _ANNOTATIONS if keyword in schema}


def _split_by_type(schema: Body) -> Iterator[Body]:
    """Yield a schema for each type in a list. No subschema is repeated, because nested copies grow exponentially."""
    main_type = next((name for name in schema["type"] if name != "null"), "null")
    for name in dict.fromkeys(schema["type"]):
        keywords = [keyword for keyword in schema if _TYPE_OF_KEYWORD.get(keyword, main_type) == name]
        keywords += [keyword for keyword in ("enum", "const") if keyword in schema]
        yield {keyword: schema[keyword] for keyword in keywords} | {"type": name}


def add_array_items(schema: Body) -> Body:
    if schema.get("type") != "array" or "items" in schema:
        return schema
    other_keywords = {keyword: value for keyword, value in schema.items() if keyword != "prefixItems"}
    return other_keywords | {"items": schema.get("prefixItems", {})}


def convert_type_list(schema: Body) -> Body:
    return _convert_to_union(schema) if isinstance(schema.get("type"), list) else schema


def convert_array(schema: Body) -> Body:
    return _convert_to_union(schema) if schema.get("type") == "array" else schema


def convert_null(schema: Body) -> Body:
    return _convert_to_union(schema) if schema.get("type") == "null" else schema


def convert_tuple(schema: Body) -> Body:
    """Write a tuple in the form of draft 2020-12."""
    if not isinstance(schema.get("items"), list):
        return schema
    return {keyword: value for keyword, value in schema.items() if keyword != "items"} | {
        "prefixItems": schema["items"]
    }


def add_type(schema: Body) -> Body:
    return schema if "type" in schema else {"type": "any"} | _convert_to_union(schema)


def define_required_properties(schema: Body) -> Body:
    properties = schema.get("properties", {})
    undefined: Body = {name: {} for name in schema.get("required", ()) if name not in properties}
    if not undefined:
        return schema
    defaults = {} if "properties" in schema else {"additionalProperties": True}  # the engine's default without them
    return defaults | schema | {"properties": properties | undefined}
