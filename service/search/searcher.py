"""Searches a tenant's collections for a question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from blender.models.reranker import Reranker
from blender.work import Work, finish
from service.errors import RequestError
from service.search.embeddings import TURNED_OFF, Embeddings, NoEmbeddings
from service.search.follow_ups import search_texts
from storage.catalog.catalog import Catalog
from storage.keys import place_of
from storage.search.bounds import UNBOUNDED, Bounds
from storage.search.filters import Filter
from storage.search.retrieval import Extent, Found, Wording, search
from storage.search.searched import Searched

SearchMode = Literal["hybrid", "keyword", "vector"]

_RERANKED = 20  # hits, at least
_RELATED, _UNRELATED = 1e-3, 5e-5  # the rerank model's scores. Between them the search's own judgement stands.


@dataclass(frozen=True)
class Search:
    tenant: str
    collections: Sequence[str]
    questions: Sequence[str]
    """The last is the one that is asked."""
    top_k: int = 8
    mode: SearchMode = "hybrid"
    filter: Filter | None = None
    excluded: Sequence[str] = ()
    rerank: bool = False
    bounds: Bounds = UNBOUNDED


def no_reranker(param: str) -> RequestError:
    return RequestError("The server has no rerank model (--rerank-model).", param=param, code="no_rerank_model")


@dataclass(frozen=True)
class Searcher:
    """It blocks. `run` takes the models' work to the thread that may do it."""

    catalog: Catalog
    embeddings: Embeddings | NoEmbeddings = TURNED_OFF
    run: Callable[[Work[Any]], Any] = finish
    reranker: Reranker | None = None

    def search(self, asked: Search, warnings: list[str]) -> list[Found]:
        return self.judged(asked, warnings)[0]

    def retrieve(self, asked: Search, warnings: list[str]) -> list[Found]:
        """For a prompt, which gets nothing if no passage seems to be about the question."""
        found, is_related = self.judged(asked, warnings)
        return found if is_related else []

    def judged(self, asked: Search, warnings: list[str]) -> tuple[list[Found], bool]:
        """With whether any of them seems to be about the question."""
        if asked.rerank and not self.reranker:
            raise no_reranker("rerank")
        texts, embeddings, is_behind = search_texts(asked.questions), self.embeddings, False
        wordings = [Wording(None if asked.mode == "vector" else text, None, weight) for text, weight in texts]
        if isinstance(embeddings, NoEmbeddings):
            if asked.mode == "vector":
                raise RequestError(f"{embeddings.reason} Search by keyword.", param="mode", code="no_embedding_model")
            if asked.mode == "hybrid" and embeddings is not TURNED_OFF:
                warnings.append(f"The search was by keyword alone. {embeddings.reason}")
        elif asked.mode != "keyword":
            windows = [embeddings.embedder.windows(text, "query") for text, _ in texts]
            queries: list[np.ndarray] = self.run(embeddings.embedder.embed(windows))
            is_foreign = asked.mode == "hybrid" and not embeddings.reads(" ".join(text for text, _ in texts))
            pairs = zip(wordings, queries, strict=True)
            wordings = [replace(one, vector=own.mean(0), is_foreign=is_foreign) for one, own in pairs]
            shelves = [place_of(asked.tenant, name) for name in filter(asked.bounds.covers, asked.collections)]
            is_behind = embeddings.vectors.is_behind(shelves)
            if is_behind:
                warnings.append("Some passages are still to be embedded, and can be found only by keyword until then.")
        vectors = embeddings.vectors if isinstance(embeddings, Embeddings) else None
        extent = Extent(asked.tenant, asked.collections, asked.filter, asked.excluded, asked.bounds)
        count = max(asked.top_k, _RERANKED) if asked.rerank else asked.top_k
        found, is_related = search(self.catalog.database, vectors, extent, wordings, count)
        if not (asked.rerank and self.reranker and found):
            return found, is_related or is_behind
        found = self._reranked(self.reranker, texts[0][0], found)[: asked.top_k]
        return found, found[0].hit.score >= (_UNRELATED if is_related or is_behind else _RELATED)

    def _reranked(self, reranker: Reranker, query: str, found: Sequence[Found]) -> list[Found]:
        texts = (Searched(one.passage.label, one.passage.context, one.passage.text).whole for one in found)
        # One at a time, so that running answers go on between them.
        scores: list[float] = [self.run(reranker.score([reranker.pair(query, text)]))[0] for text in texts]
        scored = sorted(zip(scores, found, strict=True), key=lambda pair: -pair[0])
        return [replace(one, hit=replace(one.hit, score=round(score, 6))) for score, one in scored]
