"""Takes tool calls out of an answer's text as it streams. What is no well-formed call stays text."""

import json
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Protocol, Self

from blender.tokenizer.template_habits import (
    CALL_TAGS,
    GEMMA_TAGS,
    GRANITE_TAG,
    MISTRAL_ID_LENGTH,
    MISTRAL_TAGS,
    PYTHON_TAG,
    CallForm,
    CallFrame,
    tags_of,
)
from service.answers.call_syntax import read_gemma, read_granite, read_llama, read_mistral, read_qwen_xml
from service.answers.framed_calls import read_framed
from service.answers.python_values import UnfinishedError, read_json_or_python
from service.answers.reasoning import unfinished_tag

_MARK_LENGTH = 5
_BARE_STARTS = ('{"name"', '{"type"', '{"parameters"', PYTHON_TAG)
_LIST_STARTS = ('[{"name"', '[{"arguments"')
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class Calling:
    """How an answer may call tools. The form `bare` is Llama's, for a model that has none of its own."""

    form: CallForm | Literal["bare"]
    parameters: Mapping[str, Mapping[str, Any]]
    """The schema of each function, by its name."""
    parallel: bool
    is_strict: bool = False
    """Whether a grammar holds the calls to their schemas. What it would not have held is then no call."""

    @property
    def tags(self) -> tuple[str, ...]:
        """The first one opens a call."""
        return () if self.form == "bare" else tags_of(self.form)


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
        case CallFrame() as frame:
            read = partial(read_framed, frame=frame, parameters=calling.parameters)
            return ClosingCallParser(calling, read, tags=frame.tags[:1])
        case "hermes":
            return CallParser()
        case "qwen-xml":
            return CallParser(CALL_TAGS, partial(read_qwen_xml, parameters=calling.parameters))
        case "gemma":
            return CallParser(GEMMA_TAGS, read_gemma)
        case "granite" if calling.is_strict:
            return ClosingCallParser(calling, read_granite, tags=[GRANITE_TAG])
        case "granite":
            return ClosingCallParser(calling, read_granite, tags=[GRANITE_TAG, CALL_TAGS[0]], starts=_LIST_STARTS)
        case "mistral" | "mistral-list":
            return ClosingCallParser(calling, read_mistral, tags=MISTRAL_TAGS[:1])
    return ClosingCallParser(calling, read_llama, starts=_BARE_STARTS)


class CallParser:
    """For calls between tags. `read` takes those that are neither JSON nor a dict of Python's."""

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
        if self._closing not in body and not final:
            return None
        try:
            parsed, end = read_json_or_python(body, 0)
        except UnfinishedError:
            if not final:  # a string may hold the closing tag
                return None
            parsed, end = None, 0
        except json.JSONDecodeError as error:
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
    """For calls that are read when the answer has ended.

    They run from one of the `tags`, or are the whole of an answer that has one of the `starts`.
    """

    def __init__(
        self,
        calling: Calling,
        read: Callable[[str], tuple[list[Any], str]],
        tags: Sequence[str] = (),
        starts: Sequence[str] = (),
    ) -> None:
        self._calling, self._read, self._tags, self._starts = calling, read, tuple(tags), starts
        self.count, self._held, self._has_spoken = 0, "", False

    def add(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        text = self._held + text
        start = self._start(text)
        spoken = text[:start].rstrip() if self._tags else text[:start]
        self._held = text[len(spoken) :]
        self._has_spoken = self._has_spoken or bool(spoken)
        if not final:
            return spoken, []
        try:
            calls, rest = self._calls(text[start:])
        except (ValueError, RecursionError):
            return text, []
        self.count = len(calls)
        if rest and self._has_spoken:
            rest = f"\n{rest}"
        return spoken + rest, calls

    def _start(self, text: str) -> int:
        """Where calls start, or may."""
        head = "".join(text.lstrip()[:64].split())
        if not self._has_spoken and any(one.startswith(head) or head.startswith(one) for one in self._starts):
            return 0
        places = (text.index(tag) if tag in text else unfinished_tag(text, tag) for tag in self._tags)
        return min(places, default=len(text))

    def _calls(self, text: str) -> tuple[list[ToolCall], str]:
        found, rest = self._read(text)
        short_id = self._calling.form in ("mistral", "mistral-list")
        parsed = [as_call(index, one, short_id=short_id) for index, one in enumerate(found)]
        calls = [call for call in parsed if call]
        if not calls or len(calls) < len(found):
            raise ValueError("a call is malformed")
        # Without a tag, only a tool's name tells a call from an answer in JSON.
        if not text.lstrip().startswith(self._tags) and (rest or calls[0].name not in self._calling.parameters):
            raise ValueError("it is other JSON")
        return calls if self._calling.parallel else calls[:1], rest


def as_call(index: int, parsed: Any, *, short_id: bool = False) -> ToolCall | None:
    """Only what a client can send back in its next request."""
    try:
        name, arguments = parsed["name"], _arguments_in(parsed)
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        spelled = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
        (name + spelled).encode()  # the name must be text, and JSON can spell half a character
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return ToolCall(index, name, spelled, _letters(MISTRAL_ID_LENGTH) if short_id else f"call_{secrets.token_hex(12)}")


def _arguments_in(call: Mapping[str, Any]) -> Any:
    """A call that has them under some other key must not pass for one that has none."""
    for key in _ARGUMENT_KEYS:
        if call.get(key):
            return call[key]
    if call.keys() - {"name", "type", "id", *_ARGUMENT_KEYS}:
        raise ValueError("its arguments are elsewhere")
    return {}


def new_call_mark() -> str:
    """See `Prompt.call_mark`."""
    return _letters(_MARK_LENGTH)


def _letters(count: int) -> str:
    return "".join(secrets.choice(string.ascii_letters) for _ in range(count))
