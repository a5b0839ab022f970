import asyncio
from contextlib import closing
from types import SimpleNamespace

import numpy as np

from blender.work import finish
from service.ingestion import vectorizer
from service.search.embeddings import Embeddings
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.search.vectors import Vectors
from tests.support.synthetic import rows_of


def test_the_backlog_is_embedded_even_if_more_urgent_work_never_ends(tmp_path, monkeypatch):
    def embed(texts):
        yield
        return [np.ones((1, 8)) for _ in texts]

    async def run(work, awaited):
        return finish(work)

    monkeypatch.setattr(vectorizer, "_GIVING_WAY_SECONDS", 0.001)
    with closing(Catalog(tmp_path)) as catalog:
        text = " ".join(f"word{n}" for n in range(40))
        catalog.put("t", "c", [(Document(text, "a"), rows_of(text))])
        worker = vectorizer.Vectorizer(SimpleNamespace(run=run), asyncio.to_thread)
        embedder = SimpleNamespace(windows=lambda text, role, subject: [[0]], embed=embed)
        worker.model = Embeddings("ones", embedder, Vectors(catalog.database, 1, 8))
        assert worker.count_backlog() == 40
        with worker.giving_way():
            assert asyncio.run(asyncio.wait_for(worker.catch_up(), 60))
        assert worker.count_backlog() == 0
