"""The chat completions route."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask

from blender.settings import BlendSettings, Sampling
from service.answering import Ending, Query, answer
from service.errors import RequestError
from service.http.body import GuardedRoute, list_at, while_connected
from service.http.failures import as_refusal, error_body
from service.http.replies import Reply, event
from service.http.requests import ChatRequest, QueryDocument
from service.http.state import State, state_of
from service.prompts import Message, too_long
from storage.document import Document
from storage.segment import Scope

router = APIRouter(route_class=GuardedRoute)


async def _check_counts(request: Request) -> None:
    state, parsed = state_of(request), await request.json()
    messages, window = list_at(parsed, "messages"), state.engine.loaded.blender.model.geometry.window
    if len(messages) >= window:
        raise too_long(f"over {window}", window)
    limit = state.settings.limits.max_query_documents
    if sum(len(list_at(holder, "documents")) for holder in (parsed, *messages)) > limit:
        message = f"A query may have {limit} documents at most (--max-query-documents)."
        raise RequestError(message, param="documents", code="too_many_documents")


@router.post("/v1/chat/completions", dependencies=[Depends(_check_counts)])
async def complete_chat(body: ChatRequest, request: Request) -> Response:
    """OpenAI's chat completions, with `documents` and `blend`."""
    arrived, state = time.perf_counter(), state_of(request)
    body.refuse_unsupported()
    names = state.settings.model_names
    if body.model not in (None, *names):
        message = f"The model {body.model!r} is not served here. Use {names[0]!r}."
        raise RequestError(message, status=404, param="model", code="model_not_found")

    loaded, scope = state.engine.loaded, Scope(request.state.tenant, body.cache_salt)
    with state.engine.admission():
        prompt, origins = await asyncio.to_thread(lambda: loaded.prompts.build(_messages(body, state, scope), scope))
    max_tokens = body.max_completion_tokens or body.max_tokens or loaded.blender.model.geometry.window
    blend = BlendSettings(body.blend.mode, body.blend.ratio, body.blend.selector)
    query = Query(prompt, blend, Sampling(max_tokens, body.temperature, body.top_p, body.seed), body.stop, arrived)
    reply = Reply(body.model or names[0], len(prompt.tokens), origins, explain=body.blend.explain)

    pieces = answer(state.engine, query)
    if not body.stream:
        return JSONResponse(await while_connected(request, _whole(reply, pieces)))
    # Waiting for the first token lets a failure before it have its own status code.
    first = await while_connected(request, anext(pieces))
    events = _events(reply, str(first), pieces, usage_apart=body.stream_options.include_usage)
    return StreamingResponse(
        events,
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
        background=BackgroundTask(_close, pieces),
    )


def _messages(body: ChatRequest, state: State, scope: Scope) -> list[Message]:
    """The request's messages, each with the texts of its documents."""
    given = [message.documents for message in body.messages]
    if body.documents:
        users = [index for index, message in enumerate(body.messages) if message.role == "user"]
        if not users:
            raise RequestError("documents go in the last user message, and there is none.", param="messages")
        given[users[-1]] = body.documents + given[users[-1]]
    ids = [str(document.id) for documents in given for document in documents if document.text is None]
    stored = state.catalog.get(scope.tenant, body.collection, ids) if ids else {}

    def resolve(document: QueryDocument) -> Document:
        if document.text is not None:
            return Document(document.text, document.id, document.title)
        if document.id not in stored:
            message = f"There is no document {document.id!r} in the collection {body.collection!r}."
            raise RequestError(message, status=404, param="documents", code="document_not_found")
        return stored[document.id]

    return [
        Message("system" if message.role == "developer" else message.role, message.content, [*map(resolve, documents)])
        for message, documents in zip(body.messages, given, strict=True)
    ]


async def _whole(reply: Reply, pieces: AsyncIterator[str | Ending]) -> dict[str, object]:
    collected = [piece async for piece in pieces]
    (ending,) = (piece for piece in collected if isinstance(piece, Ending))
    return reply.whole("".join(piece for piece in collected if isinstance(piece, str)), ending)


async def _events(
    reply: Reply, first: str, pieces: AsyncGenerator[str | Ending], *, usage_apart: bool
) -> AsyncIterator[str]:
    async with aclosing(pieces):
        yield event(reply.chunk({"role": "assistant", "content": first}))
        try:
            async for piece in pieces:
                if isinstance(piece, Ending):
                    yield "".join(map(event, reply.last_chunks(piece, usage_apart=usage_apart)))
                elif piece:
                    yield event(reply.chunk({"content": piece}))
        except Exception as error:
            yield event(error_body(as_refusal(error)))
        yield "data: [DONE]\n\n"


async def _close(pieces: AsyncGenerator[str | Ending]) -> None:
    """Stops the work even if the client left before the stream's first event."""
    await pieces.aclose()
