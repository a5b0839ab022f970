"""Searches a tenant's collections for a question."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from blender.work import Work, finish
from service.errors import RequestError
from service.search.embeddings import TURNED_OFF, Embeddings, NoEmbeddings
from service.search.follow_ups import search_texts
from storage.catalog.catalog import Catalog
from storage.keys import place_of
from storage.search.filters import Filter
from storage.search.retrieval import Found, Wording, search

SearchMode = Literal["hybrid", "keyword", "vector"]


@dataclass(frozen=True)
class Search:
    tenant: str
    collections: Sequence[str]
    questions: Sequence[str]
    """The last is the one that is asked."""
    top_k: int = 8
    mode: SearchMode = "hybrid"
    filter: Filter | None = None


@dataclass(frozen=True)
class Searcher:
    """It blocks. `run` takes the embedder's work to the thread that may do it."""

    catalog: Catalog
    embeddings: Embeddings | NoEmbeddings = TURNED_OFF
    run: Callable[[Work[list[np.ndarray]]], list[np.ndarray]] = finish

    def search(self, asked: Search, warnings: list[str]) -> list[Found]:
        texts, embeddings = search_texts(asked.questions), self.embeddings
        queries: Sequence[np.ndarray | None] = [None] * len(texts)
        if isinstance(embeddings, NoEmbeddings):
            if asked.mode == "vector":
                raise RequestError(f"{embeddings.reason} Search by keyword.", param="mode", code="no_embedding_model")
            if asked.mode == "hybrid" and embeddings is not TURNED_OFF:
                warnings.append(f"The search was by keyword alone. {embeddings.reason}")
        elif asked.mode != "keyword":
            windows = [embeddings.embedder.windows(text, "query") for text, _ in texts]
            queries = [own.mean(0) for own in self.run(embeddings.embedder.embed(windows))]
            if embeddings.vectors.is_behind([place_of(asked.tenant, name) for name in asked.collections]):
                warnings.append("Some passages are still to be embedded, and can be found only by keyword until then.")
        wordings = [
            Wording(None if asked.mode == "vector" else text, query, weight)
            for (text, weight), query in zip(texts, queries, strict=True)
        ]
        vectors = embeddings.vectors if isinstance(embeddings, Embeddings) else None
        place = (asked.tenant, asked.collections)
        return search(self.catalog.database, vectors, place, wordings, asked.filter, asked.top_k)
