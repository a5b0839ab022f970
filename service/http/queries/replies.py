"""Answers in OpenAI's shapes, whole or as a stream's chunks."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

from service.answers.answering import Delta
from service.answers.tool_calls import ToolCall
from service.errors import RequestError
from service.http.middleware.failures import error_body
from service.http.schemas.chat_request import ChatRequest
from service.http.schemas.fields import Json
from service.http.schemas.requests import CompletionRequest, QueryRequest

_DONE = "data: [DONE]\n\n"


class Reply(Protocol):
    """An `account` has `usage`, `blend` and maybe `sources` and `citations`. A stream's events may be empty text."""

    def whole(self, deltas: Sequence[Delta], account: Json) -> Json: ...

    def events(self, delta: Delta) -> str: ...

    def last_events(self, account: Json) -> str: ...

    def failure(self, refusal: RequestError) -> str:
        """Ends a stream in place of `last_events`."""


def event(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"


def named_event(kind: str, fields: Json) -> str:
    return f"event: {kind}\n{event({'type': kind, **fields})}"


class _Choices(ABC):
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: str, body: QueryRequest, *, prompts: int, has_log_probs: bool) -> None:
        self._head = {"id": f"{self._id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._has_log_probs = has_log_probs
        self._unfinished = prompts * body.n
        self._usage_apart = body.stream_options.include_usage
        self._has_begun = False
        self._closing: Delta | None = None
        """The last delta, if it is held back to go in one chunk with the account."""

    @abstractmethod
    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        """The fields that carry one choice's text."""

    @abstractmethod
    def _chances(self, deltas: Sequence[Delta]) -> Json:
        """The log probabilities of one choice's tokens."""

    def _choice(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        return {
            "index": deltas[0].choice,
            **self._content(deltas, streaming=streaming),
            "logprobs": self._chances([delta for delta in deltas if delta.log_probs]) if self._has_log_probs else None,
            "finish_reason": deltas[-1].finish,
        }

    def whole(self, deltas: Sequence[Delta], account: Json) -> Json:
        by_choice = groupby(sorted(deltas, key=lambda delta: delta.choice), lambda delta: delta.choice)
        choices = [self._choice(list(group), streaming=False) for _, group in by_choice]
        return {**self._head, "object": self._whole_object, "choices": choices, **account}

    def _chunk(self, delta: Delta | None) -> Json:
        choices = [self._choice([delta], streaming=True)] if delta else []
        return {**self._head, "object": self._chunk_object, "choices": choices}

    def events(self, delta: Delta) -> str:
        """Only clients that ask for `include_usage` expect a chunk with no choices. Others get the account earlier."""
        if delta.finish:
            self._unfinished -= 1
        is_first = not self._has_begun
        self._has_begun = True
        if not self._unfinished and not self._usage_apart:
            self._closing = delta
            return ""
        return event(self._chunk(delta)) if is_first or not delta.is_empty else ""

    def last_events(self, account: Json) -> str:
        return event(self._chunk(self._closing) | account) + _DONE

    def failure(self, refusal: RequestError) -> str:
        return event(error_body(refusal)) + _DONE


def _token(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")


def ranked_tokens(delta: Delta) -> Json:
    """The token that was drawn, with the likeliest ones."""
    drawn, *top = ({"token": _token(text), "logprob": value, "bytes": list(text)} for text, value in delta.log_probs)
    return drawn | {"top_logprobs": top}


def _count_characters(spelling: bytes) -> int:
    """Those that begin in it. In UTF-8, only a character's later bytes start with the bits 10."""
    return sum(1 for byte in spelling if byte & 0xC0 != 0x80)


def _tool_call(call: ToolCall, *, streaming: bool) -> Json:
    fields: Json = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    if streaming:
        fields["index"] = call.index
    return fields


class ChatReply(_Choices):
    _id_prefix = "chatcmpl"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, body: ChatRequest) -> None:
        super().__init__(model, body, prompts=1, has_log_probs=body.logprobs)
        self._begun: set[int] = set()

    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        first = deltas[0]
        text = "".join(delta.text for delta in deltas)
        message: Json = {}
        if first.choice not in self._begun:
            self._begun.add(first.choice)
            message = {"role": "assistant", "content": text}
        elif text:
            message = {"content": text}
        if first.refusal:
            message |= {"content": None, "refusal": first.refusal}
        reasoning = "".join(delta.reasoning for delta in deltas)
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        calls = [call for delta in deltas for call in delta.calls]
        if calls:
            message["content"] = text or None
            message["tool_calls"] = [_tool_call(call, streaming=streaming) for call in calls]
        return {"delta" if streaming else "message": message}

    def _chances(self, deltas: Sequence[Delta]) -> Json:
        return {"content": [ranked_tokens(delta) for delta in deltas]}


class TextReply(_Choices):
    _id_prefix = "cmpl"
    _whole_object = "text_completion"
    _chunk_object = "text_completion"

    def __init__(self, model: str, body: CompletionRequest) -> None:
        super().__init__(model, body, prompts=len(body.prompt), has_log_probs=body.logprobs is not None)
        self._characters: Counter[int] = Counter()

    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        refusal = {"refusal": deltas[0].refusal} if deltas[0].refusal else {}
        return {"text": "".join(delta.text for delta in deltas), **refusal}

    def _chances(self, deltas: Sequence[Delta]) -> Json:
        tokens = []
        log_probs = []
        offsets = []
        for delta in deltas:
            drawn, log_prob = delta.log_probs[0]
            tokens.append(_token(drawn))
            log_probs.append(log_prob)
            offsets.append(self._characters[delta.choice])
            self._characters[delta.choice] += _count_characters(drawn)
        return {
            "tokens": tokens,
            "token_logprobs": log_probs,
            "top_logprobs": [{_token(spelling): value for spelling, value in delta.log_probs} for delta in deltas],
            "text_offset": offsets,
        }
