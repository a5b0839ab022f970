"""Reads tool calls in a form that was learned from the chat template."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from blender.tokenizer.template_habits import CALL_ID, CALL_NAME, BareArguments, CallFrame
from service.answers.argument_types import Schema
from service.answers.bare_arguments import ArgumentPatterns, read_bare_arguments

_NAME = r"[\w.\-]++"
_PIECE = re.compile(r'(?<==)"(?:true|string)"|\w+|\S')
_VARYING = {CALL_NAME: _NAME, CALL_ID: _NAME, "0": r"\d+", "1": r"\d+", '"true"': r'"\w+"', '"string"': r'"\w+"'}
_STRING_OR_BRACKET = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[()]""")
_JSON_WORDS = {"true": True, "false": False, "null": None}


def read_framed(text: str, frame: CallFrame, parameters: Mapping[str, Schema]) -> tuple[list[Any], str]:
    """The calls that the text starts with, and the text behind them. Raises ValueError."""
    leads = [frame.opening, frame.closing + frame.opening, frame.between or frame.opening]
    any_lead = "|".join(map(_pattern, leads))
    head = re.compile(rf"\s*(?:{any_lead})\s*({_NAME})\s*{_pattern(frame.after_name)}\s*")
    calls, at = [], 0
    while True:
        named = head.match(text, at)
        if named is None:
            break
        arguments, at = _arguments(text, named.end(), frame, parameters.get(named[1], {}))
        calls.append({"name": named[1], "arguments": arguments})
    closing = re.compile(rf"\s*{_pattern(frame.closing)}\s*").match(text, at)
    if closing is None:
        raise ValueError("the calls are not closed")
    return calls, text[closing.end() :]


def _pattern(text: str) -> str:
    """White space may differ, and so may an id, a call's number and the word for a value's type."""
    return r"\s*".join(_VARYING.get(piece, re.escape(piece)) for piece in _PIECE.findall(text))


def _arguments(text: str, at: int, frame: CallFrame, schema: Schema) -> tuple[Any, int]:
    """Those that a grammar has held are JSON in any frame."""
    if text.startswith("{", at):
        return json.JSONDecoder().raw_decode(text, at)
    if frame.bare:
        return read_bare_arguments(text, at, _bare_patterns(frame, frame.bare), schema)
    if text.startswith("(", at):
        return _python_arguments(text, at)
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


def _python_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """As in (city="Oban", days=2)."""
    depth, end = 0, at
    for found in _STRING_OR_BRACKET.finditer(text, at):
        depth += {"(": 1, ")": -1}.get(found[0], 0)
        end = found.end()
        if depth == 0:
            break
    source = _STRING_OR_BRACKET.sub(lambda one: one[0].replace("\n", "\\n"), text[at:end])
    try:
        call = _JsonWords().visit(ast.parse(f"f{source}", mode="eval").body)
        if not isinstance(call, ast.Call) or call.args or not all(one.arg for one in call.keywords):
            raise ValueError("an argument has no name")
        return {str(one.arg): ast.literal_eval(one.value) for one in call.keywords}, end
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("it is no call in Python") from error


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
