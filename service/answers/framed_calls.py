"""Reads tool calls in a form that was learned from the chat template."""

import re
from collections.abc import Mapping
from typing import Any

from blender.tokenizer.template_habits import CALL_ID, CALL_NAME, BareArguments, CallFrame
from service.answers.argument_types import Schema
from service.answers.bare_arguments import ArgumentPatterns, read_bare_arguments
from service.answers.python_values import read_json_or_python, read_keyword_arguments

_NAME = r"[\w.\-]++"
_PIECE = re.compile(r'(?<==)"(?:true|string)"|\w+|\S')
_VARYING = {CALL_NAME: _NAME, CALL_ID: _NAME, "0": r"\d+", "1": r"\d+", '"true"': r'"\w+"', '"string"': r'"\w+"'}


def read_framed(text: str, frame: CallFrame, parameters: Mapping[str, Schema]) -> tuple[list[Any], str]:
    """The calls that the text starts with, and the text behind them. Raises ValueError."""
    leads = [frame.opening, frame.closing + frame.opening, frame.between or frame.opening]
    any_lead = "|".join(map(_in_any_quotes, leads))
    head = re.compile(rf"\s*(?:{any_lead})\s*({_NAME})\s*{_in_any_quotes(frame.after_name)}\s*")
    calls, at = [], 0
    while True:
        named = head.match(text, at)
        if named is None:
            break
        arguments, at = _arguments(text, named.end(), frame, parameters.get(named[1], {}))
        calls.append({"name": named[1], "arguments": arguments})
    closing = re.compile(rf"\s*{_in_any_quotes(frame.closing)}\s*").match(text, at)
    if closing is None:
        raise ValueError("the calls are not closed")
    return calls, text[closing.end() :]


def _pattern(text: str) -> str:
    """White space may differ, and so may an id, a call's number and the word for a value's type."""
    return r"\s*".join(_VARYING.get(piece, re.escape(piece)) for piece in _PIECE.findall(text))


def _in_any_quotes(text: str) -> str:
    """As `_pattern`, for a frame in JSON that a model may write as a dict of Python's."""
    return _pattern(text).replace('"', "[\"']")


def _arguments(text: str, at: int, frame: CallFrame, schema: Schema) -> tuple[Any, int]:
    """Those that a grammar has held are JSON in any frame."""
    if text.startswith("{", at):
        return read_json_or_python(text, at)
    if frame.bare:
        return read_bare_arguments(text, at, _bare_patterns(frame, frame.bare), schema)
    if text.startswith("(", at):
        return read_keyword_arguments(text, at)
    raise ValueError("it has no arguments")


def _bare_patterns(frame: CallFrame, bare: BareArguments) -> ArgumentPatterns:
    """A line break next to a value is no part of it if the template writes one there."""
    start = rf'{_pattern(bare.before_key)}([^<>"\n]+?){_pattern(bare.before_value)}'
    stop = _pattern(bare.after_value)
    if bare.before_value.endswith("\n"):
        start += r"\n?"
    if bare.after_value.startswith("\n"):
        stop = r"\n?" + stop
    end = f"{_pattern(frame.closing)}|{_pattern(frame.between or frame.closing)}"
    return ArgumentPatterns(start, stop, end, bare.has_cdata)
