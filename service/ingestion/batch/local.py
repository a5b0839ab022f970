"""Precomputes straight into a store, which a server may be using too."""

import asyncio
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from blender.kvcache.segment_keys import Recipe, SegmentKeys
from blender.loading.checkpoint import Checkpoint
from blender.method.precompute import SEGMENT_TOKENS, Precomputer
from blender.settings import ModelSettings
from blender.startup import build_model
from blender.work import Work, finish
from service.ingestion.batch.target import Advance, RejectedError
from service.ingestion.committing import Committer
from service.ingestion.entries import CollectionWriter
from service.ingestion.estimate import Estimate
from service.ingestion.stores import kv_dtype_for
from service.prompts.builder import PromptBuilder
from service.search.embeddings import Embeddings, NoEmbeddings, load_embeddings
from storage.catalog.catalog import Catalog
from storage.db.sqlite import SqliteDatabase
from storage.document import Document
from storage.errors import NameTooLongError
from storage.keys import Scope
from storage.kv.ledger import bytes_used
from storage.kv.segment import SegmentKV

T = TypeVar("T")


class LocalTarget:
    """It computes on the caller's thread. The model is made ready only when there is something to compute."""

    def __init__(
        self,
        catalog: Catalog,
        settings: ModelSettings,
        scope: Scope,
        collection: str,
        cap: int | None = None,
        embedding_model: str = "none",
    ) -> None:
        self._cap, self._embedding_model = cap, embedding_model
        self._catalog, self._settings, self.committer = catalog, settings, Committer(self, catalog)
        self._checkpoint = Checkpoint.load(settings.model, settings.quantization)
        fingerprint, geometry = self._checkpoint.fingerprint, self._checkpoint.geometry
        recipe = Recipe(digest_share=self._checkpoint.profile(settings.profile).digest_share)
        segment_keys = SegmentKeys(fingerprint, geometry, recipe, kv_dtype_for(catalog, settings.kv_dtype))
        self.writer = CollectionWriter(
            catalog, PromptBuilder(self._checkpoint.tokenizer, geometry.max_model_len), segment_keys, scope, collection
        )

    @cached_property
    def _precomputer(self) -> Precomputer:
        self._checkpoint.shorten(SEGMENT_TOKENS)
        model, _ = build_model(self._checkpoint, replace(self._settings, int8=False))
        del self._checkpoint
        (precomputer := Precomputer(model, self.writer.segment_keys)).check_dtype()
        return precomputer

    @cached_property
    def _embeddings(self) -> Embeddings | NoEmbeddings:
        return load_embeddings(self._embedding_model, self._settings.device, self._catalog)

    def max_store_bytes(self) -> int | None:
        return self._catalog.settings().max_size if self._cap is None else self._cap

    def used_bytes(self) -> int | None:
        with self._catalog.database.transaction() as connection:
            return bytes_used(connection)

    def free_bytes(self) -> int | None:
        in_a_folder = isinstance(self._catalog.database, SqliteDatabase)
        return shutil.disk_usage(self._catalog.disk.root).free if in_a_folder else None

    def estimate(self, documents: Sequence[Document]) -> list[Estimate]:
        return [self.writer.estimate(document) for document in documents]

    def store(self, documents: Sequence[Document], advance: Advance) -> None:
        async def told(tokens: int) -> None:
            advance(tokens)

        self.committer.vectorizer.model = self._embeddings
        try:
            with closing(asyncio.new_event_loop()) as loop:  # `asyncio.run` would put off an interrupt
                loop.run_until_complete(self.committer.put(self.writer, list(map(self.writer.cut, documents)), told))
        except NameTooLongError as error:
            raise RejectedError(str(error)) from error

    async def precompute(self, segments: Sequence[Sequence[int]], *, awaited: bool) -> list[SegmentKV]:
        return finish(self._precomputer.compute(*segments))

    async def run(self, work: Work[T], *, awaited: bool) -> T:
        return finish(work)

    def sources(self) -> Iterator[tuple[str, str | None]]:
        return (
            (entry.id, entry.source)
            for entry in self._catalog.listings(self.writer.scope.tenant, self.writer.collection)
        )

    def delete(self, name: str) -> None:
        self._catalog.delete(self.writer.scope.tenant, self.writer.collection, name)
