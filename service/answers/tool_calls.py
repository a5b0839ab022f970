"""Takes tool calls out of an answer's text as it streams. A call is JSON between tags, as Hermes and Qwen write it."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

from blender.model.tokenizer import CALL_TAGS

_OPEN, _CLOSE = CALL_TAGS


@dataclass(frozen=True)
class ToolCall:
    index: int
    name: str
    arguments: str
    """JSON."""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


class CallParser:
    """What is no well-formed call stays text."""

    def __init__(self) -> None:
        self.count = 0
        self._held = ""

    def add(self, text: str, *, final: bool = False) -> tuple[str, list[ToolCall]]:
        """The text that is safe to send, and the calls that have become whole. White space before a call is dropped."""
        self._held += text
        spoken, calls = "", []
        while (start := self._held.find(_OPEN)) >= 0 and (taken := self._take(self._held[start:], final)):
            call, rest = taken
            spoken += self._held[:start].rstrip() if call else self._held[: len(self._held) - len(rest)]
            calls += [call] if call else []
            self._held = rest
        if final:
            rest, self._held = self._held, ""
            return spoken + (rest if rest.strip() or not self.count else ""), calls
        if start < 0:
            tails = range(max(0, len(self._held) - len(_OPEN)), len(self._held) + 1)
            start = next(at for at in tails if _OPEN.startswith(self._held[at:]))
        safe = self._held[:start].rstrip()
        self._held = self._held[len(safe) :]
        return spoken + safe, calls

    def _take(self, text: str, final: bool) -> tuple[ToolCall | None, str] | None:
        """The call that the text starts with, unless it is malformed, and what follows. None if more must come."""
        body = text.removeprefix(_OPEN).lstrip()
        try:
            parsed, end = json.JSONDecoder().raw_decode(body)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string") and not final:  # a string may hold the closing tag
                return None
            parsed, end = None, error.pos
        except (ValueError, RecursionError):
            parsed, end = None, 0
        extra, closed, rest = body[end:].partition(_CLOSE)
        if not closed and not final:  # at the end, a model may have stopped short of the tag
            return None
        call = None if extra.strip() else _as_call(self.count, parsed)
        self.count += bool(call)
        return call, rest


def _as_call(index: int, parsed: Any) -> ToolCall | None:
    """Only what a client can send back in its next request."""
    try:
        name, arguments = parsed["name"], parsed.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        spelled = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
        (name + spelled).encode()  # the name must be text, and JSON can spell half a character
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return ToolCall(index, name, spelled)
