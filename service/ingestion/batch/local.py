"""Precomputes straight into a store, which a server may be using too."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import TypeVar

from blender.kvcache.segment_keys import Recipe, SegmentKeys
from blender.loading.checkpoint import Checkpoint
from blender.method.forms import stored_form
from blender.method.precompute import SEGMENT_TOKENS, Precomputer
from blender.settings import ModelSettings
from blender.startup import build_model
from blender.work import Work, finish
from service.ingestion.batch.target import Advance, Held, RejectedError
from service.ingestion.committing import Committer
from service.ingestion.entries import CollectionWriter, Segments, segments_of
from service.ingestion.estimate import Estimate, Revision, Stored
from service.ingestion.stores import kv_dtype_for
from service.progress import progress_bar
from service.prompts.builder import PromptBuilder
from service.search.embeddings import PASSAGES_A_TURN, Embeddings, NoEmbeddings, load_embeddings
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.errors import IdTakenError, NameTooLongError
from storage.keys import Scope
from storage.kv.segment import SegmentKV

T = TypeVar("T")

_TIMED_TOKENS = 256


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
        self._catalog = catalog
        self._settings = settings
        self._cap = cap
        self._embedding_model = embedding_model
        self._committer = Committer(self, catalog)
        self._checkpoint = Checkpoint.load(settings.model, settings.quantization, settings.chat_template)
        fingerprint, geometry = self._checkpoint.fingerprint, self._checkpoint.geometry
        self._profile = self._checkpoint.profile(settings.profile, tuned=catalog.profiles.get(self._checkpoint.origin))
        recipe = Recipe(digest_share=self._profile.digest_share)
        kv_dtype = kv_dtype_for(catalog, settings.kv_dtype, self._profile)
        segment_keys = SegmentKeys(fingerprint, geometry, recipe, kv_dtype)
        prompts = PromptBuilder(self._checkpoint.tokenizer, geometry.max_model_len)
        self.writer = CollectionWriter(catalog, prompts, segment_keys, scope, collection)

    @cached_property
    def _precomputer(self) -> Precomputer:
        self._checkpoint.shorten(SEGMENT_TOKENS)
        model, profile = build_model(self._checkpoint, self._settings, self._profile)
        del self._checkpoint
        keys = self.writer.segment_keys
        return Precomputer(stored_form(model, keys.kv_dtype), keys, profile)

    @cached_property
    def _embeddings(self) -> Embeddings | NoEmbeddings:
        return load_embeddings(self._embedding_model, self._settings.device, self._catalog)

    def estimate(self, documents: Sequence[Document]) -> list[Estimate]:
        return [self.writer.estimate(document) for document in documents]

    def store(self, documents: Sequence[Document]) -> list[Stored]:
        try:
            entries = [self.writer.cut(document) for document in documents]
            self.writer.put(entries)
        except (IdTakenError, NameTooLongError) as error:
            raise RejectedError(str(error)) from error
        return list(map(self.writer.stored, entries))

    def embed(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        model = self._embeddings
        if not isinstance(model, Embeddings):
            return
        with progress_bar("Embedding", model.vectors.count_backlog(), "passages") as advance:
            while True:
                texts = model.vectors.backlog(PASSAGES_A_TURN)
                if not texts:
                    return
                model.vectors.add(finish(model.of_passages(texts)))
                advance(len(texts))
                meanwhile()

    def room(self) -> int | None:
        return self.writer.room(self._cap)

    def tokens_per_second(self) -> float:
        """The first segment also pays for the lead-in."""
        for _ in range(2):
            started = time.perf_counter()
            finish(self._precomputer.compute(range(_TIMED_TOKENS)))
        return _TIMED_TOKENS / (time.perf_counter() - started)

    def fill(self, documents: Sequence[Document], advance: Advance) -> None:
        entries = [self.writer.cut(document) for document in documents]
        self.compute(self.writer, self.writer.never_computed(segments_of(entries)), advance)

    def compute(self, writer: CollectionWriter, segments: Segments, advance: Advance) -> None:
        async def on_progress(tokens: int) -> None:
            advance(tokens)

        with closing(asyncio.new_event_loop()) as loop:  # `asyncio.run` would put off an interrupt
            loop.run_until_complete(self._committer.fill(writer, segments, on_progress))

    async def precompute(self, segments: Sequence[Sequence[int]], *, awaited: bool) -> list[SegmentKV]:
        return finish(self._precomputer.compute(*segments))

    async def run(self, work: Work[T], *, awaited: bool) -> T:
        return finish(work)

    def held(self) -> Iterator[Held]:
        listings = self._catalog.listings(self.writer.scope.tenant, self.writer.collection)
        return (Held(listing.id, listing.origin, listing.source) for listing in listings)

    def revisions(self, ids: Sequence[str]) -> list[Revision]:
        return self.writer.revisions(ids)

    def delete(self, held: Held) -> bool:
        return self._catalog.delete(self.writer.scope.tenant, self.writer.collection, held.id, origin=held.origin)
