"""Gets every message's text through a chat template that drops or refuses some roles, or their order."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import jinja2

Messages = list[dict[str, Any]]

REFUSALS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)
"""What a template raises, on purpose or not, for messages or tools that it was not written for."""

_FILLERS = ("", "OK")  # some templates refuse an empty message


def keeping_all(apply: Callable[[Messages], str], messages: Messages, marks_in: Callable[[str], set[int]]) -> str:
    """`marks_in` says which messages' texts a text has. Raises one of `REFUSALS` if no arrangement keeps them all."""
    spoken = {mark for message in messages for mark in marks_in(message["content"])}
    refusal: Exception | None = None
    for arranged in _arrangements(messages):
        try:
            text = apply(arranged)
        except REFUSALS as error:
            refusal = refusal or error
            continue
        lost = spoken - marks_in(text)
        if not lost:
            return text
        refusal = refusal or jinja2.TemplateError(f"it has no place for messages[{min(lost)}]")
        places = {at for at, message in enumerate(arranged) if marks_in(message["content"]) & lost}
        for other in (_recast(arranged, places), _joined(arranged, places)):
            with suppress(*REFUSALS):
                text = apply(other)
                if spoken <= marks_in(text):
                    return text
    raise refusal or jinja2.TemplateError("there are none")


def _arrangements(messages: Messages) -> Iterator[Messages]:
    """Each one once, from the least changed to the most."""
    systems = {index for index, message in enumerate(messages) if message["role"] == "system"}
    tried: list[Messages] = []
    for moved in (set(), systems - {0}, systems):
        joined = _joined(messages, moved) if moved else messages
        for filler in (None, *_FILLERS):
            arranged = joined if filler is None else _alternating(joined, filler)
            if arranged not in tried:
                tried.append(arranged)
                yield arranged


def _alternating(messages: Messages, filler: str) -> Messages:
    """Neighbours of one role are joined. The filler is a turn that is missing: a first question, or a last answer."""
    kept: Messages = []
    for message in messages:
        role = message["role"]
        before = kept[-1]["role"] if kept else None
        if role == before and role != "tool" and not kept[-1].get("tool_calls"):
            earlier = kept.pop()
            content = "\n\n".join(filter(None, [earlier["content"], message["content"]]))
            message = earlier | message | {"content": content}
        elif role == "user" and kept and (before == "tool" or kept[-1].get("tool_calls")):
            kept.append({"role": "assistant", "content": filler})
        elif role == "assistant" and all(one["role"] == "system" for one in kept):
            kept.append({"role": "user", "content": filler})
        kept.append(message)
    return kept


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
            can_take_them = kept and kept[-1]["role"] != "assistant"
            taker = kept.pop() if can_take_them else {"role": "user", "content": ""}
            add(taker, before=[], after=waiting)

    for index, message in enumerate(messages):
        if index not in moved and message["role"] == "assistant":
            flush()
            kept.append(message)
            waiting.clear()
        elif index not in moved:
            add(message, before=waiting, after=[])
            waiting.clear()
        elif message["role"] == "system" and kept and kept[-1]["role"] == "system":
            add(kept.pop(), before=[], after=[message["content"]])
        else:
            waiting.append(message["content"])
            if message.get("tool_calls"):
                kept.append(message | {"content": ""})
    flush()
    return kept
