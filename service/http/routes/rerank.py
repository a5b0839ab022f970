"""The rerank route, as in vLLM, which follows Jina and Cohere."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Annotated

from fastapi import Request
from pydantic import BaseModel, Field

from blender.models.reranker import Pair
from service.errors import RequestError, no_model
from service.http.middleware.body import guarded_router, while_connected
from service.http.schemas.fields import Body, Text, or_bare_text
from service.http.state import state_of
from service.search.searcher import no_reranker
from storage.kv.references import in_parts

_MOST_TEXTS = 1000
_LONGEST_TEXT = 1 << 17
_MOST_CHARACTERS = 1 << 23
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
    state = state_of(request)
    query = body.query[:_READ_OF_QUERY]
    reranker = state.worker.searcher.reranker
    if not reranker:
        raise no_reranker("model")
    if body.model not in (None, reranker.name):
        raise no_model(str(body.model), reranker.name)
    if sum(len(document.text) for document in body.documents) > _MOST_CHARACTERS:
        raise RequestError(f"The documents may have {_MOST_CHARACTERS:,} characters in all.", param="documents")

    def make_pairs(documents: Sequence[RankedText]) -> list[Pair]:
        return [reranker.pair(query, document.text) for document in documents]

    async def rank() -> Ranking:
        scores: list[float] = []
        tokens = 0
        for documents in in_parts(body.documents, _TEXTS_A_TURN):
            pairs = await asyncio.to_thread(make_pairs, documents)
            scores += await state.engine.run(reranker.score(pairs), awaited=True)
            tokens += sum(pair.tokens for pair in pairs)
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        if body.top_n:
            order = order[: body.top_n]
        shown = [document if body.return_documents else None for document in body.documents]
        results = [Ranked(index=index, document=shown[index], relevance_score=scores[index]) for index in order]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return Ranking(id=f"rerank-{uuid.uuid4().hex}", model=reranker.name, usage=usage, results=results)

    with state.worker.admit(request.state.tenant, writing=True):
        return await while_connected(request, rank())
