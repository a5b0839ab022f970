"""Rewrites a request's messages and tools into what the model's chat template takes."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from blender.tokenizer.template_habits import MISTRAL_ID_LENGTH, ToolHabits
from service.prompts.messages import Message

Tool = Mapping[str, Any]

_INSTRUCTION = 'Answer with one call of a function below, as {"name": ..., "arguments": {...}}.'


def for_template(
    habits: ToolHabits, messages: list[Message], tools: Sequence[Tool]
) -> tuple[list[Message], Sequence[Tool]]:
    if habits.form is None:
        messages = _as_plain_turns(messages)
    elif habits.form == "harmony":
        messages = [_with_thinking_field(message) for message in messages]
    elif habits.form in ("mistral", "mistral-list"):
        messages = [_with_short_ids(message, MISTRAL_ID_LENGTH) for message in messages]
    if habits.shows_calls and not habits.shows_several_calls:
        messages = _one_call_at_a_time(messages)

    if tools and not (habits.variable and habits.form):
        lines = [_INSTRUCTION, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)]
        return _instructed(messages, "\n".join(lines)), []
    if habits.needs_full_tools:
        tools = [_in_full(tool) for tool in tools]
    if habits.refuses_null_type:
        tools = [_without_null_type(tool) for tool in tools]
    return messages, tools


def _as_plain_turns(messages: Sequence[Message]) -> list[Message]:
    """Calls become an answer's text, and the results that follow them one user message."""
    plain: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role != "tool":
            extras = dict(message.extras)
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in extras.pop("tool_calls", ())]
            plain.append(replace(message, content="\n".join(filter(None, [message.content, *calls])), extras=extras))
        elif before and before.role == "tool":
            plain[-1] = replace(plain[-1], content=f"{plain[-1].content}\n\n{message.text}")
        else:
            plain.append(replace(message, role="user", extras={}))
    return plain


def _instructed(messages: Sequence[Message], instruction: str) -> list[Message]:
    """At the end of the system message."""
    first, *rest = messages
    if first.role == "system":
        return [replace(first, content=f"{first.content}\n\n{instruction}"), *rest]
    return [Message("system", instruction), *messages]


def _in_full(tool: Tool) -> Tool:
    """With the fields that a request may leave out."""
    function = _filled(tool["function"], {"description": "", "parameters": {}})
    parameters = _filled(function["parameters"], {"type": "object", "properties": {}})
    if isinstance(parameters["properties"], Mapping):
        properties = parameters["properties"].items()
        parameters["properties"] = {name: _filled(schema, {"description": ""}) for name, schema in properties}
    return {**tool, "function": function | {"parameters": parameters}}


def _filled(given: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(given) if isinstance(given, Mapping) else {}
    return fields | {name: value for name, value in defaults.items() if fields.get(name) is None}


def _without_null_type(part: Any) -> Any:
    """For the prompt alone: a call may still have a null there."""
    if not isinstance(part, Mapping):
        return part
    fields = {name: _without_null_type(value) for name, value in part.items()}
    if isinstance(fields.get("type"), list):
        fields["type"] = [kind for kind in fields["type"] if kind != "null"]
    return fields


def _with_thinking_field(message: Message) -> Message:
    """gpt-oss's template has its own name for an answer's thinking, and takes that or text, not both."""
    extras = dict(message.extras)
    thought = extras.pop("reasoning_content", None)
    if thought and not message.content:
        extras["thinking"] = thought
    return replace(message, extras=extras)


def _one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """Each call gets a message of its own, just before its result."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role == "tool" and turns:
            _, results = turns[-1]
            results.append(message)
        else:
            turns.append((message, []))
    return [one for message, results in turns for one in _calls_apart(message, results)]


def _calls_apart(message: Message, results: Sequence[Message]) -> list[Message]:
    """Calls without a result come first, so that none of them seems to have another's."""
    waiting = list(message.extras.get("tool_calls", ()))
    if len(waiting) < 2:
        return [message, *results]
    answered: list[Message] = []
    for result in results:
        if waiting:
            call = next((one for one in waiting if one.get("id") == result.extras.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            answered.append(_calling(call))
        answered.append(result)
    first, *others = [*map(_calling, waiting), *answered]
    return [replace(message, extras={**message.extras, **first.extras}), *others]


def _calling(call: Mapping[str, Any]) -> Message:
    return Message("assistant", "", extras={"tool_calls": [call]})


def _with_short_ids(message: Message, length: int) -> Message:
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
