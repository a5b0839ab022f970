"""What the routes for queries do alike: checks, the context's texts, running the query and sending the answer."""

import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, fields, replace

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask

from blender.settings import BlendSettings, Sampling
from service.answers.answering import Delta, Ending, PromptTokens, Query
from service.answers.parsing import Parsing
from service.citations.context import Pasted, question_of, sources_of, with_blocks
from service.citations.overlap import Overlap
from service.citations.relevance import may_answer
from service.citations.sources import Source
from service.errors import RequestError, no_collection, no_document, no_model
from service.http.middleware.body import while_connected
from service.http.middleware.failures import as_refusal
from service.http.queries.account import account
from service.http.queries.fitting import PassageFitter
from service.http.queries.replies import Reply
from service.http.queries.rules import check_token_ids, rules_of
from service.http.schemas.fields import Json
from service.http.schemas.requests import QueryDocument, QueryRequest
from service.http.state import scope_of, state_of, view_of
from service.ingestion.learning.learner import matcher_for
from service.prompts.builder import TokenizedPrompt
from service.prompts.layout import Finding
from service.prompts.messages import Message, Piece
from service.search.follow_ups import search_texts
from service.search.searcher import Search
from storage.catalog.deletions import DocumentName
from storage.catalog.view import View
from storage.document import Document
from storage.search.retrieval import Found, Hit


def check_document_count(request: Request, count: int, param: str = "documents") -> None:
    limit = state_of(request).settings.limits.max_query_documents
    if count > limit:
        message = f"A query may have {limit} documents at most (--max-query-documents)."
        raise RequestError(message, param=param, code="too_many_documents")


def absent_collections(view: View, asked: Search, found: Sequence[Found]) -> list[str]:
    """One that gave a hit is not looked up, which under a key's filter would take as long again as the filter."""
    present = {result.hit.collection for result in found}
    return [name for name in asked.collections if name not in present and not view.has_collection(name)]


def _nothing_suits(asked: Search) -> str:
    noun = "collections" if len(asked.collections) > 1 else "collection"
    names = ", ".join(map(repr, asked.collections))
    condition = " under this filter" if asked.filter else ""
    return f"Nothing in the {noun} {names} suits the question{condition}."


@dataclass(frozen=True)
class Prepared:
    prompts: list[TokenizedPrompt]
    parsing: Parsing
    grammar: str | None
    cite: Callable[[AsyncGenerator[Delta | Ending]], AsyncGenerator[Delta | Ending]] | None = None
    """Adds citations to the answer."""
    lists_citations: bool = False
    """Whether they also stand beside `blend`."""

    def longest_prompt(self) -> int:
        return max(len(tokenized.prompt.tokens) for tokenized in self.prompts)


class Exchange:
    def __init__(self, request: Request, body: QueryRequest, prompts: int = 1) -> None:
        self._arrived = time.perf_counter()
        self._request = request
        self._body = body
        self._state = state_of(request)
        self.warnings = body.check()
        self.settings = self._state.settings
        names = self._state.settings.model_names
        if body.model not in (None, *names):
            raise no_model(str(body.model), names[0])
        if body.retrieve:
            check_document_count(request, body.document_count + body.retrieve.top_k, "retrieve.top_k")
        engine = self._state.engine
        self.model = body.model or names[0]
        self.info = engine.info
        self.prompts = engine.prompts
        self.scope = scope_of(request, body.cache_salt)
        self._view = view_of(request)
        self._deletions = self._state.worker.catalog.deletions.known(self.scope.tenant)
        self._named_bytes = 0
        """The size of the stored documents that the present build has named."""
        self._citations: list[Json] = []
        self._found: dict[str, list[Found]] = {}
        """By question, so that another build does not search again."""
        answer_tokens = body.max_completion_tokens or body.max_tokens
        self._fitter = PassageFitter(self.prompts, self.info.longest, answer_tokens, self.warnings, prompts=prompts)

    @property
    def hits(self) -> list[Hit]:
        """The retrieved passages that the prompt has."""
        return self._fitter.hits

    def finding(self, *, of_ids: bool = False) -> Finding:
        """How segments are to be found in the prompt. `of_ids` says that it is token ids, and not text."""
        separator = self._body.blend.separator
        if separator is not None and isinstance(separator, list) != of_ids:
            message = "blend.separator must be token ids for a prompt of token ids, and a string for any other."
            raise RequestError(message, param="blend.separator")
        catalog = self._state.worker.catalog
        keys = self.info.segment_keys
        return Finding(
            matcher=matcher_for(catalog, self.info, self.scope, self._body.named_collections),
            separator=separator,
            max_marked=self._state.settings.limits.max_query_documents,
            is_learned=lambda tokens: catalog.learned.has(keys.key(self.scope, tokens)),
            rank=None if self._body.blend.mode == "full" else self._state.worker.meaning,
        )

    def resolve(self, entries: Sequence[QueryDocument]) -> list[Document]:
        """It reads the catalog, as `retrieve` does, so both belong in `build`. All that it gives go in one prompt."""
        collection = self._body.collection
        stored: dict[str, Document] = {}
        ids = [str(entry.id) for entry in entries if entry.text is None]
        if ids:
            sizes = self._view.sizes(collection, ids)
            self._named_bytes += sum(sizes.get(name, 0) for name in ids)
            self.prompts.check_length(self._named_bytes, "documents")
            stored = self._view.get(collection, ids)
        absent = [name for name in ids if name not in stored]
        if absent:
            raise no_document(absent[0], collection, "documents")
        return [
            stored[str(entry.id)] if entry.text is None else Document(entry.text, id=entry.id, title=entry.title)
            for entry in entries
        ]

    def retrieve(self, message: Message, earlier: Sequence[str] = ()) -> Message:
        """Adds the passages for its content, which follows these `earlier` questions."""
        retrieval = self._body.retrieve
        question = message.content
        if retrieval is None:
            return message
        if question not in self._found:
            asked = retrieval.as_search(self.scope, self._body.collection, [*earlier, question])
            self._found[question] = self._search(asked, retrieval.required)
        return self._fitter.add_passages(message, self._found[question], cites=retrieval.cite)

    def documents_in(self, texts: Sequence[str]) -> set[DocumentName]:
        """The stored documents that were retrieved, and those of which these texts hold a part."""
        matcher = matcher_for(self._state.worker.catalog, self.info, self.scope, self._body.named_collections)
        passages = (piece.passage for pieces in matcher.find(texts) for piece in pieces)
        pasted = {
            (passage.collection, str(passage.document_id)) for passage in passages if passage.collection is not None
        }
        hits = (result.hit for found in self._found.values() for result in found)
        return pasted | {(hit.collection, hit.document_id) for hit in hits}

    def context(self, messages: Sequence[Message], blocks: Sequence[Source]) -> Overlap:
        """What an answer to these messages may cite. It blocks."""
        sources = sources_of(messages, self.hits, self._stored_parts)
        if blocks:
            sources = with_blocks(blocks, sources, messages)
        return Overlap(sources, question_of(messages))

    def _stored_parts(self, texts: Sequence[str]) -> list[list[Pasted]]:
        """For each text, what it has of stored documents in the collections that the request names."""
        matcher = matcher_for(self._state.worker.catalog, self.info, self.scope, self._body.named_collections)
        get = functools.cache(lambda collection, name: self._view.get(collection, [name]).get(name))

        def parts(pieces: Sequence[Piece]) -> Iterator[Pasted]:
            for piece in pieces:
                if piece.passage.collection is not None and not piece.foreign:
                    document = get(piece.passage.collection, piece.passage.document_id)
                    if document:
                        yield Pasted(piece, document)

        return [list(parts(pieces)) for pieces in matcher.find(texts)]

    def _search(self, asked: Search, is_required: bool) -> list[Found]:
        found = self._state.worker.searcher.retrieve(asked, self.warnings)
        rank = self._state.worker.meaning
        if is_required and rank and not asked.rerank:
            passages = [result.passage for result in found]
            if not any(may_answer(rank, text, passages) for text, _ in search_texts(asked.questions)):
                found = []
        if not found:
            self.warnings.append(_nothing_suits(asked))
        absent = absent_collections(self._view, asked, found)
        self.warnings += [str(no_collection(name, "collection")) for name in absent]
        return found

    async def respond(
        self, build: Callable[[], Prepared], reply: Reply, max_tokens: int, top_log_probs: int | None
    ) -> Response:
        """`build` runs off the event loop. `max_tokens` holds unless the request has its own."""

        def build_afresh() -> Prepared:
            self._named_bytes = 0
            return build()

        def prepare() -> tuple[Prepared, Query]:
            fitted = self._fitter.fit(build_afresh, Prepared.longest_prompt)
            return fitted, self._query(fitted, max_tokens, top_log_probs)

        prepared, query = await self._state.worker.read(self.scope.tenant, prepare)
        pieces = self._answer(prepared, query)
        if not self._body.stream:
            return JSONResponse(await while_connected(self._request, self._whole(prepared, reply, pieces)))
        # Waiting for the first token lets a failure before it have its own status code.
        first = await while_connected(self._request, anext(pieces))
        return StreamingResponse(
            self._events(prepared, reply, first, pieces),
            media_type="text/event-stream",
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
            background=BackgroundTask(_close, pieces),
        )

    def _answer(self, prepared: Prepared, query: Query) -> AsyncGenerator[Delta | Ending]:
        retrieval = self._body.retrieve
        if retrieval and retrieval.required and not self.hits:
            if any(self._found.values()):
                message = "No passage that was found fits the model's window beside the messages. Send shorter ones."
                raise RequestError(message, param="retrieve.required", code="context_length_exceeded")
            asked = retrieval.as_search(self.scope, self._body.collection, [])
            return _refusal(f"No source was found. {_nothing_suits(asked)}", query.choices)
        pieces = self._state.workers.answer(prepared.prompts, query)
        return prepared.cite(pieces) if prepared.cite else pieces

    def _query(self, prepared: Prepared, max_tokens: int, top_log_probs: int | None) -> Query:
        body = self._body
        prompts = [tokenized.prompt for tokenized in prepared.prompts]
        check_token_ids((max(prompt.tokens) for prompt in prompts), self.info, "prompt")
        limit = body.max_completion_tokens or body.max_tokens or max_tokens
        if body.min_tokens > limit:
            raise RequestError(
                f"min_tokens is more than the {limit} tokens that the answer may have.", param="min_tokens"
            )
        overrides = body.model_dump(include={field.name for field in fields(Sampling)}, exclude_unset=True)
        sampling = replace(self.info.sampling, **overrides)
        blend = BlendSettings(
            mode=body.blend.mode,
            ratio=body.blend.ratio,
            selector=body.blend.selector,
            prefix_cache=body.blend.prefix_cache,
        )
        searched = body.retrieve.collection if body.retrieve else None
        return Query(
            prompts=prompts,
            blend=blend,
            sampling=replace(sampling, max_tokens=limit),
            stops=body.stop,
            choices=body.n,
            top_log_probs=top_log_probs,
            rules=rules_of(body, self.info, prepared.grammar),
            parsing=prepared.parsing,
            arrived=self._arrived,
            conversation=body.conversation,
            collection=searched[0] if searched else body.collection,
            may_be_learned=body.store is not False,
            deletions=self._deletions,
        )

    async def _whole(self, prepared: Prepared, reply: Reply, pieces: AsyncIterator[Delta | Ending]) -> Json:
        collected = [piece async for piece in pieces]
        (ending,) = (piece for piece in collected if isinstance(piece, Ending))
        deltas = [piece for piece in collected if isinstance(piece, Delta)]
        self._citations = [citation.as_json() for delta in deltas for citation in delta.citations]
        return reply.whole(deltas, self._settle(prepared, ending))

    async def _events(
        self,
        prepared: Prepared,
        reply: Reply,
        piece: Delta | Ending,
        pieces: AsyncGenerator[Delta | Ending],
    ) -> AsyncIterator[str]:
        async with aclosing(pieces):
            try:
                while isinstance(piece, Delta):
                    self._citations += [citation.as_json() for citation in piece.citations]
                    events = reply.events(piece)
                    if events:
                        yield events
                    piece = await anext(pieces)
                yield reply.last_events(self._settle(prepared, piece))
            except Exception as error:
                yield reply.failure(as_refusal(error))

    def _settle(self, prepared: Prepared, ending: Ending) -> Json:
        """Logs a finished answer, and returns its account."""
        summary = account(prepared.prompts, ending, self.warnings, explain=self._body.blend.explain)
        usage, blend = summary["usage"], summary["blend"]
        token_counts = {name: value for name, value in (usage | blend).items() if name.endswith("_tokens")}
        self._request.state.logged |= {
            **token_counts,
            **usage["prompt_tokens_details"],
            "mode": blend["mode"],
            "first_token_ms": blend["timings_ms"]["first_token"],
        }
        if self._body.retrieve:
            summary["sources"] = [vars(hit) for hit in self.hits]
        if prepared.lists_citations:
            summary["citations"] = self._citations
        return summary


async def _refusal(text: str, choices: int) -> AsyncGenerator[Delta | Ending]:
    """An answer for which the model does not run."""
    for choice in range(choices):
        prompt_size = PromptTokens(tokens=0, cached=0) if choice == 0 else None
        yield Delta(choice, finish="stop", prompt_size=prompt_size, refusal=text)
    yield Ending(
        reports=[], finishes=[], tokens=0, queue_seconds=0, first_token_seconds=0, seconds=0, reasoning_tokens=0
    )


async def _close(pieces: AsyncGenerator[Delta | Ending]) -> None:
    """Stops the work even if the client left before the stream's first event."""
    await pieces.aclose()
