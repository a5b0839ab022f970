"""Reads gpt-oss's answer as it streams: messages whose headers say whether each is thinking, text or a call."""

import re

from blender.tokenizer.template_habits import HARMONY_TAGS
from service.answers.reasoning import unfinished_tag
from service.answers.tool_calls import ToolCall, as_call

_MESSAGE, _END = HARMONY_TAGS[3:]
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


class HarmonyParser:
    def __init__(self, *, continues: bool = False) -> None:
        """An answer that `continues` the prompt's last message has no header."""
        self.count, self._held = 0, ""
        self._header: str | None = "" if continues else None

    @property
    def is_inside(self) -> bool:
        """Whether it is thinking."""
        return "<|channel|>analysis" in (header := self._header or "") and not _RECIPIENT.search(header)

    def add(self, text: str, *, final: bool = False) -> tuple[str, str, list[ToolCall]]:
        """The thinking and the text that are safe to send, and the calls that are whole. A malformed one is text."""
        self._held += text
        reasoning, spoken, calls = "", "", []
        while self._has_header():
            body, ended, rest = self._held.partition(_END)
            recipient, is_whole = _RECIPIENT.search(self._header or ""), bool(ended) or final
            if not is_whole:
                safe = 0 if recipient else unfinished_tag(body, _END)
                body, rest = body[:safe], body[safe:]
            if recipient and is_whole and (call := as_call(self.count, {"name": recipient[1], "arguments": body})):
                calls.append(call)
                self.count += 1
            elif self.is_inside:
                reasoning += body
            else:
                spoken += body
            self._held = rest
            if not is_whole:
                break
            self._header = None
        if final and not any(tag in self._held for tag in HARMONY_TAGS):  # it has written no header at all
            spoken, self._held = spoken + self._held, ""
        return reasoning, spoken, calls

    def _has_header(self) -> bool:
        if self._header is None and _MESSAGE in self._held:
            self._header, _, self._held = self._held.partition(_MESSAGE)
        return self._header is not None
