"""Parts an answer's text into its thinking, its own text and its tool calls."""

from dataclasses import dataclass

from blender.tokenizer.template_habits import ThinkTags
from service.answers.harmony import HarmonyParser
from service.answers.reasoning import ReasoningParser, Thinking
from service.answers.tool_calls import Calling, ToolCall, parser_for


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

    def parser(self, tags: ThinkTags) -> "_ThinkingThenCalls | HarmonyParser":
        return HarmonyParser(continues=self.continues) if self.channels else _ThinkingThenCalls(self, tags)


class _ThinkingThenCalls:
    """As `HarmonyParser`, for all other forms."""

    def __init__(self, parsing: Parsing, tags: ThinkTags) -> None:
        self._thoughts = ReasoningParser(parsing.thinking, tags)
        self._calls = parser_for(parsing.calling) if parsing.calling else None

    @property
    def count(self) -> int:
        return self._calls.count if self._calls else 0

    @property
    def is_inside(self) -> bool:
        return self._thoughts.is_inside

    def add(self, text: str, *, final: bool = False) -> tuple[str, str, list[ToolCall]]:
        reasoning, text = self._thoughts.add(text, final=final)
        text, calls = self._calls.add(text, final=final) if self._calls else (text, [])
        return reasoning, text, calls
