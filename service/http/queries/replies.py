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
    def __init__(self, model: str, prefix: str, kinds: tuple[str, str], body: QueryRequest, prompts: int) -> None:
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._kinds, self._log_probs = kinds, False
        self._unfinished, self._usage_apart, self._has_begun = (
            prompts * body.n,
            body.stream_options.include_usage,
            False,
        )
        self._closing: Delta | None = None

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
            "logprobs": self._chances([delta for delta in deltas if delta.log_probs]) if self._log_probs else None,
            "finish_reason": deltas[-1].finish,
        }

    def whole(self, deltas: Sequence[Delta], account: Json) -> Json:
        by_choice = groupby(sorted(deltas, key=lambda delta: delta.choice), lambda delta: delta.choice)
        choices = [self._choice(list(own), streaming=False) for _, own in by_choice]
        return {**self._head, "object": self._kinds[0], "choices": choices, **account}

    def _chunk(self, delta: Delta | None) -> Json:
        choices = [self._choice([delta], streaming=True)] if delta else []
        return {**self._head, "object": self._kinds[1], "choices": choices}

    def events(self, delta: Delta) -> str:
        """Only clients that ask for `include_usage` expect a chunk with no choices. Others get the account earlier."""
        self._unfinished -= bool(delta.finish)
        is_first, self._has_begun = not self._has_begun, True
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
    own, *top = ({"token": _token(text), "logprob": value, "bytes": list(text)} for text, value in delta.log_probs)
    return own | {"top_logprobs": top}


class ChatReply(_Choices):
    def __init__(self, model: str, body: ChatRequest) -> None:
        super().__init__(model, "chatcmpl", ("chat.completion", "chat.completion.chunk"), body, 1)
        self._log_probs = body.logprobs
        self._begun: set[int] = set()

    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        text, opens = "".join(delta.text for delta in deltas), deltas[0].choice not in self._begun
        self._begun.add(deltas[0].choice)
        message: Json = {"role": "assistant", "content": text} if opens else {"content": text} if text else {}
        if deltas[0].refusal:
            message |= {"content": None, "refusal": deltas[0].refusal}
        if reasoning := "".join(delta.reasoning for delta in deltas):
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.calls]:
            message["content"] = text or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": call.index} if streaming else {})
                for call in calls
            ]
        return {"delta" if streaming else "message": message}

    def _chances(self, deltas: Sequence[Delta]) -> Json:
        return {"content": [*map(ranked_tokens, deltas)]}


class TextReply(_Choices):
    def __init__(self, model: str, body: CompletionRequest) -> None:
        super().__init__(model, "cmpl", ("text_completion", "text_completion"), body, len(body.prompt))
        self._log_probs = body.logprobs is not None
        self._characters: Counter[int] = Counter()

    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        refusal = {"refusal": deltas[0].refusal} if deltas[0].refusal else {}
        return {"text": "".join(delta.text for delta in deltas), **refusal}

    def _chances(self, deltas: Sequence[Delta]) -> Json:
        offsets = []
        for delta in deltas:
            offsets.append(self._characters[delta.choice])
            self._characters[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in delta.log_probs[0][0])
        return {
            "tokens": [_token(delta.log_probs[0][0]) for delta in deltas],
            "token_logprobs": [delta.log_probs[0][1] for delta in deltas],
            "top_logprobs": [{_token(spelling): value for spelling, value in delta.log_probs} for delta in deltas],
            "text_offset": offsets,
        }
