"""Finds the JSON schema for structured output, in any of the locations that clients use."""

from coordinator.api.chat.fields import get_optional
from coordinator.api.chat.json_schemas import SchemaError, normalize_schema
from coordinator.errors import make_invalid_error
from coordinator.serving.engine_request import Body

_WRAPPER_KEYS = {"name", "description", "strict", "schema"}


def resolve_json_schema(body: Body) -> None:
    """Convert `response_format` to the engine's `json_schema`. The engine reads only one location per format type."""
    response_format = get_optional(body, "response_format", dict) or {"type": "text"}
    body.pop("response_format", None)
    format_type, wrapper = response_format.get("type"), get_optional(response_format, "json_schema", dict) or {}
    candidates = (get_optional(wrapper, "schema", dict), get_optional(response_format, "schema", dict))
    schema = next(
        (candidate for candidate in candidates if candidate is not None),
        wrapper if wrapper.keys() - _WRAPPER_KEYS else None,
    )
    if format_type not in ("text", "json_object", "json_schema"):
        raise make_invalid_error(
            "The type of the answer's format must be text, json_object or json_schema.", "response_format"
        )
    if format_type == "text" and schema is not None:
        raise make_invalid_error(
            "The answer's format has a schema, so its type must be json_schema.", "response_format"
        )
    if format_type == "json_schema" and schema is None:
        raise make_invalid_error("The answer's format is json_schema, but it has no `schema`.", "response_format")
    if schema and body.get("json_schema") not in (None, schema):
        raise make_invalid_error("`json_schema` and `response_format` give different schemas.", "response_format")
    if format_type != "text":
        body["json_schema"] = schema or body.get("json_schema") or {"type": "object"}
    if body.get("json_schema") is not None:
        try:
            body["json_schema"] = normalize_schema(body["json_schema"])
        except SchemaError as error:
            param = "json_schema" if format_type == "text" else "response_format"
            raise make_invalid_error(f"The answer's format is not a valid JSON Schema: {error}.", param) from None
    if not body.get("grammar"):
        body.pop("grammar", None)  # even an empty grammar would make the engine ignore the schema
    elif body.get("json_schema") is not None:
        raise make_invalid_error("An answer can follow a `grammar` or a JSON schema, but not both.", "grammar")
