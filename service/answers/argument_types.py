"""Gives an argument that a model wrote bare the type that its function's schema asks for."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def declared_names(parameters: Schema) -> set[str]:
    return {name for one in _branches(parameters, parameters) for name in _properties(one)}


def typed(text: str, name: str, parameters: Schema) -> Any:
    """Only the schema tells 7 from "7". Where it does not, a number that would be spelled otherwise stays text."""
    branches = list(_branches(_schemas_of(name, parameters), parameters))
    choices = [choice for one in branches for choice in _choices(one)]
    if text in choices:
        return text
    try:
        value = _value(text)
    except ValueError:
        return text
    if any(type(choice) is type(value) and choice == value for choice in choices):
        return value
    types = {kind for one in branches for kind in _types(one)}
    kind = _TYPE_NAMES.get(type(value))
    if "string" in types:
        return value if kind in types and kind in ("null", "array", "object") else text
    if types or kind in ("null", "boolean", "array", "object"):
        return value
    return value if kind and json.dumps(value) == text.strip() else text


def _value(text: str) -> Any:
    """Some templates write values as Python does."""
    text = text.strip()
    if text in ("NaN", "Infinity", "-Infinity"):
        raise ValueError("JSON has no such number")
    with suppress(ValueError):
        return json.loads(_PYTHONS.get(text, text))
    if text.startswith(("[", "{")):
        with suppress(SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    raise ValueError("it is plain text")


def _schemas_of(name: str, parameters: Schema) -> Schema:
    holders = list(_branches(parameters, parameters))
    own = [_properties(one)[name] for one in holders if name in _properties(one)]
    return {"anyOf": own or [one.get("additionalProperties") for one in holders]}


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        one = waiting.pop()
        if not isinstance(one, Mapping) or id(one) in seen:
            continue
        seen.add(id(one))
        yield one
        waiting.append(_referred(one.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(one.get(keyword), list):
                waiting += one[keyword]


def _referred(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        if not isinstance(found, Mapping):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _choices(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _types(schema: Schema) -> list[str]:
    kind = schema.get("type")
    if kind is None:
        return [_TYPE_NAMES.get(type(choice), "string") for choice in _choices(schema)]
    return [one for one in (kind if isinstance(kind, list) else [kind]) if isinstance(one, str)]
