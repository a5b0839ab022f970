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
    """Follows users' text through the template, with marks that nobody can guess and that are then taken out."""
    secret = secrets.token_hex(12)

    def guard(value: Any, kept: Sequence[str] = ()) -> Any:
        if isinstance(value, str):
            return tokenizer.control_pattern.sub(lambda one: one[0] if one[0] in kept else f"{secret}C{one[0]}", value)
        if isinstance(value, Mapping):
            return {guard(key): guard(item) for key, item in value.items()}
        return [guard(item) for item in value] if isinstance(value, list | tuple) else value

    def marks_in(text: str) -> set[int]:
        return set(map(int, re.findall(rf"{secret}M(\d+);", text)))

    marked, indents = [], []
    for index, (message, text) in enumerate(zip(messages, texts, strict=True)):
        indent = _lead(message.role, text, tokenizer.think_tags)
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
    text, at = "".join(pieces[::2]), len(pieces[0])
    _check_offered(tools, text)
    starts, literals = {}, []
    for mark, following in zip(pieces[1::2], pieces[2::2], strict=True):
        if mark != "C":
            starts[int(mark[1:-1])] = at - indents[int(mark[1:-1])]
        elif found := tokenizer.control_pattern.match(text, at):
            literals.append(found.span())
        at += len(following)
    return Rendered(text, dict(sorted(starts.items(), key=lambda item: item[1] + indents[item[0]])), literals)


def _check_offered(tools: Sequence[Mapping[str, Any]], text: str) -> None:
    for tool in tools:
        name = tool.get("function", {}).get("name", "")
        if name not in text and json.dumps(name)[1:-1] not in text:
            message = f"The tools cannot be offered: with these messages, the chat template leaves out {name[:100]!r}."
            raise RequestError(message, param="tools")


def _lead(role: str, text: str, tags: ThinkTags) -> int:
    """The length of what a template may cut off a text's start, so that its mark must come later.

    That is white space, an answer's thinking block, whose tags are the model's own, or SmolLM3's switch.
    """
    start = 0
    if role == "assistant" and (end := text.rfind(tags.closing)) >= 0:
        start = end + len(tags.closing)
    elif role == "assistant" and text.lstrip().startswith(tags.opening):
        start = text.index(tags.opening) + len(tags.opening)
    elif role == "system" and (switch := re.match(r"\s*/(no_)?think(?!\S)", text)):
        start = switch.end()
    return len(text) - len(text[start:].lstrip())


def encode(tokenizer: Tokenizer, rendered: Rendered) -> Encoding:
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
            ranges += [(start + a, start + b) for a, b in spelled.ranges]
            literal = next(literals, None) if end >= literal[1] else literal
        else:
            ids.append(token)
            ranges.append((start, end))
    return Encoding(ids, ranges)
