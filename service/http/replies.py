"""Answers in OpenAI's shapes, whole or as a stream's chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from service.answers.answering import Delta

Json = dict[str, Any]


class Reply(ABC):
    def __init__(self, model: str, prefix: str, kinds: tuple[str, str], *, log_probs: bool) -> None:
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._kinds, self._log_probs = kinds, log_probs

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

    def whole(self, deltas: Sequence[Delta]) -> Json:
        by_choice = groupby(sorted(deltas, key=lambda delta: delta.choice), lambda delta: delta.choice)
        choices = [self._choice(list(own), streaming=False) for _, own in by_choice]
        return {**self._head, "object": self._kinds[0], "choices": choices}

    def chunk(self, delta: Delta | None) -> Json:
        choices = [self._choice([delta], streaming=True)] if delta else []
        return {**self._head, "object": self._kinds[1], "choices": choices}


def _token(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")


class ChatReply(Reply):
    def __init__(self, model: str, *, log_probs: bool) -> None:
        super().__init__(model, "chatcmpl", ("chat.completion", "chat.completion.chunk"), log_probs=log_probs)
        self._begun: set[int] = set()

    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        text, opens = "".join(delta.text for delta in deltas), deltas[0].choice not in self._begun
        self._begun.add(deltas[0].choice)
        message: Json = {"role": "assistant", "content": text} if opens else {"content": text} if text else {}
        if calls := [call for delta in deltas for call in delta.calls]:
            message["content"] = text or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": call.index} if streaming else {})
                for call in calls
            ]
        return {"delta" if streaming else "message": message}

    def _chances(self, deltas: Sequence[Delta]) -> Json:
        def entry(spelling: bytes, value: float) -> Json:
            return {"token": _token(spelling), "logprob": value, "bytes": list(spelling)}

        ranked = (delta.log_probs for delta in deltas)
        return {"content": [entry(*own) | {"top_logprobs": [entry(*one) for one in top]} for own, *top in ranked]}


class TextReply(Reply):
    def __init__(self, model: str, *, log_probs: bool) -> None:
        super().__init__(model, "cmpl", ("text_completion", "text_completion"), log_probs=log_probs)
        self._characters: Counter[int] = Counter()

    def _content(self, deltas: Sequence[Delta], *, streaming: bool) -> Json:
        return {"text": "".join(delta.text for delta in deltas)}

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
