"""The search route, and OpenAI's embeddings."""

import asyncio
import base64
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Request, Response
from pydantic import BaseModel, BeforeValidator, Field

from blender.models.embedder import Windows
from service.errors import RequestError, no_collection, no_model
from service.http.middleware.body import guarded_router, while_connected
from service.http.queries.exchange import absent_collections, check_document_count
from service.http.schemas.fields import Body, Text
from service.http.schemas.requests import Retrieval
from service.http.state import scope_of, state_of, view_of
from service.search.embeddings import Embeddings
from storage.kv.references import in_parts
from storage.search.retrieval import Hit

_MOST_TEXTS = 2048
_LONGEST_TEXT = 1 << 17
_MOST_CHARACTERS = 1 << 23
_BRIEF = 4096  # characters in all. So little is a query as a rule, and does not wait behind precomputes.
_TEXTS_A_TURN = 32
_WANTED = 10  # of a search's first hits, which are likely to be in a prompt next

router = guarded_router()


class SearchRequest(Retrieval):
    query: Text


class Hits(BaseModel):
    data: list[Hit]
    warnings: list[str]


@router.post("/v1/search")
async def search(body: SearchRequest, request: Request) -> Hits:
    """The segments that suit the query best, by keywords and by meaning."""
    state = state_of(request)
    warnings: list[str] = []
    check_document_count(request, body.top_k, "top_k")
    searcher = state.worker.searcher

    def run() -> tuple[Hits, list[tuple[str, tuple[int, ...]]]]:
        asked = body.as_search(scope_of(request), "default", [body.query])
        found = searcher.search(asked, warnings)
        absent = absent_collections(view_of(request), asked, found)
        if absent:
            raise no_collection(absent[0], "collection")
        texts = [result.passage.text for result in found[:_WANTED]]
        segments = [(text, state.engine.prompts.encode(text)) for text in texts]
        return Hits(data=[result.hit for result in found], warnings=warnings), segments

    hits, wanted = await state.worker.read(request.state.tenant, run)
    state.worker.demand.notice(scope_of(request).shared, wanted)
    return hits


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "must be text, as token ids are another tokenizer's. In LangChain's OpenAIEmbeddings, set "
            "check_embedding_ctx_length=False, and model to the embedding_model that /ready names"
        )
    return [value] if isinstance(value, str) else value


class EmbeddingRequest(Body):
    input: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=_LONGEST_TEXT)]],
        Field(min_length=1, max_length=_MOST_TEXTS, fail_fast=True),
        BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
    ]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Vector(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Vector]
    usage: dict[str, int]


@router.post("/v1/embeddings", responses={200: {"model": EmbeddingList}})
async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
    """Unit vectors from the embedding model. A text that is longer than its window gets the mean of its windows."""
    state = state_of(request)
    model = state.worker.searcher.embeddings
    if not isinstance(model, Embeddings):
        raise RequestError(model.reason, param="model", code="no_embedding_model")
    if body.model not in (None, model.name):
        raise no_model(str(body.model), model.name)
    if body.dimensions not in (None, model.embedder.dimensions):
        raise RequestError(f"This model's vectors have {model.embedder.dimensions} dimensions.", param="dimensions")
    characters = sum(map(len, body.input))
    if characters > _MOST_CHARACTERS:
        raise RequestError(f"The texts may have {_MOST_CHARACTERS:,} characters in all.", param="input")

    def cut_into_windows(texts: Sequence[str]) -> list[Windows]:
        return [model.embedder.windows(text, "text") for text in texts]

    async def embed() -> Response:
        vectors: list[np.ndarray] = []
        tokens = 0
        for texts in in_parts(body.input, _TEXTS_A_TURN):
            by_text = await asyncio.to_thread(cut_into_windows, texts)
            tokens += sum(len(window) for windows in by_text for window in windows)
            work = model.embedder.embed(by_text)
            if characters <= _BRIEF:
                vectors += await asyncio.to_thread(state.engine.run_now, work)
            else:
                vectors += await state.engine.run(work, awaited=True)
        content = await asyncio.to_thread(_answer, model.name, vectors, tokens, body.encoding_format)
        return Response(content, media_type="application/json")

    with state.worker.admit(request.state.tenant, writing=characters > _BRIEF):
        return await while_connected(request, embed())


def _answer(model: str, vectors: list[np.ndarray], tokens: int, form: str) -> str:
    """The `EmbeddingList` as JSON. Each text's vectors are [windows, dimensions]."""

    def entry(index: int, windows: np.ndarray) -> str:
        total = windows.sum(0)
        vector = total / max(np.linalg.norm(total), np.float32(1e-12))
        spelled = base64.b64encode(vector.astype("<f4").tobytes()).decode() if form == "base64" else vector.tolist()
        return json.dumps({"object": "embedding", "index": index, "embedding": spelled})

    # An entry at a time, as one call for a million numbers would hold up every other thread.
    entries = ", ".join(entry(index, windows) for index, windows in enumerate(vectors))
    head = json.dumps({"object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}})
    return f'{head.removesuffix("}")}, "data": [{entries}]}}'
