"""Gets every message's text through a chat template that drops or refuses some roles."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import jinja2

Messages = list[dict[str, Any]]


def keeping_all(apply: Callable[[Messages], str], messages: Messages, lost_in: Callable[[str], set[int]]) -> str:
    """`lost_in` says which messages' texts a result lacks. Raises TemplateError if no arrangement keeps them all."""
    try:
        if not (lost := lost_in(text := apply(messages))):
            return text
        others = [_recast(messages, lost), _joined(messages, lost)]
        refusal = jinja2.TemplateError(f"it has no place for messages[{min(lost)}]")
    except jinja2.TemplateError as error:
        systems = {index for index, message in enumerate(messages) if message["role"] == "system"}
        others, refusal = [_joined(messages, moved) for moved in (systems - {0}, systems) if moved], error
    for other in others:
        with suppress(jinja2.TemplateError):
            if not lost_in(text := apply(other)):
                return text
    raise refusal


def _recast(messages: Messages, lost: Collection[int]) -> Messages:
    """They become the user's, and an answer's text goes ahead of its calls. Opening system messages are joined."""
    opening = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    recast = messages[:opening]
    for index, message in enumerate(messages[opening:], opening):
        if index not in lost:
            recast.append(message)
        elif message["role"] == "assistant":
            recast += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            recast.append({"role": "user", "content": message["content"]})
    return _joined(recast, {index for index in lost if index < opening})


def _joined(messages: Messages, moved: Collection[int]) -> Messages:
    """Their texts end the system message just before them, or else open the next message, unless that is an answer."""
    kept: Messages = []
    waiting: list[str] = []

    def add(message: dict[str, Any], before: list[str], after: list[str]) -> None:
        kept.append(message | {"content": "\n\n".join(filter(None, [*before, message["content"], *after]))})

    def flush() -> None:
        if waiting:
            add(
                kept.pop() if kept and kept[-1]["role"] != "assistant" else {"role": "user", "content": ""}, [], waiting
            )

    for index, message in enumerate(messages):
        if index not in moved and message["role"] == "assistant":
            flush()
            kept.append(message)
            waiting.clear()
        elif index not in moved:
            add(message, waiting, [])
            waiting.clear()
        elif message["role"] == "system" and kept and kept[-1]["role"] == "system":
            add(kept.pop(), [], [message["content"]])
        else:
            waiting.append(message["content"])
            kept += [message | {"content": ""}] if message.get("tool_calls") else []
    flush()
    return kept
