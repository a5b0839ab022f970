"""Reads arguments that stand bare between tags, as in <parameter=KEY>VALUE</parameter>."""

import re
from dataclasses import dataclass
from typing import Any

from service.answers.argument_types import Schema, declared_names, typed


@dataclass(frozen=True)
class ArgumentPatterns:
    """Regular expressions."""

    start: str
    """All ahead of a value. Its one group is the key."""
    stop: str
    """What closes a value."""
    end: str
    """What follows the last argument."""
    has_cdata: bool = False


def read_bare_arguments(text: str, at: int, patterns: ArgumentPatterns, schema: Schema) -> tuple[dict[str, Any], int]:
    """The arguments from `at` on, and where they end. Raises ValueError."""
    start = re.compile(patterns.start)
    stop = re.compile(rf"{patterns.stop}(?=\s*(?:{patterns.start}|{patterns.end}))")
    values: list[tuple[str, str]] = []
    while True:
        key = start.match(text, len(text) - len(text[at:].lstrip()))
        if key is None:
            break
        closing = stop.search(text, key.end())
        if closing is None:
            raise ValueError("a value is not closed")
        values += _unfused(key[1], text[key.end() : closing.start()], patterns, schema)
        at = closing.end()
    if len(dict(values)) < len(set(values)):
        raise ValueError("an argument has two values")
    if patterns.has_cdata:
        values = [(name, re.sub(r"(?s)^<!\[CDATA\[(.*)\]\]>$", r"\1", value)) for name, value in values]
    return {name: typed(value, name, schema) for name, value in values}, at


def _unfused(name: str, value: str, patterns: ArgumentPatterns, schema: Schema) -> list[tuple[str, str]]:
    """A model may have left out a closing tag. A value that opens and closes arguments of its own only quotes them."""
    names, values = [name], re.split(rf"\n?{patterns.start}", value)
    names += values[1::2]
    if len(names) - 1 <= len(re.findall(patterns.stop, value)):
        return [(name, value)]
    if not declared_names(schema).issuperset(names[1:]):
        raise ValueError("it is not clear where a value ends")
    return list(zip(names, values[::2], strict=True))
