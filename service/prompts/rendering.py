"""Renders messages with the chat template, and tokenises the result so that users' text stays text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from blender.tokenizer.template_habits import ThinkTags
from blender.tokenizer.tokenizer import Encoding, Tokenizer
from service.errors import RequestError
from service.prompts.messages import Message, Run
from service.prompts.roles import REFUSALS, keeping_all
from service.prompts.template_gaps import GapFiller


@dataclass(frozen=True)
class Rendered:
    text: str
    starts: dict[int, int]
    """Per message that has text, where its text starts."""
    literals: list[Run]
    """Where the user's text spells a control token."""


def render(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    texts: Sequence[str],
    tools: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
) -> Rendered:
    """Follows users' text through the template, with marks that nobody can guess and that are then taken out.

    A mark is the secret and then `M3;` where the text of message 3 starts, or `C` before a control token's spelling.
    """
    secret = secrets.token_hex(12)

    def guard(value: Any, kept: Sequence[str] = ()) -> Any:
        if isinstance(value, str):
            return tokenizer.control_pattern.sub(lambda one: one[0] if one[0] in kept else f"{secret}C{one[0]}", value)
        if isinstance(value, Mapping):
            return {guard(key): guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [guard(item) for item in value]
        return value

    def marks_in(text: str) -> set[int]:
        return set(map(int, re.findall(rf"{secret}M(\d+);", text)))

    marked, indents = [], []
    for index, (message, text) in enumerate(zip(messages, texts, strict=True)):
        indent = _strippable(message.role, text, tokenizer.think_tags)
        indents.append(indent)
        mark = f"{secret}M{index};" if text[indent:] else ""
        content = guard(text[:indent], tokenizer.think_tags) + mark + guard(text[indent:])
        marked.append({**guard(message.extras), "role": message.role, "content": content})
    try:
        filler = GapFiller(tokenizer, guard(tools), guard(variables))
        whole = keeping_all(filler.render, filler.completed(marked), marks_in)
    except REFUSALS as error:
        reason = re.sub(rf"{secret}(C|M\d+;)", "", str(error))
        raise RequestError(f"The model's chat template refuses these messages: {reason}", param="messages") from error

    pieces = re.split(rf"{secret}(C|M\d+;)", whole)
    text = "".join(pieces[::2])
    _check_offered(tools, text)
    places = {}
    literals = []
    at = len(pieces[0])
    for mark, following in zip(pieces[1::2], pieces[2::2], strict=True):
        if mark == "C":
            control = tokenizer.control_pattern.match(text, at)
            if control:
                literals.append(control.span())
        else:
            places[int(mark[1:-1])] = at
        at += len(following)
    in_order = sorted(places, key=lambda index: places[index])
    starts = {index: places[index] - indents[index] for index in in_order}
    return Rendered(text, starts, literals)


def _check_offered(tools: Sequence[Mapping[str, Any]], text: str) -> None:
    for tool in tools:
        name = tool.get("function", {}).get("name", "")
        if name not in text and json.dumps(name)[1:-1] not in text:
            message = f"The tools cannot be offered: with these messages, the chat template leaves out {name[:100]!r}."
            raise RequestError(message, param="tools")


def _strippable(role: str, text: str, tags: ThinkTags) -> int:
    """The length of what a template may cut off a text's start, so that its mark must come later.

    That is white space, an answer's thinking block, whose tags are the model's own, or SmolLM3's switch.
    """
    start = 0
    if role == "assistant" and tags.closing in text:
        start = text.rindex(tags.closing) + len(tags.closing)
    elif role == "assistant" and text.lstrip().startswith(tags.opening):
        start = text.index(tags.opening) + len(tags.opening)
    elif role == "system":
        switch = re.match(r"\s*/(no_)?think(?!\S)", text)
        if switch:
            start = switch.end()
    return len(text) - len(text[start:].lstrip())


def encode(tokenizer: Tokenizer, rendered: Rendered) -> Encoding:
    """The template's control tokens stay tokens. Those that users have spelled are tokenised as plain text."""
    whole = tokenizer.encode(rendered.text, controls=True)
    if not rendered.literals:
        return whole
    ids, ranges = [], []
    literals = iter(rendered.literals)
    literal = next(literals, None)
    for token, (start, end) in zip(whole.ids, whole.ranges, strict=True):
        if literal and end > literal[0]:
            spelled = tokenizer.encode(rendered.text[start:end])
            ids += spelled.ids
            ranges += [(start + low, start + high) for low, high in spelled.ranges]
            if end >= literal[1]:
                literal = next(literals, None)
        else:
            ids.append(token)
            ranges.append((start, end))
    return Encoding(ids, ranges)
