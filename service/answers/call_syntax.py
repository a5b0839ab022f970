"""Reads the tool calls that are not JSON. Each function takes what stands between the tags, and raises ValueError."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from blender.tokenizer.template_habits import GEMMA_TAGS

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_CALL = re.compile(r"\s*call:([^{\s]+)\s*(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^{}\[\],:]++):")


def read_qwen_xml(text: str, parameters: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A value stands there bare, so only its function's schema, among the `parameters`, tells 7 from "7"."""
    if not (function := _FUNCTION.fullmatch(text)):
        raise ValueError("it is no function")
    properties, body = parameters.get(function[1], {}).get("properties"), function[2].rstrip()
    arguments, at = {}, 0
    while at < len(body):
        if not (found := _PARAMETER.match(body, at)):
            raise ValueError("it is no parameter")
        name, value, at = found[1], found[2], found.end()
        arguments[name] = _typed(value, _types(properties.get(name) if isinstance(properties, dict) else None))
    return {"name": function[1], "arguments": arguments}


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    kind, branches = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    own = kind if isinstance(kind, list) else [kind]
    return [*own, *(one for branch in (branches if isinstance(branches, list) else ()) for one in _types(branch))]


def _typed(value: str, types: list[Any]) -> Any:
    """The template writes Python's words for true, false and null."""
    spelled = _PYTHONS.get(value, value)
    if "string" not in types or (spelled == "null" and "null" in types):
        with suppress(ValueError):
            return json.loads(spelled)
    return value


def read_gemma(text: str) -> dict[str, Any]:
    """Its arguments are JSON with bare keys, and with a tag for each quote. Those that a grammar has held are JSON."""
    if not (call := _CALL.fullmatch(text)):
        raise ValueError("it is no call")
    with suppress(ValueError):
        return {"name": call[1], "arguments": json.loads(call[2])}
    parts = enumerate(call[2].split(GEMMA_TAGS[2]))
    quoted = (
        json.dumps(part) if number % 2 else _BARE_KEY.sub(lambda key: f"{json.dumps(key[1])}:", part)
        for number, part in parts
    )
    return {"name": call[1], "arguments": json.loads("".join(quoted))}
