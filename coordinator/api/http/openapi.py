"""Describes a route's request for OpenAPI. Routes read their own bodies, within limits, so FastAPI cannot do that."""

from pydantic import BaseModel

from coordinator.api.http.request_schemas import JsonObject

SCHEMA_REF_PREFIX = "#/components/schemas/"


def describe_content(schema: type, media_type: str = "application/json") -> JsonObject:
    return {"content": {media_type: {"schema": {"$ref": SCHEMA_REF_PREFIX + schema.__name__}}}}


def describe_body(schema: type[BaseModel], media_type: str = "application/json") -> JsonObject:
    """Return the `openapi_extra` of a route whose request body is a `schema`."""
    return {"requestBody": {"required": True, **describe_content(schema, media_type)}}


def describe_query(schema: type[BaseModel]) -> JsonObject:
    """Return the `openapi_extra` of a route's query. FastAPI must not validate it: its errors have another format."""
    json_schema = schema.model_json_schema()
    parameters = [
        {"name": name, "in": "query", "required": name in json_schema.get("required", ()), "schema": field}
        for name, field in json_schema["properties"].items()
    ]
    return {"parameters": parameters}
