"""Takes a thinking block off the start of an answer as it streams."""

from collections.abc import Sequence
from typing import Literal

from blender.tokenizer.template_habits import THINK_TAGS, ThinkTags
from blender.tokenizer.tokenizer import Tokenizer

_TAIL_TOKENS = 12  # enough to spell a tag and the white space behind it

Thinking = Literal["possible", "begun"]
"""Whether the answer may open a block, or its prompt has opened one."""


def thinking_after(tokenizer: Tokenizer, prompt: Sequence[int]) -> Thinking | None:
    """None if the prompt has closed a block."""
    opening, closing, label = tokenizer.think_tags
    tail = tokenizer.decode(prompt[-_TAIL_TOKENS:], controls=True).rstrip()
    if tail.endswith(opening + label):
        return "begun"
    return None if tail.endswith(closing) else "possible"


def unfinished_tag(text: str, tag: str) -> int:
    """Where the end of the text may be the start of the tag."""
    return next(at for at in range(max(0, len(text) - len(tag) + 1), len(text) + 1) if tag.startswith(text[at:]))


class ReasoningParser:
    """The white space around the block's text is dropped."""

    def __init__(self, thinking: Thinking | None, tags: ThinkTags = THINK_TAGS) -> None:
        self._opening, self._closing = tags.opening + tags.label, tags.closing
        self._state: Thinking | None = thinking
        self._held, self._trimming = "", thinking == "begun"

    @property
    def is_inside(self) -> bool:
        return self._state == "begun"

    def add(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer's own text that are safe to send."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "possible":
            if text.lstrip().startswith(self._opening):
                text, self._state, self._trimming = text.lstrip().removeprefix(self._opening), "begun", True
            elif self._opening.startswith(text.lstrip()) and not final:
                text, self._held = "", text
            else:
                self._state = None
        if self._state == "begun":
            reasoning, closed, text = self._trimmed(text).partition(self._closing)
            if closed or final:
                reasoning, self._state, self._trimming = reasoning.rstrip(), None, True
            else:
                safe = reasoning[: unfinished_tag(reasoning, self._closing)].rstrip()
                reasoning, self._held = safe, reasoning[len(safe) :]
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trimming and (text := text.lstrip()):
            self._trimming = False
        return text
