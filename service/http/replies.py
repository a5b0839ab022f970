"""A chat completion in OpenAI's shapes, with kvblend's account of the blend."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from blender.report import SpanReport
from service.answering import Ending
from service.prompts import Origin

Json = dict[str, Any]


def event(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"


class Reply:
    def __init__(self, model: str, prompt_tokens: int, origins: Sequence[Origin], *, explain: bool) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompt_tokens, self._origins, self._explain = prompt_tokens, origins, explain

    def whole(self, text: str, ending: Ending) -> Json:
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": ending.reason}
        return {**self._head, "object": "chat.completion", "choices": [choice], **self._account(ending)}

    def chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def last_chunks(self, ending: Ending, *, usage_apart: bool) -> list[Json]:
        """Only clients that ask for `include_usage` expect a chunk with no choices."""
        closing = self.chunk({}, ending.reason)
        if usage_apart:
            return [closing, closing | {"choices": []} | self._account(ending)]
        return [closing | self._account(ending)]

    def _account(self, ending: Ending) -> Json:
        report = ending.report
        seconds = {"queue": ending.queue_seconds, **vars(report.timings), "first_token": ending.first_token_seconds}
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": ending.tokens,
            "total_tokens": self._prompt_tokens + ending.tokens,
            "prompt_tokens_details": {"cached_tokens": report.prefix_tokens + report.reused_tokens},
        }
        blend = {
            "mode": report.mode,
            "ratio": report.ratio,
            "selector": report.selector,
            "context_tokens": report.context_tokens,
            "reused_tokens": report.reused_tokens,
            "recomputed_tokens": report.recomputed_tokens,
            "missed_tokens": report.missed_tokens,
            "segments": [self._segment(*pair) for pair in zip(self._origins, report.spans, strict=True)],
            "timings_ms": {name: round(1000 * value, 1) for name, value in seconds.items()},
        }
        return {"usage": usage, "blend": blend}

    def _segment(self, origin: Origin, span: SpanReport) -> Json:
        segment: Json = {
            "document_id": origin.document_id,
            "tokens": span.tokens,
            "recomputed": len(span.recomputed),
            "source": span.source,
        }
        if self._explain:
            segment["text"] = origin.text
            segment["ranges"] = [
                {"start": origin.ranges[token][0], "end": origin.ranges[token][1], "score": score}
                for token, score in span.recomputed.items()
            ]
        return segment
