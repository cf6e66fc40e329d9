"""Compares today's output with a release's. Additions are allowed; removals, renames and changes are not."""

_ENUM_KEYS = {"basis", "capabilities", "code", "format", "kind", "lane", "object", "owned_by", "role", "split_mode"}
_ENUM_KEYS |= {"state", "status", "transport", "type"}
_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def find_differences(expected, actual, path=""):
    """Return a message for each value of `expected` that `actual` lacks or changes. Dictionaries may have more keys."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        expected, actual = dict(enumerate(expected)), dict(enumerate(actual))
    if not (isinstance(expected, dict) and isinstance(actual, dict)):
        return [] if expected == actual else [f"{path} is {actual!r}; expected {expected!r}"]
    differences = [f"{path}/{key} is missing" for key in expected if key not in actual]
    for key in filter(actual.__contains__, expected):
        differences += find_differences(expected[key], actual[key], f"{path}/{key}")
    return differences


def describe_structure(document):
    """Return sorted lines with the path and type of each value in a JSON document, and the values of enum fields.

    A null gives only its path, because many figures are null until they have been measured.
    """

    def describe_value(value, path, key):
        if value is not None:
            yield f"{path}: {_TYPE_NAMES[type(value)]}"
        if isinstance(value, dict):
            for name, item in value.items():
                yield from describe_value(item, f"{path}.{name}", name)
        elif isinstance(value, list):
            for item in value:
                yield from describe_value(item, f"{path}[]", key)
        elif value is None:
            yield path
        elif key in _ENUM_KEYS:
            yield f"{path} = {value}"

    lines = set(describe_value(document, "$", None))
    return sorted(lines - {line.partition(": ")[0] for line in lines if ": " in line})


def find_missing_lines(expected, actual):
    """Return the lines of `expected` that `actual` lacks. A path without a type matches that path with any type."""
    available = {*actual, *(line.partition(": ")[0] for line in actual)}
    return [line for line in expected if line not in available]


def describe_operations(document):
    """Return lines for each operation of an OpenAPI document, with its ID, parameters, statuses, fields and enums.

    References are followed, so the names of the schemas do not matter.
    """

    def describe_schema(schema, path):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield from (f"{path} = {value}" for value in schema.get("enum", ()))
        for name, field in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from describe_schema(field, f"{path}.{name}")
        for alternative in schema.get("anyOf", ()):
            yield from describe_schema(alternative, path)
        if isinstance(schema.get("items"), dict):
            yield from describe_schema(schema["items"], f"{path}[]")

    def describe_operation(operation):
        yield from (f"{parameter['in']} {parameter['name']}" for parameter in operation.get("parameters", ()))
        yield from (operation["operationId"], *operation["responses"])
        bodies = {"request": operation.get("requestBody", {})} | operation["responses"]
        for name, body in bodies.items():
            for content in body.get("content", {}).values():
                yield from describe_schema(content["schema"], name)

    return {
        f"{method.upper()} {path}": sorted(set(describe_operation(operation)))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
