"""Type-checked accessors for nested request fields, which the request schemas do not validate."""

from typing import Any

from coordinator.errors import make_invalid_error
from coordinator.serving.engine_request import Body

_TYPE_NAMES: dict[type, str] = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "an integer",
}


def get_optional(parent: Body, name: str, *types: type) -> Any:
    """Return `parent[name]`, or None if it is absent or null. Raise ApiError if its type is not in `types`."""
    return None if parent.get(name) is None else get_required(parent, name, *types)


def get_required(parent: Body, name: str, *types: type) -> Any:
    value = parent.get(name)
    if type(value) not in types:
        label = parent.get("type") or parent.get("role")
        location = f" in `{label[:60]}`" if isinstance(label, str) else ""
        raise make_invalid_error(
            f"`{name}`{location} must be {' or '.join(_TYPE_NAMES[value_type] for value_type in types)}.", name
        )
    return value


def get_objects(parent: Body, name: str) -> list[Body]:
    """Return `parent[name]`, which must be a list of objects, or an empty list if it is absent."""
    items: list[Body] = get_optional(parent, name, list) or []
    if not all(isinstance(item, dict) for item in items):
        raise make_invalid_error(f"Each item of `{name}` must be an object.", name)
    return items


def drop_nulls(parent: Body) -> Body:
    return {name: value for name, value in parent.items() if value is not None}
