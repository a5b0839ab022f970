"""What a chat template takes, and how its model thinks and calls tools. `probing.py` finds that out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

NamedForm = Literal["hermes", "qwen-xml", "gemma", "granite", "harmony", "llama", "mistral-list", "mistral"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ThinkTags(NamedTuple):
    opening: str
    closing: str
    label: str = ""
    """Plain text that follows the opening tag."""


CALL_TAGS = ("<tool_call>", "</tool_call>")
GEMMA_TAGS = ("<|tool_call>", "<tool_call|>", '<|"|>')
GRANITE_TAG = "<|tool_call|>"
HARMONY_TAGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
THINK_TAGS = ThinkTags("<think>", "</think>")
PYTHON_TAG = "<|python_tag|>"
MISTRAL_TAGS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
MISTRAL_ID_LENGTH = 9
"""Its templates refuse any other id."""
_OTHER_THINK_TAGS = (ThinkTags("[THINK]", "[/THINK]"), ThinkTags("<|channel>", "<channel|>", "thought"))

TAGS_OF: dict[NamedForm, tuple[str, ...]] = {
    "hermes": CALL_TAGS,
    "qwen-xml": CALL_TAGS,
    "gemma": GEMMA_TAGS,
    "granite": (GRANITE_TAG,),
    "harmony": HARMONY_TAGS,
    "llama": (PYTHON_TAG,),
    "mistral-list": MISTRAL_TAGS,
    "mistral": MISTRAL_TAGS,
}
"""The first one opens a call."""

CALL_NAME, CALL_ID = "\0", "\1"
"""In a frame's texts, they stand for a call's name where that is repeated, and for its id."""


class BareArguments(NamedTuple):
    before_key: str
    before_value: str
    after_value: str
    has_cdata: bool = False
    """Whether a value with markup stands in XML's CDATA section."""


@dataclass(frozen=True)
class CallFrame:
    """The texts that a template writes around its calls' names and arguments."""

    opening: str
    after_name: str
    closing: str
    bare: BareArguments | None = None
    """None if the arguments are JSON, or as in a call in Python."""
    between: str | None = None
    """From one call's arguments to the next one's name."""
    tags: tuple[str, ...] = ()
    """The one that opens a call, and then those that are tokens."""


CallForm = NamedForm | CallFrame


def tags_of(form: CallForm) -> tuple[str, ...]:
    return form.tags if isinstance(form, CallFrame) else TAGS_OF[form]


@dataclass(frozen=True)
class ToolHabits:
    variable: str | None = None
    """The one that takes the tools."""
    form: CallForm | None = None
    """None if it takes no tools, or if its calls cannot be read."""
    needs_full_tools: bool = False
    """Whether it refuses a tool without a description or parameters."""
    refuses_null_type: bool = False
    """As in a parameter of the type ["string", "null"]."""
    needs_arguments_as_text: bool = False
    shows_calls: bool = False
    """Whether it writes an earlier answer's calls."""
    shows_several_calls: bool = False
    shows_text_before_calls: bool = False
    instruction: str = ""
    """What it says about calls only in its own system message, which a request's takes the place of."""


@dataclass(frozen=True)
class ThinkingHabits:
    switch: str | None = None
    """The variable that turns thinking on or off."""
    switches_with_tools: bool = False
    effort_variable: str | None = None
    efforts: tuple[str, ...] = ()
    """Those of `EFFORTS` that it knows."""
    answer_tags: tuple[str, str] | None = None
    """What it asks the model to put around the answer that follows its thinking."""
    instruction: str = ""
    """As for tools."""

    def nearest_effort(self, effort: str) -> str:
        """Of two that are as near, the higher. A request for some thinking never gets none."""
        known = self.efforts
        if effort not in ("none", "minimal"):
            known = tuple(one for one in known if one != "none") or known
        return min(reversed(known), key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(effort)))


def think_tags(template: str) -> ThinkTags:
    return next((tags for tags in _OTHER_THINK_TAGS if tags.closing in template), THINK_TAGS)
