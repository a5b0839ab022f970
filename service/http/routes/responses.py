"""The Responses routes. A response runs as a chat request."""

import asyncio
import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from service.answers.answering import Delta
from service.answers.tool_calls import ToolCall
from service.errors import RequestError
from service.http.middleware.body import guarded_router
from service.http.queries.exchange import check_document_count
from service.http.queries.replies import named_event, ranked_tokens
from service.http.queries.stored_responses import read_responses
from service.http.routes.chat import Chat, check_counts
from service.http.schemas.fields import Json, Salt
from service.http.schemas.requests import hashed_names, unsupported
from service.http.schemas.responses_request import ResponsesRequest
from service.http.schemas.responses_tools import Toolset
from service.http.schemas.shapes import ModelResponse, answered_with
from service.http.state import state_of
from service.runtime.responses import Ownership, RecentResponses, StoredResponse
from storage.catalog.deletions import DocumentName

router = guarded_router()


@router.post("/v1/responses", dependencies=[Depends(check_counts)], responses=answered_with(ModelResponse))
async def create_response(body: ResponsesRequest, request: Request) -> Response:
    """OpenAI's Responses, with `documents`, `retrieve` and `blend`."""
    state = state_of(request)
    salt = body.cache_salt if "cache_salt" in body.model_fields_set else None
    references = body.references
    kept, ownership = await read_responses(request, references, salt, body.user_names)
    if references:
        inputs = {identity: stored.as_input for identity, stored in kept.items()}
        state.engine.prompts.check_length(sum(len(inputs.get(identity, b"")) for identity in references), "input")
        body = await asyncio.to_thread(body.resolved, inputs)
        body = body.model_copy(update={"cache_salt": ownership.scope.salt})
    toolset = await asyncio.to_thread(Toolset, body.tools, body.input)
    warnings = [*body.warnings, *toolset.warnings]
    asked = await asyncio.to_thread(body.as_chat, toolset, warnings)
    check_document_count(request, asked.document_count)
    is_follow_up = body.previous_response_id is not None
    chat = Chat(
        request,
        asked,
        parts_reasoning=True,
        user_names=ownership.user_names,
        has_recalled_history=is_follow_up,
        tool_aliases=toolset.aliases,
    )
    chat.exchange.warnings += warnings
    reply = ResponsesReply(chat.exchange.model, body, toolset, ownership, state.worker.responses)
    return await chat.respond(reply, reply.note_contents if body.store else None)


async def _stored(
    id: str,
    request: Request,
    cache_salt: Salt | None = None,
    user: str | None = None,
    safety_identifier: str | None = None,
) -> StoredResponse:
    kept, _ = await read_responses(request, [id], cache_salt, hashed_names(user, safety_identifier))
    if id not in kept or not kept[id].whole:
        raise RequestError(f"There is no response {id!r:.100}.", status=404, param="id", code="response_not_found")
    return kept[id]


@router.get("/v1/responses/{id}", response_model=ModelResponse)
async def get_response(stored: Annotated[StoredResponse, Depends(_stored)], stream: bool = False) -> Response:
    """A finished response, as it was sent."""
    if stream:
        raise unsupported("stream", "is not supported, since no response runs in the background")
    return Response(stored.whole, media_type="application/json")


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: Literal[True] = True


@router.delete("/v1/responses/{id}")
async def delete_response(
    id: str, request: Request, stored: Annotated[StoredResponse, Depends(_stored)]
) -> DeletedResponse:
    """Forgets it, its items and its saved prefix. Its follow-ups stay, each with its own copy of the conversation."""
    workers = state_of(request).workers
    if stored.ownership.prefix_key:
        await workers.drop_prefix(stored.ownership.prefix_key)
        await workers.catch_up()
    await workers.drop_responses(request.state.tenant, [id, *stored.item_ids])
    return DeletedResponse(id=id)


def _identity(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _spelled(fields: Json) -> bytes:
    return json.dumps(fields, ensure_ascii=False).encode()


def _as_input(item: Json) -> Json:
    """Without its log probabilities, which take a hundred times the room of its text."""
    return item | {"content": [{"text": part.get("text", part.get("refusal"))} for part in item.get("content", ())]}


@dataclass
class _Writing:
    """An item whose text is still coming."""

    kind: Literal["reasoning_text", "output_text"]
    item: Json
    pieces: list[str] = field(default_factory=list)
    log_probs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        part: Json = {"type": self.kind, "text": "".join(self.pieces)}
        if self.kind == "output_text":
            part |= {"annotations": [], "logprobs": list(self.log_probs)}
        return part


class ResponsesReply:
    def __init__(
        self, model: str, body: ResponsesRequest, toolset: Toolset, ownership: Ownership, recent: RecentResponses
    ) -> None:
        """`recent` gets each item and then the response, under their ids, before the client does."""
        self._body = body
        self._toolset = toolset
        self._ownership = ownership
        self._recent = recent
        echoed = {
            "instructions",
            "max_output_tokens",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "text",
            "reasoning",
            "store",
            "previous_response_id",
        }
        echoed |= {"temperature", "top_p"} & body.model_fields_set
        self._head: Json = {
            "id": _identity("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "metadata": (body.model_extra or {}).get("metadata", {}),
            **body.model_dump(include=echoed),
        }
        self._output: list[Json] = []
        self._writing: _Writing | None = None
        self._log_probs: list[Json] = []
        self._numbers = itertools.count()
        self._has_begun = False
        self._status = "in_progress"

    def note_contents(self, names: set[DocumentName], prefix_key: str | None) -> None:
        self._ownership = replace(self._ownership, documents=self._ownership.documents | names, prefix_key=prefix_key)

    def whole(self, deltas: Sequence[Delta], account: Json) -> Json:
        for delta in deltas:
            list(self._take(delta))
        return self._finish(account)

    def events(self, delta: Delta) -> str:
        opening = ""
        if not self._has_begun:
            self._has_begun = True
            for kind in ("created", "in_progress"):
                opening += self._event(kind, {"response": self._response()})
        return opening + "".join(self._event(kind, fields) for kind, fields in self._take(delta))

    def last_events(self, account: Json) -> str:
        return self._event(self._status, {"response": self._finish(account)})

    def _finish(self, account: Json) -> Json:
        response = self._response(account)
        if self._body.store:
            conversation = self._body.conversation_with(list(map(_as_input, self._output)))
            item_ids = [item["id"] for item in self._output]
            stored = StoredResponse(self._ownership, as_input=conversation, whole=_spelled(response), item_ids=item_ids)
            self._recent.keep(response["id"], stored)
        return response

    def failure(self, refusal: RequestError) -> str:
        self._status = "failed"
        cause = {"code": "server_error", "message": str(refusal)}
        return self._event("failed", {"response": self._response() | {"error": cause}})

    def _event(self, kind: str, fields: Json) -> str:
        return named_event(f"response.{kind}", {"sequence_number": next(self._numbers), **fields})

    def _response(self, account: Json | None = None) -> Json:
        response = self._head | {"status": self._status, "output": self._output}
        if self._status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if account is None:
            return response
        usage = account["usage"]
        return response | {
            **account,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }

    def _take(self, delta: Delta) -> Iterator[tuple[str, Json]]:
        """Adds it to the output, and gives each event's kind and fields."""
        if delta.refusal:
            yield from self._refuse(delta.refusal)
        elif delta.reasoning:
            self._log_probs = []
            yield from self._write("reasoning_text", delta.reasoning)
        elif delta.log_probs:
            self._log_probs.append(ranked_tokens(delta))
        if delta.text or (delta.finish and not (self._output or self._writing)):
            yield from self._write("output_text", delta.text)
        for call in delta.calls:
            yield from self._close("completed")
            yield from self._call(call)
        if delta.finish:
            self._status = "incomplete" if delta.finish == "length" else "completed"
            yield from self._close(self._status)

    def _at(self, item: Json, **fields: Any) -> Json:
        """The fields of an event about an item that is not in the output yet."""
        return {"item_id": item["id"], "output_index": len(self._output), **fields}

    def _write(self, kind: Literal["reasoning_text", "output_text"], text: str) -> Iterator[tuple[str, Json]]:
        if self._writing is None or self._writing.kind != kind:
            yield from self._close("completed")
            item: Json = {"id": _identity("rs"), "type": "reasoning", "summary": []}
            if kind == "output_text":
                item = {"id": _identity("msg"), "type": "message", "role": "assistant"}
            self._writing = _Writing(kind, item)
            opened = item | {"status": "in_progress", "content": []}
            yield "output_item.added", {"output_index": len(self._output), "item": opened}
            yield "content_part.added", self._at(item, content_index=0, part=self._writing.part())
        writing = self._writing
        log_probs = self._log_probs
        self._log_probs = []
        writing.pieces.append(text)
        writing.log_probs += log_probs
        yield f"{kind}.delta", self._at(writing.item, content_index=0, delta=text, logprobs=log_probs)

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        """Ends the item that is being written, if there is one."""
        writing = self._writing
        if not writing:
            return
        self._writing = None
        part = writing.part()
        at = self._at(writing.item, content_index=0)
        yield f"{writing.kind}.done", at | {"text": part["text"], "logprobs": writing.log_probs}
        yield "content_part.done", at | {"part": part}
        yield self._done(writing.item | {"status": status, "content": [part]})

    def _refuse(self, text: str) -> Iterator[tuple[str, Json]]:
        item = {"id": _identity("msg"), "type": "message", "role": "assistant"}
        part = {"type": "refusal", "refusal": text}
        at = self._at(item, content_index=0)
        opened = item | {"status": "in_progress", "content": []}
        yield "output_item.added", {"output_index": len(self._output), "item": opened}
        yield "content_part.added", at | {"part": part | {"refusal": ""}}
        yield "refusal.delta", at | {"delta": text}
        yield "refusal.done", at | {"refusal": text}
        yield "content_part.done", at | {"part": part}
        yield self._done(item | {"status": "completed", "content": [part]})

    def _call(self, call: ToolCall) -> Iterator[tuple[str, Json]]:
        tool = self._toolset.called(call.name)
        named = {"call_id": call.id, "name": tool.name}
        if tool.namespace:
            named["namespace"] = tool.namespace
        if tool.is_custom:
            return self._custom_call(named, tool.input_of(call.arguments))
        return self._function_call(named, call.arguments)

    def _function_call(self, named: Json, arguments: str) -> Iterator[tuple[str, Json]]:
        item = {"id": _identity("fc"), "type": "function_call", **named}
        opened = item | {"status": "in_progress", "arguments": ""}
        yield "output_item.added", {"output_index": len(self._output), "item": opened}
        yield "function_call_arguments.delta", self._at(item, delta=arguments)
        yield "function_call_arguments.done", self._at(item, name=item["name"], arguments=arguments)
        yield self._done(item | {"status": "completed", "arguments": arguments})

    def _custom_call(self, named: Json, text: str) -> Iterator[tuple[str, Json]]:
        item = {"id": _identity("ctc"), "type": "custom_tool_call", **named}
        opened = item | {"status": "in_progress", "input": ""}
        yield "output_item.added", {"output_index": len(self._output), "item": opened}
        yield "custom_tool_call_input.delta", self._at(item, delta=text)
        yield "custom_tool_call_input.done", self._at(item, input=text)
        yield self._done(item | {"status": "completed", "input": text})

    def _done(self, item: Json) -> tuple[str, Json]:
        self._output.append(item)
        if self._body.store:
            self._recent.keep(item["id"], StoredResponse(self._ownership, _spelled(_as_input(item))))
        return "output_item.done", {"output_index": len(self._output) - 1, "item": item}
