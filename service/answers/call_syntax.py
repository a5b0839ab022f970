"""Reads the text of tool calls, in each form. A function that is given other text raises ValueError."""

import json
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from blender.tokenizer.template_habits import CALL_TAGS, GEMMA_TAGS, GRANITE_TAG, MISTRAL_TAGS, PYTHON_TAG
from service.answers.bare_arguments import ArgumentPatterns, read_bare_arguments
from service.answers.python_values import read_json_or_python

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = ArgumentPatterns(start=r"<parameter=([^>\n]+)>\n?", stop=r"\n?</parameter>", end=r"\Z")
_MISTRAL_NAME = re.compile(r"(?s)\s*([^\[\s]+)(?:{}\w*)?{}\s*".format(*map(re.escape, MISTRAL_TAGS[1:])))
_CALL = re.compile(r"\s*call:([^{\s]+)\s*(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^{}\[\],:]++):")


def read_qwen_xml(text: str, parameters: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """What stands between the tags. `parameters` has each function's schema."""
    function = _FUNCTION.fullmatch(text)
    if function is None:
        raise ValueError("it is no function")
    name, body = function[1], function[2].rstrip()
    arguments, end = read_bare_arguments(body, 0, _PARAMETER, parameters.get(name, {}))
    if end < len(body):
        raise ValueError("it is no parameter")
    return {"name": name, "arguments": arguments}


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


def read_mistral(text: str) -> tuple[list[Any], str]:
    """The calls that the text starts with, and the text behind them. So it is for the functions below."""
    calls: list[Any] = []
    at = 0
    while text.startswith(MISTRAL_TAGS[0], at):
        at += len(MISTRAL_TAGS[0])
        named = _MISTRAL_NAME.match(text, at)
        value, at = _next_json(text, named.end() if named else at)
        calls += [{"name": named[1], "arguments": value}] if named else _as_list(value)
    return calls, text[at:]


def read_granite(text: str) -> tuple[list[Any], str]:
    """A list of calls. The model may write Hermes' tags in place of its own, or none."""
    calls: list[Any] = []
    text = text.lstrip()
    while not calls or text.startswith((GRANITE_TAG, CALL_TAGS[0])):
        text = text.removeprefix(GRANITE_TAG).removeprefix(CALL_TAGS[0])
        value, at = _next_json(text, 0)
        calls += _as_list(value)
        text = text[at:].removeprefix(CALL_TAGS[1]).lstrip()
    return calls, text


def read_llama(text: str) -> tuple[list[Any], str]:
    text = text.lstrip().removeprefix(PYTHON_TAG)
    calls, at = [], 0
    while at < len(text):
        value, at = _next_json(text, at)
        if not isinstance(value, dict) or not value.keys() & {"parameters", "arguments"}:
            raise ValueError("it is other JSON")
        calls.append(value)
    return calls, ""


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _next_json(text: str, at: int) -> tuple[Any, int]:
    """The value, and where the next one may start."""
    value, end = read_json_or_python(text, len(text) - len(text[at:].lstrip()))
    return value, len(text) - len(text[end:].lstrip(f";{string.whitespace}"))
