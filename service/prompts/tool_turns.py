"""Rewrites messages for a chat template that knows no tools, or that is strict about their calls' ids."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from blender.tokenizer.template_habits import CALL_TAGS
from service.prompts.messages import Message

_INSTRUCTION = 'Answer with one call of a function below, as {"name": ..., "arguments": {...}}.'


def as_plain_turns(messages: Sequence[Message]) -> list[Message]:
    """Calls become an answer's text, and the results that follow them one user message."""
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role != "tool":
            extras = {name: value for name, value in message.extras.items() if name != "tool_calls"}
            plain.append(replace(with_calls_as_text(message, "{}"), extras=extras))
        elif before and before.role == "tool":
            plain[-1] = replace(plain[-1], content=f"{plain[-1].content}\n\n{message.text}")
        else:
            plain.append(replace(message, role="user", extras={}))
    return plain


def with_calls_as_text(message: Message, form: str = "\n{}\n".join(CALL_TAGS)) -> Message:
    """By default in Hermes' form, for a template that asks for calls but leaves earlier ones out, as SmolLM3's does."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.extras.get("tool_calls", ()))
    return replace(message, content="\n".join(filter(None, [message.content, *map(form.format, calls)])))


def with_tools_described(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """At the end of the system message."""
    lines = "\n".join([_INSTRUCTION, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{lines}"), *rest]
    return [Message("system", lines), *messages]


def in_channels(messages: Sequence[Message]) -> list[Message]:
    """gpt-oss's template shows one call in a message, just before its result, and with thinking or text, not both."""
    arranged: list[Message] = []
    waiting: list[Mapping[str, Any]] = []
    for message in messages:
        extras = dict(message.extras)
        if (thought := extras.pop("reasoning_content", None)) and not message.content:
            extras["thinking"] = thought
        if message.role != "tool":
            waiting = list(extras.get("tool_calls", ()))
        elif waiting:
            waiting.remove(
                call := next((one for one in waiting if one.get("id") == extras.get("tool_call_id")), waiting[0])
            )
            asking = arranged.pop() if arranged[-1].role == "assistant" else Message("assistant", "")
            arranged.append(replace(asking, extras={**asking.extras, "tool_calls": [call]}))
        arranged.append(replace(message, extras=extras))
    return arranged


def with_short_ids(message: Message, length: int) -> Message:
    """An id that is not so many letters and digits is replaced by such a hash of it."""

    def short(identity: str) -> str:
        fits = re.fullmatch(f"[a-zA-Z0-9]{{{length}}}", identity)
        return identity if fits else hashlib.sha256(identity.encode()).hexdigest()[:length]

    extras = dict(message.extras)
    if "tool_calls" in extras:
        extras["tool_calls"] = [call | {"id": short(call.get("id", ""))} for call in extras["tool_calls"]]
    if message.role == "tool":
        extras["tool_call_id"] = short(extras.get("tool_call_id", ""))
    return replace(message, extras=extras)
