"""Reads values that a model has written as Python does. Nothing is run.

Some templates show calls in that way. Others, as SmolLM3's, show the tools as Python's dicts, and the model follows.
"""

import ast
import json
import re
from typing import Any

_STRING_OR_BRACKET = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|["'()\[\]{}]""")
_ONLY_IN_PYTHON = re.compile(r"'|True|False|None")
_JSON_WORDS = {"true": True, "false": False, "null": None}


class UnfinishedError(ValueError):
    """More text may complete the value."""


def read_json_or_python(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. Raises ValueError.

    JSON that is only broken, as by a stray backslash in a path, is not read as Python, which might change it.
    """
    try:
        return json.JSONDecoder().raw_decode(text, at)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise UnfinishedError("a string is not closed") from error
        is_python = text.startswith(("{", "["), at) and _ONLY_IN_PYTHON.match(text, error.pos)
        if not is_python:
            raise
    end = _end_of_brackets(text, at)
    return _literal(_expression(text[at:end])), end


def read_keyword_arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """As in (city="Oban", days=2). Raises ValueError."""
    end = _end_of_brackets(text, at)
    call = _expression(f"f{text[at:end]}")
    if not isinstance(call, ast.Call) or call.args or not all(one.arg for one in call.keywords):
        raise ValueError("an argument has no name")
    return {str(one.arg): _literal(one.value) for one in call.keywords}, end


def _end_of_brackets(text: str, at: int) -> int:
    """Of those that open at `at`."""
    depth = 0
    for found in _STRING_OR_BRACKET.finditer(text, at):
        if found[0] in ("'", '"'):
            raise UnfinishedError("a string is not closed")
        if found[0] in ("(", "[", "{"):
            depth += 1
        elif found[0] in (")", "]", "}"):
            depth -= 1
        if depth == 0:
            return found.end()
    raise UnfinishedError("a bracket is not closed")


def _expression(text: str) -> ast.expr:
    """A string may run over several lines, and JSON's words count too."""
    source = _STRING_OR_BRACKET.sub(lambda one: one[0].replace("\n", "\\n"), text)
    try:
        expression: ast.expr = _JsonWords().visit(ast.parse(source, mode="eval").body)
    except (SyntaxError, MemoryError) as error:
        raise ValueError("it is not Python") from error
    return expression


def _literal(expression: ast.expr) -> Any:
    try:
        return ast.literal_eval(expression)
    except (TypeError, MemoryError) as error:
        raise ValueError("it is no plain value") from error


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
