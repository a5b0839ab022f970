"""Renders small conversations, whose words are easy to find again in a chat template's text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

Json = dict[str, Any]

SYSTEM, QUESTION, ANSWER, RESULT = "Qsystemq", "Qquestionq", "Qanswerq", "Qresultq"
NAMES, IDS = ("qfirstq", "qsecondq"), ("qidqidqia", "qidqidqib")
ARGUMENTS = {"qkeyaq": "qvalueaq", "qkeybq": "qvaluebq"}

_PROPERTIES = {key: {"type": "string", "description": "A word."} for key in ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(ARGUMENTS)}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": _PARAMETERS}}
    for name in NAMES
]
ASKING = [{"role": "user", "content": QUESTION}]
INSTRUCTED = [{"role": "system", "content": SYSTEM}, *ASKING]

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_THROUGH_THINKING = re.compile(r"(?is)^.*<[^<>]*(/|end)[^<>]*think[^<>]*>")


def shared_start(one: str, other: str) -> str:
    """In whole tags and words."""
    return "".join(_shared(_PIECE.findall(one), _PIECE.findall(other)))


def shared_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(_PIECE.findall(one)[::-1], _PIECE.findall(other)[::-1])))


def _shared(ones: list[str], others: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(ones, others, strict=False))
    return [piece for piece, _ in pairs]


def calling(count: int = 1, text: str = "", arguments: Json = ARGUMENTS, *, as_text: bool = False) -> list[Json]:
    """The question, an answer with so many calls, and their results."""
    given = json.dumps(arguments) if as_text else arguments
    calls = [
        {"id": identity, "type": "function", "function": {"name": name, "arguments": given}}
        for identity, name in zip(IDS[:count], NAMES, strict=False)
    ]
    results = [{"role": "tool", "tool_call_id": identity, "content": RESULT} for identity in IDS[:count]]
    return [*ASKING, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


class Sampler:
    def __init__(self, render: Callable[..., str], template: str) -> None:
        """The clock must stand still for `render`, so that two texts can be compared."""
        self._render = render
        self._words = sorted(set(re.findall(r"\w+", template)), key=lambda word: (len(word), word))

    def variables(self, usual: str, pattern: str) -> list[str]:
        """The template's words that may name a variable, with the usual name first."""
        found = [word for word in self._words if re.fullmatch(pattern, word)]
        return sorted(found, key=lambda word: word != usual)

    def text(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, **variables)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def answer(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """What a model would write for the message that follows the question: no header, thinking or end of turn."""
        variables = {**variables, "add_generation_prompt": False}
        spoken = self.text([*ASKING, {"role": "assistant", "content": ANSWER}], variables)
        header, _, ending = spoken.partition(QUESTION)[2].rstrip().partition(ANSWER)
        text = self.text(messages, variables).partition(QUESTION)[2].rstrip()
        text = text.removeprefix(shared_start(text, header))
        if ending and not shared_end(text, ending):  # a turn with calls has its own last tag
            text = re.sub(r"<\|[^<>\s]+\|>$", "", text)
        else:
            text = text.removesuffix(shared_end(text, ending))
        return _THROUGH_THINKING.sub("", text).strip()

    def own_instruction(self, variables: Mapping[str, Any]) -> str:
        """The sentences that these variables add to the template's own system message, and not to a request's."""
        before, found, after = self.text(INSTRUCTED, {}).partition(SYSTEM)
        ending = re.match(r"\s*<[^<>]+>", after)
        plain, changed = self.text(ASKING, {}), self.text(ASKING, variables)
        if not (found and ending and plain.startswith(before) and changed.startswith(before)):
            return ""
        if not self.text(INSTRUCTED, variables).startswith(before + SYSTEM + ending[0]):
            return ""
        plain, changed = (text.removeprefix(before).partition(ending[0])[0] for text in (plain, changed))
        if plain == changed or QUESTION in changed:
            return ""
        return changed[shared_start(plain, changed).rfind(".") + 1 :].strip()
