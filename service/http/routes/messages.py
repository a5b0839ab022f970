"""Anthropic's Messages routes, which run as chat requests."""

import asyncio
import json
import uuid
from collections.abc import Iterator, Sequence

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from service.answers.answering import Delta
from service.citations.sources import Citation
from service.errors import RequestError
from service.http.middleware.body import guarded_router
from service.http.middleware.failures import AnthropicFailure, anthropic_error_body
from service.http.queries.exchange import check_document_count
from service.http.queries.replies import named_event
from service.http.routes.chat import Chat, check_counts
from service.http.schemas.cited_blocks import CitedBlocks
from service.http.schemas.fields import Json
from service.http.schemas.messages_request import MessagesRequest
from service.http.schemas.shapes import AnthropicMessage, answered_with
from service.http.state import state_of

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

router = guarded_router(failure=AnthropicFailure)


class TokenCount(BaseModel):
    input_tokens: int


async def _chat(request: Request, body: MessagesRequest) -> tuple[Chat, CitedBlocks]:
    has_switch = state_of(request).engine.info.tokenizer.has_thinking_switch
    warnings = body.warnings(has_switch=has_switch)
    asked = await asyncio.to_thread(body.as_chat, warnings, has_switch=has_switch)
    check_document_count(request, asked.document_count)
    cited = CitedBlocks(block for message in body.messages for block in message.content)
    chat = Chat(request, asked, parts_reasoning=True, blocks=cited.sources if cited else ())
    chat.exchange.warnings += warnings
    return chat, cited


@router.post("/v1/messages", dependencies=[Depends(check_counts)], responses=answered_with(AnthropicMessage))
async def create_message(body: MessagesRequest, request: Request) -> Response:
    """Anthropic's Messages, with `documents`, `retrieve` and `blend`."""
    chat, cited = await _chat(request, body)
    return await chat.respond(MessagesReply(chat.exchange.model, cited))


@router.post("/v1/messages/count_tokens", dependencies=[Depends(check_counts)])
async def count_tokens(body: MessagesRequest, request: Request) -> TokenCount:
    """How many tokens that request's prompt would have."""
    chat, _ = await _chat(request, body)
    tokens = await state_of(request).worker.read(request.state.tenant, chat.tokens)
    return TokenCount(input_tokens=len(tokens))


def _usage(prompt: int, cached: int, answer: int) -> Json:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt - cached, **cache, "output_tokens": answer}


class MessagesReply:
    def __init__(self, model: str, cited: CitedBlocks) -> None:
        """With `cited` blocks, each sentence is a text block of its own."""
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []
        self._kind: str | None = None
        self._pieces: list[str] = []
        self._cited = cited
        self._written = 0
        """The characters of the answer's text so far."""

    def whole(self, deltas: Sequence[Delta], account: Json) -> Json:
        for delta in deltas:
            list(self._take(delta))
        return self._head | {"content": self._blocks} | self._stop | self._account(account)

    def events(self, delta: Delta) -> str:
        opening = ""
        size = delta.prompt_size
        if size:
            message = self._head | {"content": [], "usage": _usage(size.tokens, size.cached, 0)} | self._stop
            opening = named_event("message_start", {"message": message})
        return opening + "".join(named_event(f"content_block_{kind}", fields) for kind, fields in self._take(delta))

    def last_events(self, account: Json) -> str:
        last = named_event("message_delta", {"delta": self._stop} | self._account(account))
        return last + named_event("message_stop", {})

    def failure(self, refusal: RequestError) -> str:
        return named_event("error", anthropic_error_body(refusal))

    @staticmethod
    def _account(account: Json) -> Json:
        usage = account["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return account | {"usage": _usage(usage["prompt_tokens"], cached, usage["completion_tokens"])}

    def _take(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        """Adds it to the content, and gives each event's kind and fields."""
        yield from self._write("thinking", delta.reasoning)
        text = delta.text or delta.refusal
        if self._cited:
            for citation in delta.citations:
                _, sentence_end = citation.sentence
                rest = max(0, sentence_end - self._written)
                yield from self._write("text", text[:rest])
                yield from self._end_sentence(citation)
                text = text[rest:]
        yield from self._write("text", text)
        for call in delta.calls:
            yield from self._close()
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            yield self._event("start", content_block=block)
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})
            yield self._event("stop")
            self._blocks.append(block | {"input": json.loads(call.arguments)})
        if delta.finish:
            yield from self._close()
            stop = delta.stop if delta.finish == "stop" else None
            reason = "refusal" if delta.refusal else _STOP_REASONS[delta.finish]
            self._stop = {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _write(self, kind: str, text: str) -> Iterator[tuple[str, Json]]:
        if not text:
            return
        if kind != self._kind:
            yield from self._close()
            self._kind = kind
            block = {"type": kind, kind: ""}
            if kind == "thinking":
                block["signature"] = ""
            yield self._event("start", content_block=block)
        if kind == "text":
            self._written += len(text)
        self._pieces.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _end_sentence(self, citation: Citation) -> Iterator[tuple[str, Json]]:
        if self._kind != "text":
            return
        cited = self._cited.citation(citation.quote)
        if cited:
            yield self._event("delta", delta={"type": "citations_delta", "citation": cited})
        yield from self._close()
        if cited:
            self._blocks[-1]["citations"] = [cited]

    def _close(self) -> Iterator[tuple[str, Json]]:
        """Ends the block that is being written, if there is one."""
        kind = self._kind
        if not kind:
            return
        block = {"type": kind, kind: "".join(self._pieces)}
        self._kind = None
        self._pieces = []
        if kind == "thinking":  # clients drop a block that has no signature. It is never checked.
            block["signature"] = self._head["id"]
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self._blocks.append(block)

    def _event(self, kind: str, **fields: Json) -> tuple[str, Json]:
        return kind, {"index": len(self._blocks), **fields}
