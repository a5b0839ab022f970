"""Takes tool calls out of an answer's text as it streams. A call is JSON between tags, as Hermes and Qwen write it."""

import json
import uuid
from dataclasses import dataclass, field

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
            spoken += self._held[:start].rstrip()
            call, self._held = taken
            calls.append(call)
        if final:
            rest, self._held = self._held, ""
            return spoken + (rest if rest.strip() or not self.count else ""), calls
        if start < 0:
            tails = range(max(0, len(self._held) - len(_OPEN)), len(self._held) + 1)
            start = next(at for at in tails if _OPEN.startswith(self._held[at:]))
        safe = self._held[:start].rstrip()
        self._held = self._held[len(safe) :]
        return spoken + safe, calls

    def _take(self, text: str, final: bool) -> tuple[ToolCall, str] | None:
        """The call that the text starts with, and what follows it. A model may stop short of the closing tag."""
        body = text.removeprefix(_OPEN).lstrip()
        try:
            call, end = json.JSONDecoder().raw_decode(body)
            name, arguments = call["name"], call.get("arguments", {})
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            (name + arguments).encode()  # the name must be text, and JSON can spell half a character
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        rest = body[end:].lstrip()
        if not (rest.startswith(_CLOSE) or (final and not rest)):
            return None
        self.count += 1
        return ToolCall(self.count - 1, name, arguments), rest.removeprefix(_CLOSE)
