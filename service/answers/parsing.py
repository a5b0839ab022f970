"""Parts an answer's text into its thinking, its own text and its tool calls."""

from dataclasses import dataclass

from blender.tokenizer.template_habits import ThinkTags
from service.answers.answer_tags import AnswerUnwrapper
from service.answers.harmony import HarmonyParser
from service.answers.reasoning import ReasoningParser, Thinking, unfinished_tag
from service.answers.tool_calls import Calling, ToolCall, parser_for

_MOST_DRAFTS = 16


@dataclass(frozen=True)
class Parsing:
    """How an answer's text is read."""

    calling: Calling | None = None
    thinking: Thinking | None = None
    """None leaves a thinking block in the text."""
    continues: bool = False
    """Whether the answer continues the prompt's text, and so keeps a leading space."""
    channels: bool = False
    """Whether it is in gpt-oss's form, which has both the thinking and the calls."""
    answer_tags: tuple[str, str] | None = None
    """Those that the prompt has asked the model to put around its answer."""

    def parser(self, tags: ThinkTags) -> "_ThinkingThenCalls | HarmonyParser":
        return HarmonyParser(continues=self.continues) if self.channels else _ThinkingThenCalls(self, tags)


class _ThinkingThenCalls:
    """As `HarmonyParser`, for all other forms."""

    def __init__(self, parsing: Parsing, tags: ThinkTags) -> None:
        calling = parsing.calling
        self._thoughts = ReasoningParser(parsing.thinking, tags)
        self._unwrapper = AnswerUnwrapper(parsing.answer_tags, tags.closing) if parsing.answer_tags else None
        self._calls = parser_for(calling) if calling else None
        self._early = _CallsInThinking(calling) if calling and calling.tags and not calling.is_strict else None
        self.count = 0

    @property
    def is_inside(self) -> bool:
        return self._thoughts.is_inside

    def add(self, text: str, *, final: bool = False) -> tuple[str, str, list[ToolCall]]:
        reasoning, text = self._thoughts.add(text, final=final)
        calls: list[ToolCall] = []
        if self._early and text.strip():
            reasoning = self._early.held + reasoning
            self._early = None
        elif self._early:
            reasoning, calls = self._early.add(reasoning, final=final)
        if self._unwrapper:
            text = self._unwrapper.add(text, final=final)
        if self._calls and not calls:
            text, calls = self._calls.add(text, final=final)
        self.count += len(calls)
        return reasoning, text, calls


class _CallsInThinking:
    """Calls that end the thinking are the answer, if no other follows. Until that is known they are held back."""

    def __init__(self, calling: Calling) -> None:
        self._calling, self._opening = calling, calling.tags[0]
        self.held = ""

    def add(self, reasoning: str, *, final: bool) -> tuple[str, list[ToolCall]]:
        text = self.held + reasoning
        if final:
            return self._parted(text)
        start = text.find(self._opening)
        if start < 0:
            start = unfinished_tag(text, self._opening)
        safe = text[:start].rstrip()
        self.held = text[len(safe) :]
        return safe, []

    def _parted(self, text: str) -> tuple[str, list[ToolCall]]:
        """A call that more thinking follows was only a draft."""
        start = -1
        for _ in range(_MOST_DRAFTS):
            start = text.find(self._opening, start + 1)
            if start < 0:
                break
            rest, calls = parser_for(self._calling).add(text[start:], final=True)
            if calls and not rest.strip():
                return text[:start].rstrip(), calls if self._calling.parallel else calls[:1]
        return text, []
