"""The rerank route, as in vLLM, which follows Jina and Cohere."""

import asyncio
import uuid
from typing import Annotated

from fastapi import Request
from pydantic import BaseModel, Field

from service.errors import RequestError, no_model
from service.http.middleware.body import guarded_router, while_connected
from service.http.schemas.fields import Body, Text, or_bare_text
from service.http.state import state_of
from service.search.searcher import no_reranker
from storage.kv.references import in_parts

_MOST_TEXTS, _LONGEST_TEXT, _MOST_CHARACTERS = 1000, 1 << 17, 1 << 23
_READ_OF_QUERY = 4096  # characters, which are more than its half of a window
_TEXTS_A_TURN = 32

router = guarded_router()


class RankedText(Body):
    text: Annotated[str, Field(max_length=_LONGEST_TEXT)]


class RerankRequest(Body):
    query: Annotated[Text, Field(max_length=_LONGEST_TEXT)]
    documents: Annotated[
        list[Annotated[RankedText, or_bare_text(RankedText)]],
        Field(min_length=1, max_length=_MOST_TEXTS, fail_fast=True),
    ]
    model: str | None = None
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


class Ranked(BaseModel):
    index: int
    document: RankedText | None
    relevance_score: float


class Ranking(BaseModel):
    id: str
    model: str
    usage: dict[str, int]
    results: list[Ranked]


@router.post("/v1/rerank", response_model_exclude_none=True)
@router.post("/v2/rerank", response_model_exclude_none=True)
async def rerank(body: RerankRequest, request: Request) -> Ranking:
    """The documents by how well they fit the query. A long one counts by its best window."""
    state, query = state_of(request), body.query[:_READ_OF_QUERY]
    if not (reranker := state.worker.searcher.reranker):
        raise no_reranker("model")
    if body.model not in (None, reranker.name):
        raise no_model(str(body.model), reranker.name)
    if sum(len(one.text) for one in body.documents) > _MOST_CHARACTERS:
        raise RequestError(f"The documents may have {_MOST_CHARACTERS:,} characters in all.", param="documents")

    async def rank() -> Ranking:
        scores, tokens = list[float](), 0
        for some in in_parts(body.documents, _TEXTS_A_TURN):
            pairs = await asyncio.to_thread(lambda own: [reranker.pair(query, one.text) for one in own], some)
            scores += await state.engine.run(reranker.score(pairs), awaited=True)
            tokens += sum(pair.tokens for pair in pairs)
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        shown = [one if body.return_documents else None for one in body.documents]
        results = [Ranked(index=index, document=shown[index], relevance_score=scores[index]) for index in order]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return Ranking(id=f"rerank-{uuid.uuid4().hex}", model=reranker.name, usage=usage, results=results)

    with state.worker.admit(request.state.tenant, writing=True):
        return await while_connected(request, rank())
