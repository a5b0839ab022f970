"""Takes tool calls out of an answer's text as it streams. What is no well-formed call stays text."""

import json
import re
import secrets
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Protocol, Self

from blender.tokenizer.template_habits import CALL_TAGS, GEMMA_TAGS, MISTRAL_TAGS, PYTHON_TAG, CallForm
from service.answers.call_syntax import read_gemma, read_qwen_xml
from service.answers.reasoning import unfinished_tag

MISTRAL_ID_LENGTH = 9
"""Its templates refuse any other id."""

_MARK_LENGTH = 5
_BARE_STARTS = ('{"name"', '{"type"', '{"parameters"')
_MISTRAL_NAME = re.compile(r"(?s)\s*([^\[\s]+)(?:{}\w*)?{}\s*".format(*map(re.escape, MISTRAL_TAGS[1:])))


@dataclass(frozen=True)
class Calling:
    """How an answer may call tools. The form `bare` is Llama's, for a model that has none of its own."""

    form: CallForm | Literal["bare"]
    parameters: Mapping[str, Mapping[str, Any]]
    """The schema of each function, by its name."""
    parallel: bool


@dataclass(frozen=True)
class ToolCall:
    index: int
    name: str
    arguments: str
    """JSON."""
    id: str

    def marked(self, mark: str) -> Self:
        """Its id ends in the mark, and keeps its length."""
        return replace(self, id=self.id[: len(self.id) - len(mark)] + mark)


class Parser(Protocol):
    count: int

    def add(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        """The text that is safe to send, and the calls that have become whole. White space before a call is dropped."""


def parser_for(calling: Calling) -> Parser:
    match calling.form:
        case "hermes":
            return CallParser()
        case "qwen-xml":
            return CallParser(CALL_TAGS, partial(read_qwen_xml, parameters=calling.parameters))
        case "gemma":
            return CallParser(GEMMA_TAGS, read_gemma)
    return ClosingCallParser(calling)


class CallParser:
    """For calls between tags. `read` takes those that are not JSON."""

    def __init__(self, tags: Sequence[str] = CALL_TAGS, read: Callable[[str], Any] | None = None) -> None:
        self.count, (self._opening, self._closing, *_), self._read = 0, tags, read
        self._held = ""

    def add(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        self._held += text
        spoken, calls = "", []
        while (start := self._held.find(self._opening)) >= 0 and (taken := self._take(self._held[start:], final)):
            call, rest = taken
            spoken += self._held[:start].rstrip() if call else self._held[: len(self._held) - len(rest)]
            calls += [call] if call else []
            self._held = rest
        if final:
            rest, self._held = self._held, ""
            return spoken + (rest if rest.strip() or not self.count else ""), calls
        if start < 0:
            start = unfinished_tag(self._held, self._opening)
        safe = self._held[:start].rstrip()
        self._held = self._held[len(safe) :]
        return spoken + safe, calls

    def _take(self, text: str, final: bool) -> tuple[ToolCall | None, str] | None:
        """The call that the text starts with, unless it is malformed, and what follows. None if more must come."""
        body = text.removeprefix(self._opening).lstrip()
        try:
            parsed, end = json.JSONDecoder().raw_decode(body)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string") and not final:  # a string may hold the closing tag
                return None
            parsed, end = None, error.pos
        except (ValueError, RecursionError):
            parsed, end = None, 0
        extra, closed, rest = body[end:].partition(self._closing)
        if not closed and not final:  # at the end, a model may have stopped short of the tag
            return None
        if self._read and not end:
            with suppress(ValueError, RecursionError):
                parsed, extra = self._read(extra), ""
        call = None if extra.strip() else as_call(self.count, parsed)
        self.count += bool(call)
        return call, rest


class ClosingCallParser:
    """For calls that run to the answer's end: Mistral's from their tag, and Llama's, which are the whole answer."""

    def __init__(self, calling: Calling) -> None:
        self.count, self._calling, self._is_mistral = 0, calling, calling.form.startswith("mistral")
        self._held, self._has_spoken = "", False

    def add(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        text = self._held + text
        spoken = text[: (start := self._start(text))]
        spoken = spoken.rstrip() if self._is_mistral else spoken
        self._held, self._has_spoken = text[len(spoken) :], self._has_spoken or bool(spoken)
        if not final:
            return spoken, []
        try:
            found = list(self._mistral(text[start:]) if self._is_mistral else self._bare(text[start:]))
        except (ValueError, RecursionError):
            return text, []
        calls = [call for index, one in enumerate(found) if (call := as_call(index, one, short_id=self._is_mistral))]
        # Without a tag, only a tool's name tells a call from an answer in JSON.
        if not calls or len(calls) < len(found) or not (self._is_mistral or calls[0].name in self._calling.parameters):
            return text, []
        self.count = len(calls := calls if self._calling.parallel else calls[:1])
        return spoken, calls

    def _start(self, text: str) -> int:
        """Where calls start, or may."""
        if self._is_mistral:
            return at if (at := text.find(MISTRAL_TAGS[0])) >= 0 else unfinished_tag(text, MISTRAL_TAGS[0])
        head = "".join(text.lstrip()[:64].split())
        may_call = any(one.startswith(head) or head.startswith(one) for one in (*_BARE_STARTS, PYTHON_TAG))
        return 0 if may_call and not self._has_spoken else len(text)

    def _mistral(self, text: str) -> Iterator[Any]:
        at = 0
        while at < len(text):
            if not text.startswith(MISTRAL_TAGS[0], at):
                raise ValueError("text follows the calls")
            named = _MISTRAL_NAME.match(text, at := at + len(MISTRAL_TAGS[0]))
            value, at = _next_json(text, named.end() if named else at)
            yield from (
                [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            )

    def _bare(self, text: str) -> Iterator[Any]:
        text, at = text.lstrip().removeprefix(PYTHON_TAG), 0
        while at < len(text):
            value, at = _next_json(text, at)
            if not isinstance(value, dict) or not value.keys() & {"parameters", "arguments"}:
                raise ValueError("it is other JSON")
            yield {"arguments": value.get("parameters")} | value


def _next_json(text: str, at: int) -> tuple[Any, int]:
    """The value, and where the next one may start."""
    value, end = json.JSONDecoder().raw_decode(text, len(text) - len(text[at:].lstrip()))
    return value, len(text) - len(text[end:].lstrip(f";{string.whitespace}"))


def as_call(index: int, parsed: Any, *, short_id: bool = False) -> ToolCall | None:
    """Only what a client can send back in its next request."""
    try:
        name, arguments = parsed["name"], parsed.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        spelled = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
        (name + spelled).encode()  # the name must be text, and JSON can spell half a character
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return ToolCall(index, name, spelled, _letters(MISTRAL_ID_LENGTH) if short_id else f"call_{secrets.token_hex(12)}")


def new_call_mark() -> str:
    """See `Prompt.call_mark`."""
    return _letters(_MARK_LENGTH)


def _letters(count: int) -> str:
    return "".join(secrets.choice(string.ascii_letters) for _ in range(count))
